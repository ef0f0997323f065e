"""Which checkpoints are complete, which one to resume from, and whether a saved model's files are damaged."""

import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open

from gd2po_trl.common.files import DamagedFile, flush, read_json, write_json
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.runs import layout
from gd2po_trl.runs.layout import MANIFEST, TRAINER_STATE, list_checkpoints, step_of, training_state_files, weight_files
from gd2po_trl.runs.migrations import read_current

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
_ZIP_START = b"PK\x03\x04"
_LEGACY_TORCH_START = b"\x80\x02\x8a\n"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' addition to Jinja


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
    write_json(draft / MANIFEST, {"complete": False})
    draft.rename(folder)


def mark_complete(folder: Path, details: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, with a record of each file. Call once every process has written its files."""
    files = [*weight_files(folder), *training_state_files(folder), *folder.glob(layout.ROLLOUTS)]
    flush(path for path in folder.rglob("*") if path.is_file())  # before this checkpoint lets an older one be deleted
    write_json(folder / MANIFEST, {"complete": True, **details, "files": record_sizes(folder, files)})


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's manifest, or None for a checkpoint of plain TRL. Raises `DamagedFile`."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_current(folder / MANIFEST)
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
    if reason := find_damage(folder, [folder / TRAINER_STATE, *layout.matching(folder, _READ_ON_RESUMING)]):
        return reason
    if manifest is None:
        return _defect_without_manifest(folder, num_processes)
    # A copy from the Hub has no rollouts, because they hold the prompts.
    names = [name for name in manifest["files"] if (folder / name).exists() or not Path(name).match(layout.ROLLOUTS)]
    return find_damage(folder, (folder / name for name in names), manifest["files"])


def _defect_without_manifest(folder: Path, num_processes: int) -> str | None:
    is_deepspeed = all(_has(folder, pattern) for pattern in layout.DEEPSPEED_WEIGHTS)
    if not (is_deepspeed or _has(folder, *layout.FSDP_WEIGHTS, *layout.WEIGHTS)):
        return "it has no weights"
    index = [folder / layout.SHARD_INDEX] if _has(folder, layout.SHARDS) else []
    damage = find_damage(folder, [*weight_files(folder), *index, *listed_shards(folder), *training_state_files(folder)])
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


def listed_shards(folder: Path) -> list[Path]:
    """The files that the index of a sharded model names, whether or not they are there."""
    index = read_json(folder / layout.SHARD_INDEX) or {}
    return sorted({folder / name for name in index.get("weight_map", {}).values()})


def record_sizes(folder: Path, files: Iterable[Path]) -> dict[str, int]:
    """The sizes of newly written `files` by their names, against which `find_damage` checks them later."""
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def find_damage(folder: Path, files: Iterable[Path], sizes: Mapping[str, int] | None = None) -> str | None:
    """A clause that names the first of `files` that lacks its format or its recorded size, or None."""
    for path in files:
        name = path.relative_to(folder).as_posix()
        try:
            if sizes and sizes.get(name, path.stat().st_size) != path.stat().st_size:
                return f"{name} is not of the size that was written"
            if not _has_its_format(path):
                return f"{name} is cut short or damaged"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror or error})"
    return None


def _has_its_format(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    if path.suffix in (".pt", ".pth", ".bin"):  # torch writes a zip, whose directory comes last
        return start.startswith(_LEGACY_TORCH_START) or (start.startswith(_ZIP_START) and zipfile.is_zipfile(path))
    if path.suffix == ".jinja":
        return _is_template(path.read_bytes())
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix == ".json":
            read_json(path)
    except (SafetensorError, DamagedFile):
        return False
    return any(start) or (path.suffix == ".distcp" and not start)  # a process may have had no shard to write


def _is_template(content: bytes) -> bool:
    """Whether a chat template parses. Its size tells nothing, since a user may have edited it."""
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", content.decode()))
    except (jinja2.TemplateSyntaxError, UnicodeDecodeError):
        return False
    return bool(content) and b"\0" not in content
