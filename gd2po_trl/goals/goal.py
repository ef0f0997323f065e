"""What a goal is: `Bound` and `Goal`, as `language.py` reads them, and the range of its reward. Imports no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor

Range = tuple[float, float]  # the lowest and the highest value that a reward can take
Values = TypeVar("Values", float, "Tensor", "ndarray")

ZERO_TO_ONE = (0.0, 1.0)
_FLOAT32_RESOLUTION = 2.0**-23


class Bound(NamedTuple):
    """A floor or a ceiling. Its level is `level + factor * start`, where start is the mean before training."""

    direction: int  # +1 for at_least, −1 for at_most
    level: float  # what the final model must meet
    schedule: tuple[tuple[int, float], ...] = ()  # the steps and levels on the way there, in order
    factor: float = 0.0
    factors: tuple[float, ...] = ()  # at the steps of the schedule

    def at(self, step: float) -> "Bound":
        """The bound that training pursues at optimizer step `step`."""
        if not self.schedule:
            return self
        levels = dict(self.schedule)
        factors = dict(zip(levels, self.factors, strict=False)) or {0: 0.0}
        return Bound(self.direction, scheduled(levels, step), factor=scheduled(factors, step))

    def given(self, start: float) -> "Bound":
        """This bound with plain numbers for its levels."""
        if not (self.factor or any(self.factors)):
            return self
        points = zip(self.schedule, self.factors, strict=True)
        schedule = tuple((step, level + factor * start) for (step, level), factor in points)
        return Bound(self.direction, self.level + self.factor * start, schedule)

    def gap(self, value: Values) -> Values:
        """How far a value, or each of an array, is on the wrong side of the level. float32's rounding counts as 0."""
        gap = self.direction * (self.level - value)
        return gap * (abs(gap) > self.rounding) + 0.0  # never -0.0

    def widest_gap(self, ends: Range) -> float:
        """How far the worst value of a range is on the wrong side of the level."""
        return max(self.gap(ends[self.direction < 0]), 0)

    @property
    def rounding(self) -> float:
        return _FLOAT32_RESOLUTION * abs(self.level)

    @property
    def key(self) -> Literal["at_least", "at_most"]:
        """The key that states this bound in `reward_goals`."""
        return "at_least" if self.direction > 0 else "at_most"

    def describe_level(self) -> str:
        if not self.factor:
            return f"{self.level:g}"
        start = "start" if self.factor == 1 else f"start * {self.factor:g}"
        return f"{start} {'+' if self.level > 0 else '-'} {abs(self.level):g}" if self.level else start


