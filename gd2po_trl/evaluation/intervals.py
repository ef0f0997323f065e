"""Means with 95% confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)
_T_BY_FREEDOM = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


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
    count, observed = len(outcomes), statistics.fmean(outcomes)
    spread = _Z * math.sqrt(observed * (1 - observed) / count + (_Z / count) ** 2 / 4)
    center, scale = observed + _Z**2 / (2 * count), 1 + _Z**2 / count
    return Estimate(observed, (max(0.0, (center - spread) / scale), min(1.0, (center + spread) / scale)))


def mean(values: Sequence[float]) -> Estimate:
    """The mean, with Student's interval. One value has no interval."""
    if len(values) < 2:
        return Estimate(values[0] if values else None, None)
    center = statistics.fmean(values)
    margin = _t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(center, (center - margin, center + margin))


def _t_quantile(freedom: int) -> float:
    # Fisher's expansion, within 0.004 from five degrees of freedom on.
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _T_BY_FREEDOM.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
