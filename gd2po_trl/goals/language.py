"""Reads and checks `reward_goals`. Imports no torch, so that a command can refuse a bad goal at once."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Real
from typing import Literal, NamedTuple

from gd2po_trl.messages import UserError, excerpt, suggest

KEPT_UNDER_A_BOUND = 0.75
GOAL_KEYS = ("at_least", "at_most", "only_if", "weight")
_EXAMPLE = "{format: {at_least: 0.95}}"
_FLOAT32_RESOLUTION = 2.0**-23


class Bound(NamedTuple):
    """A floor or a ceiling on a reward's mean."""

    direction: int  # +1 for at_least, −1 for at_most
    level: float  # what the final model must meet
    schedule: tuple[tuple[int, float], ...] = ()  # the steps and levels on the way there, in order

    def at(self, step: float) -> "Bound":
        """The bound that training pursues at optimizer step `step`."""
        return Bound(self.direction, scheduled(dict(self.schedule), step)) if self.schedule else self

    def gap(self, mean: float) -> float:
        """How far `mean` is on the wrong side of the level. The rounding of float32 rewards counts as 0."""
        gap = self.direction * (self.level - mean)
        return 0.0 if abs(gap) <= _FLOAT32_RESOLUTION * abs(self.level) else gap

    @property
    def key(self) -> Literal["at_least", "at_most"]:
        """The key that states this bound in `reward_goals`."""
        return "at_least" if self.direction > 0 else "at_most"


@dataclass(frozen=True)
class Goal:
    """One reward's entry in `reward_goals`. A reward without a bound is maximized."""

    bounds: tuple[Bound, ...] = ()
    only_if: Mapping[str, float | None] = field(default_factory=dict)  # by reward, its least value or None for > 0
    weight: float | None = None
    schedule: Mapping[int, float] = field(default_factory=dict)  # the weight by optimizer step, in order

    def at(self, step: float) -> "Goal":
        """This goal with the levels that training pursues at optimizer step `step`."""
        return replace(self, bounds=tuple(bound.at(step) for bound in self.bounds))

    def gap(self, mean: float) -> float:
        """How far `mean` is beyond the nearer bound. It is negative within them."""
        return max(bound.gap(mean) for bound in self.bounds)

    def loosened(self, share: float) -> "Goal":
        """This goal with each level moved outwards by `share` of its size."""
        moved = (Bound(each.direction, each.level - each.direction * share * abs(each.level)) for each in self.bounds)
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

    def describe_bounds(self) -> str:
        """The bounds as people read them, such as "≥ 0.95" or "100 to 600"."""
        if len(self.bounds) == 2:
            return f"{self.bounds[0].level:g} to {self.bounds[1].level:g}"
        return "".join(f"{'≥' if bound.direction > 0 else '≤'} {bound.level:g}" for bound in self.bounds)


def scheduled(schedule: Mapping[int, float], step: float) -> float:
    """A schedule's value at `step`: linear between its points, and flat past its ends."""
    points = list(schedule.items())
    for (start, first), (end, last) in pairwise(points):
        if step < end:
            return first + (last - first) * max(step - start, 0) / (end - start)
    return points[-1][1]


def parse_goals(given: object) -> dict[str, Goal]:
    """Read `reward_goals` into each reward's goal. A reward comes after those that its `only_if` names."""
    if not isinstance(given, Mapping | None):
        raise UserError(f"reward_goals must be a mapping such as {_EXAMPLE}, not {excerpt(given)}.")
    goals = {str(name): _parse_goal(f"reward_goals of {str(name)!r}", entry) for name, entry in (given or {}).items()}
    try:
        order = graphlib.TopologicalSorter({name: goal.only_if for name, goal in goals.items()}).static_order()
        ranks = {name: rank for rank, name in enumerate(order)}
    except graphlib.CycleError as error:
        circle = " only if ".join(reversed(error.args[1]))
        raise UserError(f"reward_goals: a condition depends on itself, in a circle: {circle}.") from None
    return dict(sorted(goals.items(), key=lambda item: ranks[item[0]] if item[1].only_if else -1))


