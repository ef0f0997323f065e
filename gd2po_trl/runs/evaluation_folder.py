"""What an evaluation leaves for later readers: its figures, each row's scores, and where its model came from."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gd2po_trl.credentials import redact
from gd2po_trl.data.tables import read_rows
from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.runs.output_folder import ADAPTER
from gd2po_trl.runs.stored_run import finite_numbers, read_run

METRICS = "metrics.json"
GENERATION = "generation.json"
SCORES = "scores.jsonl"


class ScoredRow(NamedTuple):
    set: str
    index: int  # type: ignore[assignment]
    sample: int
    prompt_digest: str
    rewards: Mapping[str, float | None]
    tokens: int | None = None


def write_rows(folder: Path, rows: Iterable[ScoredRow]) -> None:
    (folder / SCORES).write_text("".join(json.dumps(row._asdict()) + "\n" for row in rows), encoding="utf-8")


def read_scored_rows(folder: Path) -> list[ScoredRow]:
    """None of them for an evaluation of our first release."""
    rows = []
    for place, row in read_rows(folder / SCORES) if (folder / SCORES).is_file() else ():
        kinds = {"set": str, "index": int, "sample": int, "prompt_digest": str, "rewards": dict}
        if not all(isinstance(row.get(key), kind) for key, kind in kinds.items()):
            raise UserError(f"{folder / SCORES}, {place}: a row needs {', '.join(kinds)}; not {excerpt(row)}.")
        rows.append(ScoredRow(*(row[key] for key in kinds))._replace(rewards=finite_numbers(row["rewards"])))
    return rows


def describe_origin(model: str) -> dict[str, Any]:
    """The run that has made `model` is copied in, since its folder may move or be trained again."""
    folder = Path(model)
    with suppress(UserError):  # the evaluation is worth having without
        if folder.is_dir() and (run := read_run(folder.parent if folder.name == ADAPTER else folder)):
            return {"model": model, "run": {"settings": run.settings, "cost": run.cost._asdict()}}
    return {"model": redact(model)}
