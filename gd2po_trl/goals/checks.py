"""`Check`: how one goal stands on one slice of one set, from its prompts' scores or from a log entry."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slice_evidence import SliceEvidence, evidence_by_slice
from gd2po_trl.goals.slices import describe_slice, label_of
from gd2po_trl.goals.standing import (
    ANOTHER_LEVEL,
    CONFIDENCE,
    NO_START,
    NOT_STORED,
    ONLY_LOGGED,
    Limits,
    Measured,
    Standing,
    standing,
)

Item = TypeVar("Item")
# One set in a log entry: the rewards by name, and the further goals by `FURTHER` and their label.
LoggedSet = Mapping[str, Measured]

FURTHER = "bounds/"
MOST_SHOWN = 8  # slices of one goal, in a table that people read
_WORST_FIRST = ("missed", "undecided", "met")


class Check(NamedTuple):
    """One goal with bounds, on one slice or on a whole set."""

    name: str
    goal: Goal
    limits: Limits
    slice: str | None = None
    start: float | None = None
    unscored: float = 0.0  # the share of its rows that a failed call has left without a score

    @property
    def label(self) -> str:
        return label_of(self.name, self.slice)

    @property
    def prefix(self) -> str:
        """Of its metrics."""
        return f"rewards/{self.name}" if self.name == self.goal.reward else FURTHER + self.label

    @property
    def lacks_start(self) -> bool:
        return self.goal.is_relative and self.start is None

    @property
    def target(self) -> Goal:
        """The bounds on the mean in `limits`. There are none while a level is not known."""
        return Goal() if self.lacks_start else self.goal.on_mean(self.start)

    @property
    def standing(self) -> Standing:
        if self.limits.obstacle in (NOT_STORED, ANOTHER_LEVEL):
            return Standing("undecided", None, self.limits.obstacle)
        return Standing("undecided", None, NO_START) if self.lacks_start else standing(self.target, self.limits)

    @property
    def gap(self) -> float | None:
        return self.standing.gap

    def with_obstacle(self, obstacle: str | None) -> "Check":
        """This check with a reason for which it cannot show that the goal is met, unless it has one."""
        return self._replace(limits=self.limits._replace(obstacle=self.limits.obstacle or obstacle))

    def describe(self) -> str:
        """The bounds with their slice, such as "≥ start - 0.02 = 0.61 for source 'chat'"."""
        return self.goal.describe_bounds(self.start) + describe_slice(self.goal, self.slice)

    def as_metrics(self) -> dict[str, float]:
        """The metrics from which `logged_checks` reads this check back."""
        metrics = self.limits.as_metrics(self.prefix)
        if self.name == self.goal.reward:
            return metrics
        levels = {} if self.lacks_start else self.goal.given(self.start).levels
        own = {"mean": math.nan if self.limits.mean is None else self.limits.mean, "start": self.start, **levels}
        own |= {"failed": self.unscored, "unscored": self.unscored} if self.unscored else {}
        return metrics | {f"{self.prefix}/{key}": value for key, value in own.items() if value is not None}


def severity(word: str, gap: float | None) -> tuple[int, float]:
    """A key that sorts the worst first."""
    return _WORST_FIRST.index(word), -math.inf if gap is None else -gap


def worst_first(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: severity(check.standing.word, check.gap))


def worst_few(
    items: Iterable[Item], goal_of: Callable[[Item], object], most: int
) -> list[tuple[list[Item], list[Item]]]:
    """For each goal, its first `most` items, which are the worst, and its others."""
    by_goal: dict[object, list[Item]] = {}
    for item in items:
        by_goal.setdefault(goal_of(item), []).append(item)
    return [(each[:most], each[most:]) for each in by_goal.values()]


def more_slices(column: str | None, count: int) -> str:
    """What stands for the slices that a table leaves out."""
    return f"for {count:,} more value{'s' * (count > 1)} of {column}"


def count_words(words: Sequence[str]) -> str:
    """Such as "3 undecided, 12 met", from words that come the worst first."""
    return ", ".join(f"{words.count(word):,} {word}" for word in dict.fromkeys(words))


def slices_of_set(goals: Mapping[str, Goal], evidence: Mapping[str, Evidence]) -> dict[str, list[SliceEvidence]]:
    """By goal with bounds, what one set shows about each of its slices. `evidence` is by reward."""
    bounded = {name: goal for name, goal in goals.items() if goal.bounds and goal.reward in evidence}
    return {name: evidence_by_slice(goal, evidence[goal.reward]) for name, goal in bounded.items()}


def count_bounds(goals: Mapping[str, Goal], sets: int, slices: Mapping[str, Sequence[object]] | None = None) -> int:
    """The number of bounds among which a FAIL's error is divided: each set has an equal part, for all of its slices."""
    counts = (goal.bound_count * (len((slices or {}).get(name, ())) or 1) for name, goal in goals.items())
    return sum(counts) * max(sets, 1)


