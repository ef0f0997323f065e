"""The numbers of a conflict report. The statistics are those that the trainer logs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import conflicts_by_chance, keep_fraction_by_threshold
from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.diagnosis.rollout_table import RolloutTable, find_column
from gd2po_trl.diagnosis.trial import Trial
from gd2po_trl.formats import stamped
from gd2po_trl.messages import UserError
from gd2po_trl.rewards.text import completion_text, content_text

_THRESHOLDS = [step / 20 for step in range(21)]
_TREND_POINTS = 200
_WORST_SHOWN = 12
_TEXT_CHARACTERS = 4000


@dataclass(frozen=True)
class Conflict:
    place: str
    snr: float
    rewards: list[float | None]
    signals: list[float]
    prompt: str | None
    completion: str | None


def comparable_rows(table: RolloutTable) -> Tensor:
    """Those that are not alone in their group."""
    groups = torch.from_numpy(table.groups)
    rows = (torch.bincount(groups)[groups] > 1).nonzero()[:, 0]
    if not len(rows):
        raise UserError(
            f"Every row has its own {' and '.join(table.group_columns)}, so no rollouts can be compared. "
            "Name the columns that the rollouts of a prompt share with --group_by."
        )
    return rows


def summarize(table: RolloutTable, rows: Tensor, trial: Trial) -> tuple[dict[str, Any], list[Conflict]]:
    """The content of `summary.json`, and the rollouts in which the most signal cancels."""
    result, groups = trial.result, trial.groups
    if not result.scored.any():
        raise UserError(f"No row has a value for any of the rewards {table.reward_names} whose weight is not 0.")
    stats = {"hard": replace(trial, conflict_filter="hard").stats, "snr": trial.stats}
    chance = conflicts_by_chance(result, groups)
    sizes = torch.bincount(groups)

    def by_reward(values: Tensor) -> dict[str, float | None]:
        return dict(zip(table.reward_names, map(_or_none, values.tolist()), strict=True))

    def varying_share(column: Tensor) -> Tensor:
        return (torch.bincount(groups, weights=column.abs()) > 0).double().mean()

    summary = {
        "rewards": table.reward_names,
        "reward_weights": trial.weights,
        "reward_goals": trial.goals,
        "reward_means": by_reward(trial.rewards.nanmean(0)),
        "group_by": table.group_columns,
        "rollouts": len(rows),
        "groups": len(sizes),
        "group_size": {"min": int(sizes.min()), "max": int(sizes.max())},
        "rollouts_alone_in_their_group": len(table.groups) - len(rows),
        "rollouts_without_a_reward": int((~result.scored).sum()),
        "snr_threshold": result.snr_threshold,
        "conflict_rate": stats["snr"].conflict_rate,
        "conflict_snr": _or_none(stats["snr"].conflict_snr),
        "keep_fraction": {name: each.keep_fraction for name, each in stats.items()},
        "flat_group_fraction": stats["snr"].flat_group_fraction,
        "pair_conflict_rate": dict(
            zip(table.reward_names, map(by_reward, stats["snr"].pair_conflict_rate), strict=True)
        ),
        "by_chance": {
            "conflict_rate": chance.conflict_rate,
            "pair_conflict_rate": dict(zip(table.reward_names, map(by_reward, chance.pair_conflict_rate), strict=True)),
            "pair_error": dict(zip(table.reward_names, map(by_reward, chance.pair_error), strict=True)),
        },
        "signal_kept": {name: by_reward(each.signal_kept) for name, each in stats.items()},
        "varies_in_groups": by_reward(torch.stack([varying_share(column) for column in result.reward_advantages.T])),
        "snr_histogram": [int(count) for count in stats["snr"].snr_histogram],
        "keep_by_threshold": {
            "threshold": _THRESHOLDS,
            "keep_fraction": keep_fraction_by_threshold(
                result, torch.tensor(_THRESHOLDS, dtype=torch.float64)
            ).tolist(),
        },
        "trend": None if trial.steps is None else _trend(trial.steps, result),
    }
    return stamped(summary), _worst_conflicts(table, rows, result)


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value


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


def _worst_conflicts(table: RolloutTable, rows: Tensor, result: AdvantageResult) -> list[Conflict]:
    cancelled = result.signals.abs().sum(1) - result.signals.sum(1).abs()
    worst = cancelled.topk(min(_WORST_SHOWN, int(result.conflict.sum()))).indices.tolist()
    fetched = table.fetch(rows[worst].tolist())
    conflicts = []
    for index in worst:
        place, row = fetched[int(rows[index])]
        prompt, completion = (
            row.get(next(filter(None, (find_column(list(row), name) for name in names)), ""))
            for names in (("prompt", "input"), ("completion", "response", "output"))
        )
        conflicts.append(
            Conflict(
                place=place.rpartition("/")[2],
                snr=float(result.snr[index]),
                rewards=[_or_none(value) for value in table.rewards[int(rows[index])].tolist()],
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
