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

from gd2po_trl.goals.goal import ZERO_TO_ONE, Bound, Goal, Range, is_in_range
from gd2po_trl.goals.limits import exact_limit, fewest_to_show
from gd2po_trl.goals.standing import CONFIDENCE, NO_RANGE, Limits, errors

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
    known_range: Range | None = None  # without it nothing is decided, since any value may be yet to come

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
        for identity, of_row, flags in zip(identities, values, failed, strict=True):
            scored = [value for value in of_row if value is not None]
            answered = [value for value, flag in zip(of_row, flags, strict=True) if value is not None and not flag]
            row = PromptScore(identity, _mean(scored), values=answered)
            if failures := sum(flags):
                row = row._replace(failed=failures / (failures + len(answered)), answered=_mean(answered))
            rows.append(row)
        return cls(rows, _if_it_holds(known_range, rows))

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
        return replace(self, rows=rows, known_range=_if_it_holds(self.known_range, filter(None, start or ())))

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
        """The limits by which `goal` is judged, in a model with `bound_count` bounds."""
        has_failures = any(row.failed for row in self.rows)
        if not (self.prompts and self.known_range):
            obstacle = NO_RANGE if self.prompts else None
            return Limits(self.mean, prompts=self.prompts, has_failures=has_failures, obstacle=obstacle)
        below, above = errors(goal, self.mean, bound_count, confidence)
        interval = self.limit(1, below, goal.bounds), self.limit(-1, above, goal.bounds)
        return Limits(self.mean, interval, self.prompts, is_exact=True, has_failures=has_failures)

    def limit(self, side: int, error: float, bounds: Sequence[Bound] = ()) -> float:
        """The mean's lower limit for `side` +1, or its upper one for −1, which is wrong with the chance `error`.

        A failed call counts as the range's value on that side. The limit will be compared with the `bounds`.
        """
        worst, best = self._ends(side)
        levels = [(bound.level - worst) / (best - worst) for bound in bounds]
        return worst + (best - worst) * exact_limit(self._scaled(side), error, levels)

    def more_prompts(self, bound: Bound, bound_count: int, confidence: float) -> int | None:
        """About how many more prompts like these would decide `bound`. None if no number within reason would."""
        if self.mean is None or not self.known_range:
            return None
        would_pass = bound.gap(self.mean) < 0
        error = (1 - confidence) / (1 if would_pass else bound_count)
        needed = self._prompts_to_decide(bound, bound.direction if would_pass else -bound.direction, error)
        more = max(needed - self.prompts, self.prompts / 10, 1)
        return round(float(f"{more:.2g}")) if needed < _MOST_PROMPTS else None

    def _prompts_to_decide(self, bound: Bound, side: int, error: float) -> float:
        """About how many prompts like these would bring the limit on `side` to the bound's level."""
        worst, best = self._ends(side)
        values = self._scaled(side)
        level = (bound.level - worst) / (best - worst)
        if (distance := values.mean() - level) <= 0:
            return math.inf
        for_spread = (NormalDist().inv_cdf(error) * values.std() / distance) ** 2
        return for_spread + fewest_to_show(level / values.mean(), error)  # a rare worst value may be yet to come

    def _ends(self, side: int) -> Range:
        assert self.known_range
        first, second = self.known_range[::side]
        return first, second

    def _scaled(self, side: int) -> NDArray[np.float64]:
        """Each prompt's value, with 0 for the range's end on `side` and for a failed call, and 1 for the other end."""
        worst, best = self._ends(side)
        values = np.array([fmean(row.with_failures_as(worst) for row in rows) for rows in self._prompts])
        return ((values - worst) / (best - worst)).clip(0, 1)


def fewest_prompts(goal: Goal, known_range: Range) -> float:
    """The fewest prompts on which a flawless model could pass a goal of one bound. Infinite if it never could."""
    (bound,) = goal.on_mean().bounds
    low, high = ZERO_TO_ONE if goal.share else known_range
    worst, best = (low - bound.factor * high, high - bound.factor * low)[:: bound.direction]  # less factor × start
    error = (1 - CONFIDENCE) / (2 if goal.share and goal.is_relative else 1)
    return fewest_to_show((bound.level - worst) / (best - worst), error)


def _if_it_holds(ends: Range | None, rows: Iterable[PromptScore]) -> Range | None:
    """`ends`, unless a value is outside: a subclass may change the rewards, and a resumed run their range."""
    return ends if ends and all(is_in_range(value, ends) for row in rows for value in row.values or ()) else None


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
