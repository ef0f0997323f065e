"""Keeps `output_dir` to one run: one at a time, and with no files of an earlier one among its own."""

import errno
import filecmp
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from gd2po_trl.formats import stamped, unstamped
from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import UserError, first_line, logger
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import checkpoints, held_out

EARLIER_RUNS = "earlier_runs"
FINISHED = "gd2po_finished.json"
SETTINGS = "gd2po_settings.json"
CURVES = "curves.png"
ADAPTER = "adapter"  # beside a merged model
_LOCK = ".gd2po.lock"
_BESIDE_WEIGHTS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "training_args.bin",
    "tokenizer.*",
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "*processor_config.json",
    "ref",
    ADAPTER,
)
_RECORDS = (checkpoints.TRAINER_STATE, "completions/completions_*.parquet", f"{held_out.FOLDER}/*.json")
_ABOUT_THE_MODEL = (SAVED_RECIPE, SETTINGS, "README.md", CURVES)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Call on every process. The system frees the lock when its holder dies, so a requeued job never waits for it."""

    def lock() -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            path = folder.resolve() / _LOCK
            held.enter_context(FileLock(path, blocking=False, is_singleton=True, fallback_to_soft=False))
        except Timeout:
            raise UserError(
                f"Another run is writing to {folder} right now. Stop it, or choose another output_dir."
            ) from None
        except OSError as error:  # some cluster file systems have no locks
            logger.info(f"{folder} cannot be locked against a second run: {error.strerror}.")

    with ExitStack() as held:
        on_main_process(lock)
        yield


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Names the cause when a write fails, which torch and safetensors each report in their own way."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        is_torchs = isinstance(error, RuntimeError) and any(s in str(error) for s in ("inline_container", "iostream"))
        if not (is_torchs or isinstance(error, SafetensorError) or getattr(error, "errno", None) in _DISK_ERRORS):
            raise
        free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
        raise UserError(
            f"Cannot write to {folder}, whose disk may be full ({free / 1e6:,.0f} MB are free): {first_line(error)}\n"
            "Complete checkpoints are unharmed. Make room, and resume from them."
        ) from error


def make_room(folder: Path, checkpoint: Path | None, model: str, is_adapter: bool) -> None:
    """Sets aside what does not belong to a run that starts from `checkpoint`, or afresh from `model`."""
    (folder / FINISHED).unlink(missing_ok=True)
    stored = checkpoints.list_checkpoints(folder)
    weights = [] if is_at(model, folder) else checkpoints.weight_files(folder)
    if checkpoint is not None and checkpoint.resolve().parent == folder.resolve():
        later = [path for path in stored if checkpoints.step_of(path) > checkpoints.saved_step(checkpoint)]
        if not all((checkpoint / w.name).is_file() and filecmp.cmp(w, checkpoint / w.name) for w in weights):
            later += [*weights, *_matching(folder, [*_BESIDE_WEIGHTS, checkpoints.TRAINER_STATE, *_ABOUT_THE_MODEL])]
        _set_aside(folder, later, f"results other than those of {checkpoint.name}")
        return
    if is_adapter and any(is_at(model, path) for path in stored):
        raise UserError(f"{model} is the adapter's base model, and must stay where it is. Choose another output_dir.")
    if found := [*stored, *weights, *_matching(folder, _RECORDS)]:
        found += _matching(
            folder, ["completions/eval_*.parquet", *_ABOUT_THE_MODEL, *(_BESIDE_WEIGHTS if weights else ())]
        )
        advice = " resume_from_checkpoint goes on with a run instead." if stored and checkpoint is None else ""
        _set_aside(folder, found, "an earlier run", advice)


def clear_other_kind(folder: Path, model: str, is_adapter: bool) -> None:
    """A loader would put an adapter on whatever full weights lie beside it, and the other way round."""
    if is_adapter and is_at(model, folder):  # those are its base
        return
    stale = [path for path in checkpoints.weight_files(folder) if path.name.startswith("adapter") != is_adapter]
    configs = ["config.json", "generation_config.json"] if is_adapter else ["adapter_config.json"]
    if stale:
        _set_aside(folder, [*stale, *_matching(folder, configs)], "a whole model" if is_adapter else "an adapter")


def mark_finished(folder: Path, recipe_digest: str) -> None:
    (folder / FINISHED).write_text(json.dumps(stamped({"recipe": recipe_digest})) + "\n", encoding="utf-8")


def has_finished(folder: Path, recipe_digest: str) -> bool:
    """Whether the folder holds the result of this very recipe, saved and pushed."""
    mark = unstamped(checkpoints.read_json(folder / FINISHED) or {}, folder / FINISHED)
    return mark.get("recipe") == recipe_digest and bool(checkpoints.weight_files(folder))


def is_at(model: str, folder: Path) -> bool:
    return bool(model) and Path(model).resolve() == folder.resolve()


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _set_aside(folder: Path, paths: list[Path], what: str, advice: str = "") -> None:
    if not paths:
        return
    place = next(path for number in count(1) if not (path := folder / EARLIER_RUNS / str(number)).exists())
    for path in paths:
        target = place / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    logger.warning(f"{folder} held {what}, now moved to {place}.{advice}")
