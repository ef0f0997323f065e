"""Reads means from a trainer's log: for curves, for a step's line, and where nothing is held out. Never a limit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from gd2po_trl.evaluation import intervals
from gd2po_trl.evaluation.verdict import NOT_HELD_OUT, NOT_STORED, ONLY_LOGGED, BoundResult, by_bound
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import label_of
from gd2po_trl.reporting.bounds import bounds_table
from gd2po_trl.reporting.text_tables import Table
from gd2po_trl.runs import layout
from gd2po_trl.runs.stored_run import LoggedReward, evaluation_prefix, is_evaluation, logged_rewards

_END_OF_TRAINING = 0.1  # of its steps


def reward_curves(history: Sequence[dict[str, Any]]) -> dict[tuple[str | None, str], list[tuple[int, float]]]:
    """The steps and means of a log's rewards, by evaluation set (None for training) and reward."""
    curves: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for entry in history:
        for reward, logged in logged_rewards(entry).items():
            if logged.mean is not None:
                curves.setdefault((set_of(entry), reward), []).append((entry["step"], logged.mean))
    return curves


def set_of(entry: Mapping[str, Any]) -> str | None:
    """The evaluation set of a log entry: "" where that has no name, and None for a training step."""
    return layout.set_name(evaluation_prefix(entry)) if is_evaluation(entry) else None


def set_label(set_name: str | None) -> str:
    return "training" if set_name is None else f"held out {set_name}".strip()


def end_of_training(history: Sequence[Mapping[str, Any]], step: int, prefix: str) -> list[LoggedReward]:
    """What is logged under `prefix` in the last tenth of the steps up to `step`, or else in the last entry with it."""
    mean, failed = f"{prefix}/mean", f"{prefix}/failed"
    entries = [each for each in history if each["step"] <= step and (each.get(mean) is not None or each.get(failed))]
    recent = [entry for entry in entries if entry["step"] > (1 - _END_OF_TRAINING) * step]
    return [LoggedReward.of(entry, prefix) for entry in recent or entries[-1:]]


def mean_over_rows(logged: Sequence[LoggedReward]) -> intervals.Estimate:
    """The mean over the rows of several log entries, with a ratio estimator's interval over those entries."""
    if not (scored := [(each.mean, each.rows) for each in logged if each.mean is not None]):
        return intervals.Estimate(None, None)
    means, rows = zip(*scored, strict=True)
    center, usual_rows = fmean(means, rows), fmean(rows)
    linearized = [center + (mean - center) * size / usual_rows for mean, size in scored]
    return intervals.Estimate(center, intervals.mean(linearized).interval)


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
    training = [entry for entry in history if not is_evaluation(entry) and entry["step"] <= step]
    latest = {(result.label, result.side): result for entry in training for result in logged_bounds(goals, entry)}
    results = []
    for result in latest.values():
        recent = end_of_training(training, step, result.prefix)
        mean, failed_share = mean_over_rows(recent).mean, fmean(each.unscored for each in recent)
        results.append(replace(result, set="the end of training", mean=mean, failed_share=failed_share))
    return [each for slices in by_bound(results) for each in sorted(slices, key=lambda result: result.severity)]


class Results(NamedTuple):
    """How a trainer's model stands without a verdict, as the closing table, the card and the plot all show it."""

    history: list[dict[str, Any]]  # up to the model's step
    bounds: list[BoundResult]  # each `set` says where it was measured
    remarks: list[str]

    @property
    def table(self) -> Table:
        return bounds_table(self.bounds, "measured on")
