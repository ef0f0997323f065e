"""How far inside a level the controller aims: as far as a verdict needs. docs/goals.md gives the reasons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gd2po_trl.goals.columns import Column
from gd2po_trl.goals.goal import Bound

# The prompts of the smallest evaluation set, by a column of the data and its slice; (None, None) for whole sets.
HeldOutPrompts = Mapping[tuple[str | None, str | None], int]

_ONE_SIDED_95 = 1.65
_FEWEST_PROMPTS, _ASSUMED_PROMPTS = 30, 500
_UNSEEN_WORST_VALUES = 3.0  # −ln 0.05
_ROOM_FOR_A_CONSTANT_RATE = 0.075
_ROOM_AMONG_SLICES = 0.15
_ROOM_FOR_NOISE = 0.35  # standard errors of a batch's mean


@dataclass(frozen=True)
class Margins:
    """What the margins of a run depend on. A `fixed` one, in spreads, takes the place of `margin_for`."""

    fixed: float | None = None
    held_out_prompts: HeldOutPrompts = field(default_factory=dict)
    rate_stays_high: bool = False
    ranges: Mapping[str, tuple[float, float] | None] = field(default_factory=dict)  # by reward

    def in_spreads(self, column: Column) -> float:
        return (
            margin_for(self._prompts(column), self.rate_stays_high, column.size) if self.fixed is None else self.fixed
        )

    def for_range(self, column: Column, key: str) -> float:
        """The further margin of the column's bound `key`, in the column's units."""
        ends = (0.0, 1.0) if column.goal.share else self.ranges.get(column.goal.reward)
        (bound,) = (bound for bound in column.target.bounds if bound.key == key)
        return room_for_range(bound, ends, self._prompts(column)) if ends else 0.0

    def _prompts(self, column: Column) -> int | None:
        return self.held_out_prompts.get((column.goal.per, column.slice))


def margin_for(held_out_prompts: int | None = None, rate_stays_high: bool = False, size: float = 1.0) -> float:
    """By how many spreads to aim inside a level, so that this many held-out prompts can show that it is met.

    A set that is too small to show anything counts as none. A larger one than is assumed takes nothing off, since the
    model's own swings need that much. They last to the end where the learning rate does not fall. A slice that
    has the share `size` of the data is assumed to have that share of the prompts, and swings as much more.
    """
    assumed = max(_ASSUMED_PROMPTS * size, _FEWEST_PROMPTS)
    is_usable = held_out_prompts is not None and held_out_prompts >= _FEWEST_PROMPTS
    prompts = min(held_out_prompts or 0, assumed) if is_usable else assumed
    return _ONE_SIDED_95 / math.sqrt(prompts) + _ROOM_FOR_A_CONSTANT_RATE * rate_stays_high


def room_among_slices(margin: float) -> float:
    """The spreads to add to a slice's `margin`, since the worst slice decides. A rare one has enough already."""
    return min(_ROOM_AMONG_SLICES, max(margin_for(_FEWEST_PROMPTS) - margin, 0.0))


def room_for_noise(rollouts: float, bounded_columns: int) -> float:
    """The spreads to add to the margin, since a batch's noise makes the model swing, and every bound must hold."""
    return _ROOM_FOR_NOISE * math.sqrt(min(bounded_columns, 9) / rollouts)


def room_for_range(bound: Bound, known_range: tuple[float, float], held_out_prompts: int | None) -> float:
    """How much further inside to aim, in the reward's units, where a verdict's limits will rest on its range.

    Those allow for about three worst values that the prompts have not shown. A rare cost must not be driven to 0
    for that, so this takes at most a quarter of the way to the best value.
    """
    if held_out_prompts is None or held_out_prompts < _FEWEST_PROMPTS:
        return 0.0
    worst, best = known_range[:: bound.direction]
    return max(min(_UNSEEN_WORST_VALUES * bound.gap(worst) / held_out_prompts, -bound.gap(best) / 4), 0.0)
