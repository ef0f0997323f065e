"""Keeps `output_dir` to one run: one at a time, and with no files of an earlier one among its own."""

import filecmp
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gd2po_trl.common.files import DamagedFile, flush, write_json, writing
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.runs import layout
from gd2po_trl.runs.checkpoints import find_damage, listed_shards, record_sizes, saved_step
from gd2po_trl.runs.migrations import read_current

_FOR_VERDICTS = (layout.QUESTION, layout.TRAINED_ON, layout.START)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock `folder` against a second run or evaluation. Call on every process. A killed job frees its lock."""

    def lock() -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            path = folder.resolve() / layout.LOCK
            held.enter_context(FileLock(path, blocking=False, is_singleton=True, fallback_to_soft=False))
        except Timeout:
            raise UserError(
                f"Another run or evaluation is writing to {folder} right now. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:  # some cluster file systems have no locks
            logger.info(f"{folder} cannot be locked against a second command: {error.strerror}.")

    with ExitStack() as held:
        on_main_process(lock)
        yield


def withdraw_verdict(folder: Path) -> None:
    """Delete the verdict in `folder`, so that no script takes it for that of what is about to be written there."""
    for path in layout.matching(folder, [layout.VERDICT, layout.VERDICT_PAGE]):
        with writing(folder):
            path.unlink()


def make_room(folder: Path, checkpoint: Path | None, model: str, is_adapter: bool) -> None:
    """Move to earlier_runs/ what is no part of a run that starts from `checkpoint`, or afresh from `model`."""
    (folder / layout.FINISHED).unlink(missing_ok=True)
    stored = layout.list_checkpoints(folder)
    weights = [] if is_at(model, folder) else layout.weight_files(folder)
    if checkpoint is not None and checkpoint.resolve().parent == folder.resolve():
        later = [path for path in stored if layout.step_of(path) > saved_step(checkpoint)]
        if not all((checkpoint / w.name).is_file() and filecmp.cmp(w, checkpoint / w.name) for w in weights):
            later += weights
            later += layout.matching(folder, [*layout.BESIDE_WEIGHTS, layout.TRAINER_STATE, *layout.ABOUT_THE_MODEL])
        _set_aside(folder, later, f"results other than those of {checkpoint.name}")
    elif is_adapter and any(is_at(model, path) for path in stored):
        raise UserError(f"{model} is the adapter's base model, and must stay where it is. Choose another output_dir.")
    elif found := [*stored, *weights, *layout.matching(folder, layout.RECORDS)]:
        found += layout.matching(folder, [layout.EVALUATION_TABLES, *layout.ABOUT_THE_MODEL])
        found += layout.matching(folder, [*_FOR_VERDICTS, layout.VERDICTS])
        found += layout.matching(folder, layout.BESIDE_WEIGHTS) if weights else []
        advice = " resume_from_checkpoint goes on with a run instead." if stored and checkpoint is None else ""
        _set_aside(folder, found, "an earlier run", advice)
    else:
        for path in layout.matching(folder, _FOR_VERDICTS):  # of a run that has ended before its first result
            path.unlink()
    _set_aside(folder, layout.matching(folder, [layout.VERDICT, layout.VERDICT_PAGE]), "the verdict of an earlier run")


def clear_other_kind(folder: Path, model: str, is_adapter: bool) -> None:
    """Set aside full weights before an adapter is saved, or the reverse, since a loader would combine the two."""
    if is_adapter and is_at(model, folder):  # those are its base
        return
    stale = [path for path in layout.weight_files(folder) if path.name.startswith("adapter") != is_adapter]
    configs = layout.MODEL_CONFIGS if is_adapter else [layout.ADAPTER_CONFIG]
    if stale:
        _set_aside(folder, [*stale, *layout.matching(folder, configs)], "a whole model" if is_adapter else "an adapter")


def mark_finished(folder: Path, recipe_digest: str, verdict: str | None = None) -> None:
    """Record that the result of the recipe with this digest is saved and pushed, and its verdict if it has one."""
    flush(layout.model_files(folder))
    sizes = record_sizes(folder, layout.weight_files(folder))
    write_json(folder / layout.FINISHED, {"recipe": recipe_digest, "verdict": verdict, "files": sizes}, indent=None)


def check_no_adapter_is_trained_again(folder: Path) -> None:
    """For `merge_adapter` with a resume that has found no checkpoint, which would start over."""
    if (folder / layout.ADAPTER_CONFIG).is_file():
        command = shlex.join(["gd2po", "merge", str(folder), "--output_dir", f"{folder.absolute().name}-merged"])
        raise UserError(
            f"{folder} holds an adapter and no checkpoint, so this run would train again from the start. To merge that "
            f"adapter:\n  {command}\nTo train anew, leave out resume_from_checkpoint, or choose another output_dir."
        )


def has_finished(folder: Path, recipe_digest: str) -> bool:
    """Whether the folder holds the saved and pushed result of the recipe with this digest, undamaged.

    A damaged result is named. Without a checkpoint that is an error, since the run would start over.
    """
    try:
        record = read_current(folder / layout.FINISHED)
    except DamagedFile:
        damage: str | None = f"{layout.FINISHED} is cut short or damaged"
    else:
        if record.get("recipe") != recipe_digest or not layout.weight_files(folder):
            return False
        damage = _damage_of_result(folder, record)
    if damage and not layout.list_checkpoints(folder):
        raise UserError(
            f"The run in {folder} has finished, but {damage}, and there is no checkpoint to go on from. Restore the "
            f"file, or remove {folder / layout.FINISHED} to train again."
        )
    if damage:
        logger.warning(f"The run in {folder} has finished, but {damage}. It goes on from its last checkpoint.")
    return not damage


def _damage_of_result(folder: Path, record: dict[str, Any]) -> str | None:
    files = [path for path in layout.model_files(folder) if path.suffix != ".txt"]  # merges.txt may be empty
    files += [folder / name for name in record.get("files", ())]
    return find_damage(folder, sorted(set(files))) or find_damage(folder, listed_shards(folder))


def is_at(model: str, folder: Path) -> bool:
    """Whether the model's name is the path of `folder`."""
    return bool(model) and Path(model).resolve() == folder.resolve()


def _set_aside(folder: Path, paths: list[Path], what: str, advice: str = "") -> None:
    if not paths:
        return
    place = next(path for number in count(1) if not (path := folder / layout.EARLIER_RUNS / str(number)).exists())
    for path in paths:
        target = place / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    logger.warning(f"{folder} held {what}, now moved to {place}.{advice}")
