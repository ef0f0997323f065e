"""Scores made-up rollouts without a trainer."""

import math

from transformers import TrainerState

from gd2po_trl.rewards.checks import collect_rewards
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import Rollouts
from tests.support import runs


def scorer(*entries):
    return Scorer(collect_rewards(list(entries), runs.config(), has_environment=False))


def score(rewards, completions, **columns):
    """By reward, with None for a missing one. `rewards` is a scorer, or one entry."""
    rewards = rewards if isinstance(rewards, Scorer) else scorer(rewards)
    rows = [
        {"prompt": "p", **{name: values[row] for name, values in columns.items()}} for row in range(len(completions))
    ]
    try:
        matrix = rewards.score(Rollouts.of_rows(rows, completions, [[1]] * len(rows)), "step 1", TrainerState()).rewards
    finally:
        rewards.end_workers()
    lists = [[None if math.isnan(value) else round(value, 5) for value in column] for column in matrix.T.tolist()]
    return dict(zip(rewards.names, lists, strict=True))