def check_reward_names(goals: Mapping[str, Goal], names: Sequence[str]) -> None:
    """Refuse goals that name a reward which is not among `names`."""
    for name in (*goals, *(other for goal in goals.values() for other in goal.only_if)):
        if name not in names:
            raise UserError(
                f"reward_goals names {name!r}, which is no reward.{suggest(name, names)} The rewards: {list(names)}."
            )


def keep_fraction_under(goals: Mapping[str, Goal], conflict_filter: str, given: float | None) -> float | None:
    """The `target_keep_fraction` to use: the `given` one, or three quarters where there is a bound.

    A bound is a trade-off that the user has asked for, and a fixed τ drops exactly the rollouts that make it.
    """
    has_bound = any(goal.bounds for goal in goals.values())
    return KEPT_UNDER_A_BOUND if has_bound and conflict_filter == "snr" and given is None else given


def _parse_goal(where: str, entry: object) -> Goal:
    if not isinstance(entry, Mapping):
        raise UserError(f"{where} must be a mapping with some of {GOAL_KEYS}, as in {_EXAMPLE}; not {excerpt(entry)}.")
    for key in entry:
        if key not in GOAL_KEYS:
            nearest = {"min": "at_least", "max": "at_most", "floor": "at_least", "ceiling": "at_most"}.get(key, key)
            raise UserError(f"{where}: unknown key {excerpt(key)}.{suggest(nearest, GOAL_KEYS)} The keys: {GOAL_KEYS}.")
    sides = (("at_least", 1), ("at_most", -1))
    bounds = tuple(_parse_bound(direction, entry[key], f"{where}: {key}") for key, direction in sides if key in entry)
    if len(bounds) == 2:
        _check_band(*bounds, where)
    only_if = _parse_condition(entry["only_if"], where) if "only_if" in entry else {}
    if not isinstance(entry.get("weight"), Mapping):
        return Goal(bounds, only_if, _number(entry["weight"], f"{where}: weight") if "weight" in entry else None)
    if bounds:
        raise UserError(
            f"{where}: as a weight, a schedule cannot go with a bound, under which the trainer sets the weight. "
            "The bound's level can be a schedule."
        )
    return Goal(only_if=only_if, schedule=_parse_schedule(entry["weight"], f"{where}: weight"))


def _parse_bound(direction: int, level: object, where: str) -> Bound:
    if not isinstance(level, Mapping):
        return Bound(direction, _number(level, where))
    points = tuple(_parse_schedule(level, where).items())
    return Bound(direction, points[-1][1], points)


def _check_band(floor: Bound, ceiling: Bound, where: str) -> None:
    for step in sorted(dict(floor.schedule + ceiling.schedule)) or [0]:
        if (least := floor.at(step).level) > (most := ceiling.at(step).level):
            when = f" at step {step}" if floor.schedule or ceiling.schedule else ""
            raise UserError(f"{where}: at_least {least:g} is above at_most {most:g}{when}.")


def _parse_condition(condition: object, where: str) -> dict[str, float | None]:
    if isinstance(condition, Mapping) and condition:
        return {str(name): _number(least, f"{where}: only_if of {name!r}") for name, least in condition.items()}
    names = list(condition) if isinstance(condition, list | tuple) else [condition]
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(
            f"{where}: only_if must name a reward, or map rewards to their least values; not {excerpt(condition)}."
        )
    return dict.fromkeys(map(str, names))


def _parse_schedule(points: Mapping[object, object], where: str) -> dict[int, float]:
    steps = [str(step) for step in points]  # JSON has only text for keys
    if (
        not steps
        or not all(step.isdecimal() and len(step) < 16 for step in steps)
        or len({*map(int, steps)}) < len(steps)
    ):
        raise UserError(
            f"{where}: a schedule maps distinct optimizer steps, from 0, to numbers; not {excerpt(points)}."
        )
    values = (_number(value, f"{where} at step {step}") for step, value in points.items())
    return dict(sorted(zip(map(int, steps), values, strict=True)))


def _number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < 1e38:  # type: ignore[operator]
        raise UserError(f"{what} must be a finite number, not {excerpt(value)}.")
    return float(value)
