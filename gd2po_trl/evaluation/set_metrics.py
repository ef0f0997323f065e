"""Computes the metrics of one evaluation set. A prompt counts once, however often it was sampled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.evaluation import intervals
from gd2po_trl.goals.checks import Check, held_out_checks
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.standing import Limits
from gd2po_trl.rewards.scored_set import ScoredRollout, ScoredSet


def set_metrics(scored: ScoredSet) -> dict[str, Any]:
    """Compute each reward's mean and interval, and the completions' length."""

    def table(read: Callable[[ScoredRollout], Any]) -> Tensor:  # (rows, samples, …)
        return torch.tensor([[*map(read, row)] for row in scored.samples], dtype=torch.float64)

    names = list(scored.ranges)
    scores = scored.rewards()
    failed = table(lambda each: [name in each.failed for name in names]).bool()
    rewards = {name: _of_reward(scores[..., column], failed[..., column]) for column, name in enumerate(names)}
    totals = scores.nansum(2).masked_fill(scores.isnan().all(2), math.nan)  # as in training, a missing one adds nothing
    total = _estimate(totals) if len(names) == 1 else intervals.mean(_by_prompt(totals))
    length = intervals.mean(_by_prompt(table(lambda each: each.tokens)))
    return {
        "rows": len(scores),
        "rewards": rewards,
        "sum": total._asdict(),
        "length": {**length._asdict(), "cut_off": scored.cut_off},
    }


def bound_metrics(
    scored: ScoredSet, goals: Mapping[str, Goal], sets: int, confidence: float, obstacle: str | None
) -> dict[str, Any]:
    """How each goal with a bound stands, by its label: its name, and its slice. `obstacle` is as in `Limits`."""
    checks = held_out_checks(goals, scored.evidence(), sets, confidence)
    checks += [
        Check(name, goal, Limits(None))
        for name, goal in goals.items()
        if goal.bounds and name not in {check.name for check in checks}
    ]
    entries = {}
    for check in checks:
        limits = check.limits
        stands = check.with_obstacle(obstacle).standing
        result = {"met": stands.is_met, "result": stands.word, "doubt": stands.doubt}
        figures = {"mean": limits.mean, "interval": limits.interval, "prompts": limits.prompts}
        further = {"goal": check.name, "slice": check.slice, "start": check.start}
        entries[check.label] = {"bound": check.describe(), **result, **figures}
        entries[check.label] |= further if check.name != check.goal.reward else {}
    return entries


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k draws from `samples` passes, without bias (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _of_reward(values: Tensor, failed: Tensor) -> dict[str, Any]:
    counts_of = {"missing": values.isnan(), "unscored": values.isnan() & failed, "failed": failed}
    counted = {"rows": len(_by_prompt(values)), **{name: int(flags.sum()) for name, flags in counts_of.items()}}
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
