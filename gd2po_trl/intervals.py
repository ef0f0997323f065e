"""Means with 95% confidence intervals."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

_LEVEL = 0.95


class Estimate(NamedTuple):
    mean: float | None
    interval: tuple[float, float] | None

    def show(self, spec: str = ".3f") -> str:
        if self.mean is None:
            return "none"
        bounds = "" if self.interval is None else f" [{self.interval[0]:{spec}}, {self.interval[1]:{spec}}]"
        return f"{self.mean:{spec}}{bounds}"


def share(outcomes: Sequence[float]) -> Estimate:
    """The share of ones, with Wilson's interval, which also holds near 0 and 1."""
    interval = stats.binomtest(int(sum(outcomes)), len(outcomes)).proportion_ci(_LEVEL, method="wilson")
    return Estimate(statistics.fmean(outcomes), (float(interval.low), float(interval.high)))


def mean(values: Sequence[float]) -> Estimate:
    """The mean, with Student's interval. One value has no interval."""
    if len(values) < 2:
        return Estimate(values[0] if values else None, None)
    center, margin = statistics.fmean(values), stats.t.interval(_LEVEL, len(values) - 1)[1] * stats.sem(values)
    return Estimate(center, (center - float(margin), center + float(margin)))


def of_reward(values: Sequence[float]) -> Estimate:
    """A reward of only 0 and 1 is a share, for which Student's interval would reach past what is possible."""
    return share(values) if values and set(values) <= {0, 1} else mean(values)
