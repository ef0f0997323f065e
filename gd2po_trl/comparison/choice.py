"""A whole comparison: the arms, the Pareto front, and the best by the goals."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import TypeVar

from gd2po_trl.comparison.arms import Arm, BySeed, difference, differing_settings, group_into_arms
from gd2po_trl.comparison.candidate import Candidate, Column
from gd2po_trl.comparison.preferences import Means, preferences
from gd2po_trl.comparison.shared_measures import shared_measures
from gd2po_trl.goals.language import Goal

Ranked = TypeVar("Ranked", Candidate, Arm)


class Comparison:
    """Candidates grouped into arms and ranked by the goals. The tables, charts and findings all read from it."""

    def __init__(self, candidates: Sequence[Candidate], goals: dict[str, Goal] | None, tolerance: float) -> None:
        self.candidates = candidates
        self.shared = shared_measures(candidates)
        self.arms = group_into_arms(candidates)
        self.settings = differing_settings(self.arms)
        self.preferences = preferences(candidates, self.shared.rewards, goals, tolerance)
        self.run_means: dict[Candidate, Means] = {
            run: {column: measure.mean for column, measure in measures.items()}
            for run, measures in self.shared.measures.items()
        }
        columns = self.shared.columns
        first, *others = self.arms
        self.differences = {  # from the first arm
            arm: {column: difference(self.by_seed(arm, column), self.by_seed(first, column)) for column in columns}
            for arm in others
        }
        self.pareto = self._front(self.run_means)
        self.best = self._best(self.run_means)
        self.best_arm = self._best({arm: self._mean_over_seeds(arm) for arm in self.arms})

    @property
    def notes(self) -> list[str]:
        """Caveats for the reader: what was left out, and what had to be assumed."""
        kept_apart = (
            f"{first.name} and {second.name} have a seed and all recorded settings in common, so they are kept apart."
            for first, second in combinations(self.arms, 2)
            if first.runs[0].seed is not None and first.settings == second.settings
        )
        of_runs = (note for run in self.candidates for note in run.notes)
        return [*self.shared.notes, *self.preferences.notes, *of_runs, *kept_apart]

    @property
    def maximized(self) -> list[Column]:
        """The columns of the rewards that have a weight: the largest weight first, and costs last."""
        weights = self.preferences.weights
        columns = [column for column in self.shared.columns if weights.get(column.reward)]
        return sorted(columns, key=lambda column: (weights[column.reward] < 0, -abs(weights[column.reward])))

    def by_seed(self, arm: Arm, column: Column) -> BySeed:
        """The measure of `column` in each run of `arm`."""
        return {run.seed: self.shared.measures[run][column] for run in arm.runs}

    def number_format(self, column: Column) -> str:
        """The format of a column's numbers: three significant digits of the largest mean, and at least one decimal."""
        largest = max(abs(means[column]) for means in self.run_means.values())
        return f".{min(max(2 - math.floor(math.log10(largest * 0.999 or 0.5)), 1), 8)}f"

    def arm_of(self, run: Candidate) -> Arm:
        return next(arm for arm in self.arms if run in arm.runs)

    def meets_its_bounds(self, run: Candidate) -> bool:
        return all(self.preferences.bounds_met(self.run_means[run]).values())

    def ranking(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        """The runs or arms that meet every bound, the best first. Among equals, one on the Pareto front leads."""
        within = {each: m for each, m in means.items() if all(self.preferences.bounds_met(m).values())}
        front = self._front(within)
        return sorted(within, key=lambda each: (-self.preferences.total(means[each]), each not in front))

    def _mean_over_seeds(self, arm: Arm) -> Means:
        return {column: fmean(self.run_means[run][column] for run in arm.runs) for column in self.shared.columns}

    def _front(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        return [each for each in means if not any(self.preferences.dominates(m, means[each]) for m in means.values())]

    def _best(self, means: Mapping[Ranked, Means]) -> Ranked | None:
        ranking = self.ranking(means)
        if self.preferences.can_rank and self.maximized:
            return ranking[0] if ranking else None
        # One that is ahead on every reward is the best by any goals.
        front = self._front({each: means[each] for each in ranking})
        return front[0] if len(front) == 1 else None
