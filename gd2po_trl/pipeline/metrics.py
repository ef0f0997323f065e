"""The metrics of a batch's rewards, conflicts and data sources, and their means over the rows of a log entry."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from gd2po_trl.advantages.conflict_stats import ConflictStats, conflict_stats
from gd2po_trl.advantages.estimator import AdvantageResult, weighted_totals
from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.columns import GoalTable
from gd2po_trl.goals.slices import FURTHER
from gd2po_trl.rewards.scorer import ScoredBatch

MOST_SOURCES = 64  # a column with more is an id of some kind, and would flood the tracker


def reward_metrics(batch: ScoredBatch, weights: Tensor, flat: Tensor) -> dict[str, float]:
    """The rewards' means and spreads, under TRL's names. `flat` marks the rollouts of groups without any signal."""
    totals = weighted_totals(batch.rewards, weights.cpu())
    metrics = {"reward": totals.nanmean(), "reward_std": nanstd(totals), "frac_reward_zero_std": flat.double().mean()}
    for name, column in zip(batch.names, batch.rewards.T, strict=True):
        metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)}
    return {name: float(value) for name, value in metrics.items()}


def reward_rows(batch: ScoredBatch, weights: Tensor) -> dict[str, Tensor]:
    """The (N,) values of which `reward` and each reward's logged mean are the means."""
    columns = {f"rewards/{name}/mean": column for name, column in zip(batch.names, batch.rewards.T, strict=True)}
    return {"reward": weighted_totals(batch.rewards, weights.cpu()), **columns}


def further_goal_rows(table: GoalTable) -> dict[str, Tensor]:
    """The (N,) values of which each further goal's logged mean is the mean, on each slice."""
    columns = list(zip(table.labels, table.values.T, strict=True))[table.rewards :]
    return {f"{FURTHER}{label}/mean": values for label, values in columns}


def further_goal_metrics(table: GoalTable, weights: Tensor, running_means: Mapping[str, float]) -> dict[str, float]:
    """The weight, the running mean and the start of each further goal, on each slice of a training batch."""
    metrics: dict[str, float] = {}
    for column, weight in list(zip(table.columns, weights.tolist(), strict=True))[table.rewards :]:
        figures = {"weight": weight, "running_mean": running_means.get(column.label), "start": column.start}
        metrics |= {f"{FURTHER}{column.label}/{key}": value for key, value in figures.items() if value is not None}
    return metrics


def conflict_rows(result: AdvantageResult) -> dict[str, Tensor]:
    """Whether each rollout conflicts and is kept, with NaN for one that has no reward."""
    flags = {"conflict_rate": result.conflict, "keep_fraction": result.keep}
    return {name: torch.where(result.scored, values.double(), torch.nan) for name, values in flags.items()}


def failure_rows(of_processes: Sequence[ScoredBatch], final: ScoredBatch | None = None) -> dict[str, Tensor]:
    """From the `Scorer`'s batch of each process, the (N,) values whose means are `failed` and `unscored`.

    A row to which the reward does not apply has NaN. `final` has the same rows after a subclass, which may fill gaps.
    """
    scored = ScoredBatch.join(of_processes)
    if final is None or len(final.rewards) != len(scored.rewards):
        final = scored
    per_row = {}
    for name in of_processes[0].failed:
        flags = [torch.zeros(len(each.rewards), dtype=torch.bool) for each in of_processes]
        for own, each in zip(flags, of_processes, strict=True):
            own[each.failed_rows[name] + each.rows_scored_on_error[name]] = True
        has_failed = torch.cat(flags)
        is_missing = final.rewards[:, final.names.index(name)].isnan()
        for metric, values in (("failed", has_failed), ("unscored", has_failed & is_missing)):
            per_row[f"rewards/{name}/{metric}"] = values.double().masked_fill(is_missing & ~has_failed, torch.nan)
    return per_row


