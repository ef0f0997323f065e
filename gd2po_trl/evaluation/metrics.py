"""Turns `Scores` and their bounds' results into numbers: for metrics.json, for the log, and for ranking checkpoints."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gd2po_trl.evaluation import intervals
from gd2po_trl.evaluation.scores import Scores, mean_of_samples
from gd2po_trl.evaluation.verdict import WORDS, BoundResult, by_goal, overall
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import describe_slice


def set_metrics(scores: Scores) -> dict[str, Any]:
    """One set's entry in metrics.json: each reward's mean with its interval, their sum, and the completions' length."""
    # As in training, a missing reward adds nothing to the sum.
    totals = np.where(np.isnan(scores.values).all(2), np.nan, np.nansum(scores.values, 2))
    total = _estimate(totals) if len(scores.ranges) == 1 else intervals.mean(_row_means(totals))
    tokens = np.array([[each.tokens for each in row] for row in scores.rollouts], dtype=float)
    return {
        "rows": len(scores.rows),
        "rewards": {name: _reward_metrics(*scores.of(name)) for name in scores.ranges},
        "sum": total._asdict(),
        "length": {**intervals.mean(_row_means(tokens))._asdict(), "cut_off": scores.cut_off},
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k draws from `samples` passes, without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _reward_metrics(values: NDArray[np.float64], failed: NDArray[np.bool_]) -> dict[str, Any]:
    missing = np.isnan(values)
    counts = {"missing": int(missing.sum()), "unscored": int((missing & failed).sum()), "failed": int(failed.sum())}
    entry: dict[str, Any] = {**_estimate(values)._asdict(), "rows": len(_row_means(values)), **counts}
    if entry["mean"] is not None and _is_binary(values):
        samples = values.shape[1]
        tries = list(zip((~missing).sum(1).tolist(), np.nansum(values, 1).astype(int).tolist(), strict=True))
        entry["pass_at"] = {
            str(k): intervals.of_shares([pass_at(k, n, passed) for n, passed in tries if n >= k])._asdict()
            for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
        }
    return entry


def _estimate(values: NDArray[np.float64]) -> intervals.Estimate:
    return (intervals.of_shares if _is_binary(values) else intervals.mean)(_row_means(values))


def _is_binary(values: NDArray[np.float64]) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _row_means(values: NDArray[np.float64]) -> list[float]:
    means = mean_of_samples(values)
    return means[~np.isnan(means)].tolist()


def result_entry(result: BoundResult, goal: Goal) -> dict[str, Any]:
    """How metrics.json and a comparison's summary.json give one of `by_goal`'s results."""
    return {
        "goal": result.goal,
        "slice": result.slice,
        "bound": goal.describe_bounds(result.start) + describe_slice(goal, result.slice),
        "start": result.start,
        "mean": result.mean,
        "interval": result.interval,
        "prompts": result.prompts,
        "met": result.verdict == "pass",
        "result": result.word,
        "doubt": result.doubt,
    }


def goal_metrics(results: Sequence[BoundResult], is_held_out: bool) -> dict[str, float]:
    """The bounds' metrics in a log entry: every gap, the shares of the three states, and an evaluation's limits.

    A training batch shows nothing, so its `goals_met` is only the share of the goals that its means are within.
    """
    metrics: dict[str, float] = {}
    for result, gap in ((result, result.gap) for result in results if result.gap is not None):
        for key in [f"gd2po/goal_gap/{result.goal}", *[f"{result.prefix}/gap"] * (result.slice is not None)]:
            metrics[key] = max(gap, metrics.get(key, gap))
    if not (goals := by_goal(results)):
        return metrics
    if not is_held_out:
        are_within = (not each.failed_share and each.gap is not None and each.gap <= 0 for each in goals)
        return metrics | {"gd2po/goals_met": fmean(are_within)}
    metrics |= {f"gd2po/goals_{word}": fmean(each.word == word for each in goals) for word in WORDS.values()}
    for result in (*results, *goals):  # each side has its level, and the whole goal its interval
        logged = _logged(result)
        metrics |= {f"{result.prefix}/{key}": float(value) for key, value in logged.items() if value is not None}
    return metrics


def _logged(result: BoundResult) -> dict[str, float | None]:
    lower, upper = result.interval or (None, None)
    logged = {"mean_by_prompt": result.mean, "lower_limit": lower, "upper_limit": upper}
    logged |= {"prompts": result.prompts, "limits_are_exact": result.is_exact}
    if result.goal == result.reward:  # its mean and its failures are among the reward's own metrics
        return logged
    logged |= {"mean": math.nan if result.mean is None else result.mean, "start": result.start}
    logged |= dict.fromkeys(["failed", "unscored"], result.failed_share or None)
    return {**logged, **(result.within or result.target.levels)}


def goal_score(controller: GoalController, results: Sequence[BoundResult], total: float) -> float:
    """Score a model by its bounds' `results` and the weighted `total` of its maximized rewards. Higher is better.

    From 2 to 4, every bound is met on all sets and slices. From 0 to 2, that is undecided, but every mean is within.
    In both, the score rises with `total`. Otherwise it is minus the sum of the gaps, each in units of its reward's
    first spread, and of the shares of the bounded rewards' calls that have failed.
    """
    is_unjudged = {name for name, goal in controller.goals.items() if goal.bounds} - {each.goal for each in results}
    is_met = overall(results) == "pass" and not is_unjudged
    shortfall = sum(each.failed_share + max(each.gap or 0, 0) / _first_spread(controller, each) for each in results)
    if not is_met and (shortfall or overall(results) == "fail"):
        return -shortfall
    return (3 if is_met else 1) + total / (1 + abs(total))


def _first_spread(controller: GoalController, result: BoundResult) -> float:
    """The spread of a bound's column in its first training batch. A slice that training has not met borrows one."""
    states = controller.bound_states
    others = (state for (label, _), state in states.items() if label.startswith(f"{result.goal}/"))
    state = states.get((result.label, result.side)) or next(others, None)
    return (state and state.scale) or 1.0
