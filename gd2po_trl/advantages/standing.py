"""How mean rewards stand against the goals: each gap, the share of bounds met, and one score to rank models by."""

import math
import statistics
from collections.abc import Mapping, Sequence

from torch import Tensor

from gd2po_trl.advantages.controller import GoalController
from gd2po_trl.advantages.goals import Goal

Means = Mapping[str, float]  # by reward, without those that are missing throughout


def goal_metrics(goals: Mapping[str, Goal], means: Means) -> dict[str, float]:
    gaps = {name: goal.gap(means[name]) for name, goal in goals.items() if goal.bounds and name in means}
    metrics = {f"gd2po/goal_gap/{name}": gap for name, gap in gaps.items()}
    return metrics | {"gd2po/goals_met": statistics.fmean(gap <= 0 for gap in gaps.values())} if gaps else {}


def goal_score(controller: GoalController, reward_weights: Tensor, sets: Sequence[Means]) -> float:
    """Higher is better: from 0 to 2 where every set meets every bound, rising with the maximized rewards.

    Otherwise it is minus the sum of the gaps, each in units of its reward's first spread.
    """
    shortfall = 0.0
    for name, goal in controller.goals.items():
        for bound in goal.bounds:
            multiplier = controller.multipliers.get((name, bound.key))
            gaps = (max(bound.gap(means[name]), 0) for means in sets if name in means)
            shortfall += sum(gaps) / ((multiplier and multiplier.scale) or 1.0)
    if shortfall:
        return -shortfall
    total = weighted_total(controller, reward_weights, sets)
    return 1 + total / (1 + abs(total))


def weighted_total(controller: GoalController, reward_weights: Tensor, sets: Sequence[Means]) -> float:
    """Of the maximized rewards, averaged over the sets. Each schedule is at its end, so that steps compare."""
    weights = dict(zip(controller.names, controller.maximized_weights(math.inf, reward_weights).tolist(), strict=True))
    return statistics.fmean(sum(weights[name] * mean for name, mean in means.items()) for means in sets)
