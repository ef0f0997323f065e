"""Which checkpoints are complete, and which one to resume from."""

import os
import zipfile
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open

from gd2po_trl.formats import read_json, unstamped, write_json
from gd2po_trl.messages import UserError, logger
from gd2po_trl.runs import layout
from gd2po_trl.runs.layout import MANIFEST, TRAINER_STATE, list_checkpoints, step_of, training_state_files, weight_files

SHAPE_OF_ADAPTER = (
    "peft_type",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "target_modules",
)
_UNFINISHED = "its writing was never finished"


def saved_step(folder: Path) -> int:
    """The step in a checkpoint's trainer state. Its folder may have any name, such as the Hub's last-checkpoint."""
    return (read_json(folder / TRAINER_STATE) or {}).get("global_step", 0)


def is_model_only(folder: Path) -> bool:
    """Whether a checkpoint has no training state, as `save_only_model` leaves it."""
    return not _has(folder, *layout.NOT_IN_MODEL_ONLY)


def _has(folder: Path, *patterns: str) -> bool:
    return any(path.is_file() for path in layout.matching(folder, patterns))


def mark_unfinished(folder: Path) -> None:
    """Mark a checkpoint as unfinished before it is written. Cut short, it could pass for one of plain TRL."""
    draft = folder if folder.is_dir() else folder.with_name(f".{folder.name}.new")  # so that it never lacks the mark
    draft.mkdir(parents=True, exist_ok=True)
    write_json(draft / MANIFEST, {"complete": False}, atomic=True, end="")
    draft.rename(folder)


def mark_complete(folder: Path, details: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, with the size of each file. Call once every process has written its files."""
    files = [*weight_files(folder), *training_state_files(folder), *folder.glob(layout.ROLLOUTS)]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    write_json(folder / MANIFEST, {"complete": True, **details, "files": sizes}, atomic=True, end="")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's manifest, or None for a checkpoint of plain TRL."""
    if not (folder / MANIFEST).exists():
        return None
    return unstamped(read_json(folder / MANIFEST) or {"complete": False}, folder)


def defect(folder: Path, num_processes: int) -> str | None:
    """Why training cannot resume from `folder`, or None when it can."""
    manifest = read_manifest(folder)
    if manifest is not None and not manifest.get("complete"):
        return _UNFINISHED
    if read_json(folder / TRAINER_STATE) is None:
        return f"{TRAINER_STATE} is missing or cut short"
    if manifest is None:
        return _defect_without_manifest(folder, num_processes)
    for name, size in manifest["files"].items():
        # A copy from the Hub has no rollouts, because they hold the prompts.
        if not (folder / name).is_file() and not Path(name).match(layout.ROLLOUTS):
            return f"{name} is missing"
        if (folder / name).is_file() and (folder / name).stat().st_size != size:
            return f"{name} is not of the size that was written"
    return None


def _defect_without_manifest(folder: Path, num_processes: int) -> str | None:
    index = read_json(folder / layout.SHARD_INDEX) or {}
    shards_are_there = all((folder / shard).is_file() for shard in index.get("weight_map", {}).values())
    is_deepspeed = all(_has(folder, pattern) for pattern in layout.DEEPSPEED_WEIGHTS)
    if not (is_deepspeed or _has(folder, *layout.FSDP_WEIGHTS, *layout.WEIGHTS)):
        return "it has no weights"
    if not shards_are_there or (_has(folder, layout.SHARDS) and not index):
        return "some of its weight files are missing"
    cut = next((path for path in [*weight_files(folder), *training_state_files(folder)] if not _is_whole(path)), None)
    if cut or is_model_only(folder):
        return f"{cut.relative_to(folder)} is cut short" if cut else None
    if not _has(folder, *layout.OPTIMIZER):
        return "it has no optimizer state"
    if not (is_deepspeed or _has(folder, layout.SCHEDULER)):
        return "it has no scheduler state"
    of_processes = (layout.RANDOM_STATES.replace("*", str(process)) for process in range(num_processes))
    if not (_has(folder, layout.RANDOM_STATE) or all(_has(folder, name) for name in of_processes)):
        return "it lacks the random state of a process"
    return None


def _is_whole(path: Path) -> bool:
    if path.suffix in (".pt", ".pth", ".bin"):
        return zipfile.is_zipfile(path)  # torch writes a zip, whose directory comes last
    if path.suffix == ".safetensors":
        try:
            safe_open(path, "pt")
        except SafetensorError:
            return False
    return path.stat().st_size > 0


def resolve_checkpoint(
    request: str | os.PathLike[str] | bool | None, output_dir: str, num_processes: int
) -> str | None:
    """The checkpoint that `resume_from_checkpoint` stands for, the same on every process, or None to start afresh."""
    if str(request).lower() in ("none", "false"):
        return None
    if str(request).lower() != "true":
        folder = Path(str(request))
        reason = defect(folder, num_processes) if folder.is_dir() else "there is no such folder"
        if reason := next(filter(None, gather_object([reason])), None):
            raise UserError(f"Cannot resume from {folder}: {reason}.")
        return str(folder)

    own_view = {path.name: defect(path, num_processes) for path in list_checkpoints(Path(output_dir))}
    views = gather_object([own_view])
    passed_over: list[str] = []
    for name in sorted({name for view in views for name in view}, key=lambda name: -step_of(Path(name))):
        reason = next(filter(None, (view.get(name, "a process cannot see it") for view in views)), None)
        if reason is None:
            for note in passed_over:
                logger.warning(f"Passing over {note}.")
            return str(Path(output_dir) / name)
        passed_over.append(f"{name}: {reason}")
    if not all(note.endswith(_UNFINISHED) for note in passed_over):  # otherwise there is no saved step to lose
        raise UserError(
            f"{output_dir} has checkpoints, but none to resume from ({'; '.join(passed_over)}). To start over, move "
            "them away or choose another output_dir."
        )
    logger.info(
        f"There is no {'complete ' * bool(passed_over)}checkpoint in {output_dir} yet, so training starts afresh."
    )
    return None
