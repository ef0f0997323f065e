"""`Reward`: an entry of `reward_funcs` with its options, and how its function is found and given its arguments."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import get_callable_name, is_async_callable

import gd2po_trl.rewards
from gd2po_trl.common import user_code
from gd2po_trl.common.messages import RewardError, UserError, suggest
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards.builtin.from_trl import EQUIVALENTS, TRL_NAMES, open_r1_advice, trl_reward, wrapped_if_trls
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.options import DeclaredRange, OnError, check_options, naming, parse_ranges
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.runner import CallOptions, Runner, parameters_of, takes_any_keyword
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.rewards.verl import VerlReward, text_parameter

_OUR_NAMES = tuple(name for name in gd2po_trl.rewards.__all__ if name.islower())
_BUILT_IN = _OUR_NAMES + TRL_NAMES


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
        is_async = is_async_callable(func.__wrapped__ if isinstance(func, Imported) else func)
        with naming(f"The reward {label!r}"):
            check_options(keys=keys, when=when, concurrency=concurrency, timeout=timeout, retries=retries)
            check_options(on_error=on_error)
            if isinstance(on_error, Mapping) and (not keys or set(on_error) != set(keys)):
                raise UserError(f"on_error must be one number, or map each of `keys` ({keys}), not {list(on_error)}.")
            ranges, clips = parse_ranges(range, keys), parse_ranges(clip, keys, "clip")
            if any(declared and clipped for declared, clipped in zip(ranges, clips, strict=True)):
                raise UserError("`clip` is its range too, so give only one of `range` and `clip`.")
            if isinstance(func, RewardModel) and (concurrency or timeout):
                raise UserError("a reward model runs in the trainer's own process, without concurrency or timeout.")
        if text_parameter(func):
            func = VerlReward(func, takes_all_scores=keys is not None, is_async=is_async)
        wanted = {str(key): [*x] if isinstance(x, list | tuple | set) else [x] for key, x in (when or {}).items()}
        runner = Runner(func, keys, CallOptions(wanted, concurrency, timeout, retries, on_error), is_async)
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
        self.failure_score = runner.failure_scores[index]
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
        results = self.runner.run(kwargs)
        results.log.send_to(kwargs)
        return results.scores[self.index]


class AsyncRewardColumn(RewardColumn):
    """A column that TRL recognizes as async."""

    async def __call__(self, **kwargs: Any) -> Any:
        results = await self.runner.run_async(kwargs)
        results.log.send_to(kwargs)
        return results.scores[self.index]


class Imported:
    """A reward that is given by name. It pickles as that name, since another process could not find a closure."""

    def __init__(self, source: str, args: dict[str, Any], folder: Path) -> None:
        self.__wrapped__ = _build(source, args, folder)
        self._given = (source, args, folder)
        self.origin = Origin(source, args)
        self.__name__ = get_callable_name(self.__wrapped__)

    def __call__(self, **kwargs: Any) -> Any:
        return self.__wrapped__(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, self._given


def _resolved(func: object, args: dict[str, Any]) -> RewardFunc:
    if isinstance(func, str):
        return Imported(func, args, Path.cwd())
    if isinstance(func, Reward | torch.nn.Module) or not callable(func):
        advice = "Give these options to it directly." if isinstance(func, Reward) else "For a model, take RewardModel."
        raise UserError(f"Reward takes a function or its name, not a {type(func).__name__}. {advice}")
    return _with_args(func, args, get_callable_name(func)) if args or isinstance(func, type) else func


def _build(source: str, args: dict[str, Any], folder: Path) -> RewardFunc:
    check_sources([source])
    if source in _OUR_NAMES:
        found = getattr(gd2po_trl.rewards, source)
    elif user_code.is_reference(source):
        found = user_code.find(source, folder, "reward")
    else:
        found, args = trl_reward(source, args)
    return wrapped_if_trls(_with_args(found, args, source))


def _with_args(found: Any, args: dict[str, Any], source: str) -> Any:
    """Bind `args` to a reward function. A class or a builder is called with them instead, to make the reward."""
    takes_any = takes_any_keyword(found)
    check_args(found, args, source, is_strict=source in _BUILT_IN or not takes_any)
    if source == "think_length_reward":
        found([], **args)  # refuses a bad target now, not at the first step
    takes_completions = takes_any or {"completions", "completion_ids"} & parameters_of(found).keys()
    if (takes_completions or text_parameter(partial(found, **args))) and not inspect.isclass(found):
        return partial(found, **args) if args else found
    try:
        inspect.signature(found).bind(**args)
    except TypeError as error:
        raise UserError(
            f"The reward {source!r} takes no `completions`, so it is taken to build a reward from its args: {error}. "
            "If it scores one completion, call the parameter for that text `solution_str`."
        ) from None
    try:
        built = found(**args)
    except Exception as error:
        raise RewardError(f"Building the reward {source!r} raised {type(error).__name__}: {error}") from error
    if not callable(built):
        raise UserError(f"The reward {source!r} takes no `completions`, and returns no function that does.")
    return built


def check_args(func: Any, args: dict[str, Any], source: str, is_strict: bool) -> None:
    """Refuse an argument that `func` does not name, which its **kwargs would swallow."""
    named = [name for name, each in parameters_of(func).items() if each.kind is not each.VAR_KEYWORD]
    known = [name for name in named if name not in ("completions", "completion_ids", "model")]
    for key in args:
        if key not in known and is_strict:
            raise UserError(f"The reward {source!r} has no argument {key!r}.{suggest(key, known)} It has {known}.")


def check_sources(sources: Iterable[str]) -> None:
    """Refuse reward names that are neither built in nor a path to a function, all of them in one message."""
    unknown = [
        f"Unknown reward {source!r}.{open_r1_advice(source) or suggest(source, _BUILT_IN)}"
        for source in sources
        if source not in (*_BUILT_IN, *EQUIVALENTS) and not user_code.is_reference(source)
    ]
    if unknown:
        raise UserError(
            f"{' '.join(unknown)} Give a built-in ({', '.join(_BUILT_IN)}), package.module.function, or "
            "file.py:function."
        )
