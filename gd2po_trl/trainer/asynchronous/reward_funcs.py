"""The rewards as the rollout process takes them: pickled, and with those of an episode as functions like the rest."""

import pickle
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import get_callable_name

from gd2po_trl import user_code
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.splits import Data
from gd2po_trl.messages import UserError, first_line
from gd2po_trl.rewards.collecting import checked_weights, collect_rewards
from gd2po_trl.rewards.environments import EnvironmentKind, environment_rewards
from gd2po_trl.rewards.model import RewardModel
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.types import RewardFunc

# Columns that the rollout loop adds for the rewards.
EPISODE = "finished_episode"
ROLLOUT_REWARD = "own_rollout_reward"


def _rollout_reward(**columns: Any) -> list[Any]:
    """What a subclass's own `generate_one` has put in `Rollout.reward`."""
    return columns[ROLLOUT_REWARD]


def reads_episodes(func: RewardFunc) -> bool:
    """Whether a reward needs those two columns, without which the loop leaves them out."""
    called = getattr(func, "__wrapped__", None)
    return called is _rollout_reward or getattr(called, "finished_column", None) == EPISODE


class Rewards(list[RewardFunc]):
    """A list of rewards that pickles with the user's files, and as bytes.

    Otherwise torch would put a reward model's weights in shared memory.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (user_code.imported_files(), pickle.dumps(list(self)))


def _unpickle(files: dict[str, Path], funcs: bytes) -> Rewards:
    user_code.import_files(files)
    return Rewards(pickle.loads(funcs))


def rewards_for_the_loop(
    given: object, args: AsyncGD2POConfig, environment_factory: Any, dataset: Data | None, has_own_rollouts: bool
) -> Rewards:
    """The `given` rewards, then those of the environments, then that of a subclass's own rollouts."""
    factories = environment_factory if isinstance(environment_factory, dict) else {None: environment_factory}
    kinds = [EnvironmentKind.of_factory(name, factory) for name, factory in factories.items() if factory]
    has_more = has_own_rollouts or any(hasattr(kind.cls, "get_reward") for kind in kinds)
    funcs = [_for_the_rollout_process(func) for func in collect_rewards(given, args, has_environment=has_more)]
    own = Reward(_rollout_reward, "rollout").columns if has_own_rollouts else []
    names = [*map(get_callable_name, [*funcs, *own])]
    of_episode = [*environment_rewards(kinds, names, args, dataset or (), finished_column=EPISODE), *own]
    for column in of_episode:
        column.origin = Origin(column.__name__)  # as checkpoints of this trainer record it
    checked_weights(funcs, args, of_episode)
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