def held_out_checks(
    goals: Mapping[str, Goal], evidence: Mapping[str, Evidence], sets: int, confidence: float = CONFIDENCE
) -> list[Check]:
    """The checks on one of so many `sets`, with each goal's worst first."""
    slices = slices_of_set(goals, evidence)
    bound_count = count_bounds(goals, sets, slices)
    by_goal = (
        worst_first(check_of(name, goals[name], each, bound_count, confidence) for each in of_goal)
        for name, of_goal in slices.items()
    )
    return [check for checks in by_goal for check in checks]


def check_of(name: str, goal: Goal, part: SliceEvidence, bound_count: int, confidence: float) -> Check:
    evidence = part.evidence
    if part.lack:
        limits = Limits(evidence.mean, prompts=evidence.prompts, obstacle=part.lack)
    else:
        limits = evidence.limits(goal.on_mean(part.start), bound_count, confidence)
    failed = [row.failed for row in evidence.rows if row.applies]
    return Check(name, goal, limits, part.slice, part.start, fmean(failed) if failed else 0.0)


def logged_slices(name: str, goal: Goal, logged: Iterable[str]) -> dict[str | None, str]:
    """The slices of one goal that are among the keys of a `LoggedSet`, each with its key."""
    key = name if name == goal.reward else FURTHER + name
    if not goal.per:
        return {None: key} if key in logged else {}
    return {each.removeprefix(f"{key}/"): each for each in logged if each.startswith(f"{key}/")}


def logged_checks(goals: Mapping[str, Goal], logged: LoggedSet) -> list[Check]:
    """The checks that one set of a log entry has, with each goal's worst first."""
    checks = []
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        slices = logged_slices(name, goal, logged).items()
        checks += worst_first(logged_check(name, goal, slice_, logged[key]) for slice_, key in slices)
    return checks


def logged_check(
    name: str,
    goal: Goal,
    slice_: str | None,
    measured: Measured,
    prompts: int = 0,
    bound_count: int = 1,
    obstacle: str = ONLY_LOGGED,
) -> Check:
    """The last three arguments are those of `Measured.limits_for`."""
    levels = goal.given(measured.start).levels
    if (goal.share or goal.is_relative) and measured.levels and not _are_close(measured.levels, levels):
        # The limits of a share or a difference depend on the levels.
        return Check(name, goal, Limits(None, obstacle=ANOTHER_LEVEL), slice_, measured.start)
    limits = measured.limits_for(goal.on_mean(measured.start), prompts, bound_count, obstacle)
    return Check(name, goal, limits, slice_, measured.start, measured.unscored)


def _are_close(levels: Mapping[str, float], others: Mapping[str, float]) -> bool:
    return levels.keys() == others.keys() and all(math.isclose(levels[key], others[key]) for key in levels)


def goal_metrics(goals: Mapping[str, Goal], logged: LoggedSet, is_held_out: bool = False) -> dict[str, float]:
    """The metrics of the bounds, from one set of a log entry: every gap, and the shares of the three states.

    A training batch shows nothing, so its `goals_met` is only the share of the bounds that its means are within.
    """
    checks = logged_checks(goals, logged)
    metrics: dict[str, float] = {}
    for check, gap in ((check, gap) for check in checks if (gap := check.gap) is not None):
        key = f"gd2po/goal_gap/{check.name}"
        metrics[key] = max(gap, metrics.get(key, gap))
        if check.slice is not None:
            metrics[f"{check.prefix}/gap"] = gap
    if checks and is_held_out:
        words = [check.standing.word for check in checks]
        metrics |= {f"gd2po/goals_{word}": words.count(word) / len(words) for word in ("met", "missed", "undecided")}
    elif checks:
        metrics["gd2po/goals_met"] = fmean(not c.unscored and c.gap is not None and c.gap <= 0 for c in checks)
    return metrics
