"""What makes one candidate better than another: the goals, or else which way each reward is good."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from gd2po_trl.comparison.candidate import Candidate, Column
from gd2po_trl.comparison.shared_measures import join_words
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names

Means = Mapping[Column, float]


@dataclass
class Preferences:
    """The bounds that a run must meet, and the weights by which those that do are ranked."""

    bounds: dict[str, Goal]  # by the goal's name
    weights: dict[str, float]  # of the maximized rewards; negative for a cost, and 0 for one that is only logged
    tolerance: float
    can_rank: bool  # without goals, the weights give only directions
    notes: list[str]

    def goal(self, name: str) -> Goal:
        """A goal's bounds, loosened by the tolerance."""
        return self.bounds[name].loosened(self.tolerance)

    def total(self, means: Means) -> float:
        """The weighted sum of the maximized rewards, each averaged over the sets."""
        by_reward = {name: [mean for each, mean in means.items() if each.reward == name] for name in self.weights}
        return sum(weight * fmean(by_reward[name]) for name, weight in self.weights.items())

    def merit(self, reward: str, mean: float) -> float:
        """A reward's mean, turned so that higher is better. Within a band, all values are equally good."""
        if reward in self.weights:
            return math.copysign(1, self.weights[reward]) * mean if self.weights[reward] else 0.0
        if (goal := self.bounds.get(reward)) and len(goal.bounds) == 2:
            return -max(goal.gap(mean), 0)
        return _direction(self.bounds, reward) * mean

    def dominates(self, means: Means, others: Means) -> bool:
        """Pareto dominance: whether `means` are no worse than `others` on any column, and better on one."""
        gains = [self.merit(each.reward, means[each]) - self.merit(each.reward, others[each]) for each in means]
        return min(gains) >= 0 and max(gains) > 0


def preferences(
    candidates: Sequence[Candidate], rewards: Sequence[str], given: dict[str, Goal] | None, tolerance: float
) -> Preferences:
    """Work out the bounds and weights to choose by, from the `given` goals or else from the candidates' own."""
    notes = []
    stating = [candidate for candidate in candidates if candidate.goals]
    goals = given or {}
    if given is not None:
        check_reward_names(given, rewards)
    elif any(_levels(candidate.goals) != _levels(stating[0].goals) for candidate in stating):
        notes.append("The runs have different bounds, so none of those is applied.")
    elif stating:
        goals = stating[0].goals
    if unshared := list(
        dict.fromkeys(goals[name].reward for name in _levels(goals) if goals[name].reward not in rewards)
    ):
        notes.append(f"The bound on {join_words(unshared)} is not applied, since not all were measured on it.")
    bounds = {name: goal for reward in rewards for name, goal in goals.items() if goal.bounds and goal.reward == reward}
    weights = {}
    for name in (name for name in rewards if goals.get(name, Goal()).is_maximized):
        stated = _weight_in(given[name]) if given and name in given else None
        of_runs = [weight for each in stating or candidates if (weight := _weight_of(each, name)) is not None]
        used = set(of_runs) - {0}
        if stated is None and min(used, default=0) < 0 < max(used, default=0):
            notes.append(f"{name} is a cost in some runs and a reward in others. Here more of it counts as better.")
        agreed = used.pop() if len(used) == 1 else math.copysign(1, max(used)) if used else 0.0 if of_runs else 1.0
        weights[name] = agreed if stated is None else stated
    return Preferences(bounds, weights, tolerance, bool(goals), notes)


def _levels(goals: Mapping[str, Goal]) -> dict[str, object]:
    return {name: (goal.at(math.inf).bounds, goal.share) for name, goal in goals.items() if goal.bounds}


def _direction(goals: Mapping[str, Goal], reward: str) -> int:
    """+1 where a reward has only floors, −1 where it has only ceilings, and otherwise 0."""
    return sum({bound.direction for goal in goals.values() if goal.reward == reward for bound in goal.bounds})


def _weight_in(goal: Goal) -> float | None:
    """The weight that a goal states, which for a schedule is its last."""
    return list(goal.schedule.values())[-1] if goal.schedule else goal.weight


def _weight_of(candidate: Candidate, reward: str) -> float | None:
    goal = candidate.goals.get(reward, Goal())
    if not goal.is_maximized:
        return _direction(candidate.goals, reward)
    return candidate.weights.get(reward) if (weight := _weight_in(goal)) is None else weight