def with_failures(final: ScoredBatch, of_processes: Sequence[ScoredBatch]) -> ScoredBatch:
    """`final`, which has a subclass's changes, with the failed calls of the `Scorer`'s batch of each process.

    Where the subclass has had other rows scored, nothing tells which have failed, so every missing one counts.
    """
    flags = torch.cat([each.failures for each in of_processes])
    is_missing = final.rewards.isnan()
    failed = final.failures
    for name, of_reward in zip(of_processes[0].names, flags.T, strict=True):
        column = final.names.index(name)
        failed[:, column] |= of_reward if len(flags) == len(failed) else is_missing[:, column] & of_reward.any()

    def rows(chosen: Tensor) -> dict[str, list[int]]:
        return {name: column.nonzero()[:, 0].tolist() for name, column in zip(final.names, chosen.T, strict=True)}

    return replace(final, failed_rows=rows(failed & is_missing), rows_scored_on_error=rows(failed & ~is_missing))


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
    """Splits a batch by its `data_source` column, into at most `MOST_SOURCES` in training and in evaluation."""

    def __init__(self) -> None:
        self._seen: dict[bool, dict[str, None]] = {True: {}, False: {}}  # by whether in training

    def per_row(self, batch: ScoredBatch, result: AdvantageResult, is_training: bool) -> dict[str, Tensor]:
        """By metric, each row's value, with NaN for the rows of other sources."""
        seen = self._seen[is_training]
        labels = [None if source is None else str(source) for source in batch.sources]
        for label in labels:
            if label is not None and len(seen) < MOST_SOURCES:
                seen[label] = None
        rewards = {f"rewards/{name}": column for name, column in zip(batch.names, batch.rewards.T, strict=True)}
        of_all_sources = conflict_rows(result) | rewards
        per_row: dict[str, Tensor] = {}
        for source in seen:
            rows = torch.tensor([label == source for label in labels])
            if rows.any() or is_training:  # another evaluation set's sources do not belong here
                per_row[f"sources/{source}/share"] = rows.double()
            for name, values in of_all_sources.items() if rows.any() else ():
                per_row[f"sources/{source}/{name}"] = values.masked_fill(~rows, torch.nan)
        return per_row


class RowMeans:
    """Collects the batches of one log entry: of the training steps since the last one, or of one evaluation set."""

    def __init__(self) -> None:
        self._batches: list[Mapping[str, Tensor]] = []
        self._sizes: list[int] = []
        self._of_calls: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, per_row: Mapping[str, Tensor], size: int) -> None:
        """Add a batch of `size` rows: by metric, each row's value, or NaN for a row that it leaves out."""
        self._batches.append(per_row)
        self._sizes.append(size)

    def add_calls(self, per_row: Mapping[str, Tensor]) -> None:
        """Add metrics of the rewards' calls. Those have rows of their own, since refill scores more than it keeps."""
        for name, values in per_row.items():
            self._of_calls[name].append(values)

    def keep_first(self, rows: int) -> None:
        """Leave out the rows after these, such as the repeats that fill the last batch of several processes."""
        for parts in self._of_calls.values():
            parts[:] = [torch.cat(parts)[:rows]]
        for index, size in enumerate(self._sizes):
            self._sizes[index] = min(size, rows)
            rows -= self._sizes[index]

    def metrics(self) -> dict[str, float]:
        names = dict.fromkeys(name for batch in self._batches for name in batch)
        joined = {name: torch.cat([*self._values_of(name)]) for name in names}
        shares = {name: float(torch.cat(parts).nanmean()) for name, parts in self._of_calls.items()}
        return means_of(joined) | {name: share for name, share in shares.items() if not math.isnan(share)}

    def weighted_by_size(self, of_batches: Mapping[str, list[float]]) -> dict[str, float]:
        """The means of those metrics that have one value for each batch, with each batch counted by its rows."""
        return {
            name: _weighted_mean(list(zip(values, self._sizes, strict=True)))
            for name, values in of_batches.items()
            if len(values) == len(self._sizes) > 1
        }

    def _values_of(self, name: str) -> list[Tensor]:
        absent = 0.0 if name.startswith("sources/") and name.endswith("/share") else math.nan
        pairs = zip(self._batches, self._sizes, strict=True)
        return [batch[name][:size] if name in batch else torch.full([size], absent) for batch, size in pairs]


def means_of(per_row: Mapping[str, Tensor]) -> dict[str, float]:
    """Each metric's mean over the rows that have a value, and for a reward also the number of those rows."""
    means = {}
    for name, values in per_row.items():
        rows = int((~values.isnan()).sum())
        if is_reward := name.startswith(("rewards/", FURTHER)):
            means[f"{name.removesuffix('/mean')}/rows"] = float(rows)
        if rows or is_reward:
            means[name] = float(values.nanmean())
    return means


def _weighted_mean(pairs: list[tuple[float, int]]) -> float:
    present = [(value, rows) for value, rows in pairs if not math.isnan(value)]
    total = sum(rows for _, rows in present)
    return sum(value * rows for value, rows in present) / total if total else math.nan
