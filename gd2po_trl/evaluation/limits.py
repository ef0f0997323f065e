"""Confidence limits of a reward's mean that hold for any distribution within its range. The unit is the prompt."""

import math
from itertools import compress
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from gd2po_trl.evaluation.scores import Scores, mean_of_samples
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range

CONFIDENCE = 0.95
_MOST_AT_STAKE = 0.9  # of the wealth, so that one bad value does not end the betting
_MARGINS = np.geomspace(1, 1e-5, 400)  # as shares of the mean, 3% apart


class Evidence(NamedTuple):
    """What the limits are computed from: one quantity on the n prompts to which it applies."""

    means: NDArray[np.float64]  # (n,) with NaN where every call has failed
    lowest: NDArray[np.float64]  # (n,) the means, with each failed call at the low end of the range
    highest: NDArray[np.float64]  # (n,) and at the high end
    failed: NDArray[np.float64]  # (n,) the share of each prompt's calls that have failed
    ends: Range

    @classmethod
    def of(cls, scores: Scores, reward: str, within: Goal | None = None) -> "Evidence":
        """A reward's values, or 1 for each that is `within` a goal's levels and else 0. Repeated prompts count once."""
        values, failed = scores.of(reward)
        ends = scores.ranges[reward] or ZERO_TO_ONE  # without a range, only the means are used
        if within:  # a failed call has no value here, whatever `on_error` states
            is_within = np.all([bound.gap(values) <= 0 for bound in within.bounds], axis=0)
            values, ends = np.where(failed | np.isnan(values), np.nan, is_within), ZERO_TO_ONE
        applies = scores.applies(reward)
        # The order of the digests is as good as a random one.
        _, prompts = np.unique([row.identity for row in compress(scores.rows, applies)], return_inverse=True)

        def by_prompt(samples: NDArray[np.float64]) -> NDArray[np.float64]:
            rows = mean_of_samples(samples[applies])
            with np.errstate(invalid="ignore"):
                return np.bincount(prompts, np.nan_to_num(rows)) / np.bincount(prompts, ~np.isnan(rows))

        lowest, highest = (by_prompt(np.where(failed, end, values)) for end in ends)
        return cls(by_prompt(values), lowest, highest, by_prompt(np.where(failed, 1, 0 * values)), ends)

    @property
    def mean(self) -> float | None:
        known = self.means[~np.isnan(self.means)]
        return fmean(known) if len(known) else None

    def paired_with(self, before: "Evidence", factor: float) -> "Evidence":
        """Each prompt's value less `factor` times how far its start is from the mean start.

        That leaves the mean as it is, and a level that is relative to start has moved by the same mean start. So a
        limit of these values is one of the difference, prompt by prompt, in which how hard each prompt is cancels.
        """
        shift = factor * (before.mean or 0.0)
        low, high = self.ends
        return Evidence(
            self.means,
            self.lowest - factor * before.highest + shift,
            self.highest - factor * before.lowest + shift,
            (self.failed + factor * before.failed) / (1 + factor),
            (low - factor * high + shift, high - factor * low + shift),
        )

    def limit(self, side: int, error: float, level: float | None = None) -> float:
        """The mean's lower limit for `side` +1, or its upper one for −1, which is wrong with the chance `error`.

        A failed call counts as the range's end on that side. The limit will be compared with `level`.
        """
        worst, best = self.ends[::side]
        scaled_level = 0.0 if level is None else (level - worst) / (best - worst)
        return worst + (best - worst) * _lower_limit(self._scaled(side), error, scaled_level)

    def prompts_to_reach(self, level: float, side: int, error: float) -> float:
        """About how many prompts like these would bring the limit on `side` to `level`."""
        worst, best = self.ends[::side]
        values = self._scaled(side)
        level = (level - worst) / (best - worst)
        if (distance := values.mean() - level) <= 0:
            return math.inf
        for_spread = (NormalDist().inv_cdf(error) * values.std() / distance) ** 2
        return for_spread + _fewest_to_show(level / values.mean(), error)  # a rare worst value may be yet to come

    def _scaled(self, side: int) -> NDArray[np.float64]:
        """Each prompt's value, with 0 for the range's end on `side` and for a failed call, and 1 for the other end."""
        worst, best = self.ends[::side]
        return (((self.lowest if side > 0 else self.highest) - worst) / (best - worst)).clip(0, 1)


def fewest_prompts(goal: Goal, known_range: Range) -> float:
    """The fewest prompts on which a flawless model could pass a goal of one side. Infinite if it never could."""
    (bound,) = goal.on_mean().bounds
    low, high = ZERO_TO_ONE if goal.share else known_range
    worst, best = (low - bound.factor * high, high - bound.factor * low)[:: bound.direction]  # less factor × start
    error = (1 - CONFIDENCE) / (2 if goal.share and goal.is_relative else 1)
    return _fewest_to_show((bound.level - worst) / (best - worst), error)


def _lower_limit(values: NDArray[np.float64], error: float, level: float = 0.0) -> float:
    """A lower limit of the mean of values from 0 to 1, which is too high with a chance of at most `error`.

    That holds for any number of values and any distribution. Their order must not depend on their sizes.
    `level` is the value with which the limit will be compared.
    """
    if np.isin(values, (0, 1)).all():  # Clopper and Pearson's
        ones = values.sum()
        return float(stats.beta.ppf(error, ones, len(values) - ones + 1)) if ones else 0.0
    mean = values.mean()
    claims = np.sort([*(mean * (1 - _MARGINS[1:])), *[level] * bool(0 < level < mean)])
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


def _fewest_to_show(level: float, error: float) -> float:
    """How many values of 1 show that the mean of values from 0 to 1 is at least `level`. Infinite if none do."""
    return 1 if level <= 0 else math.inf if level >= 1 else math.ceil(math.log(error) / math.log(level))
