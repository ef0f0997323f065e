"""Which checkpoints are complete, and which one to resume from."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any, Protocol

from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open

from gd2po_trl.formats import stamped, unstamped
from gd2po_trl.messages import UserError, logger

MANIFEST = "gd2po_checkpoint.json"
TRAINER_STATE = "trainer_state.json"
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

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model.bin",
)
# What transformers, DeepSpeed and FSDP write for a resume, beside the weights.
_TRAINING_STATE = (
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state.pth",
    "rng_state_*.pth",
    "latest",
    "global_step*/*.pt",
    "optimizer.bin",
    "optimizer_0/*.distcp",
    "optimizer_0/.metadata",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0/*.distcp",
    "pytorch_model_fsdp_0/.metadata",
    "ref/adapter_model.safetensors",
    "ref/adapter_config.json",
    "default/adapter_model.safetensors",
    "default/adapter_config.json",
    "entropy_ctrl_state.json",
    "rollout_state.json",
    "gd2po_reference_*.pt",
)
_UNFINISHED = "its writing was never finished"
_ROLLOUTS = "gd2po_rollouts_{process}.pt"


class Stateful(Protocol):
    """A part of a trainer whose state goes into a checkpoint's manifest: plain JSON, the same on every process."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def weight_files(folder: Path) -> list[Path]:
    return _matching(folder, _WEIGHTS)


def training_state_files(folder: Path) -> list[Path]:
    return _matching(folder, _TRAINING_STATE)


def rollouts_file(folder: Path, process: int) -> Path:
    return folder / _ROLLOUTS.format(process=process)


def reference_file(folder: Path, process: int) -> Path:
    return folder / f"gd2po_reference_{process}.pt"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("checkpoint-"))


def saved_step(folder: Path) -> int:
    """Also of a checkpoint under another name, such as the Hub's last-checkpoint."""
    return (read_json(folder / TRAINER_STATE) or {}).get("global_step", 0)


def is_model_only(folder: Path) -> bool:
    """As `save_only_model` leaves a checkpoint."""
    return not _matching(folder, ("optimizer*", "optimizer_0/*", "scheduler.pt", "rng_state*", "global_step*/*"))


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def mark_unfinished(folder: Path) -> None:
    """Without this, a checkpoint of ours that was cut short could pass for one of plain TRL."""
    draft = folder if folder.is_dir() else folder.with_name(f".{folder.name}.new")  # so that it never lacks the mark
    draft.mkdir(parents=True, exist_ok=True)
    _write_manifest(draft, {"complete": False})
    draft.rename(folder)


def mark_complete(folder: Path, details: dict[str, Any]) -> None:
    """Call once every process has written its files."""
    files = [*weight_files(folder), *training_state_files(folder), *folder.glob(_ROLLOUTS.format(process="*"))]
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
    _write_manifest(folder, {"complete": True, **details, "files": sizes})


def _write_manifest(folder: Path, content: dict[str, Any]) -> None:
    draft = folder / f"{MANIFEST}.tmp"
    draft.write_text(json.dumps(stamped(content), indent=2), encoding="utf-8")
    os.replace(draft, folder / MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint of plain TRL."""
    if not (folder / MANIFEST).exists():
        return None
    return unstamped(read_json(folder / MANIFEST) or {"complete": False}, folder)


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None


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
        if not (folder / name).is_file() and not name.startswith("gd2po_rollouts"):
            return f"{name} is missing"
        if (folder / name).is_file() and (folder / name).stat().st_size != size:
            return f"{name} is not of the size that was written"
    return None


def _defect_without_manifest(folder: Path, num_processes: int) -> str | None:
    def has(*patterns: str) -> bool:
        return bool(_matching(folder, patterns))

    index = read_json(folder / "model.safetensors.index.json") or {}
    shards_are_there = all((folder / shard).is_file() for shard in index.get("weight_map", {}).values())
    is_deepspeed = has("latest") and has("global_step*/*model_states.pt")
    if not (is_deepspeed or has("pytorch_model_fsdp_0/.metadata", "pytorch_model_fsdp.bin", *_WEIGHTS)):
        return "it has no weights"
    if not shards_are_there or (has("model-*-of-*.safetensors") and not index):
        return "some of its weight files are missing"
    cut = next((path for path in [*weight_files(folder), *training_state_files(folder)] if not _is_whole(path)), None)
    if cut or is_model_only(folder):
        return f"{cut.relative_to(folder)} is cut short" if cut else None
    if not has("optimizer.pt", "optimizer.bin", "optimizer_0/.metadata", "global_step*/*optim_states.pt"):
        return "it has no optimizer state"
    if not (is_deepspeed or has("scheduler.pt")):
        return "it has no scheduler state"
    if not (has("rng_state.pth") or all(has(f"rng_state_{process}.pth") for process in range(num_processes))):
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


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=lambda path: -step_of(path))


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
