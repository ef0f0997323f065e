"""Computes the metrics of one evaluation set. A prompt counts once, however often it was sampled."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gd2po_trl import intervals
from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.standing import standing


def set_metrics(
    scores: Tensor,
    names: Sequence[str],
    unscored: Mapping[str, int],
    lengths: Tensor,
    is_cut_off: Tensor,
    goals: Mapping[str, Goal],
) -> dict[str, Any]:
    """Compute each reward's mean and interval, the completions' length, and whether each bound is met.

    `scores` is (prompts, samples, rewards), with NaN for a missing one. `unscored` counts, by reward, those that are
    missing because the call has failed. `lengths` and `is_cut_off` are (prompts, samples).
    """
    rewards = {
        name: _of_reward(values, unscored.get(name, 0)) for name, values in zip(names, scores.unbind(2), strict=True)
    }
    totals = scores.nansum(2).masked_fill(scores.isnan().all(2), math.nan)  # as in training, a missing one adds nothing
    total = _estimate(totals) if len(names) == 1 else intervals.mean(_by_prompt(totals))
    return {
        "rows": len(scores),
        "rewards": rewards,
        "sum": total._asdict(),
        "length": {**intervals.mean(_by_prompt(lengths))._asdict(), "cut_off": float(is_cut_off.double().mean())},
        "bounds": {name: _of_bound(goal, rewards[name]) for name, goal in goals.items() if goal.bounds},
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k draws from `samples` passes, without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _of_bound(goal: Goal, reward: Mapping[str, Any]) -> dict[str, Any]:
    stands = standing(goal, reward["mean"], failed=reward["unscored"])
    return {"bound": goal.describe_bounds(), "met": stands.is_met, "result": stands.word}


def _of_reward(values: Tensor, unscored: int) -> dict[str, Any]:
    counted = {"rows": len(_by_prompt(values)), "missing": int(values.isnan().sum()), "unscored": unscored}
    entry = {**_estimate(values)._asdict(), **counted}
    if entry["mean"] is not None and _is_binary(values):
        samples = values.size(1)
        counts = list(zip((~values.isnan()).sum(1).tolist(), values.nansum(1).int().tolist(), strict=True))
        entry["pass_at"] = {
            str(k): intervals.of_shares([pass_at(k, n, passed) for n, passed in counts if n >= k])._asdict()
            for k in sorted({*(2**power for power in range(samples.bit_length())), samples})
        }
    return entry


def _estimate(values: Tensor) -> intervals.Estimate:
    return (intervals.of_shares if _is_binary(values) else intervals.mean)(_by_prompt(values))


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1) | values.isnan()).all())


def _by_prompt(values: Tensor) -> list[float]:
    means = values.double().nanmean(1)
    return means[~means.isnan()].tolist()
