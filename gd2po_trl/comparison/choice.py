"""A whole comparison: what makes one run better, how its bounds stand, the Pareto front, and the best."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from gd2po_trl.comparison.arms import Arm, differing_settings, group_into_arms
from gd2po_trl.comparison.candidates import Candidate, Column
from gd2po_trl.comparison.shared_measures import columns_of, share_measures, without_failed_runs
from gd2po_trl.evaluation.verdict import with_unjudged_bounds
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names
from gd2po_trl.reporting.text_tables import join_words


class Comparison:
    """Runs grouped into arms and ranked by the goals. The tables, charts and findings all read from it.

    The goals are the `given` ones, or else the runs' own. `tolerance` is the share by which each level is loosened.
    """

    def __init__(self, candidates: Sequence[Candidate], given: dict[str, Goal] | None, tolerance: float) -> None:
        self.notes: list[str] = []  # for the reader: what was left out, and what had to be assumed
        self.runs = without_failed_runs(candidates, given, self.notes)
        self.prompts = share_measures(self.runs, self.notes)
        self.is_held_out = bool(self.prompts)
        self.columns = list(self.runs[0].compared)
        self.rewards = list(dict.fromkeys(column.reward for column in self.columns))
        self.sets = list(dict.fromkeys(column.set for column in self.columns))

        goals = self._goals(given)
        order = [*self.rewards, *(goal.reward for goal in goals.values())]
        bounds = [(name, goal) for name, goal in goals.items() if goal.bounds]
        self.bounds = dict(sorted(bounds, key=lambda item: order.index(item[1].reward)))
        maximized = [name for name in self.rewards if goals.get(name, Goal()).is_maximized]
        self.weights = {name: self._weight(name, given) for name in maximized}
        self.has_goals = bool(goals)  # without them, the weights give only directions
        self.tolerance = tolerance
        loosened = {name: goal.loosened(tolerance) for name, goal in self.bounds.items()}
        for run in self.runs:  # on all of its own sets and prompts, so that no miss is lost with what the others lack
            sets = run.own_sets
            results = [result for name, each in sets.items() for result in each.judge(loosened, name, len(sets))]
            run.results = with_unjudged_bounds(loosened, results, sets)

        self.arms = group_into_arms(self.runs)
        self.settings = differing_settings(self.arms)
        first, *others = self.arms
        self.differences = {arm: {column: arm.difference(first, column) for column in self.columns} for arm in others}
        singles = [Arm([run]) for run in self.runs]
        self.pareto = [single.runs[0] for single in self._front(singles)]
        self.ranking = [single.runs[0] for single in self._ranked(singles)]
        best = self._best(singles)
        self.best = best.runs[0] if best else None
        self.best_arm = self._best(self.arms)
        self.notes += self._notes_on_runs()

    @property
    def maximized(self) -> list[Column]:
        """The columns of the rewards that have a weight: the largest weight first, and costs last."""
        columns = [column for column in self.columns if self.weights.get(column.reward)]
        return sorted(columns, key=lambda column: (self.weights[column.reward] < 0, -abs(self.weights[column.reward])))

    def title(self, column: Column) -> str:
        """A column's heading, which names its set unless that is the only one."""
        return column.reward if self.sets == [column.set] else str(column)

    def number_format(self, column: Column) -> str:
        """The format of a column's numbers: three significant digits of the largest mean, and at least one decimal."""
        largest = max(abs(run.compared[column].mean) for run in self.runs)
        return f"z.{min(max(2 - math.floor(math.log10(largest * 0.999 or 0.5)), 1), 8)}f"

    def arm_of(self, run: Candidate) -> Arm:
        return next(arm for arm in self.arms if run in arm.runs)

    def _goals(self, given: dict[str, Goal] | None) -> dict[str, Goal]:
        if given is not None:
            names = dict.fromkeys(column.reward for run in self.runs for column in columns_of(run.own_sets))
            check_reward_names(given, list(names))
            return given
        stated = [run.goals for run in self.runs if run.goals]
        if any(_levels(goals) != _levels(stated[0]) for goals in stated):
            self.notes.append("The runs have different bounds, so none of those is applied.")
            return {}
        return stated[0] if stated else {}

    def _weight(self, reward: str, given: dict[str, Goal] | None) -> float:
        """The `given` weight, or that on which the runs agree, or else ±1. A reward that is only logged has 0."""
        if given and (stated := _stated_weight(given, reward)) is not None:
            return stated
        runs = [run for run in self.runs if run.goals] or self.runs
        known = {weight for run in runs if (weight := _weight_in(run, reward)) is not None}
        if not (used := known - {0}):
            return 0.0 if known else 1.0
        if min(used) < 0 < max(used):
            self.notes.append(f"{reward} is a cost in some runs and a reward in others. Here more counts as better.")
        return used.pop() if len(used) == 1 else math.copysign(1, max(used))

    def _notes_on_runs(self) -> Iterator[str]:
        for column in self.columns:
            shares = {run.name: run.compared[column].failed for run in self.runs}
            if failing := [f"{name} ({100 * share:.3g}%)" for name, share in shares.items() if share]:
                yield (
                    f"Calls of {self.title(column)} failed in {join_words(failing)}. Those rows have the score "
                    "of on_error, or else are in no mean, and they are rarely a random part."
                )
        for run in self.runs:
            yield from run.notes
        seeded = [arm for arm in self.arms if arm.runs[0].seed is not None]
        for names in dict.fromkeys(tuple(o.name for o in seeded if o.settings == arm.settings) for arm in seeded):
            if len(names) > 1:
                yield f"{join_words(names)} have a seed and all recorded settings in common, so they are kept apart."

    def _total(self, arm: Arm) -> float:
        """The weighted sum of the maximized rewards, each averaged over the sets."""
        means = {name: fmean(m for column, m in arm.means.items() if column.reward == name) for name in self.weights}
        return sum(weight * means[name] for name, weight in self.weights.items())

    def _merit(self, reward: str, mean: float) -> float:
        """A reward's mean, turned so that higher is better. Within a band, all values are equally good."""
        if reward in self.weights:
            return math.copysign(1, self.weights[reward]) * mean if self.weights[reward] else 0.0
        if (goal := self.bounds.get(reward)) and len(goal.bounds) == 2:
            return -max(goal.gap(mean), 0)
        return _direction(self.bounds, reward) * mean

    def _front(self, arms: Sequence[Arm]) -> list[Arm]:
        """The Pareto front: the arms for which no other is as good on every column, and better on one."""
        merits = {arm: [self._merit(column.reward, mean) for column, mean in arm.means.items()] for arm in arms}

        def beats(arm: Arm, other: Arm) -> bool:
            return merits[arm] != merits[other] and all(map(operator.ge, merits[arm], merits[other]))

        return [arm for arm in arms if not any(beats(other, arm) for other in arms)]

    def _ranked(self, arms: Sequence[Arm]) -> list[Arm]:
        """The arms that meet every bound, or else those whose means are within them, the best first.

        Among equals, one on the Pareto front leads.
        """
        within = [arm for arm in arms if arm.meets_bounds] or [arm for arm in arms if arm.has_means_within_bounds]
        front = self._front(within)
        return sorted(within, key=lambda arm: (-self._total(arm), arm not in front))

    def _best(self, arms: Sequence[Arm]) -> Arm | None:
        ranked = self._ranked(arms)
        if self.has_goals and self.maximized:
            return ranked[0] if ranked else None
        front = self._front(ranked)  # one that is ahead on every reward is the best by any goals
        return front[0] if len(front) == 1 else None


def _levels(goals: Mapping[str, Goal]) -> dict[str, object]:
    return {name: (goal.at(math.inf).bounds, goal.share) for name, goal in goals.items() if goal.bounds}


def _direction(goals: Mapping[str, Goal], reward: str) -> int:
    """+1 where a reward has only floors, −1 where it has only ceilings, and otherwise 0."""
    return sum({bound.direction for goal in goals.values() if goal.reward == reward for bound in goal.bounds})


def _stated_weight(goals: Mapping[str, Goal], reward: str) -> float | None:
    """The weight that a reward's goal states, which for a schedule is its last."""
    goal = goals.get(reward, Goal())
    return list(goal.schedule.values())[-1] if goal.schedule else goal.weight


def _weight_in(run: Candidate, reward: str) -> float | None:
    """A reward's weight in one run, if it is known. A bounded reward has only a direction."""
    if not run.goals.get(reward, Goal()).is_maximized:
        return _direction(run.goals, reward)
    stated = _stated_weight(run.goals, reward)
    return run.weights.get(reward) if stated is None else stated
