"""What the commands do first: read the recipe, and fit the process to its machine."""

import ctypes
import os
import platform
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gd2po_trl.common.credentials import redact_command_line, remember_secrets
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.recipe.files import apply_environment, find_recipe, parse_yaml, read_recipe_file
from gd2po_trl.recipe.older_keys import OLDER_KEYS, REWARD_KEYS, translate
from gd2po_trl.recipe.values import split_flags

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe

_GLIBC_TRIM_THRESHOLD, _GLIBC_MMAP_THRESHOLD = -1, -3


def load_recipe(name: str | None, overrides: list[str], trains: bool = True, **fixed: Any) -> "Recipe":
    """Read a recipe, and set up the process for it. `fixed` values replace the file's, and `overrides` both."""
    path = find_recipe(name) if name else None
    values = read_recipe_file(path) if path else {}
    flags = split_flags(overrides)
    given = [key for key in (*OLDER_KEYS, *REWARD_KEYS) if key in flags]
    older = {key: parse_yaml(" ".join(flags.pop(key)) or "true", f"--{key}") for key in given}
    values = translate(values)
    from_flags = translate(older)
    if "env" in from_flags and isinstance(values.get("env"), dict):
        from_flags["env"] = values["env"] | from_flags["env"]
    values |= from_flags
    apply_environment(values.get("env"))
    sys.argv[:] = redact_command_line(sys.argv)  # wandb records the command line

    # Only now, since these libraries read the environment as they load.
    from gd2po_trl.recipe.settings import build_recipe

    hide_bars_in_logs()
    recipe = build_recipe({**values, **fixed}, flags, path, trains)
    remember_secrets(recipe.values)
    if not recipe.model.model_name_or_path:
        raise UserError("There is no model: give --config with a recipe, or set model_name_or_path.")
    if recipe.args.device.type == "cpu":
        tune_for_cpu()
        _avoid_emulated_bfloat16(recipe)
    return recipe


def make_output_dir(name: str) -> Path:
    """Create the output folder, and check now that it can be written to."""
    folder = Path(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {name}: {error.strerror}.") from None
    return folder


def check_is_free(name: str, is_own: bool) -> None:
    """Refuse an output folder that holds anything, unless that is the command's own work, with which it may go on."""
    folder = Path(name)
    if not is_own and folder.is_dir() and (found := sorted(p.name for p in folder.iterdir() if p.name[0] != ".")):
        raise UserError(f"{name} holds something else, such as {found[0]}. Choose a new or empty output_dir.")


def hide_bars_in_logs() -> None:
    """Switch off the progress bars of transformers, the Hub's client and `datasets`, where nobody watches them."""
    import datasets
    import transformers

    from gd2po_trl.common.processes import bars_are_clutter

    if bars_are_clutter():
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()


def tune_for_cpu() -> None:
    """Set torch's threads and glibc's allocator for running a model on the CPU."""
    import torch

    if not torch.accelerator.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed, where it is installed, warns about guessing
    # `accelerate launch` gives each process one thread, which suits a GPU and wastes a CPU.
    if "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    # glibc hands large blocks back to the kernel at once, and faulting them in again takes much of a step.
    if platform.libc_ver()[0] == "glibc":
        for option in (_GLIBC_TRIM_THRESHOLD, _GLIBC_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def cpu_has_fast_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them a product is 6 to 50 times slower than in float32."""
    import torch

    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _avoid_emulated_bfloat16(recipe: "Recipe") -> None:
    uses_bfloat16 = recipe.model.dtype == "bfloat16" or recipe.args.bf16
    if uses_bfloat16 and not cpu_has_fast_bfloat16():
        logger.info("This CPU has no fast bfloat16, so the model runs in float32.")
        recipe.model.dtype = "float32"
        recipe.args.bf16 = False
        recipe.args.mixed_precision = "no"
