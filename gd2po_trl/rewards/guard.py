"""Turns whatever goes wrong in a reward into one error that names it, on every process at once."""

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import get_callable_name, is_async_callable, redact_secrets

from gd2po_trl.messages import RewardError, UserError, excerpt
from gd2po_trl.rewards.adapters import takes_any_keyword
from gd2po_trl.rewards.text import content_text
from gd2po_trl.rewards.types import Prompt, RewardFunc, Scores


class BatchGuard:
    """A failure is held back until the rewards are gathered, or the other processes would wait forever."""

    def __init__(self, opening: str) -> None:
        self.opening = opening
        self.prompts: Sequence[Prompt] = ()  # none between batches
        self.when = ""
        self.first_rollout = 0  # the place of this process's first rollout in the whole batch
        self._failures: list[Exception] = []

    @contextmanager
    def watching(self, prompts: Sequence[Prompt], when: str, first_rollout: int) -> Iterator[None]:
        self.prompts, self.when, self.first_rollout = prompts, when, first_rollout
        try:
            yield
        finally:
            self.prompts, self._failures = (), []

    def raise_on_every_process(self, rewards: Tensor, names: Sequence[str]) -> None:
        """`rewards` is the (N, M) matrix of all processes."""
        own = rewards[self.first_rollout : self.first_rollout + len(self.prompts)]
        for row, column in own.isinf().nonzero()[:1].tolist():
            self._failures.append(self._bad_value(names[column], "an infinite value (in float32)", row))
        reports = gather_object([(type(error), _with_traceback(error)) for error in self._failures[:1]])
        if self._failures:
            raise self._failures[0]
        for kind, message in reports:
            raise kind(message)

    def checked(self, output: Any, name: str) -> Scores:
        is_list = isinstance(output, Iterable) and not isinstance(output, str | bytes | Mapping | set)
        values = list(output) if is_list and getattr(output, "ndim", 1) != 0 else None
        if values is None or len(values) != len(self.prompts):
            returned = excerpt(output) if values is None else f"{len(values)} values"
            raise _BadOutput(
                f"Reward {name!r} returned {returned} at {self.when}. It must return a list of {len(self.prompts)}: "
                "one number or None for each completion."
            )
        numbers: Scores = []
        for row, value in enumerate(values):
            try:
                if isinstance(value, str | bytes):
                    raise TypeError
                numbers.append(None if value is None else float(value))
            except (TypeError, ValueError, OverflowError, RuntimeError):
                raise self._bad_value(name, excerpt(value), row) from None
        return numbers

    def _bad_value(self, name: str, value: str, row: int) -> UserError:
        prompt = self.prompts[row]
        text = prompt if isinstance(prompt, str) else content_text(prompt[-1].get("content"))
        return _BadOutput(
            f"Reward {name!r} returned {value} at {self.when}, for row {self.first_rollout + row} of the batch "
            f"(prompt {excerpt(redact_secrets(text))}). A reward is a finite number, or None where it does not apply."
        )

    def hold_back(self, error: Exception, name: str) -> Scores:
        failure: Exception
        if isinstance(error, _BadOutput):
            failure = error
        elif isinstance(error, UserError):
            failure = UserError(f"Reward {name!r} failed at {self.when}: {error}")
        else:
            where = ", ".join([self.when, *getattr(error, "__notes__", [])])
            failure = RewardError(f"Reward {name!r} raised {type(error).__name__} at {where}: {error}")
            failure.__cause__ = error
        self._failures.append(failure)
        return [0.0] * len(self.prompts)


class Guarded:
    """Stands in for a reward, with its class and attributes. Between batches, a call is just that of the reward."""

    __wrapped__: RewardFunc
    _reward_name: str
    _guard: BatchGuard

    def __init__(self, func: RewardFunc, name: str, guard: BatchGuard) -> None:
        vars(self).update(__wrapped__=func, __name__=get_callable_name(func), _reward_name=name, _guard=guard)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.prompts:
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._guard.checked(self.__wrapped__(*args, **self._with_opening(kwargs)), self._reward_name)
        except Exception as error:
            return self._guard.hold_back(error, self._reward_name)

    def _with_opening(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if (
            not self._guard.opening
            or isinstance(self._guard.prompts[0], str)
            or not takes_any_keyword(self.__wrapped__)
        ):
            return kwargs
        return {"reply_opening": [self._guard.opening] * len(self._guard.prompts), **kwargs}

    def is_guarded_by(self, guard: BatchGuard, name: str) -> bool:
        return self._guard is guard and self._reward_name == name

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self.__wrapped__.__class__

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if isinstance(other, Guarded) else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return guarded, (self.__wrapped__, self._reward_name, self._guard)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


class _AsyncGuarded(Guarded):
    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.prompts:
            return await self.__wrapped__(*args, **kwargs)
        try:
            return self._guard.checked(await self.__wrapped__(*args, **self._with_opening(kwargs)), self._reward_name)
        except Exception as error:
            return self._guard.hold_back(error, self._reward_name)


def guarded(func: RewardFunc, name: str, guard: BatchGuard) -> Guarded:
    func = func.__wrapped__ if isinstance(func, Guarded) else func
    return (_AsyncGuarded if is_async_callable(func) else Guarded)(func, name, guard)


class _BadOutput(UserError):
    """Already names the reward and the step."""


def _with_traceback(error: Exception) -> str:
    if not isinstance(error, RewardError):
        return str(error)
    return f"{error}\nOn the process where it failed:\n{''.join(traceback.format_exception(error.__cause__))}"
