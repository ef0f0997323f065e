"""One-sided confidence limits of a mean. Each is a lower limit; the upper one is that of the mirrored values."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_MOST_AT_STAKE = 0.9  # of the wealth, so that one bad value does not end the betting
_MARGINS = np.geomspace(1, 1e-5, 400)  # as shares of the mean, 3% apart


def students_limit(mean: float, std: float, count: int, error: float) -> float:
    """Student's lower limit, which is only approximate where the values are not normal."""
    return mean - float(stats.t.isf(error, count - 1)) * std / math.sqrt(count)


def exact_limit(values: NDArray[np.float64], error: float, levels: Sequence[float] = ()) -> float:
    """A lower limit of the mean of values from 0 to 1, which is too high with a chance of at most `error`.

    That holds for any number of values and any distribution. Their order must not depend on their sizes.
    `levels` are the values with which the limit will be compared.
    """
    if np.isin(values, (0, 1)).all():  # Clopper and Pearson's
        ones = values.sum()
        return float(stats.beta.ppf(error, ones, len(values) - ones + 1)) if ones else 0.0
    mean = values.mean()
    claims = np.sort([*(mean * (1 - _MARGINS[1:])), *(level for level in levels if 0 < level < mean)])
    refuted = np.logical_and.accumulate(_refuted_by_betting(values, claims, error))
    return float(claims[refuted].max(initial=0.0))


def _refuted_by_betting(values: NDArray[np.float64], claims: NDArray[np.float64], error: float) -> NDArray[np.bool_]:
    """For each claim that the mean is at most m, whether bets against it multiply the wealth by 1 / `error`.

    If the claim is true, no bet gains on average, so by Ville's inequality that happens with a chance of at most
    `error` (Waudby-Smith and Ramdas, arXiv 2010.09686). Any stake that looks only at earlier values keeps this so.
    Ours is the one that would just reach the target with the values that are left.
    """
    lacking = np.full(len(claims), -math.log(error))  # log of the target over the wealth
    squares = claims**2 / 4  # as if one poor value had been seen, so that the first stakes are modest
    highest = _MOST_AT_STAKE / claims
    for seen, value in enumerate(values):
        stake = np.sqrt(2 * lacking * (seen + 1) / (squares * (len(values) - seen)))
        lacking = np.maximum(lacking - np.log1p(np.minimum(stake, highest) * (value - claims)), 0)
        squares += (value - claims) ** 2
    return lacking == 0


def fewest_to_show(level: float, error: float) -> float:
    """How many values of 1 show that the mean of values from 0 to 1 is at least `level`. Infinite if none do."""
    return 1 if level <= 0 else math.inf if level >= 1 else math.ceil(math.log(error) / math.log(level))
