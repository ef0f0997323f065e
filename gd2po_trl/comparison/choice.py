"""A whole comparison: the arms, the Pareto front, and the best by the goals."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import TypeVar

from gd2po_trl.comparison.arms import Arm, differing_settings, group_into_arms
from gd2po_trl.comparison.candidate import Candidate, Column
from gd2po_trl.comparison.common_ground import common_ground
from gd2po_trl.comparison.preferences import Means, preferences
from gd2po_trl.goals.language import Goal

Ranked = TypeVar("Ranked", Candidate, Arm)


class Comparison:
    def __init__(self, candidates: Sequence[Candidate], goals: dict[str, Goal] | None, tolerance: float) -> None:
        self.candidates, self.ground = candidates, common_ground(candidates)
        self.arms = group_into_arms(candidates)
        self.settings = differing_settings(self.arms)
        self.preferences = preferences(candidates, self.ground.rewards, goals, tolerance)
        self.of_runs: dict[Candidate, Means] = {
            run: {column: measure.mean for column, measure in measures.items()}
            for run, measures in self.ground.measures.items()
        }
        self.of_arms: dict[Arm, Means] = {
            arm: {column: fmean(arm.means(self.ground, column)) for column in self.ground.columns} for arm in self.arms
        }

    @property
    def notes(self) -> list[str]:
        twins = (
            f"{first.name} and {second.name} have a seed and all recorded settings in common, so they are kept apart."
            for first, second in combinations(self.arms, 2)
            if first.runs[0].seed is not None and first.settings == second.settings
        )
        of_runs = (note for run in self.candidates for note in run.notes)
        return [*self.ground.notes, *self.preferences.notes, *of_runs, *twins]

    @property
    def maximized(self) -> list[Column]:
        """The weightiest first."""
        weights = self.preferences.weights
        columns = [column for column in self.ground.columns if weights.get(column.reward)]
        return sorted(columns, key=lambda column: (weights[column.reward] < 0, -abs(weights[column.reward])))

    @cached_property
    def pareto(self) -> list[Candidate]:
        return self._front(self.of_runs)

    @cached_property
    def best(self) -> Candidate | None:
        return self._best(self.of_runs)

    @cached_property
    def best_arm(self) -> Arm | None:
        return self._best(self.of_arms)

    def arm_of(self, run: Candidate) -> Arm:
        return next(arm for arm in self.arms if run in arm.runs)

    def meets_its_bounds(self, run: Candidate) -> bool:
        return all(self.preferences.bounds_met(self.of_runs[run]).values())

    def ranking(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        """Those that meet every bound, the best first. Among equals, one that is on the front."""
        within = {each: m for each, m in means.items() if all(self.preferences.bounds_met(m).values())}
        front = self._front(within)
        return sorted(within, key=lambda each: (-self.preferences.total(means[each]), each not in front))

    def _front(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        return [each for each in means if not any(self.preferences.dominates(m, means[each]) for m in means.values())]

    def _best(self, means: Mapping[Ranked, Means]) -> Ranked | None:
        ranking = self.ranking(means)
        if self.preferences.can_rank and self.maximized:
            return ranking[0] if ranking else None
        # One that is ahead on every reward is the best by any goals.
        front = self._front({each: means[each] for each in ranking})
        return front[0] if len(front) == 1 else None
