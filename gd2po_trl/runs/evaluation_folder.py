"""Reads and writes an evaluation's folder: its completions, metrics and scores, and where its model came from."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gd2po_trl.credentials import redact
from gd2po_trl.data.tables import read_rows
from gd2po_trl.formats import read_stamped, write_json
from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.runs.layout import ADAPTER, COMPLETIONS, GENERATION, METRICS, SCORES, TRAINER_STATE
from gd2po_trl.runs.stored_run import finite_numbers, read_run


class ScoredRow(NamedTuple):
    """The rewards of one completion: a line of an evaluation's scores file."""

    set: str
    index: int  # type: ignore[assignment]
    sample: int
    prompt_digest: str
    rewards: Mapping[str, float | None]
    tokens: int | None = None


def resume_completions(folder: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Read the completions in `folder`, and refuse those made with other `settings`. A new folder records them."""
    path = folder / COMPLETIONS
    if not path.exists() or not path.stat().st_size:
        write_json(folder / GENERATION, settings)
        return []
    before = read_stamped(folder / GENERATION)
    if differing := [name for name, value in (dict.fromkeys(before) | settings).items() if before.get(name) != value]:
        raise UserError(
            f"{path} is from another evaluation (it differs in: {', '.join(differing)}). Choose another output_dir."
        )
    with path.open("rb+") as file:
        size = file.truncate(file.read().rfind(b"\n") + 1)  # a killed run may have left half a line
    return [record for _, record in read_rows(path)] if size else []


def write_results(folder: Path, metrics: Mapping[str, Any], rows: Iterable[ScoredRow]) -> None:
    """Write an evaluation's scores, and last its metrics, whose file marks it as finished."""
    (folder / SCORES).write_text("".join(json.dumps(row._asdict()) + "\n" for row in rows), encoding="utf-8")
    write_json(folder / METRICS, metrics)


def has_results(folder: Path) -> bool:
    return (folder / METRICS).is_file()


def has_decoded(folder: Path) -> bool:
    """Whether one of our evaluations has begun to decode into `folder`."""
    return (folder / GENERATION).is_file()


def read_results(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """An evaluation's metrics, and the settings of its decoding."""
    return read_stamped(folder / METRICS), read_stamped(folder / GENERATION)


def why_no_results(name: str) -> str:
    """The error message for a path that holds neither a run nor a finished evaluation."""
    folder = Path(name)
    if not folder.is_dir():
        return f"{name} is no folder. Give the output_dir of a run or of an evaluation, or a checkpoint."
    if has_decoded(folder):
        return f"The evaluation in {name} has not finished: it has no {METRICS}. Run its command again."
    if inner := next((path for file in (TRAINER_STATE, METRICS) for path in sorted(folder.glob(f"*/{file}"))), None):
        return f"{name} is no run, but {inner.parent} is. Did you mean {folder / '*'}?"
    return (
        f"{name} has neither a {TRAINER_STATE}, of its own or in a checkpoint, nor an evaluation's {METRICS}. With "
        "plain TRL, trainer.save_state() writes the first."
    )


def read_scored_rows(folder: Path) -> list[ScoredRow]:
    """Read the scores of each completion of an evaluation. One of our first release has none."""
    rows = []
    for place, row in read_rows(folder / SCORES) if (folder / SCORES).is_file() else ():
        kinds = {"set": str, "index": int, "sample": int, "prompt_digest": str, "rewards": dict}
        if not all(isinstance(row.get(key), kind) for key, kind in kinds.items()):
            raise UserError(f"{folder / SCORES}, {place}: a row needs {', '.join(kinds)}; not {excerpt(row)}.")
        rows.append(ScoredRow(*(row[key] for key in kinds))._replace(rewards=finite_numbers(row["rewards"])))
    return rows


def describe_sampling(temperature: float) -> str:
    """The `decoding` of sampled completions. A comparison tells by this text whether two were made alike."""
    return f"sampled at temperature {temperature:g}"


def describe_origin(model: str) -> dict[str, Any]:
    """The model's name, with its run's settings and cost: copies, since the run may move or be trained again."""
    folder = Path(model)
    run_folder = folder.parent if folder.name == ADAPTER else folder
    with suppress(UserError):  # a damaged run must not cost the evaluation its results
        if folder.is_dir() and (run := read_run(run_folder)).has_log:
            return {"model": model, "run": {"settings": run.settings, "cost": run.cost._asdict()}}
    return {"model": redact(model)}
