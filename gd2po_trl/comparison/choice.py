"""A whole comparison: what makes one run better, how its bounds stand, the Pareto front, and the best."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from gd2po_trl.common.messages import UserError
from gd2po_trl.comparison.arms import Arm, BySeed, difference, differing_settings, group_into_arms
from gd2po_trl.comparison.candidates import TRAINING, Candidate, join_some, join_words
from gd2po_trl.comparison.shared_measures import Column, columns_of, shared_measures
from gd2po_trl.evaluation.verdict import NO_VALUES, BoundResult, by_goal, overall, with_unjudged_bounds
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names

Means = Mapping[Column, float]
Ranked = TypeVar("Ranked", Candidate, Arm)


@dataclass
class Preferences:
    """The bounds that a run must meet, and the weights by which those that do are ranked."""

    bounds: dict[str, Goal]  # by the goal's name
    weights: dict[str, float]  # of the maximized rewards; negative for a cost, and 0 for one that is only logged
    tolerance: float
    can_rank: bool  # without goals, the weights give only directions
    notes: list[str]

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


def _preferences(
    candidates: Sequence[Candidate], rewards: Sequence[str], given: dict[str, Goal] | None, tolerance: float
) -> Preferences:
    """Work out the bounds and weights to choose by, from the `given` goals or else from the candidates' own."""
    notes = []
    stating = [candidate for candidate in candidates if candidate.goals]
    goals = given or {}
    if given is not None:
        check_reward_names(
            given, list(dict.fromkeys(c.reward for each in candidates for c in columns_of(each.own_sets)))
        )
    elif any(_levels(candidate.goals) != _levels(stating[0].goals) for candidate in stating):
        notes.append("The runs have different bounds, so none of those is applied.")
    elif stating:
        goals = stating[0].goals
    order = dict.fromkeys([*rewards, *(goal.reward for goal in goals.values())])
    bounds = {name: goal for reward in order for name, goal in goals.items() if goal.bounds and goal.reward == reward}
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


class Comparison:
    """Candidates grouped into arms and ranked by the goals. The tables, charts and findings all read from it."""

    def __init__(self, candidates: Sequence[Candidate], goals: dict[str, Goal] | None, tolerance: float) -> None:
        candidates, self._left_out = _without_failed_measures(candidates, goals)
        self.candidates = candidates
        self.shared = shared_measures(candidates)
        self.arms = group_into_arms(candidates)
        self.settings = differing_settings(self.arms)
        self.preferences = _preferences(candidates, self.shared.rewards, goals, tolerance)
        self.run_means: dict[Candidate, Means] = {
            run: {column: measure.mean for column, measure in measures.items()}
            for run, measures in self.shared.measures.items()
        }
        self.results = {run: self._judge(run) for run in candidates}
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
            measures = {run.name: each[column] for run, each in self.shared.measures.items()}
            if failing := [f"{name} ({100 * each.failed:.3g}%)" for name, each in measures.items() if each.failed]:
                yield (
                    f"Calls of {self.shared.title(column)} failed in {join_some(failing)}. Those rows have the score "
                    "of on_error, or else are in no mean, and they are rarely a random part."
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

    def failed_share(self, ranked: Candidate | Arm, column: Column) -> float:
        """The share of the calls of `column`'s reward that have failed, in a run or an arm's mean."""
        return fmean(self.shared.measures[run][column].failed for run in _runs_of(ranked))

    def _judge(self, run: Candidate) -> list[BoundResult]:
        """A run's bounds on all of its own sets and prompts, so that no miss is lost with what the others lack."""
        goals = {name: goal.loosened(self.preferences.tolerance) for name, goal in self.preferences.bounds.items()}
        sets = run.own_sets
        results = [result for name, each in sets.items() for result in each.judge(goals, name, len(sets))]
        return with_unjudged_bounds(goals, results, sets)

    def by_set_and_goal(self, run: Candidate) -> dict[Column, list[BoundResult]]:
        """A run's results on each slice, the worst first. Each column has a goal's name in place of a reward's."""
        grouped: dict[Column, list[BoundResult]] = {}
        for result in sorted(by_goal(self.results[run]), key=lambda result: result.set):
            grouped.setdefault(Column(result.set, result.goal), []).append(result)
        return {column: sorted(slices, key=lambda result: result.severity) for column, slices in grouped.items()}

    def shortfall(self, run: Candidate) -> float:
        """How far a run's means are beyond their bounds: the sum of the gaps, each as a share of its level."""
        return sum(max(result.gap or 0, 0) / abs(result.level or 1) for result in self.results[run])

    def meets_its_bounds(self, ranked: Candidate | Arm) -> bool:
        """Whether a run, or every run of an arm, is shown to meet every bound."""
        return all(result.verdict == "pass" for run in _runs_of(ranked) for result in self.results[run])

    def is_undecided(self, run: Candidate) -> bool:
        return bool(self.results[run]) and overall(self.results[run]) == "undecided"

    def has_means_within_bounds(self, ranked: Candidate | Arm) -> bool:
        """Whether each mean is on the right side, which may be chance, and no run has a miss or a failed call."""
        gaps = defaultdict(list)  # in each run
        for result in (result for run in _runs_of(ranked) for result in self.results[run] if result.doubt != NO_VALUES):
            is_ruled_out = result.verdict == "fail" or result.failed_share
            gaps[result.set, result.label, result.side].append(
                math.inf if is_ruled_out or result.gap is None else result.gap
            )
        return all(fmean(each) <= 0 for each in gaps.values())

    def ranking(self, means: Mapping[Ranked, Means]) -> list[Ranked]:
        """The runs or arms that meet every bound, or else those whose means are within them, the best first.

        Among equals, one on the Pareto front leads.
        """
        shown = {each: m for each, m in means.items() if self.meets_its_bounds(each)}
        within = shown or {each: m for each, m in means.items() if self.has_means_within_bounds(each)}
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


def _runs_of(ranked: Candidate | Arm) -> list[Candidate]:
    return ranked.runs if isinstance(ranked, Arm) else [ranked]


def _without_failed_measures(
    candidates: Sequence[Candidate], goals: Mapping[str, Goal] | None
) -> tuple[list[Candidate], list[str]]:
    """Leave out, with a note, each run in which every call of a reward has failed, where that reward decides.

    The run has no mean there. Kept, it would take the reward and its bound out of the comparison of all runs.
    """
    stated = [goals] if goals is not None else [run.goals for run in candidates]
    deciding = {goal.reward for each in stated for goal in each.values() if goal.bounds}
    is_held_out = all(run.held_out for run in candidates)
    measures = {run: columns_of(run.held_out | ({} if is_held_out else {TRAINING: run.training})) for run in candidates}
    deciding |= {c.reward for each in measures.values() for c, measure in each.items() if not math.isnan(measure.mean)}
    lost = {
        run: columns
        for run, each in measures.items()
        if (columns := [c for c, measure in each.items() if math.isnan(measure.mean) and c.reward in deciding])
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
