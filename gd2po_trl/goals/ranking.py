"""Ranks models by their goals: one score from the mean rewards on each evaluation set."""

import math
import statistics
from collections.abc import Sequence

from torch import Tensor

from gd2po_trl.goals.checks import Check, LoggedSet, logged_checks
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.standing import worst_of


def goal_score(controller: GoalController, reward_weights: Tensor, sets: Sequence[LoggedSet]) -> float:
    """Score a model so that higher is better.

    From 2 to 4, every bound is met on all sets and slices. From 0 to 2, that is undecided, but every mean is within.
    In both, the score rises with the maximized rewards. Otherwise it is minus the sum of the gaps, each in units of
    its reward's first spread, and of the shares of the bounded rewards' rows that failed calls have left unscored.
    """
    checks = [check for each in sets for check in logged_checks(controller.goals, each)]
    unseen = {name for name, goal in controller.goals.items() if goal.bounds} - {check.name for check in checks}
    words = [check.standing.word for check in checks] + ["undecided"] * len(unseen)
    shortfall = sum(check.unscored + _scaled_gaps(controller, check) for check in checks)
    is_met = bool(words) and worst_of(words) == "met"
    if not is_met and (shortfall or "missed" in words):
        return -shortfall
    total = weighted_total(controller, reward_weights, sets)
    return (3 if is_met else 1) + total / (1 + abs(total))


def weighted_total(controller: GoalController, reward_weights: Tensor, sets: Sequence[LoggedSet]) -> float:
    """The weighted sum of the maximized rewards, averaged over the sets, with every schedule at its last weight."""
    weights = dict(zip(controller.names, controller.maximized_weights(math.inf, reward_weights).tolist(), strict=True))
    return statistics.fmean(
        sum(weight * (each[name].mean or 0) for name, weight in weights.items() if name in each) for each in sets
    )


def _scaled_gaps(controller: GoalController, check: Check) -> float:
    """A check's gaps in its column's first spread. A slice that training has not met borrows that of another."""
    if check.limits.mean is None:
        return 0.0
    total = 0.0
    for bound in check.target.bounds:
        states = controller.bound_states
        others = (state for (label, _), state in states.items() if label.startswith(f"{check.name}/"))
        state = states.get((check.label, bound.key)) or next(others, None)
        total += max(bound.gap(check.limits.mean), 0) / ((state and state.scale) or 1.0)
    return total
