"""Gives other kinds of scoring function TRL's signature: one list of numbers for a list of completions.

They are classes so that they pickle. Around an async function each returns an awaitable, and `named` tells TRL so.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name

from gd2po_trl.credentials import redact
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.text import completion_text
from gd2po_trl.rewards.types import Completion, RewardFunc

_VERL_COLUMNS = ("data_source", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Origin:
    """Where a reward comes from, for checkpoints and the model card."""

    source: str
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, func: object) -> "Origin":
        if isinstance(origin := getattr(func, "origin", None), cls):
            return origin
        source = getattr(getattr(func, "config", None), "name_or_path", None) or get_callable_name(func)
        return cls(source, func.keywords if isinstance(func, partial) else {})

    def __str__(self) -> str:
        return redact(self.source)

    @property
    def plain_args(self) -> dict[str, Any]:
        """Without credentials, so that a new key is no new reward."""
        return {key: value for key, value in redact(dict(self.args), "args").items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    """An object's repr may hold an address, which changes from run to run."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


class Adapter:
    """Hands its keywords on as they are, so it takes what `__wrapped__` takes."""

    def __init__(self, func: RewardFunc) -> None:
        self.__wrapped__ = func

    def __call__(self, **kwargs: Any) -> Any:
        return self.__wrapped__(**kwargs)


class Named(Adapter):
    def __init__(self, func: RewardFunc, name: str, origin: Origin) -> None:
        super().__init__(func)
        self.__name__, self.origin = name, origin


class AsyncNamed(Named):
    async def __call__(self, **kwargs: Any) -> Any:
        return await self.__wrapped__(**kwargs)


def named(func: RewardFunc, name: str, origin: Origin, is_async: bool) -> Named:
    return (AsyncNamed if is_async else Named)(func, name, origin)


def takes_any_keyword(func: RewardFunc) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(func).parameters.values())


def is_verl_function(func: RewardFunc) -> bool:
    return "solution_str" in inspect.signature(func).parameters


@dataclass
class VerlReward:
    """A reward from verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`.

    Where that returns a dict, the reward is its "score", as in verl, unless `takes_all_scores`.
    """

    compute_score: RewardFunc
    takes_all_scores: bool
    is_async: bool

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> Any:
        parameters = inspect.signature(self.compute_score).parameters
        takes_any = takes_any_keyword(self.compute_score)
        wanted = [name for name in _VERL_COLUMNS if name in parameters or takes_any]
        rows = [
            {"solution_str": completion_text(text), **{n: columns[n][row] if n in columns else None for n in wanted}}
            for row, text in enumerate(completions)
        ]
        return self._score_together(rows) if self.is_async else [self._score(*item) for item in enumerate(rows)]

    def _score(self, row: int, arguments: dict[str, Any]) -> Any:
        with _noting_row(row):
            return self._chosen(self.compute_score(**arguments))

    async def _score_together(self, rows: list[dict[str, Any]]) -> list[Any]:
        async def score(row: int, arguments: dict[str, Any]) -> Any:
            with _noting_row(row):
                return self._chosen(await self.compute_score(**arguments))

        return await asyncio.gather(*(score(*item) for item in enumerate(rows)))

    def _chosen(self, result: Any) -> Any:
        return _pick(result, "score") if isinstance(result, Mapping) and not self.takes_all_scores else result


@contextmanager
def _noting_row(row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"for row {row} of this process's batch")
        raise


class OnceABatch(Adapter):
    """Lets several rewards share one call."""

    _completions: object = None
    _output: Any = None

    def __call__(self, **kwargs: Any) -> Any:
        if self._completions is not kwargs["completions"]:  # TRL hands each reward the same list
            output = self.__wrapped__(**kwargs)
            self._output = asyncio.ensure_future(output) if inspect.isawaitable(output) else output
            self._completions = kwargs["completions"]
        return self._output

    def __reduce__(self) -> tuple[Any, ...]:
        return OnceABatch, (self.__wrapped__,)  # without the last batch


class ScoreByKey(Adapter):
    """One score of a function that gives a dict for each rollout, or a dict of lists."""

    def __init__(self, func: RewardFunc, key: str) -> None:
        super().__init__(func)
        self._key = key

    def __call__(self, **kwargs: Any) -> Any:
        output = self.__wrapped__(**kwargs)
        return _afterwards(output, self._column) if inspect.isawaitable(output) else self._column(output)

    def _column(self, output: Any) -> Any:
        if isinstance(output, Mapping) or not isinstance(output, Sequence):
            return _pick(output, self._key)
        return [None if scores is None else _pick(scores, self._key) for scores in output]


async def _afterwards(output: Awaitable[Any], finish: Callable[[Any], Any]) -> Any:
    return finish(await output)


def _pick(scores: Any, key: str) -> Any:
    if not isinstance(scores, Mapping):
        raise UserError(f"`keys` needs a dict of scores, but the function gave {excerpt(scores)}.")
    if key not in scores:
        found = [str(name) for name in scores]
        raise UserError(f"its scores have no {key!r}, only {found}.{suggest(key, found)} `keys` chooses among them.")
    return scores[key]
