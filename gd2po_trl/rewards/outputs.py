"""One call of a reward's function: the rows that it gets, and the scores and logs that it returns."""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.text import RewardFunc, Scores

FLOAT32_MAX = 3.4e38


class BadOutput(Exception):
    """A reward has `returned` something that is no score, for one `row` or for the whole call."""

    def __init__(self, returned: str, advice: str, row: int | None = None) -> None:
        super().__init__(returned, advice, row)
        self.returned = returned
        self.advice = advice
        self.row = row

    def __str__(self) -> str:
        return f"it returned {self.returned}. {self.advice}"


def read_scores(output: Any, keys: Sequence[str] | None, rows: Sequence[int]) -> list[Scores]:
    """The scores in the `output` of a call on `rows`: one list for each of `keys`, or a single list without keys."""
    if not keys:
        columns = [_as_list(output, len(rows))]
    elif isinstance(output, Mapping) or _is_tuple_of_columns(output):
        columns = [_as_list(pick(output, key, keys), len(rows)) for key in keys]
    else:
        by_rollout = _as_list(output, len(rows))
        columns = [[pick(scores, key, keys) for scores in by_rollout] for key in keys]
    return [[_as_score(value, row) for value, row in zip(column, rows, strict=True)] for column in columns]


def is_list(output: Any) -> bool:
    """Whether `output` holds one result a rollout, as a list, an array or a generator does."""
    return (
        isinstance(output, Iterable)
        and not isinstance(output, str | bytes | Mapping | set)
        and getattr(output, "ndim", 1) != 0
    )


def pick(scores: Any, key: str, keys: Sequence[str]) -> Any:
    """Take the score `key` from a dict by its name, or from a tuple by its place in `keys`."""
    if scores is None:
        return None
    if isinstance(scores, tuple | list) and len(scores) >= len(keys):
        return scores[keys.index(key)]
    if not isinstance(scores, Mapping):
        raise UserError(
            f"`keys` needs a dict of scores or a tuple of {len(keys)}, but the function gave {excerpt(scores)}."
        )
    if key not in scores:
        found = [str(name) for name in scores]
        raise UserError(f"its scores have no {key!r}, only {found}.{suggest(key, found)} `keys` chooses among them.")
    return scores[key]


def as_plain_data(value: Any) -> Any:
    """A logged `value` in Python's own types, which any process can unpickle. Another object becomes its text."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    return as_plain_data(value.tolist()) if hasattr(value, "tolist") else str(value)


def _is_tuple_of_columns(output: Any) -> bool:
    return isinstance(output, tuple) and all(isinstance(each, list) or getattr(each, "ndim", 0) for each in output)


def _as_list(output: Any, count: int) -> list[Any]:
    advice = f"It must return a list of {count}: one number or None for each completion."
    if not is_list(output):
        raise BadOutput(excerpt(output), advice)
    values = list(islice(output, count + 1))  # a generator may have no end
    if len(values) > count:
        raise BadOutput(f"{len(output) if isinstance(output, Sized) else f'over {count}'} values", advice)
    if len(values) < count:
        raise BadOutput(f"{len(values)} values", advice)
    return values


def _as_score(value: Any, row: int) -> float | None:
    advice = "A reward is a finite number, or None where it does not apply"
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        score = None if value is None else float(value)
        if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
            score = bool(score)  # its type gives the reward a range
    except (TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, Mapping):
            advice += " (several need `keys`, or an environment's reward_names)"
        raise BadOutput(excerpt(value), f"{advice}.", row) from None
    if abs(score or 0) > FLOAT32_MAX:
        raise BadOutput("an infinite value (in float32)", f"{advice}.", row)
    return score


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
