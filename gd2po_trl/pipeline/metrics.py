"""The metrics of a batch: of its rewards, of their conflicts, and for each data source."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from gd2po_trl.advantages.conflict_stats import ConflictStats, conflict_stats
from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.advantages.grpo import weighted_totals
from gd2po_trl.rewards.scored_batch import ScoredBatch
from gd2po_trl.shared_config import SharedConfig

MOST_SOURCES = 64  # a column with more is an id of some kind, and would flood the tracker


def reward_metrics(batch: ScoredBatch, weights: Tensor, flat: Tensor) -> dict[str, float]:
    """The rewards' means and spreads, under TRL's names. `flat` marks the rollouts of groups without any signal."""
    totals = weighted_totals(batch.rewards, weights.cpu())
    metrics = {"reward": totals.nanmean(), "reward_std": nanstd(totals), "frac_reward_zero_std": flat.double().mean()}
    for name, column in zip(batch.names, batch.rewards.T, strict=True):
        metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)}
    return {name: float(value) for name, value in metrics.items()}


def pending_reward_means(metrics: Mapping[str, list[float]], names: Sequence[str]) -> dict[str, float]:
    """Each reward's mean over the batches in `metrics`, as the next log entry will have it."""
    present = {name: [v for v in metrics.get(f"rewards/{name}/mean", ()) if not math.isnan(v)] for name in names}
    return {name: fmean(values) for name, values in present.items() if values}


class ConflictLog:
    """Describes each batch's conflicts, and numbers the groups of the completions table over the whole run."""

    def __init__(self, args: SharedConfig) -> None:
        self._args = args
        self._groups_logged = 0

    def record(
        self, result: AdvantageResult, group_size: int, names: Sequence[str]
    ) -> tuple[ConflictStats, dict[str, float], dict[str, list[Any]]]:
        """One batch's conflict statistics, the metrics from them, and its columns of the completions table."""
        groups = torch.arange(len(result.keep)) // group_size
        stats = conflict_stats(result, groups)
        metrics = {f"gd2po/{name}": value for name, value in stats.scalars(names).items()}
        if self._args.conflict_filter == "snr":
            metrics["gd2po/snr_threshold"] = result.snr_threshold
        columns = {"kept": result.keep, "snr": result.snr, "group": groups + self._groups_logged}
        self._groups_logged += len(groups) // group_size
        return stats, metrics, {name: values.tolist() for name, values in columns.items()}

    def state_dict(self) -> dict[str, int]:
        return {"groups_logged": self._groups_logged}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._groups_logged = state["groups_logged"]


class SourceLog:
    """Gives metrics for each value of the data's `data_source` column that the run has seen."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}

    def metrics(self, batch: ScoredBatch, result: AdvantageResult) -> dict[str, float]:
        labels = [None if source is None else str(source) for source in batch.sources]
        for label in labels:
            if label is not None and len(self._seen) < MOST_SOURCES:
                self._seen[label] = None
        metrics: dict[str, float] = {}
        for source in self._seen:
            rows = torch.tensor([label == source for label in labels])
            scored = (rows & result.scored).sum().double()
            means = zip(batch.names, batch.rewards[rows].nanmean(0), strict=True)
            values = {
                "share": rows.double().mean(),
                "conflict_rate": result.conflict[rows].sum() / scored,
                "keep_fraction": result.keep[rows].sum() / scored,
                **{f"rewards/{name}": mean for name, mean in means},
            }
            metrics |= {f"sources/{source}/{key}": float(value) for key, value in values.items()}
        return {key: value for key, value in metrics.items() if not math.isnan(value)}
