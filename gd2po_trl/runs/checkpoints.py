"""Which checkpoints are complete, and which one to resume from."""

import os
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from gd2po_trl.common.files import DamagedFile, read_json, unstamped, write_json
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.runs import layout
from gd2po_trl.runs.damage import find_damage, flush, record_files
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
_READ_ON_RESUMING = (layout.ADAPTER_CONFIG, layout.MODEL_CONFIGS[0], layout.SHARD_INDEX)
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
    """Write a checkpoint's manifest, with a record of each file. Call once every process has written its files."""
    files = [*weight_files(folder), *training_state_files(folder), *folder.glob(layout.ROLLOUTS)]
    flush(path for path in folder.rglob("*") if path.is_file())  # before this checkpoint lets an older one be deleted
    write_json(folder / MANIFEST, {"complete": True, **details, **record_files(folder, files)}, atomic=True, end="")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's manifest, or None for a checkpoint of plain TRL. Raises `DamagedFile`."""
    if (manifest := read_json(folder / MANIFEST)) is None:
        return None
    manifest = unstamped(manifest, folder)
    if manifest.get("complete") is not False and not isinstance(manifest.get("files"), dict):
        raise DamagedFile(f"{folder / MANIFEST} is damaged: it lists no files.")
    return manifest


def defect(folder: Path, num_processes: int) -> str | None:
    """Why training cannot resume from `folder`, or None when it can."""
    try:
        manifest = read_manifest(folder)
    except DamagedFile:
        return f"{MANIFEST} is cut short or damaged"
    if manifest is not None and not manifest.get("complete"):
        return _UNFINISHED
    if reason := find_damage(folder, [folder / TRAINER_STATE, *layout.matching(folder, _READ_ON_RESUMING)], {}):
        return reason
    if manifest is None:
        return _defect_without_manifest(folder, num_processes)
    # A copy from the Hub has no rollouts, because they hold the prompts.
    names = [name for name in manifest["files"] if (folder / name).exists() or not Path(name).match(layout.ROLLOUTS)]
    for name in names:
        if (folder / name).is_file() and (folder / name).stat().st_size != manifest["files"][name]:
            return f"{name} is not of the size that was written"
    return find_damage(folder, (folder / name for name in names), manifest)


def _defect_without_manifest(folder: Path, num_processes: int) -> str | None:
    index = read_json(folder / layout.SHARD_INDEX) or {}
    shards_are_there = all((folder / shard).is_file() for shard in index.get("weight_map", {}).values())
    is_deepspeed = all(_has(folder, pattern) for pattern in layout.DEEPSPEED_WEIGHTS)
    if not (is_deepspeed or _has(folder, *layout.FSDP_WEIGHTS, *layout.WEIGHTS)):
        return "it has no weights"
    if not shards_are_there or (_has(folder, layout.SHARDS) and not index):
        return "some of its weight files are missing"
    damage = find_damage(folder, [*weight_files(folder), *training_state_files(folder)], {})
    if damage or is_model_only(folder):
        return damage
    if not _has(folder, *layout.OPTIMIZER):
        return "it has no optimizer state"
    if not (is_deepspeed or _has(folder, layout.SCHEDULER)):
        return "it has no scheduler state"
    of_processes = (layout.RANDOM_STATES.replace("*", str(process)) for process in range(num_processes))
    if not (_has(folder, layout.RANDOM_STATE) or all(_has(folder, name) for name in of_processes)):
        return "it lacks the random state of a process"
    return None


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

    seen = gather_object([path.name for path in list_checkpoints(Path(output_dir))])
    passed_over: list[str] = []
    for name in sorted(set(seen), key=lambda name: (-step_of(Path(name)), name)):
        folder = Path(output_dir) / name
        reason = defect(folder, num_processes) if folder.is_dir() else "a process cannot see it"
        reason = next(filter(None, gather_object([reason])), None)
        if reason is None:
            for note in passed_over:
                logger.warning(f"Passing over {note}.")
            return str(folder)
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
