"""How a reward stands against its bounds. Everything that says "met", "missed" or "undecided" asks `standing`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.limits import students_limit

CONFIDENCE = 0.95
_FEWEST_TO_MISS = 5  # by Student's limits. Fewer prompts may all be beyond the level by chance
CALLS_FAILED = "calls failed"
IN_THE_NOISE = "within the noise"
NO_VALUES = "no values"
NO_RANGE = "no range"
CANNOT_MISS = "it cannot be missed"
GREEDY = "decoded greedily"
EARLIER_MODEL = "of an earlier step"
NOT_HELD_OUT = "not held out"
ONLY_LOGGED = "only its mean is stored"
NOT_STORED = "its slices or samples are not stored"
NO_START = "its start is not measured"
ANOTHER_LEVEL = "measured at another level"
_LOGGED_LIMITS = ("mean_by_prompt", "lower_limit", "upper_limit", "prompts", "limits_are_exact")


class Limits(NamedTuple):
    """A reward's mean on one set, and the confidence limits by which its bounds are judged."""

    mean: float | None
    interval: tuple[float, float] | None = None
    prompts: int = 0
    is_exact: bool = False  # valid for any number of prompts, unlike Student's limits
    has_failures: bool = False
    obstacle: str | None = None  # why these values can show that a bound is missed, but not that it is met

    @classmethod
    def from_spread(
        cls, goal: Goal, mean: float, std: float, prompts: int, bound_count: int, confidence: float = CONFIDENCE
    ) -> "Limits":
        """Student's limits, for a mean that is only logged. They can show a miss, and never that a bound is met."""
        if prompts < 2:
            return cls(mean, prompts=prompts)
        below, above = errors(goal, mean, bound_count, confidence)
        interval = students_limit(mean, std, prompts, below), -students_limit(-mean, std, prompts, above)
        return cls(mean, interval, prompts)

    def as_metrics(self, prefix: str) -> dict[str, float]:
        """The metrics under `prefix` from which `Measured` reads these limits back."""
        values = (self.mean, *(self.interval or (None, None)), self.prompts, self.is_exact)
        named = zip(_LOGGED_LIMITS, values, strict=True)
        return {f"{prefix}/{name}": float(value) for name, value in named if value is not None}


def errors(goal: Goal, mean: float | None, bound_count: int, confidence: float) -> tuple[float, float]:
    """The chances with which the lower and the upper limit may be wrong.

    A model passes only if all of its bounds do, so a limit that passes a bound needs no correction. It fails if any
    bound does, so the limits that fail one divide the error among the `bound_count` bounds of all sets.
    """
    error = 1 - confidence
    is_band = len(goal.bounds) == 2  # then either limit may pass it, and only that beyond the mean can fail it
    failing = {b.direction for b in goal.bounds if not is_band or (mean is not None and b.gap(mean) > 0)}
    return error / (bound_count if -1 in failing else 1), error / (bound_count if 1 in failing else 1)


class Standing(NamedTuple):
    """The result of holding one reward against the bounds of its goal."""

    word: str  # "met", "missed" or "undecided"
    gap: float | None  # of the mean, in the reward's units, and positive on the wrong side
    doubt: str | None = None  # why it is undecided

    @property
    def is_met(self) -> bool:
        return self.word == "met"

    def __str__(self) -> str:
        return f"{self.word}, {self.doubt}" if self.doubt else self.word


def standing(goal: Goal, limits: Limits) -> Standing:
    """A goal is met if the whole interval is within its bounds, and missed if the whole interval is beyond one."""
    gap = None if limits.mean is None else goal.gap(limits.mean)
    if limits.interval is None:
        if limits.obstacle in (NO_RANGE, CANNOT_MISS):  # no further prompt or mended call would help
            return Standing("undecided", gap, limits.obstacle)
        lack = NO_VALUES if limits.mean is None else limits.obstacle or ONLY_LOGGED
        return Standing("undecided", gap, CALLS_FAILED if limits.has_failures else lack)
    gaps = [sorted(map(bound.gap, limits.interval)) for bound in goal.bounds]
    is_beyond = any(best > 0 for best, _ in gaps)
    is_within = all(worst <= 0 for _, worst in gaps)
    if is_beyond and (limits.is_exact or limits.prompts >= _FEWEST_TO_MISS):
        return Standing("missed", gap)
    if limits.obstacle:
        return Standing("undecided", gap, limits.obstacle)
    if is_within and limits.is_exact:
        return Standing("met", gap)
    return Standing("undecided", gap, CALLS_FAILED if limits.has_failures else IN_THE_NOISE)


def worst_of(words: list[str]) -> str:
    """How a model stands, given how each of its bounds does."""
    return "missed" if "missed" in words else "met" if set(words) == {"met"} else "undecided"


class Measured(NamedTuple):
    """One reward in one log entry, or one further goal on one slice."""

    mean: float | None  # None where no row has a value
    unscored: float = 0.0  # the share of its rows that a failed call has left without a score
    rows: float = 1.0  # that have a value; the releases up to 36e8b51 have not logged them
    std: float | None = None
    limits: Limits | None = None  # logged for each bounded reward of an evaluation, but not by those releases
    start: float | None = None
    levels: Mapping[str, float] = {}  # of a further goal in an evaluation, which a resumed run may have changed

    @classmethod
    def logged(cls, entry: Mapping[str, Any], prefix: str) -> "Measured":
        """Read the metrics under `prefix`, such as "eval_rewards/correct"."""

        def number(name: str) -> Any:
            value = entry.get(f"{prefix}/{name}")
            return None if value is None or math.isnan(value) else value

        # Those releases logged only `failed`, and every failure was left without a score.
        unscored = entry.get(f"{prefix}/unscored", number("failed")) or 0.0
        mean, lower, upper, prompts, is_exact = map(number, _LOGGED_LIMITS)
        interval, obstacle = ((lower, upper), None) if is_exact else (None, NO_RANGE)
        has_failures = bool(number("failed"))
        limits = Limits(mean, interval, int(prompts), bool(is_exact), has_failures, obstacle) if prompts else None
        levels = {key: level for key in ("at_least", "at_most") if (level := number(key)) is not None}
        rows = entry.get(f"{prefix}/rows", 1.0)
        return cls(number("mean"), unscored, rows, number("std"), limits, number("start"), levels)

    @property
    def applies(self) -> bool:
        """Whether the reward was asked about any row."""
        return self.mean is not None or self.unscored > 0

    def limits_for(self, goal: Goal, prompts: int = 0, bound_count: int = 1, obstacle: str = ONLY_LOGGED) -> Limits:
        """The logged limits, or else Student's from the rollouts' spread, which is no smaller than the prompts'."""
        if self.limits:
            return self.limits
        if self.mean is None or self.std is None or self.unscored:
            return Limits(self.mean, has_failures=self.unscored > 0, obstacle=obstacle)
        return Limits.from_spread(goal, self.mean, self.std, prompts, bound_count)._replace(obstacle=obstacle)
