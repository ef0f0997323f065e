"""`Reward`: an entry of `reward_funcs`, in the words of a recipe."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import get_callable_name, is_async_callable

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards.builtin.from_trl import wrapped_if_trls
from gd2po_trl.rewards.guard import Raised
from gd2po_trl.rewards.importing import Imported, with_args
from gd2po_trl.rewards.models.reward_model import RewardModel
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.outputs import RewardLog
from gd2po_trl.rewards.ranges import DeclaredRange, parse_ranges
from gd2po_trl.rewards.runner import CallOptions, OnError, Results, Runner
from gd2po_trl.rewards.text import RewardFunc, Scores
from gd2po_trl.rewards.verl import VerlReward, text_parameter


class Reward:
    """A reward function with options for how it is called. It goes into `reward_funcs`, and may yield several rewards.

    Args:
        func: A function with TRL's signature or one of verl's, a `RewardModel`, or a name as in a recipe.
        name: What logs and goals call it. By default the function's name.
        args: Keywords for the function.
        keys: Makes a reward of each, from a function that returns dicts or tuples. They are named `key` or `name_key`.
        when: Columns and their values, as in `{"data_source": ["math"]}`. On other rows the reward is missing.
        concurrency: Calls the function for each rollout alone, so many at once: a plain one in worker processes.
        timeout: Seconds for a call, after which it is ended.
        retries: Further tries of a call that has failed.
        on_error: "raise", "missing", or the score of a failed call: a number, or a mapping with one for each of `keys`.
        range: The lowest and the highest score, as in `(0, 10)`, or a mapping with such a pair for some of `keys`. It
            is needed for a PASS, unless the function returns `bool`. A score outside it is an error.
        clip: In the same form as `range`, for scores without ends: clips them everywhere, and is their range.
    """

    def __init__(
        self,
        func: RewardFunc | str,
        name: str | None = None,
        *,
        args: Mapping[str, Any] | None = None,
        keys: Sequence[str] | None = None,
        when: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        retries: int = 0,
        on_error: OnError = "raise",
        range: DeclaredRange | None = None,
        clip: DeclaredRange | None = None,
    ) -> None:
        func = wrapped_if_trls(_resolved(func, dict(args or {})))
        label = name or get_callable_name(func)
        origin = Origin.of(func)
        try:
            options = CallOptions(_conditions(when), concurrency, timeout, retries, on_error)
            if keys is not None and not (
                isinstance(keys, list | tuple) and keys and all(isinstance(k, str) for k in keys)
            ):
                raise UserError(f"`keys` lists scores of a `func` by name, and is not {excerpt(keys)}.")
            options.failure_scores(keys)
            ranges, clips = parse_ranges(range, keys), parse_ranges(clip, keys, "clip")
            if any(map(all, zip(ranges, clips, strict=True))):
                raise UserError("`clip` is its range too, so give only one of `range` and `clip`.")
            if isinstance(func, RewardModel) and (concurrency or timeout):
                raise UserError("a reward model runs in the trainer's own process, without concurrency or timeout.")
        except UserError as error:
            raise UserError(f"The reward {label!r}: {error}") from None

        is_async = is_async_callable(func.__wrapped__ if isinstance(func, Imported) else func)
        if text_parameter(func):
            func = VerlReward(func, takes_all_scores=keys is not None, is_async=is_async)
        runner = Runner(func, keys, options, is_async)
        runner.clips = clips
        titles = [f"{name}_{key}" if name else key for key in keys] if keys else [label]
        column = AsyncRewardColumn if runner.is_async else RewardColumn
        self.columns = [column(runner, titles.index(title), title, origin) for title in dict.fromkeys(titles)]
        for each in self.columns:
            each.declared_range = ranges[each.index] or clips[each.index]
            if ends := clips[each.index]:  # so that a resumed run notices a change
                each.origin = replace(origin, args={**origin.args, "clip": list(ends)})

    @property
    def names(self) -> list[str]:
        """The names of the rewards that it yields, in the order in which `reward_weights` counts them."""
        return [column.__name__ for column in self.columns]


class RewardColumn:
    """One of the rewards that a `Reward` yields, as a trainer's `reward_funcs` holds it.

    The `Scorer` calls the `runner` once for all of its columns. Anyone else may call a column like a TRL reward.
    """

    declared_range: Range | None = None

    def __init__(self, runner: Runner, index: int, name: str, origin: Origin) -> None:
        self.runner = runner
        self.index = index  # among the runner's keys
        self.origin = origin
        self.__name__ = name
        self.__wrapped__ = runner.func

    @classmethod
    def of(cls, func: RewardFunc) -> "RewardColumn":
        """`func` if it is a column already, and otherwise the column of a bare function, which has no options."""
        if isinstance(func, RewardColumn):
            return func
        return cls(Runner(func, None, CallOptions(), is_async_callable(func)), 0, "", Origin.of(func))

    def __call__(self, **kwargs: Any) -> Any:
        with _raising_the_original():
            return self._own_scores(self.runner.run(_without_hooks(kwargs)), kwargs)

    def _own_scores(self, results: Results, kwargs: dict[str, Any]) -> Scores:
        results.log.send_to(RewardLog().hooks | kwargs)
        return results.scores[self.index]


class AsyncRewardColumn(RewardColumn):
    """A column that TRL recognizes as async."""

    async def __call__(self, **kwargs: Any) -> Any:
        with _raising_the_original():
            return self._own_scores(await self.runner.run_async(_without_hooks(kwargs)), kwargs)


@contextmanager
def _raising_the_original() -> Iterator[None]:
    """Give whoever calls a column directly the reward's own exception, where this process has it."""
    try:
        yield
    except Raised as error:
        if isinstance(original := error.__cause__, Exception):
            raise original from original.__cause__
        raise


def _without_hooks(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in RewardLog().hooks}


def _resolved(func: object, args: dict[str, Any]) -> RewardFunc:
    if isinstance(func, str):
        return Imported(func, args, Path.cwd())
    if isinstance(func, Reward | torch.nn.Module) or not callable(func):
        advice = "Give these options to it directly." if isinstance(func, Reward) else "For a model, take RewardModel."
        raise UserError(f"Reward takes a function or its name, not a {type(func).__name__}. {advice}")
    return with_args(func, args, get_callable_name(func)) if args or isinstance(func, type) else func


def _conditions(when: object) -> dict[str, list[Any]]:
    if not isinstance(when, Mapping | None):
        raise UserError(f"when must map columns to values, as in {{data_source: [math]}}; not {excerpt(when)}.")
    return {
        str(name): list(values) if isinstance(values, list | tuple | set) else [values]
        for name, values in (when or {}).items()
    }
