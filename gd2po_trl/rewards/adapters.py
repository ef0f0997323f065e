"""Gives other kinds of scoring function TRL's signature: one list of numbers for a list of completions.

They are classes so that they pickle. Around an async function each returns an awaitable, and `named` tells TRL so.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name

from gd2po_trl.credentials import redact
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.types import RewardFunc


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


class OnceABatch(Adapter):
    """Lets several rewards share one call."""

    _completions: object = None
    _output: Any = None

    def __call__(self, **kwargs: Any) -> Any:
        if self._completions is not kwargs["completions"]:  # TRL hands each reward the same list
            output = self.__wrapped__(**kwargs)
            self._output = asyncio.ensure_future(output) if inspect.isawaitable(output) else reusable(output)
            self._completions = kwargs["completions"]
        return self._output

    def __reduce__(self) -> tuple[Any, ...]:
        return OnceABatch, (self.__wrapped__,)  # without the last batch


class ScoreByKey(Adapter):
    """One of the scores of a function that gives several."""

    def __init__(self, func: RewardFunc, key: str, keys: Sequence[str]) -> None:
        super().__init__(func)
        self._key, self._keys = key, keys

    def __call__(self, **kwargs: Any) -> Any:
        output, column = self.__wrapped__(**kwargs), partial(self._column, len(kwargs["completions"]))
        return _afterwards(output, column) if inspect.isawaitable(output) else column(output)

    def _column(self, count: int, output: Any) -> Any:
        return [pick(scores, self._key, self._keys) for scores in by_rollout(output, self._keys, count)]


async def _afterwards(output: Awaitable[Any], finish: Callable[[Any], Any]) -> Any:
    return finish(await output)


def by_rollout(output: Any, keys: Sequence[str] | None, count: int) -> list[Any]:
    """One result for each rollout. With `keys`, `output` may also be a dict or a tuple of whole columns."""
    if keys and (
        isinstance(output, Mapping)
        or (isinstance(output, tuple) and all(isinstance(c, list) or getattr(c, "ndim", 0) for c in output))
    ):
        columns = [by_rollout(pick(output, key, keys), None, count) for key in keys]
        return [dict(zip(keys, scores, strict=True)) for scores in zip(*columns, strict=True)]
    if not is_list(output) or len(results := list(output)) != count:
        raise UserError(f"it must return a list of {count}, one for each completion, not {excerpt(output)}.")
    return results


def reusable(output: Any) -> Any:
    return list(output) if isinstance(output, Iterator) else output


def is_list(output: Any) -> bool:
    return (
        isinstance(output, Iterable)
        and not isinstance(output, str | bytes | Mapping | set)
        and getattr(output, "ndim", 1) != 0
    )


def pick(scores: Any, key: str, keys: Sequence[str]) -> Any:
    """From a dict by name, or from a tuple by the place in `keys`."""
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


def layers(func: Any) -> Iterator[Any]:
    """`func`, and in turn what each of our own wrappers holds. A user's wrapper may change what it wraps."""
    yield func
    while issubclass(type(func), Adapter):
        yield (func := func.__wrapped__)
