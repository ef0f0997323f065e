"""Finds the maximized rewards that training has made worse. A model that writes nothing can meet every bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gd2po_trl.evaluation.limits import Evidence
from gd2po_trl.evaluation.scores import Scores, mean_of_samples
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import has_a_floor

_ERROR_OF_THE_FLOOR = 1e-3  # so that the floor which is proposed holds on other samples too


@dataclass(frozen=True)
class Fall:
    """A maximized reward without a floor that is worse than before training, while no other one is better."""

    reward: str
    set: str
    verdict: Literal["fail", "undecided"]  # the latter where it is only shown to have a value less often
    floor: str  # the goal that would accept the fall, in YAML


def find_falls(
    goals: Mapping[str, Goal], maximized: Mapping[str, int], sets: Mapping[str, Scores], confidence: float
) -> list[Fall]:
    """Compare each of the `maximized` rewards with its start. They are better upwards for +1, and downwards for −1."""
    error = (1 - confidence) / max(len(maximized) * len(sets), 1)
    falls = []
    for name, scores in sets.items():
        for reward, direction in maximized.items():
            if not (scores.start and reward in scores.start.ranges):
                continue
            gains, answers = _changes_by_prompt(scores, scores.start, reward)
            if _is_shown_positive(direction * gains, error):
                return []
            has_fallen = _is_shown_positive(-direction * gains, error)
            if (has_fallen or _is_shown_positive(-answers, error)) and not has_a_floor(goals, reward, direction):
                floor = _floor(scores, scores.start, reward, direction, gains)
                falls.append(Fall(reward, name, "fail" if has_fallen else "undecided", floor))
    return falls


def _changes_by_prompt(after: Scores, before: Scores, reward: str) -> list[NDArray[np.float64]]:
    """For each prompt, how its mean has changed, and how the share of its samples that have a value has."""
    samples = min(after.values.shape[1], before.values.shape[1])  # as many of both, so that the two can be swapped
    is_paired = np.array([bool(row.key) for row in before.rows])
    now, then = (
        np.where(failed, np.nan, values)[:, :samples] for values, failed in (after.of(reward), before.of(reward))
    )
    _, prompts = np.unique([row.identity for row in after.rows], return_inverse=True)
    changes = (mean_of_samples(now) - mean_of_samples(then), np.isnan(then).mean(1) - np.isnan(now).mean(1))
    return [np.bincount(prompts, np.nan_to_num(each) * is_paired) / np.bincount(prompts) for each in changes]


def _is_shown_positive(changes: NDArray[np.float64], error: float) -> bool:
    """Whether `changes` add up to more than they would if each were as likely to have the other sign.

    That is so for an unchanged model, and Hoeffding's inequality then bounds the chance by `error` without a range.
    """
    return bool(changes.sum() > math.sqrt(-2 * math.log(error) * np.square(changes).sum()))


def _floor(after: Scores, before: Scores, reward: str, direction: int, gains: NDArray[np.float64]) -> str:
    """A bound relative to start that the model would be shown to meet."""
    seen = np.concatenate([each.of(reward)[0].ravel() for each in (after, before)])
    # The room below start stays under the width of the values, since a bound that cannot be missed is refused.
    room = min(1.5 * abs(gains.mean()), 0.99 * (np.nanmax(seen) - np.nanmin(seen)))
    pairs = np.flatnonzero(after.applies(reward) & before.applies(reward)).tolist()
    if (ends := after.ranges[reward]) and pairs:
        start = Evidence.of(replace(before, ranges=dict.fromkeys(before.ranges, ends)).only(pairs), reward)
        limit = Evidence.of(after.only(pairs), reward).paired_with(start, 1).limit(direction, _ERROR_OF_THE_FLOOR)
        room = min(direction * ((start.mean or 0) - limit), 0.99 * (ends[1] - ends[0]))
    step = 10 ** (math.floor(math.log10(room)) - 1) if room > 0 else 1
    room = math.ceil(round(room / step, 6)) * step
    return f"{{at_least: start - {room:g}}}" if direction > 0 else f"{{at_most: start + {room:g}}}"
