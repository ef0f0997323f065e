"""Scores made-up rollouts without a trainer."""

import math

from gd2po_trl.rewards.given import check_rewards
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.rewards.types import Rollout
from tests.support import runs


def reward_set(*entries):
    return RewardSet(check_rewards(list(entries), runs.config(), has_environment=False))


def score(rewards, completions, **columns):
    """By reward, with None for a missing one. `rewards` is a set, or one entry."""
    rewards = rewards if isinstance(rewards, RewardSet) else reward_set(rewards)
    rows = [
        {"prompt": "p", **{name: values[row] for name, values in columns.items()}} for row in range(len(completions))
    ]
    matrix = rewards.score([Rollout(row, text, [1]) for row, text in zip(rows, completions, strict=True)], "step 1")
    lists = [[None if math.isnan(value) else round(value, 5) for value in column] for column in matrix.T.tolist()]
    return dict(zip(rewards.names, lists, strict=True))