@dataclass(frozen=True)
class Goal:
    """One entry of `reward_goals`. An entry without a bound maximizes its reward.

    Each reward has one goal under its own name: the entry that maximizes it, or else a plain bound on its mean. Any
    other entry is a further goal, with a name such as "tokens.share".
    """

    bounds: tuple[Bound, ...] = ()
    only_if: Mapping[str, float | None] = field(default_factory=dict)  # by reward, its least value or None for > 0
    weight: float | None = None
    schedule: Mapping[int, float] = field(default_factory=dict)  # the weight by optimizer step, in order
    share: float | None = None  # of the rollouts that must each be within the bounds
    per: str | None = None  # the column of the data for each of whose values the bounds hold
    train: bool = True  # whether it steers training. If not, only evaluations and the verdict judge it
    reward: str = ""
    is_placeholder: bool = False  # under the name of a reward that has only further goals

    @classmethod
    def of_levels(cls, levels: Mapping[str, float]) -> "Goal":
        """The goal with these values of at_least and at_most."""
        return cls(tuple(Bound(1 if key == "at_least" else -1, level) for key, level in levels.items()))

    @property
    def is_maximized(self) -> bool:
        return not (self.bounds or self.is_placeholder)

    @property
    def is_relative(self) -> bool:
        """Whether the levels for the final model depend on `start`."""
        return any(bound.factor for bound in self.bounds)

    @property
    def needs_start(self) -> bool:
        """Whether any level does, also one on the way there."""
        return self.is_relative or any(factor for bound in self.bounds for factor in bound.factors)

    @property
    def is_plain(self) -> bool:
        """Whether its bounds are numbers, and on the reward's mean over all the data."""
        return not (self.share or self.per or self.needs_start)

    @property
    def sides(self) -> list["Goal"]:
        """This goal as goals that are each judged by one limit: a band's floor and its ceiling, unless for a share."""
        return [self] if self.share else [replace(self, bounds=(bound,)) for bound in self.bounds]

    def at(self, step: float) -> "Goal":
        """This goal with the levels that training pursues at optimizer step `step`."""
        return replace(self, bounds=tuple(bound.at(step) for bound in self.bounds))

    def given(self, start: float | None) -> "Goal":
        """This goal with plain numbers for its levels, where `start` is known."""
        return self if start is None else replace(self, bounds=tuple(bound.given(start) for bound in self.bounds))

    @property
    def levels(self) -> dict[str, float]:
        """The levels by "at_least" and "at_most", of a goal that is not relative."""
        return {bound.key: bound.level for bound in self.bounds}

    def on_mean(self, start: float | None = None) -> "Goal":
        """The bounds on the mean of this goal's column: the reward, or for a share 1 where it is within the levels."""
        return Goal((Bound(1, self.share),) if self.share else self.given(start).bounds)

    def gap(self, mean: float) -> float:
        """How far `mean` is beyond the nearer bound. It is negative within them."""
        return max(bound.gap(mean) for bound in self.bounds)

    def loosened(self, tolerance: float) -> "Goal":
        """This goal with each level moved outwards by the share `tolerance` of its size."""
        if self.share:
            return replace(self, share=self.share * (1 - tolerance))
        moved = (
            each._replace(factor=each.factor * (1 - each.direction * tolerance))
            if each.factor
            else Bound(each.direction, each.level - each.direction * tolerance * abs(each.level))
            for each in self.bounds
        )
        return replace(self, bounds=tuple(moved))

    def show(self, value: float | None, digits: int = 3) -> str:
        """`value` with at least `digits` significant digits, and with more where rounding would take it to a level."""
        if value is None:
            return "none"

        def sides(number: float) -> list[tuple[bool, bool]]:
            return [(bound.gap(number) > 0, bound.gap(number) < 0) for bound in self.bounds]

        whole_digits = len(f"{abs(value):.0f}")
        texts = (f"{value:z.{count}g}" for count in range(max(digits, min(whole_digits, 12)), 18))
        return next(text for text in texts if sides(float(text)) == sides(value))

    def show_interval(self, interval: Sequence[float] | None) -> str:
        return f"[{self.show(interval[0])}, {self.show(interval[1])}]" if interval else "none"

    def describe_bounds(self, start: float | None = None) -> str:
        """The bounds as people read them, such as "≥ 0.95", "100 to 600" or "≤ start * 0.7 = 412 for 99%"."""
        levels = [
            bound.describe_level() + (f" = {_rounded(bound.given(start).level)}" if bound.factor else "")
            if start is not None
            else bound.describe_level()
            for bound in self.bounds
        ]
        sign = "".join("≥ " if bound.direction > 0 else "≤ " for bound in self.bounds if len(levels) == 1)
        return sign + " to ".join(levels) + (f" for {100 * self.share:.10g}%" if self.share else "")

    def describe(self) -> str:
        """The bounds, with the column that they hold for each value of."""
        return self.describe_bounds() + (f" per {self.per}" if self.per else "")


def _rounded(level: float) -> str:
    return f"{float(f'{level:.4g}'):zg}"


def scheduled(schedule: Mapping[int, float], step: float) -> float:
    """A schedule's value at `step`: linear between its points, and flat past its ends."""
    points = list(schedule.items())
    for (start, first), (end, last) in pairwise(points):
        if step < end:
            return first + (last - first) * max(step - start, 0) / (end - start)
    return points[-1][1]


class LengthRange(NamedTuple):
    """The range of a completion's length. Its upper end is where replies are cut off, and not where they would end."""

    shortest: float
    longest: float


def needs_a_range(goal: Goal) -> bool:
    """Whether a verdict on `goal` needs its reward's range. A share has its own, but the mean behind `start` does."""
    return bool(goal.bounds) and (goal.is_relative or not goal.share)


def cannot_be_missed(bound: Bound, ends: Range, start: float | None = None) -> bool:
    """Whether every value in the range `ends` is within `bound`: at this `start`, or else at any."""
    return all(bound.given(each).gap(value) <= 0 for each in (ends if start is None else [start]) for value in ends)


def is_in_range(value: float, ends: Range) -> bool:
    """Whether `value` is within `ends`, apart from its rounding to float32."""
    return ends[0] <= value <= ends[1] or any(math.isclose(value, end, rel_tol=1e-6) for end in ends)
