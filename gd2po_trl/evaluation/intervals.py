"""Means with 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

_LEVEL = 0.95


class Estimate(NamedTuple):
    """A mean and its 95% confidence interval. Either is None where there are too few values."""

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
    return from_spread(statistics.fmean(values), statistics.stdev(values), len(values))


def of_reward(values: Sequence[float]) -> Estimate:
    """The mean of a reward, with Wilson's interval if all values are 0 or 1, and Student's otherwise.

    For such a share, Student's interval could reach outside [0, 1].
    """
    return share(values) if values and set(values) <= {0, 1} else mean(values)


def of_shares(values: Sequence[float]) -> Estimate:
    """The mean of values from 0 to 1, such as each prompt's share of right answers."""
    return as_share(of_reward(values))


def as_share(estimate: Estimate) -> Estimate:
    """`estimate` with its interval clipped to [0, 1]."""
    center, interval = estimate
    return Estimate(center, interval and (max(interval[0], 0.0), min(interval[1], 1.0)))


def at_least_as_wide(estimate: Estimate, other: Estimate) -> Estimate:
    """`estimate`, with each side of its interval as long as that of `other` where that is longer."""
    if estimate.mean is None or estimate.interval is None or other.mean is None or other.interval is None:
        return estimate
    low, high = (end + estimate.mean - other.mean for end in other.interval)
    return Estimate(estimate.mean, (min(estimate.interval[0], low), max(estimate.interval[1], high)))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Subtract independent estimates, from their intervals alone (Newcombe's method, which also suits Wilson's)."""
    if first.mean is None or second.mean is None:
        return Estimate(None, None)
    center = first.mean - second.mean
    if first.interval is None or second.interval is None:
        return Estimate(center, None)
    below = math.hypot(first.mean - first.interval[0], second.interval[1] - second.mean)
    above = math.hypot(first.interval[1] - first.mean, second.mean - second.interval[0])
    return Estimate(center, (center - below, center + above))


def from_spread(center: float, std: float, count: int) -> Estimate:
    """An estimate with Student's interval, from the mean, standard deviation and count of the values."""
    margin = float(stats.t.interval(_LEVEL, count - 1)[1]) * std / math.sqrt(count) if count > 1 else None
    return Estimate(center, None if margin is None else (center - margin, center + margin))
