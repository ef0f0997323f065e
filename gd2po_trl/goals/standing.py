"""How a reward stands against its bounds. Everything that says "met" or "missed" asks `standing`."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gd2po_trl.goals.language import Goal


class Standing(NamedTuple):
    """The result of holding one mean reward against the bounds of its goal."""

    is_met: bool
    gap: float | None  # in the reward's units, and positive where the mean is on the wrong side
    is_within_noise: bool  # the mean's confidence interval reaches across a bound
    is_undecided: bool = False  # some calls of the reward have failed, so that the bound is neither met nor missed

    @property
    def word(self) -> str:
        return "undecided" if self.is_undecided else "met" if self.is_met else "missed"


def standing(
    goal: Goal, mean: float | None, interval: Sequence[float] | None = None, tolerance: float = 0.0, failed: float = 0
) -> Standing:
    """Hold a mean reward against the bounds of `goal`. A reward that has no mean does not meet them.

    Args:
        interval: The mean's confidence interval, where it is known.
        tolerance: A bound still counts as met when it is missed by at most this share of its level.
        failed: The number or share of the rows on which the reward's call has failed. Failures are rarely random,
            since the long answers are the ones that time out, so any of them leaves the bound undecided.
    """
    if mean is None:
        return Standing(is_met=False, gap=None, is_within_noise=False, is_undecided=failed > 0)
    return Standing(
        is_met=not failed and all(bound.gap(mean) <= tolerance * abs(bound.level) for bound in goal.bounds),
        gap=max(bound.gap(mean) for bound in goal.bounds),
        is_within_noise=interval is not None and any(interval[0] < bound.level < interval[1] for bound in goal.bounds),
        is_undecided=failed > 0,
    )


class Measured(NamedTuple):
    """One reward in one log entry."""

    mean: float | None  # None where no row has a value
    unscored: float = 0.0  # the share of its rows that a failed call has left without a score
    rows: float = 1.0  # that have a value; the releases up to 36e8b51 have not logged them

    @classmethod
    def logged(cls, entry: Mapping[str, Any], prefix: str) -> "Measured":
        """Read the metrics under `prefix`, such as "eval_rewards/correct"."""
        mean = entry.get(f"{prefix}/mean")
        # Those releases logged only `failed`, and every failure was left without a score.
        unscored = entry.get(f"{prefix}/unscored", entry.get(f"{prefix}/failed")) or 0.0
        return cls(None if mean is None or math.isnan(mean) else mean, unscored, entry.get(f"{prefix}/rows", 1.0))

    @property
    def applies(self) -> bool:
        """Whether the reward was asked about any row."""
        return self.mean is not None or self.unscored > 0

    def against(self, goal: Goal) -> Standing:
        return standing(goal, self.mean, failed=self.unscored)


def goal_metrics(goals: Mapping[str, Goal], entry: Mapping[str, Any]) -> dict[str, float]:
    """The metrics of the bounds, from a log entry's rewards: every gap, and the share of the bounds that are met."""
    measured = {name: Measured.logged(entry, f"rewards/{name}") for name, goal in goals.items() if goal.bounds}
    standings = {name: each.against(goals[name]) for name, each in measured.items() if each.applies}
    metrics = {f"gd2po/goal_gap/{name}": each.gap for name, each in standings.items() if each.gap is not None}
    if standings:
        metrics["gd2po/goals_met"] = fmean(each.is_met for each in standings.values())
    return metrics
