"""Lets an environment's `get_reward` return several named values, and gives its rewards weights."""

import asyncio
import dis
import inspect
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from trl import GRPOTrainer

from gd2po_trl.goals.language import parse_goals
from gd2po_trl.messages import RewardError, UserError
from gd2po_trl.rewards.given import check_weights_and_goals
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.reward_set import distinct_names


def add_environment_rewards(trainer: GRPOTrainer, count: int) -> None:
    """TRL has put one reward of weight 1 for each kind of environment after the first `count`."""
    args, pools = trainer.args, trainer._environment_pool
    kinds = {type(pool[0]): (name, pool[0]) for name, pool in pools.items() if hasattr(pool[0], "get_reward")}
    expects_more = bool(parse_goals(args.reward_goals).keys() - {*trainer.reward_func_names}) or len(
        args.reward_weights or ()
    ) > len(trainer.reward_funcs)
    keys = {kind: _reward_names(trainer, name, instance, expects_more) for kind, (name, instance) in kinds.items()}
    columns = list(zip(trainer.reward_func_names, trainer.reward_funcs, strict=True))
    kept = columns[:count] + [column for column, kind in zip(columns[count:], kinds, strict=True) if not keys[kind]]
    if named := {kind: names for kind, names in keys.items() if names}:
        scores = (_AsyncScores if any(inspect.iscoroutinefunction(kind.get_reward) for kind in named) else _Scores)(
            named
        )
        kept += [(column.__name__, column) for column in Reward(scores, keys=scores.keys).columns]
    trainer.reward_func_names, trainer.reward_funcs = (list(part) for part in zip(*kept, strict=True))
    trainer.reward_processing_classes = [*trainer.reward_processing_classes[:count], *[None] * (len(kept) - count)]
    weights = args.reward_weights
    if weights is None or len(weights) == count:
        weights = [*(weights or [1.0] * count), *[1.0] * (len(kept) - count)]
    check_weights_and_goals(distinct_names(trainer.reward_func_names), weights, args)
    trainer.reward_weights = torch.tensor(weights, dtype=torch.float32)


def _reward_names(trainer: GRPOTrainer, name: str | None, environment: Any, expects_more: bool) -> list[str]:
    """Empty for a single number. Only where there is a sign of several is an episode begun to find their names."""
    if declared := getattr(environment, "reward_names", None):
        return list(declared)
    returned = inspect.signature(environment.get_reward).return_annotation
    if typing.is_typeddict(returned):
        return list(returned.__annotations__)
    steps = list(dis.get_instructions(inspect.unwrap(environment.get_reward)))
    builds_a_dict = any(step.opname.endswith("_MAP") or step.argval == "dict" for step in steps)
    if not (expects_more or builds_a_dict or any(word in str(returned) for word in ("dict", "Dict", "Mapping"))):
        return []
    row: dict[str, Any] = next(
        (row for row in trainer.train_dataset if name is None or row.get("environment") == name), {}
    )
    try:
        environment.reset(**{key: value for key, value in row.items() if name is None or key != "environment"})
        result = environment.get_reward()
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, trainer.async_loop).result()
    except Exception as error:
        if not expects_more:  # it may well be a single number, which needs a finished episode
            return []
        raise RewardError(
            f"{type(environment).__name__} raised {type(error).__name__} when asked for its rewards after a reset: "
            f"{error}. Name them in its attribute reward_names."
        ) from error
    return [str(key) for key in result] if isinstance(result, Mapping) else []


class _Scores:
    """Kinds of environment that use the same name share that reward."""

    def __init__(self, names: Mapping[type, Sequence[str]]) -> None:
        self._names, self.keys = names, list(dict.fromkeys(key for keys in names.values() for key in keys))
        self.__name__ = " and ".join(kind.__name__ for kind in names)

    def __call__(self, environments: list[Any], **_: Any) -> Any:
        return [self._complete(each, each.get_reward()) if type(each) in self._names else None for each in environments]

    def _complete(self, environment: Any, scores: Any) -> Any:
        if not isinstance(scores, Mapping):
            return scores
        if unknown := [key for key in scores if key not in self._names[type(environment)]]:
            raise UserError(
                f"{type(environment).__name__} returned {unknown[0]!r} too. Name all in its attribute reward_names."
            )
        return {key: scores.get(key) for key in self.keys}


class _AsyncScores(_Scores):
    async def __call__(self, environments: list[Any], **_: Any) -> Any:
        async def score(environment: Any) -> Any:
            result = environment.get_reward() if type(environment) in self._names else None
            return self._complete(environment, await result if inspect.isawaitable(result) else result)

        return await asyncio.gather(*map(score, environments))
