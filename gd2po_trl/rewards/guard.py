"""Turns whatever goes wrong in a reward into one error that names it, on every process at once."""

import asyncio
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import redact_secrets

from gd2po_trl.messages import RewardError, UserError, excerpt
from gd2po_trl.rewards.adapters import is_list
from gd2po_trl.rewards.exits import task_without_exit
from gd2po_trl.rewards.runner import GivenUp
from gd2po_trl.rewards.text import content_text
from gd2po_trl.rewards.types import Prompt, Scores


class BatchGuard:
    """A failure is held back until the rewards are gathered, or the other processes would wait forever."""

    def __init__(self, opening: str) -> None:
        self.opening = opening
        self.prompts: Sequence[Prompt] = ()  # none between batches
        self.when = ""
        self.first_rollout = 0  # the place of this process's first rollout in the whole batch
        self._failures: list[Exception] = []
        self._waiting: Sequence[Any] = ()  # the async rewards, until the batch's first call
        self._loop: asyncio.AbstractEventLoop | None = None
        self._started: dict[int, tuple[object, Future[Scores]]] = {}

    @contextmanager
    def overlapping(self, async_rewards: Sequence[Any], loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
        self._waiting, self._loop = async_rewards if loop else (), loop
        if loop and loop.get_task_factory() is None:
            loop.set_task_factory(task_without_exit)
        try:
            yield
        finally:
            for _, future in self._started.values():
                future.cancel()
            self._waiting, self._loop, self._started = (), None, {}

    def start_async_rewards(self, kwargs: dict[str, Any]) -> None:
        """TRL would start them only after the plain ones have ended. All get the same keywords."""
        waiting, self._waiting = self._waiting, ()
        for func in waiting:
            assert self._loop is not None
            future = asyncio.run_coroutine_threadsafe(func.run(**kwargs), self._loop)
            self._started[id(func)] = (kwargs.get("completions"), future)

    def take_started(self, func: object, kwargs: dict[str, Any]) -> Future[Scores] | None:
        completions, future = self._started.get(id(func), (None, None))
        return future if completions is kwargs.get("completions") else None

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
        reports = gather_object([(type(error), with_traceback(error)) for error in self._failures[:1]])
        if self._failures:
            raise self._failures[0]
        for kind, message in reports:
            raise kind(message)

    def checked(self, output: Any, name: str) -> Scores:
        values = list(output) if is_list(output) else None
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
                advice = " (several need `keys`, or an environment's reward_names)" * isinstance(value, Mapping)
                raise self._bad_value(name, excerpt(value), row, advice) from None
        return numbers

    def _bad_value(self, name: str, value: str, row: int, advice: str = "") -> UserError:
        prompt = self.prompts[row]
        text = prompt if isinstance(prompt, str) else content_text(prompt[-1].get("content"))
        return _BadOutput(
            f"Reward {name!r} returned {value} at {self.when}, for row {self.first_rollout + row} of the batch "
            f"(prompt {excerpt(redact_secrets(text))}). A reward is a finite number, or None where it does not apply"
            f"{advice}."
        )

    def hold_back(self, error: Exception, name: str) -> Scores:
        failure: Exception
        if isinstance(error, _BadOutput):
            failure = error
        elif isinstance(error, UserError | GivenUp):
            failure = UserError(f"Reward {name!r} failed at {self.when}: {error}")
        else:
            where = ", ".join([self.when, *getattr(error, "__notes__", [])])
            failure = RewardError(f"Reward {name!r} raised {type(error).__name__} at {where}: {error}")
            failure.__cause__ = error
        self._failures.append(failure)
        return [0.0] * len(self.prompts)


class _BadOutput(UserError):
    """Already names the reward and the step."""


def with_traceback(error: Exception) -> str:
    if not isinstance(error, RewardError):
        return str(error)
    return f"{error}\nOn the process where it failed:\n{''.join(traceback.format_exception(error.__cause__))}"
