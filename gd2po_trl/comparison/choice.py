"""A whole comparison: the arms, the Pareto front, and the best by the goals."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.arms import Arm, BySeed, difference, differing_settings, group_into_arms
from gd2po_trl.comparison.candidate import TRAINING, Candidate, Column, Measure
from gd2po_trl.comparison.preferences import Means, preferences
from gd2po_trl.comparison.shared_measures import join_some, join_words, shared_measures
from gd2po_trl.goals.checks import Check, check_of, count_bounds, slices_of_set, worst_first
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.standing import CONFIDENCE, NOT_STORED, Limits, Standing, worst_of

Ranked = TypeVar("Ranked", Candidate, Arm)


class Comparison:
    """Candidates grouped into arms and ranked by the goals. The tables, charts and findings all read from it."""

    def __init__(self, candidates: Sequence[Candidate], goals: dict[str, Goal] | None, tolerance: float) -> None:
        candidates, self._left_out = _without_failed_measures(candidates, goals)
        self.candidates = candidates
        self.shared = shared_measures(candidates)
        self.arms = group_into_arms(candidates)
        self.settings = differing_settings(self.arms)
        self.preferences = preferences(candidates, self.shared.rewards, goals, tolerance)
        self.run_means: dict[Candidate, Means] = {
            run: {column: measure.mean for column, measure in measures.items()}
            for run, measures in self.shared.measures.items()
        }
        self.checks = {run: self._checks_with_own_misses(run) for run in candidates}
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
        of_runs = (note for run in self.candidates for note in run.notes)
        on_choice = [*self._left_out, *self.shared.notes, *self.preferences.notes]
        return [*on_choice, *self._failure_notes(), *of_runs, *_kept_apart(self.arms)]

    def _failure_notes(self) -> Iterator[str]:
        for column in self.shared.columns:
            shares = {run.name: measures[column].unscored for run, measures in self.shared.measures.items()}
            if failing := [f"{name} ({100 * share:.3g}%)" for name, share in shares.items() if share]:
                yield (
                    f"Calls of {self.shared.title(column)} failed in {join_some(failing)}. Those rows are in no mean, "
                    "and they are rarely a random part."
                )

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

    def unscored_share(self, ranked: Candidate | Arm, column: Column) -> float:
        """The share of `column`'s rows that failed calls have left without a score, in a run or an arm's mean."""
        runs = ranked.runs if isinstance(ranked, Arm) else [ranked]
        return fmean(self.shared.measures[run][column].unscored for run in runs)

    def standings(self, run: Candidate) -> dict[Column, Standing]:
        """How a run stands on each goal with a bound, on each set: as its worst slice does."""
        return {column: checks[0].standing for column, checks in self.checks[run].items()}

    def bound_title(self, column: Column) -> str:
        """The heading of one of `checks`, whose column has the goal's name."""
        return self.shared.title(column._replace(reward=self.preferences.bounds[column.reward].reward))

    def shortfall(self, run: Candidate) -> float:
        """How far a run misses its bounds: the sum of the gaps, each as a share of its level."""
        return sum(
            max(bound.gap(check.limits.mean), 0) / (abs(bound.level) or 1)
            for checks in self.checks[run].values()
            for check in checks
            for bound in check.target.bounds
            if check.limits.mean is not None
        )

    def meets_its_bounds(self, ranked: Candidate | Arm) -> bool:
        """Whether a run, or every run of an arm, is shown to meet every bound."""
        runs = ranked.runs if isinstance(ranked, Arm) else [ranked]
        return all(each.is_met for run in runs for each in self.standings(run).values())

    def is_undecided(self, run: Candidate) -> bool:
        return worst_of([each.word for each in self.standings(run).values()] or ["met"]) == "undecided"

    def has_means_within_bounds(self, ranked: Candidate | Arm) -> bool:
        """Whether no call of a bounded reward has failed, and each mean is on the right side, which may be chance."""
        means = self._mean_over_seeds(ranked) if isinstance(ranked, Arm) else self.run_means[ranked]
        gaps = defaultdict(list)  # of the further goals, in each run
        for run in ranked.runs if isinstance(ranked, Arm) else [ranked]:
            for column, checks in ((column, each) for column, each in self.checks[run].items() if column not in means):
                for check in checks:
                    gaps[column, check.slice].append(math.inf if check.gap is None or check.unscored else check.gap)
        if isinstance(ranked, Candidate) and any(each.word == "missed" for each in self.standings(ranked).values()):
            return False
        return all(fmean(each) <= 0 for each in gaps.values()) and all(
            self.preferences.goal(column.reward).gap(mean) <= 0 and not self.unscored_share(ranked, column)
            for column, mean in means.items()
            if column.reward in self.preferences.bounds
        )

    def ranking(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        """The runs or arms that meet every bound, or else those whose means are within them, the best first.

        Among equals, one on the Pareto front leads.
        """
        shown = {each: m for each, m in means.items() if self.meets_its_bounds(each)}
        within = shown or {each: m for each, m in means.items() if self.has_means_within_bounds(each)}
        front = self._front(within)
        return sorted(within, key=lambda each: (-self.preferences.total(means[each]), each not in front))

    def _checks_with_own_misses(self, run: Candidate) -> dict[Column, list[Check]]:
        """The checks on the shared prompts. A miss on all of a run's own stands, whichever the others lack."""
        shared = self.shared.measures[run]
        checks = self._checks_of(run, shared)
        if self.shared.is_held_out and any(run.held_out[column] is not each for column, each in shared.items()):
            own = self._checks_of(run, {column: run.held_out[column] for column in shared})
            checks |= {column: each for column, each in own.items() if each[0].standing.word == "missed"}
        return checks

    def _checks_of(self, run: Candidate, of_run: Mapping[Column, Measure]) -> dict[Column, list[Check]]:
        """By set and the name of each goal with a bound, the checks of its slices, the worst first."""
        goals = {name: self.preferences.goal(name) for name in self.preferences.bounds}
        sets = list(dict.fromkeys(column.set for column in self.shared.columns))
        checks = {}
        for set_name in sets:
            measures = {column.reward: each for column, each in of_run.items() if column.set == set_name}
            slices = slices_of_set(goals, {name: each.evidence for name, each in measures.items() if each.evidence})
            bound_count = count_bounds(goals, len(sets), slices)
            for name, goal in ((name, goal) for name, goal in goals.items() if goal.reward in measures):
                measure = measures[goal.reward]
                if goal.is_plain:
                    limits = measure.limits(goal, bound_count, run.prompt_counts.get(set_name, 0))
                    found = [Check(name, goal, limits, unscored=measure.unscored)]
                else:
                    parts = (check_of(name, goal, part, bound_count, CONFIDENCE) for part in slices.get(name, ()))
                    found = [check.with_obstacle(measure.obstacle) for check in parts]
                checks[Column(set_name, name)] = worst_first(found) or [
                    Check(name, goal, Limits(None, obstacle=NOT_STORED))
                ]
        return checks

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


def _without_failed_measures(
    candidates: Sequence[Candidate], goals: Mapping[str, Goal] | None
) -> tuple[list[Candidate], list[str]]:
    """Leave out, with a note, each run in which every call of a reward has failed, where that reward decides.

    The run has no mean there. Kept, it would take the reward and its bound out of the comparison of all runs.
    """
    stated = [goals] if goals is not None else [run.goals for run in candidates]
    deciding = {goal.reward for each in stated for goal in each.values() if goal.bounds}
    deciding |= {column.reward for run in candidates for column in run.held_out or run.end_of_training}
    ignored_set = TRAINING if all(run.held_out for run in candidates) else None
    lost = {
        run: columns
        for run in candidates
        if (columns := [c for c in run.only_failed if c.reward in deciding and c.set != ignored_set])
    }
    if not lost:
        return list(candidates), []
    what = join_words(dict.fromkeys(f"{c.reward} on {c.set}" for columns in lost.values() for c in columns))
    names = join_some([run.name for run in lost])
    if len(lost) == len(candidates):
        raise UserError(f"Every call of {what} has failed in {names}, so there is nothing to compare.")
    return [run for run in candidates if run not in lost], [f"Left out, since every call of {what} failed: {names}."]


def _kept_apart(arms: Sequence[Arm]) -> list[str]:
    """One note for each group of arms with equal settings."""
    groups: list[list[Arm]] = []
    for arm in (arm for arm in arms if arm.runs[0].seed is not None):
        if group := next((each for each in groups if each[0].settings == arm.settings), None):
            group.append(arm)
        else:
            groups.append([arm])
    names = (join_some([arm.name for arm in group]) for group in groups if len(group) > 1)
    return [f"{each} have a seed and all recorded settings in common, so they are kept apart." for each in names]
