"""What held-out prompts show about one reward. The unit is the prompt, and its value is the mean of its samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gd2po_trl.goals.goal import Bound, Goal
from gd2po_trl.goals.limits import exact_limit, fewest_to_show
from gd2po_trl.goals.standing import CONFIDENCE, FEWEST_TO_MEET, Limits, errors

Range = tuple[float, float]  # the lowest and the highest value that a reward can take

_ZERO_TO_ONE = (0.0, 1.0)
_MOST_PROMPTS = 1e6  # worth naming


class PromptScore(NamedTuple):
    """One reward on the samples of one row."""

    identity: str  # a digest, which the rows of one prompt share
    mean: float | None  # None where no sample has a value
    failed: float = 0.0  # the share of the samples whose call has failed, among those to which the reward applies
    answered: float | None = None  # where some have failed, the mean of the others
    values: Sequence[float] | None = None  # of the samples that have answered, where those are stored
    slices: Mapping[str, str] = {}  # by column of the data
    start: "PromptScore | None" = None  # of the model before training

    @property
    def applies(self) -> bool:
        return self.mean is not None or bool(self.failed)

    def with_failures_as(self, value: float) -> float:
        others = self.answered if self.failed else self.mean
        return (1 - self.failed) * (others or 0) + self.failed * value


@dataclass(frozen=True)
class Evidence:
    """One reward on one evaluation set."""

    rows: Sequence[PromptScore]
    known_range: Range | None = None
    is_binary: bool = False  # every call that has answered gave 0 or 1

    @classmethod
    def of_samples(
        cls,
        identities: Sequence[str],
        values: Sequence[Sequence[float | None]],
        failed: Sequence[Sequence[bool]],
        known_range: Range | None,
    ) -> "Evidence":
        """From each row's samples: their values, with None for a missing one, and whether each call has failed."""
        rows = []
        seen: set[float] = set()
        for identity, of_row, flags in zip(identities, values, failed, strict=True):
            scored = [value for value in of_row if value is not None]
            answered = [value for value, flag in zip(of_row, flags, strict=True) if value is not None and not flag]
            seen.update(answered)
            row = PromptScore(identity, _mean(scored), values=answered)
            if failures := sum(flags):
                row = row._replace(failed=failures / (failures + len(answered)), answered=_mean(answered))
            rows.append(row)
        if known_range and not all(is_in_range(value, known_range) for value in seen):
            known_range = None  # a subclass has changed the rewards
        return cls(rows, known_range, bool(seen) and seen <= {0, 1})

    def with_context(
        self, slices: Mapping[str, Sequence[str]], start: Sequence[PromptScore | None] | None
    ) -> "Evidence":
        """This evidence with each row's `slices`, by column, and its score before training."""
        rows = [
            row._replace(
                slices={name: each[index] for name, each in slices.items()}, start=start[index] if start else None
            )
            for index, row in enumerate(self.rows)
        ]
        return replace(self, rows=rows)

    def only(self, is_kept: Iterable[bool]) -> "Evidence":
        """The evidence of some of the rows."""
        return replace(self, rows=list(compress(self.rows, is_kept)))

    @cached_property
    def _prompts(self) -> list[list[PromptScore]]:
        """The rows of each prompt to which the reward applies. The digests' order is as good as a random one."""
        by_identity = defaultdict(list)
        for row in self.rows:
            if row.applies:
                by_identity[row.identity].append(row)
        return [by_identity[identity] for identity in sorted(by_identity)]

    @property
    def applies(self) -> bool:
        return bool(self._prompts)

    @property
    def prompts(self) -> int:
        return len(self._prompts)

    @cached_property
    def _means(self) -> NDArray[np.float64]:
        means = (_mean([row.mean for row in rows if row.mean is not None]) for rows in self._prompts)
        return np.array([mean for mean in means if mean is not None])

    @property
    def mean(self) -> float | None:
        return fmean(self._means) if len(self._means) else None

    def limits(self, goal: Goal, bound_count: int, confidence: float = CONFIDENCE) -> Limits:
        """The limits by which `goal` is judged, in a model with `bound_count` bounds.

        A failed call counts as the range's lowest value for the lower limit, and as its highest for the upper one.
        """
        mean = self.mean
        prompts = len(self._prompts)
        has_failures = any(row.failed for row in self.rows)
        if prompts and (ends := self._range_for(goal)):
            below, above = errors(goal, mean, bound_count, confidence)
            lower = self._limit(ends, below, goal)
            upper = self._limit((ends[1], ends[0]), above, goal)
            return Limits(mean, (lower, upper), prompts, is_exact=True, has_failures=has_failures)
        if has_failures or mean is None or prompts == 1:
            return Limits(mean, prompts=prompts, has_failures=has_failures)
        return Limits.from_spread(goal, mean, float(self._means.std(ddof=1)), prompts, bound_count, confidence)

    def more_prompts(self, bound: Bound, bound_count: int, confidence: float) -> int | None:
        """About how many more prompts like these would decide `bound`. None if no number within reason would."""
        ends = self._range_for(Goal((bound,)))
        if self.mean is None or (not ends and any(row.failed for row in self.rows)):
            return None
        would_pass = bound.gap(self.mean) < 0
        error = (1 - confidence) / (1 if would_pass else bound_count)
        side = bound.direction if would_pass else -bound.direction  # +1 where the lower limit decides
        if ends:
            start, end = ends[::side]
            values = self._scaled((start, end))
            level = (bound.level - start) / (end - start)
        else:
            values, level = side * self._means, side * bound.level
        if (distance := values.mean() - level) <= 0:
            return None
        needed = (NormalDist().inv_cdf(error) * values.std() / distance) ** 2
        # Within a range, so many are needed even without any spread, since a rare worst value may be yet to come.
        needed = needed + fewest_to_show(level / values.mean(), error) if ends else max(needed, FEWEST_TO_MEET)
        more = max(needed - len(values), len(values) / 10, 1)
        return round(float(f"{more:.2g}")) if needed < _MOST_PROMPTS else None

    def _range_for(self, goal: Goal) -> Range | None:
        """Values of only 0 and 1 may be those of a count, so they do not show a bound that all such values meet."""
        is_share = self.is_binary and all(map(_suits_a_share, goal.bounds))
        return _ZERO_TO_ONE if is_share and not self.known_range else self.known_range

    def _scaled(self, ends: Range) -> NDArray[np.float64]:
        """Each prompt's value, with 0 for the first of `ends` and for a failed call, and 1 for the second."""
        start, end = ends
        values = np.array([fmean(row.with_failures_as(start) for row in rows) for rows in self._prompts])
        return ((values - start) / (end - start)).clip(0, 1)

    def _limit(self, ends: Range, error: float, goal: Goal) -> float:
        """The limit on the side of the first of `ends`."""
        start, end = ends
        levels = [(bound.level - start) / (end - start) for bound in goal.bounds]
        return start + (end - start) * exact_limit(self._scaled(ends), error, levels)


def fewest_prompts(goal: Goal, known_range: Range | None, is_binary: bool) -> float:
    """The fewest prompts on which a flawless model could pass a goal of one bound. Infinite if it never could."""
    (bound,) = goal.on_mean().bounds
    if goal.share:
        known_range = _ZERO_TO_ONE
    elif bound.factor and (ends := known_range or (_ZERO_TO_ONE if is_binary else None)):
        known_range = ends[0] - bound.factor * ends[1], ends[1] - bound.factor * ends[0]  # of the difference
    ends = known_range or (_ZERO_TO_ONE if is_binary and _suits_a_share(bound) else None)
    if ends is None:
        return FEWEST_TO_MEET
    worst, best = ends[:: bound.direction]
    return fewest_to_show((bound.level - worst) / (best - worst), 1 - CONFIDENCE)


def is_in_range(value: float, ends: Range) -> bool:
    """Whether `value` is within `ends`, apart from its rounding to float32."""
    return ends[0] <= value <= ends[1] or any(math.isclose(value, end, rel_tol=1e-6) for end in ends)


def _suits_a_share(bound: Bound) -> bool:
    return 0 < bound.level <= 1 if bound.direction > 0 else 0 <= bound.level < 1


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
