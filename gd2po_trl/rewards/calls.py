"""One call of a reward's function: the rows that it gets, and what it returns and logs."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gd2po_trl.rewards.types import RewardFunc


@dataclass
class RewardLog:
    """What rewards have logged through TRL's keywords `log_extra` and `log_metric`."""

    columns: dict[str, list[Any]] = field(default_factory=dict)  # for the completions table
    metrics: list[tuple[str, float]] = field(default_factory=list)

    @property
    def hooks(self) -> dict[str, Any]:
        """Those two keywords, writing to this log."""

        def log_extra(column: str, values: Iterable[Any]) -> None:
            self.columns.setdefault(_encodable(column), []).extend(map(_encodable, values))

        def log_metric(name: str, value: float) -> None:
            self.metrics.append((_encodable(name), value))

        return {"log_extra": log_extra, "log_metric": log_metric}

    def send_to(self, hooks: Mapping[str, Any]) -> None:
        """Hand all of this log on to other `hooks`."""
        for column in self.columns.items():
            hooks["log_extra"](*column)
        for metric in self.metrics:
            hooks["log_metric"](*metric)


def _encodable(value: Any) -> Any:
    """`value` with each half of a surrogate pair in its text escaped, since no table can store one."""
    if isinstance(value, str):
        return str.encode(value, errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_encodable, value))
    return value


class Outcome(NamedTuple):
    """What one call has returned and logged. It can travel back from a worker process."""

    output: Any
    log: RewardLog


def metrics_of(outcomes: Iterable[object], by_rollout: Collection[str]) -> list[tuple[str, float]]:
    """The metrics of a batch's calls. A call that equal rollouts share counts once, except in those `by_rollout`."""
    metrics = []
    seen = set()
    for outcome in outcomes:
        if isinstance(outcome, Outcome):
            metrics += [each for each in outcome.log.metrics if id(outcome) not in seen or each[0] in by_rollout]
            seen.add(id(outcome))
    return metrics


def takes_any_keyword(func: RewardFunc) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(func).parameters.values())


def matching_rows(when: Mapping[str, Sequence[Any]], columns: Mapping[str, Any], count: int) -> list[int]:
    """The rows, of `count`, that satisfy `when`. Values also match by their text, since a CSV file has only text."""
    rows = list(range(count))
    for name, wanted in when.items():
        cells = columns.get(name) or [None] * count
        texts = {str(value).lower() if isinstance(value, bool) else str(value) for value in wanted}
        is_flag = any(isinstance(value, bool) for value in wanted)
        rows = [
            row
            for row in rows
            if cells[row] in wanted
            or (cells[row] is not None and (str(cells[row]).lower() if is_flag else str(cells[row])) in texts)
        ]
    return rows


def for_rows(kwargs: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """A batch's keywords, cut down to `rows`. For the whole batch they are the very same lists, as in TRL."""
    if len(rows) == len(kwargs["completions"]):
        return kwargs
    return {name: [value[row] for row in rows] if isinstance(value, list) else value for name, value in kwargs.items()}
