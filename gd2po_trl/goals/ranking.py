"""Ranks models by their goals: one score from the mean rewards on each evaluation set."""

import math
import statistics
from collections.abc import Mapping, Sequence

from torch import Tensor

from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.standing import Measured, standing, worst_of

SetResult = Mapping[str, Measured]  # by reward, on one evaluation set


def goal_score(controller: GoalController, reward_weights: Tensor, sets: Sequence[SetResult]) -> float:
    """Score a model so that higher is better.

    From 2 to 4, every bound is met on every set. From 0 to 2, that is undecided, but every mean is within its bound.
    In both, the score rises with the maximized rewards. Otherwise it is minus the sum of the gaps, each in units of
    its reward's first spread, and of the shares of the bounded rewards' rows that failed calls have left unscored.
    """
    shortfall = 0.0
    words = []
    for name, goal in ((name, goal) for name, goal in controller.goals.items() if goal.bounds):
        measured = [each[name] for each in sets if name in each]
        words += [standing(goal, each.limits_for(goal)).word for each in measured] or ["undecided"]
        shortfall += sum(each.unscored for each in measured)
        for bound in goal.bounds:
            state = controller.bound_states.get((name, bound.key))
            gaps = (max(bound.gap(each.mean), 0) for each in measured if each.mean is not None)
            shortfall += sum(gaps) / ((state and state.scale) or 1.0)
    is_met = bool(words) and worst_of(words) == "met"
    if not is_met and (shortfall or "missed" in words):
        return -shortfall
    total = weighted_total(controller, reward_weights, sets)
    return (3 if is_met else 1) + total / (1 + abs(total))


def weighted_total(controller: GoalController, reward_weights: Tensor, sets: Sequence[SetResult]) -> float:
    """The weighted sum of the maximized rewards, averaged over the sets, with every schedule at its last weight."""
    weights = dict(zip(controller.names, controller.maximized_weights(math.inf, reward_weights).tolist(), strict=True))
    return statistics.fmean(sum(weights[name] * (mean or 0) for name, (mean, *_) in each.items()) for each in sets)
