"""The numbers of a conflict report. The statistics are those that the trainer logs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import conflicts_by_chance, keep_fraction_by_threshold
from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.diagnosis.rollout_table import RolloutTable, find_column
from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.formats import without_nan
from gd2po_trl.messages import UserError
from gd2po_trl.rewards.text import completion_text, content_text

Summary = dict[str, Any]  # the content of summary.json
_THRESHOLDS = [step / 20 for step in range(21)]
_TREND_POINTS = 200
_WORST_SHOWN = 12
_TEXT_CHARACTERS = 4000


@dataclass(frozen=True)
class Conflict:
    """One rollout whose rewards conflict, as the report shows it."""

    place: str
    snr: float
    rewards: list[float | None]
    signals: list[float]
    prompt: str | None
    completion: str | None


def summarize(table: RolloutTable, simulation: Simulation) -> Summary:
    """Compute the conflict statistics of `summary.json`, under the SNR filter and the hard one."""
    result = simulation.result
    if not result.scored.any():
        raise UserError(f"No row has a value for any of the rewards {table.reward_names} whose weight is not 0.")
    stats = {"hard": replace(simulation, conflict_filter="hard").stats, "snr": simulation.stats}
    chance = conflicts_by_chance(result, simulation.groups)
    sizes = torch.bincount(simulation.groups)
    kept = keep_fraction_by_threshold(result, torch.tensor(_THRESHOLDS, dtype=torch.float64))

    def by_reward(values: Tensor) -> dict[str, Any]:
        entries = without_nan(values.tolist()) if values.dim() == 1 else map(by_reward, values)
        return dict(zip(table.reward_names, entries, strict=True))

    def varying_share(column: Tensor) -> Tensor:
        return (torch.bincount(simulation.groups, weights=column.abs()) > 0).double().mean()

    return {
        "rewards": table.reward_names,
        "reward_weights": simulation.weights,
        "reward_goals": simulation.goals,
        "reward_means": by_reward(simulation.rewards.nanmean(0)),
        "reward_rollouts": dict(zip(table.reward_names, (~simulation.rewards.isnan()).sum(0).tolist(), strict=True)),
        "group_by": table.group_columns,
        "rollouts": len(simulation.rows),
        "groups": len(sizes),
        "group_size": {"min": int(sizes.min()), "max": int(sizes.max())},
        "rollouts_alone_in_their_group": len(table.groups) - len(simulation.rows),
        "rollouts_without_a_reward": int((~result.scored).sum()),
        "snr_threshold": result.snr_threshold,
        "conflict_rate": stats["snr"].conflict_rate,
        "conflict_snr": without_nan([stats["snr"].conflict_snr])[0],
        "keep_fraction": {name: each.keep_fraction for name, each in stats.items()},
        "flat_group_fraction": stats["snr"].flat_group_fraction,
        "pair_conflict_rate": by_reward(stats["snr"].pair_conflict_rate),
        "by_chance": {
            "conflict_rate": chance.conflict_rate,
            "pair_conflict_rate": by_reward(chance.pair_conflict_rate),
            "pair_error": by_reward(chance.pair_error),
        },
        "signal_kept": {name: by_reward(each.signal_kept) for name, each in stats.items()},
        "varies_in_groups": by_reward(torch.stack([varying_share(column) for column in result.reward_advantages.T])),
        "snr_histogram": [int(count) for count in stats["snr"].snr_histogram],
        "keep_by_threshold": {"threshold": _THRESHOLDS, "keep_fraction": kept.tolist()},
        "trend": None if simulation.steps is None else _trend(simulation.steps, result),
    }


def _trend(steps: Tensor, result: AdvantageResult) -> dict[str, list[float]] | None:
    counted = result.scored & ~steps.isnan()
    distinct, place = steps[counted].unique(return_inverse=True)
    if len(distinct) < 2:
        return None
    bins = place * min(len(distinct), _TREND_POINTS) // len(distinct)
    series = {"step": steps, "conflict_rate": result.conflict, "keep_fraction": result.keep, "flat": result.flat}
    return {
        name: (torch.bincount(bins, weights=values[counted].double()) / torch.bincount(bins)).tolist()
        for name, values in series.items()
    }


def worst_conflicts(table: RolloutTable, simulation: Simulation) -> list[Conflict]:
    """The rollouts in which the most signal cancels, with their texts."""
    result = simulation.result
    cancelled = result.signals.abs().sum(1) - result.signals.sum(1).abs()
    worst = cancelled.topk(min(_WORST_SHOWN, int(result.conflict.sum()))).indices.tolist()
    fetched = table.fetch(simulation.rows[worst].tolist())
    conflicts = []
    for index in worst:
        place, row = fetched[int(simulation.rows[index])]
        prompt, completion = (
            row.get(next(filter(None, (find_column(list(row), name) for name in names)), ""))
            for names in (("prompt", "input"), ("completion", "response", "output"))
        )
        conflicts.append(
            Conflict(
                place=place.rpartition("/")[2],
                snr=float(result.snr[index]),
                rewards=without_nan(simulation.rewards[index].tolist()),
                signals=result.signals[index].tolist(),
                prompt=None if prompt is None else _shortened(_dialogue(prompt)),
                completion=None if completion is None else _shortened(completion_text(completion) or str(completion)),
            )
        )
    return conflicts


def _dialogue(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return "\n".join(f"{turn.get('role')}: {content_text(turn.get('content'))}" for turn in prompt)
    return str(prompt)


def _shortened(text: str) -> str:
    if len(text) <= _TEXT_CHARACTERS:
        return text
    half = _TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
