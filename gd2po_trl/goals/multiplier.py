"""One bound's Lagrange multiplier: the proportional-integral rule that moves it, and how far inside its level it aims.

After Stooke et al. (arXiv 2007.03964) and Constrained GRPO (arXiv 2602.05863). For a batch of n values, the level c,
d = +1 for at_least and −1 for at_most, and a run of T batches of which the share f is done:

    spread     = √(running mean of (r − c)² over the earlier batches)
    gap        = d · (c − mean) / spread + margin
    far(x)     = max(x − 0.3, 0)
    integral   = clip(integral + 24 / T · (0.25 + 0.75 f) · (gap − 0.8 far(lasting gap)), 0, 50)
    multiplier = clip(integral + (1 + 4 f) · recent gap + 4 (1 − f) · far(recent gap), 0, 50)

The recent gap is a running mean over at least 32 rollouts, and the lasting gap one over about 7 batches. A slice
follows the same rule, on the batches that have it, with a recent gap over as many rollouts as a full batch has.
Inside its aim, its gaps count only by its share of a full batch. Outside, they add up faster, 2.5 times at most.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from gd2po_trl.goals.columns import Column
from gd2po_trl.goals.goal import Bound

CAP = 50.0
_MEMORY = 0.95
_INTEGRAL_GAIN = 24.0  # for a whole run
_RECENT_ROLLOUTS = 32
_LASTING_MEMORY = 0.85
_MOST_HASTE = 2.5
_FAR = 0.3  # spreads
_WIDEST_RECENT_GAP = 3.0
_WIDEST_GAP = 20.0  # so wide that one rare event in a small batch counts in full
_SHORTEST_RUN, _ASSUMED_RUN, _LONGEST_RUN = 40, 120, 2000  # batches
# The prompts of the smallest evaluation set, by a column of the data and its slice; (None, None) for whole sets.
HeldOutPrompts = Mapping[tuple[str | None, str | None], int]

_ONE_SIDED_95 = 1.65
_FEWEST_PROMPTS, _ASSUMED_PROMPTS = 30, 500
_UNSEEN_WORST_VALUES = 3.0  # −ln 0.05
_ROOM_FOR_A_CONSTANT_RATE = 0.075
_ROOM_AMONG_SLICES = 0.15
_ROOM_FOR_NOISE = 0.35  # standard errors of a batch's mean


@dataclass
class BoundState:
    """What the controller remembers of one bound. Nothing in it depends on the level, so that may change."""

    integral: float
    multiplier: float  # the size of the reward's weight
    scale: float | None = None  # the reward's first spread, so that gaps compare across rewards and over a run
    batches: int = 0
    first_step: int = 0
    mean: float = 0.0  # running
    variance: float = 0.0  # running
    recent_gap: float = 0.0
    lasting_gap: float = 0.0

    def update(
        self, bound: Bound, values: Tensor, margin: float, room: float, step: int, max_steps: int, pace: float = 1.0
    ) -> None:
        """Take one step of the rule, from the bounded reward's values in one batch.

        Args:
            margin: In spreads.
            room: The most that the aim may lie inside the level, in the reward's units.
            max_steps: Of the run, or 0 where that is not known.
            pace: The share of a full batch that `values` are. One prompt of a rare slice must not swing its weight.
        """
        mean = float(values.mean())
        variance = float((values - values[0]).var(correction=0))  # exactly 0 for equal values
        shortfall = bound.gap(mean)
        self.scale = self.scale or float(values.std()) or abs(shortfall) or 1.0
        if not self.batches:
            self.first_step = step
        # A batch's own spread would bias its gap: one without a rare event has none.
        earlier_spread = math.hypot(math.sqrt(self.variance), bound.gap(self.mean)) if self.batches else 0.0
        own_spread = math.hypot(math.sqrt(variance), shortfall)
        gap = 0.0  # where every value is at the level, as under at_least: 1, no model could do better
        if own_spread:
            spread = earlier_spread or own_spread
            gap = shortfall / spread + min(margin, room / spread)

        run_length, progress = self._place_in_the_run(step, max_steps)
        self.batches += 1
        self._remember(mean, variance)
        # The rare event itself must not raise its own weight much, or its cost would be driven to 0.
        rate = min(max(len(values) / _RECENT_ROLLOUTS, 1 / self.batches), pace)
        self.recent_gap += rate * (_clip(gap, -_WIDEST_RECENT_GAP, _WIDEST_RECENT_GAP) - self.recent_gap)
        self.lasting_gap += max(1 - _LASTING_MEMORY, 1 / self.batches) * (self.recent_gap - self.lasting_gap)
        # A model takes a while to come from far away. Adding all of that gap up would make it overshoot.
        added = _clip(gap, -_WIDEST_GAP, _WIDEST_GAP) - 0.8 * max(self.lasting_gap - _FAR, 0)
        # A small slice is often inside its level by luck. If its weight let go, it would fall back too late to mend.
        added, recent = (value * (pace if value < 0 else 1) for value in (added, self.recent_gap))
        # It also has little say in the update, so its weight has further to rise.
        added *= min(1 / pace, _MOST_HASTE) if added > 0 else 1
        # Both gains start low, so that the model explores and learns its main skill before the bounds pull hard.
        integral_gain = _INTEGRAL_GAIN / run_length * (0.25 + 0.75 * progress)
        self.integral = _clip(self.integral + integral_gain * added, 0, CAP)
        # A bound that is far away pulls hard at once, or the model may settle on answers that all miss it.
        pull = (1 + 4 * progress) * recent + 4 * (1 - progress) * max(recent - _FAR, 0)
        self.multiplier = _clip(self.integral + pull, 0, CAP)

    def _remember(self, mean: float, variance: float) -> None:
        rate = max(1 - _MEMORY, 1 / self.batches)
        change = mean - self.mean
        self.mean += rate * change
        self.variance = (1 - rate) * (self.variance + rate * change**2) + rate * variance

    def _place_in_the_run(self, step: int, max_steps: int) -> tuple[float, float]:
        """The run's length in batches, and the share of it that is done."""
        if max_steps <= 0:
            return _ASSUMED_RUN, min(self.batches / _ASSUMED_RUN, 1)
        batches_a_step = self.batches / (step - self.first_step) if step > self.first_step else 1
        length = _clip(max_steps * batches_a_step, _SHORTEST_RUN, _LONGEST_RUN)
        return length, min(step * batches_a_step / length, 1)


def _clip(value: float, lowest: float, highest: float) -> float:
    return float(min(max(value, lowest), highest))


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
