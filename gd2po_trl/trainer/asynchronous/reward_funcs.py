"""The rewards as the rollout process takes them: pickled, and with those of an episode as functions like the rest."""

import inspect
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import get_callable_name

from gd2po_trl import user_code
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.messages import UserError, first_line
from gd2po_trl.rewards.given import check_rewards, check_weights_and_goals
from gd2po_trl.rewards.model import RewardModel
from gd2po_trl.rewards.reward_set import distinct_names
from gd2po_trl.rewards.types import RewardFunc

EPISODE = "episode_rewards"  # a column: the kind of the rollout's environment, its reward, and `Rollout.reward`


class FromEpisode:
    """An environment's `get_reward`, or one of its `reward_names`. Without kinds, `Rollout.reward`."""

    def __init__(self, name: str, kinds: list[type]) -> None:
        self.__name__, self._kinds = name, kinds

    def __call__(self, episode_rewards: list[tuple[type | None, Any, Any]], **_: Any) -> list[Any]:
        if not self._kinds:
            return [of_rollout for *_, of_rollout in episode_rewards]
        return [self._pick(kind, value) if kind in self._kinds else None for kind, value, _ in episode_rewards]

    def _pick(self, kind: Any, value: Any) -> Any:
        if not (names := getattr(kind, "reward_names", None)) or not isinstance(value, Mapping):
            return value
        if unknown := [key for key in value if key not in names]:
            raise UserError(f"{kind.__name__} returned {unknown[0]!r} too. Name all in its attribute reward_names.")
        return value.get(self.__name__)


class Rewards(list[RewardFunc]):
    """Pickles with the user's files, and as bytes: torch would put a reward model's weights in shared memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (user_code.imported_files(), pickle.dumps(list(self)))


def _unpickle(files: dict[str, Path], funcs: bytes) -> Rewards:
    user_code.import_files(files)
    return Rewards(pickle.loads(funcs))


def collect_rewards(given: object, args: AsyncGD2POConfig, environment_factory: Any, has_own_rollouts: bool) -> Rewards:
    factories = environment_factory.values() if isinstance(environment_factory, dict) else [environment_factory]
    kinds = [factory if inspect.isclass(factory) else type(factory()) for factory in factories if factory]
    by_name: dict[str, list[type]] = {}
    for kind in (kind for kind in kinds if hasattr(kind, "get_reward")):
        for name in getattr(kind, "reward_names", None) or [kind.__name__]:
            by_name.setdefault(name, []).append(kind)
    if has_own_rollouts:
        by_name["rollout"] = []
    of_episode = [FromEpisode(name, kinds) for name, kinds in by_name.items()]
    funcs = [_for_the_rollout_process(func) for func in check_rewards(given, args, has_environment=bool(of_episode))]
    weights = args.reward_weights
    if weights is not None and len(weights) == len(funcs):
        weights = [*weights, *[1.0] * len(of_episode)]
    check_weights_and_goals(distinct_names([*map(get_callable_name, [*funcs, *of_episode])]), weights, args)
    return Rewards([*funcs, *of_episode])


def _for_the_rollout_process(func: Any) -> RewardFunc:
    if isinstance(func, torch.nn.Module):
        raise UserError("A bare model cannot work as a reward of the async trainer. Give its name, or a RewardModel.")
    func = RewardModel(func, input_format="trl") if isinstance(func, str) else func
    try:
        pickle.dumps(func)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"Reward {get_callable_name(func)!r} cannot be sent to the async trainer's rollout process: "
            f"{first_line(error)}. Use a function or a class at the top level of a file, not a lambda or a closure."
        ) from None
    return func
