"""Turns whatever goes wrong in a reward into one error that names it, on every process at once."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import is_async_callable, redact_secrets

from gd2po_trl.messages import RewardError, UserError, excerpt
from gd2po_trl.rewards.text import content_text


@dataclass
class RewardGuard:
    """Guards one batch. A failure is held back until the gather is over, or the other processes would wait forever."""

    names: Sequence[str]
    prompts: Sequence[Any]
    when: str
    first_rollout: int = 0  # the place of this process's first rollout in the whole batch
    _failures: list[Exception] = field(default_factory=list)

    def wrap(self, funcs: Sequence[Any]) -> list[Any]:
        return [
            func if isinstance(func, torch.nn.Module) else self._guarded(func, name)
            for func, name in zip(funcs, self.names, strict=True)
        ]

    def raise_on_every_process(self, rewards: Tensor) -> None:
        """`rewards` is the (N, M) matrix of all processes."""
        own = rewards[self.first_rollout : self.first_rollout + len(self.prompts)]
        for row, column in own.isinf().nonzero()[:1].tolist():
            self._failures.append(self._bad_value(self.names[column], "an infinite value (in float32)", row))
        reports = gather_object([(type(error), _with_traceback(error)) for error in self._failures[:1]])
        if self._failures:
            raise self._failures[0]
        for kind, message in reports:
            raise kind(message)

    def _guarded(self, func: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(**kwargs: Any) -> list[float | None]:
            try:
                return self._checked(func(**kwargs), name)
            except Exception as error:
                return self._hold_back(error, name)

        async def call_async(**kwargs: Any) -> list[float | None]:
            try:
                return self._checked(await func(**kwargs), name)
            except Exception as error:
                return self._hold_back(error, name)

        return call_async if is_async_callable(func) else call

    def _checked(self, output: Any, name: str) -> list[float | None]:
        is_list = isinstance(output, Iterable) and not isinstance(output, str | bytes | Mapping | set)
        values = list(output) if is_list and getattr(output, "ndim", 1) != 0 else None
        if values is None or len(values) != len(self.prompts):
            returned = excerpt(output) if values is None else f"{len(values)} values"
            raise _BadOutput(
                f"Reward {name!r} returned {returned} at {self.when}. It must return a list of {len(self.prompts)}: "
                "one number or None for each completion."
            )
        numbers: list[float | None] = []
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

    def _hold_back(self, error: Exception, name: str) -> list[float | None]:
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


class _BadOutput(UserError):
    """Already names the reward and the step."""


def _with_traceback(error: Exception) -> str:
    if not isinstance(error, RewardError):
        return str(error)
    return f"{error}\nOn the process where it failed:\n{''.join(traceback.format_exception(error.__cause__))}"
