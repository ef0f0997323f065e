"""Reads means from a trainer's log: for curves, for a step's line, and where nothing is held out. Never a limit."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from gd2po_trl.evaluation.verdict import NOT_HELD_OUT, NOT_STORED, ONLY_LOGGED, BoundResult, by_bound
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import label_of
from gd2po_trl.reporting.bounds import BoundsTable, bounds_table
from gd2po_trl.runs.stored_run import LoggedReward, is_evaluation

Value = TypeVar("Value")

_END_OF_TRAINING = 0.1  # of its steps
_MEAN = re.compile(r"(?![^/]*bounds/)(?:eval_(?:(?P<set>.*?)_)??)?rewards/(?P<reward>.+)/mean")


def reward_means(entry: Mapping[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_MEAN.fullmatch(key), value) for key, value in entry.items() if value is not None)
    return {(match["set"] or "", match["reward"]): value for match, value in matches if match}


def reward_curves(history: Sequence[dict[str, Any]]) -> dict[tuple[str | None, str], list[tuple[int, float]]]:
    """The steps and means of a log's rewards, by evaluation set (None for training) and reward."""
    curves: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for entry in history:
        for (set_name, reward), mean in reward_means(entry).items():
            curves.setdefault((set_name if is_evaluation(entry) else None, reward), []).append((entry["step"], mean))
    return curves


def set_label(set_name: str | None) -> str:
    return "training" if set_name is None else f"held out {set_name}".strip()


def end_of_training(points: Sequence[tuple[float, Value]], last_step: int) -> list[Value]:
    """The values of (step, value) points that lie in the last tenth of the steps, or else the last value."""
    return [mean for step, mean in points if step > (1 - _END_OF_TRAINING) * last_step] or [m for _, m in points[-1:]]


def logged_bounds(goals: Mapping[str, Goal], entry: Mapping[str, Any], prefix: str = "") -> list[BoundResult]:
    """Each bound's mean on each slice that a log entry has under `prefix`. A mean alone leaves a bound undecided."""
    results = []
    for name, goal in goals.items():
        head = prefix + (f"rewards/{name}" if name == goal.reward else f"bounds/{name}")
        slices = (
            key[len(head) + 1 : -len("/mean")] for key in entry if key.startswith(f"{head}/") and key.endswith("/mean")
        )
        for slice_ in slices if goal.per else [None]:
            logged = LoggedReward.of(entry, own := label_of(head, slice_))
            if logged.mean is not None or logged.failed:
                found = {"mean": logged.mean, "failed_share": logged.unscored, "doubt": NOT_HELD_OUT}
                results += [
                    BoundResult.of(name, side, "", slice_, entry.get(f"{own}/start"), **found) for side in goal.sides
                ]
    return results


def bounds_of_means(
    goals: Mapping[str, Goal], set_name: str, rewards: Mapping[str, Any], doubt: str = ONLY_LOGGED
) -> list[BoundResult]:
    """The results on a set whose `rewards` have only a `mean` and a `failed` share, as those of plain TRL do."""
    results = []
    for name, goal in goals.items():
        if reward := rewards.get(goal.reward):
            mean = None if reward.mean is None or math.isnan(reward.mean) else reward.mean
            found = {"mean": mean, "doubt": doubt} if goal.is_plain else {"doubt": NOT_STORED}
            results += [
                BoundResult.of(name, side, set_name, failed_share=reward.failed, **found) for side in goal.sides
            ]
    return results


def bounds_at_the_end(goals: Mapping[str, Goal], history: Sequence[Mapping[str, Any]], step: int) -> list[BoundResult]:
    """Each bound's mean on each slice over the end of the training that has led to `step`, the worst first."""
    points: dict[object, list[tuple[int, tuple[BoundResult, float]]]] = {}
    for entry in (entry for entry in history if not is_evaluation(entry) and entry["step"] <= step):
        for result in logged_bounds(goals, entry):
            rows = LoggedReward.of(entry, result.prefix).rows
            points.setdefault((result.label, result.side), []).append((entry["step"], (result, rows)))
    results = []
    for of_slice in points.values():
        recent = end_of_training(of_slice, step)
        scored = [(result.mean, rows) for result, rows in recent if result.mean is not None]
        mean = fmean(*zip(*scored, strict=True)) if scored else None
        failed_share = fmean(result.failed_share for result, _ in recent)
        results.append(replace(recent[-1][0], set="the end of training", mean=mean, failed_share=failed_share))
    return [each for slices in by_bound(results) for each in sorted(slices, key=lambda result: result.severity)]


class Results(NamedTuple):
    """How a trainer's model stands without a verdict, as the closing table, the card and the plot all show it."""

    history: list[dict[str, Any]]  # up to the model's step
    bounds: list[BoundResult]  # each `set` says where it was measured
    remarks: list[str]

    @property
    def table(self) -> BoundsTable:
        return bounds_table(self.bounds, "measured on")
