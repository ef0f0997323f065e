"""The rewards of the async trainer, which are called in its rollout process and so must pickle."""

import pickle
from pathlib import Path
from typing import Any

import torch
from trl.trainer.async_grpo_trainer import RolloutGroup
from trl.trainer.utils import get_callable_name

from gd2po_trl.common import user_code
from gd2po_trl.common.messages import UserError, first_line
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.rewards.checks import checked_weights, collect_rewards
from gd2po_trl.rewards.environments import EnvironmentKind, FinishedEpisode, environment_rewards
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.text import RewardFunc, Rollouts

# Columns that the rollout loop adds for the rewards.
EPISODE = "finished_episode"
ROLLOUT_REWARD = "own_rollout_reward"


def rollouts_of(groups: list[RolloutGroup], funcs: list[RewardFunc]) -> Rollouts:
    """The rollouts of `groups`, with the columns that `funcs` read."""
    with_episodes = any(map(_reads_episodes, funcs))
    rows = []
    for group in groups:
        for index, prompt in enumerate(group.prompts):
            row = {name: values[index] for name, values in group.reward_kwargs.items()} | {"prompt": prompt}
            if with_episodes:
                episode = (group.env_rewards and group.env_rewards[index]) or (None, None)
                row |= {EPISODE: FinishedEpisode(*episode), ROLLOUT_REWARD: group.rollout_rewards[index]}
            rows.append(row)
    completions = [completion for group in groups for completion in group.completions]
    return Rollouts.of_rows(rows, completions, [ids for group in groups for ids in group.completions_ids])


def rewards_for_the_loop(
    given: object, args: AsyncGD2POConfig, environment_factory: Any, dataset: Data | None, has_own_rollouts: bool
) -> list[RewardFunc]:
    """Collect the loop's rewards: the `given` ones, then the environments', then that of a subclass's rollouts."""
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


def _rollout_reward(**columns: Any) -> list[Any]:
    """What a subclass's own `generate_one` has put in `Rollout.reward`."""
    return columns[ROLLOUT_REWARD]


def _reads_episodes(func: RewardFunc) -> bool:
    """Whether a reward needs the column `EPISODE` or `ROLLOUT_REWARD`. If none does, the loop leaves both out."""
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
