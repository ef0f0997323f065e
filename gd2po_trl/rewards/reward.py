"""`Reward`: an entry of `reward_funcs`, in the words of a recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import get_callable_name, is_async_callable

from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.adapters import Named, OnceABatch, Origin, ScoreByKey, named
from gd2po_trl.rewards.finding import Imported, with_args
from gd2po_trl.rewards.model import RewardModel
from gd2po_trl.rewards.runner import CallOptions, Runner
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.rewards.verl import VerlReward, text_parameter


class Reward:
    """Goes into `reward_funcs` as it is, also where it yields several rewards.

    Args:
        func: A function with TRL's signature or one of verl's, a `RewardModel`, or a name as in a recipe.
        name: What logs and goals call it. By default the function's name.
        args: Keywords for the function.
        keys: Makes a reward of each, from a function that returns dicts or tuples. They are named `key` or `name_key`.
        when: Columns and their values, as in `{"data_source": ["math"]}`. On other rows the reward is missing.
        concurrency: Calls the function for each rollout alone, so many at once: a plain one in worker processes.
        timeout: Seconds for a call, after which it is ended.
        retries: Further tries of a call that has failed.
        on_error: "raise", or "missing" to score a failed call as missing.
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
        on_error: str = "raise",
    ) -> None:
        func = _resolved(func, dict(args or {}))
        label, origin = name or get_callable_name(func), Origin.of(func)
        try:
            options = CallOptions(_conditions(when), concurrency, timeout, retries, on_error)
            if keys is not None and not (
                isinstance(keys, list | tuple) and keys and all(isinstance(k, str) for k in keys)
            ):
                raise UserError(f"`keys` lists scores of a `func` by name, and is not {excerpt(keys)}.")
            if isinstance(func, RewardModel) and (concurrency or timeout):
                raise UserError("a reward model runs in the trainer's own process, without concurrency or timeout.")
        except UserError as error:
            raise UserError(f"The reward {label!r}: {error}") from None

        is_async = is_async_callable(func.__wrapped__ if isinstance(func, Imported) else func)
        if text_parameter(func):
            func = VerlReward(func, takes_all_scores=keys is not None, is_async=is_async)
        if options != CallOptions():
            func = Runner(func, keys, options, is_async)
            is_async = func.is_async
        shared = OnceABatch(func)
        funcs = (
            {f"{name}_{key}" if name else key: ScoreByKey(shared, key, keys) for key in keys} if keys else {label: func}
        )
        self.columns: list[Named] = [named(each, title, origin, is_async) for title, each in funcs.items()]

    @property
    def names(self) -> list[str]:
        """Of the rewards that it yields, in the order in which `reward_weights` counts them."""
        return [column.__name__ for column in self.columns]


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
