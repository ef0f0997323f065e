"""One call of a reward on some rows of a batch, and how to put such calls together again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gd2po_trl.rewards.adapters import reusable
from gd2po_trl.rewards.exits import exits_as_errors
from gd2po_trl.rewards.types import RewardFunc

_HOOKS = ("log_extra", "log_metric")


@dataclass
class Outcome:
    """What a call has returned and logged. It travels back from a worker process."""

    output: Any = None
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    @property
    def hooks(self) -> dict[str, Any]:
        return {
            "log_extra": lambda column, values: self.columns.setdefault(column, []).extend(values),
            "log_metric": lambda name, value: self.metrics.append((name, value)),
        }


def call_with_notes(func: RewardFunc, kwargs: dict[str, Any]) -> Outcome:
    outcome = Outcome()
    with exits_as_errors():
        outcome.output = reusable(func(**kwargs | outcome.hooks))
    return outcome


def matching_rows(when: Mapping[str, Sequence[Any]], columns: Mapping[str, Any], count: int) -> list[int]:
    """Values also match by their text, since every cell of a CSV file is text."""
    rows = list(range(count))
    for name, wanted in when.items():
        cells, texts = (
            columns.get(name) or [None] * count,
            {str(value).lower() if isinstance(value, bool) else str(value) for value in wanted},
        )
        is_flag = any(isinstance(value, bool) for value in wanted)
        rows = [
            row
            for row in rows
            if cells[row] in wanted
            or (cells[row] is not None and (str(cells[row]).lower() if is_flag else str(cells[row])) in texts)
        ]
    return rows


def for_rows(kwargs: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """A batch's keywords, cut down to `rows` and without the hooks."""
    return {
        name: [value[row] for row in rows] if isinstance(value, list) else value
        for name, value in kwargs.items()
        if name not in _HOOKS
    }


def log_outcomes(kwargs: dict[str, Any], parts: Sequence[tuple[Sequence[int], Outcome]]) -> None:
    """Hands on what the calls have logged, with None in a column for each row that none of them has filled."""
    columns: dict[str, list[Any]] = {}
    for rows, outcome in parts:
        for name, values in outcome.columns.items():
            column = columns.setdefault(name, [None] * len(kwargs["completions"]))
            for row, value in zip(rows, values, strict=False):
                column[row] = value
    for name, column in columns.items():
        kwargs["log_extra"](name, column)
    for outcome in {id(outcome): outcome for _, outcome in parts}.values():  # equal requests share one
        for metric in outcome.metrics:
            kwargs["log_metric"](*metric)
