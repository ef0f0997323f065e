"""What the user is told of the batches: metrics, their means over a log entry, and warnings about the rewards."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import nanstd

from gd2po_trl.advantages.estimator import AdvantageResult, weighted_totals
from gd2po_trl.goals.columns import GoalTable
from gd2po_trl.goals.goal import Bound
from gd2po_trl.goals.misses import Watch
from gd2po_trl.goals.slices import FURTHER
from gd2po_trl.rewards.scorer import ScoredBatch

Metrics = dict[str, float]
PerRow = dict[str, Tensor]  # by metric, the (N,) values of which it is the mean, with NaN for a row that it leaves out

MOST_SOURCES = 64  # a column with more is an id of some kind, and would flood the tracker
PATIENCE = 10  # generation batches in a row
_WINDOW = 5  # batches
_FALL = 0.5  # of the spread that the reward had at its best
_ERRORS = 7  # the highest and the lowest window of a long run lie some 6 standard errors apart by chance
_SATURATED = 0.25  # of the largest spread that the reward has had


def reward_metrics(batch: ScoredBatch, weights: Tensor, flat: Tensor) -> tuple[Metrics, PerRow]:
    """The rewards' means and spreads under TRL's names, and the rows of the means.

    `flat` marks the rollouts of groups without any signal.
    """
    totals = weighted_totals(batch.rewards, weights.cpu())
    per_row = {"reward": totals}
    metrics = {"reward": totals.nanmean(), "reward_std": nanstd(totals), "frac_reward_zero_std": flat.double().mean()}
    for name, column in zip(batch.names, batch.rewards.T, strict=True):
        per_row[f"rewards/{name}/mean"] = column
        metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)}
    return {name: float(value) for name, value in metrics.items()}, per_row


def controller_metrics(table: GoalTable, weights: Tensor, running: Mapping[str, float]) -> tuple[Metrics, PerRow]:
    """The metrics of the goals: each bound's `running` mean, and each further goal's weight, start and values."""
    metrics = {f"gd2po/running_mean/{name}": running[name] for name in table.labels[: table.rewards] if name in running}
    per_row = {}
    for index, column in enumerate(table.columns[table.rewards :], table.rewards):
        figures = {"weight": float(weights[index]), "running_mean": running.get(column.label), "start": column.start}
        metrics |= {f"{FURTHER}{column.label}/{key}": value for key, value in figures.items() if value is not None}
        per_row[f"{FURTHER}{column.label}/mean"] = table.values[:, index]
    return metrics, per_row


def conflict_rows(result: AdvantageResult) -> PerRow:
    """Whether each rollout conflicts and is kept, with NaN for one that has no reward."""
    flags = {"conflict_rate": result.conflict, "keep_fraction": result.keep}
    return {name: torch.where(result.scored, values.double(), torch.nan) for name, values in flags.items()}


def failure_rows(of_processes: Sequence[ScoredBatch], final: ScoredBatch | None = None) -> PerRow:
    """The (N,) flags whose means are each reward's `failed` and `unscored`, from each process's scored batch.

    A row to which the reward does not apply has NaN. `final` has the same rows after a subclass, which may fill gaps.
    """
    scored = ScoredBatch.join(of_processes)
    if final is None or len(final.rewards) != len(scored.rewards):
        final = scored
    failures = torch.cat([each.failures for each in of_processes])
    per_row = {}
    for name in of_processes[0].failed:
        has_failed = failures[:, scored.names.index(name)]
        is_missing = final.rewards[:, final.names.index(name)].isnan()
        for metric, values in (("failed", has_failed), ("unscored", has_failed & is_missing)):
            per_row[f"rewards/{name}/{metric}"] = values.double().masked_fill(is_missing & ~has_failed, torch.nan)
    return per_row


def with_failures(final: ScoredBatch, of_processes: Sequence[ScoredBatch]) -> ScoredBatch:
    """Copy the failed calls from each process's scored batch into `final`, which has a subclass's changes.

    Where the subclass has had other rows scored, nothing tells which have failed, so every missing one counts.
    """
    flags = torch.cat([each.failures for each in of_processes])
    is_missing = final.rewards.isnan()
    failed = final.failures
    for name, of_reward in zip(of_processes[0].names, flags.T, strict=True):
        column = final.names.index(name)
        failed[:, column] |= of_reward if len(flags) == len(failed) else is_missing[:, column] & of_reward.any()
    rows = {name: column.nonzero()[:, 0].tolist() for name, column in zip(final.names, failed.T, strict=True)}
    return replace(final, failed_rows=rows)


def source_rows(batch: ScoredBatch, result: AdvantageResult, seen: list[str], is_training: bool) -> PerRow:
    """Each `data_source`'s metrics, with NaN for the rows of others. The first `MOST_SOURCES` are added to `seen`."""
    labels = [None if source is None else str(source) for source in batch.sources]
    seen += [label for label in dict.fromkeys(labels) if label is not None and label not in seen]
    del seen[MOST_SOURCES:]
    rewards = {f"rewards/{name}": column for name, column in zip(batch.names, batch.rewards.T, strict=True)}
    of_all_sources = conflict_rows(result) | rewards
    per_row: PerRow = {}
    for source in seen:
        rows = torch.tensor([label == source for label in labels])
        if rows.any() or is_training:  # another evaluation set's sources do not belong here
            per_row[f"sources/{source}/share"] = rows.double()
        for name, values in of_all_sources.items() if rows.any() else ():
            per_row[f"sources/{source}/{name}"] = values.masked_fill(~rows, torch.nan)
    return per_row


@dataclass
class GroupCounter:
    """Numbers the groups of the completions table over the whole run."""

    groups_logged: int = 0

    def state_dict(self) -> dict[str, int]:
        return {"groups_logged": self.groups_logged}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.groups_logged = state["groups_logged"]


class RowMeans:
    """Averages metrics over the rows of one log entry: the training steps since the last, or an evaluation set."""

    def __init__(self) -> None:
        self._batches: list[PerRow] = []
        self._sizes: list[int] = []
        self._of_calls: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, per_row: PerRow, size: int) -> None:
        """Add a batch of `size` rows."""
        self._batches.append(per_row)
        self._sizes.append(size)

    def add_calls(self, per_row: PerRow) -> None:
        """Add metrics of the rewards' calls. Those have rows of their own, since refill scores more than it keeps."""
        for name, values in per_row.items():
            self._of_calls[name].append(values)

    def keep_first(self, rows: int) -> None:
        """Keep only the first `rows` rows, without the repeats that fill the last batch of several processes."""
        for parts in self._of_calls.values():
            parts[:] = [torch.cat(parts)[:rows]]
        for index, size in enumerate(self._sizes):
            self._sizes[index] = min(size, rows)
            rows -= self._sizes[index]

    def metrics(self) -> Metrics:
        names = dict.fromkeys(name for batch in self._batches for name in batch)
        joined = {name: torch.cat(self._values_of(name)) for name in names}
        shares = {name: float(torch.cat(parts).nanmean()) for name, parts in self._of_calls.items()}
        return means_of(joined) | {name: share for name, share in shares.items() if not math.isnan(share)}

    def weighted_by_size(self, of_batches: Mapping[str, list[float]]) -> Metrics:
        """The means of those metrics that have one value for each batch, with each batch counted by its rows."""
        means = {}
        for name, values in of_batches.items():
            if len(values) == len(self._sizes) > 1:
                by_row = torch.tensor(values, dtype=torch.float64).repeat_interleave(torch.tensor(self._sizes))
                means[name] = float(by_row.nanmean())
        return means

    def _values_of(self, name: str) -> list[Tensor]:
        absent = 0.0 if name.startswith("sources/") and name.endswith("/share") else math.nan
        pairs = zip(self._batches, self._sizes, strict=True)
        return [batch[name][:size] if name in batch else torch.full([size], absent) for batch, size in pairs]


def means_of(per_row: PerRow) -> Metrics:
    """Each metric's mean over the rows that have a value, and for a reward also the number of those rows."""
    means = {}
    for name, values in per_row.items():
        rows = int((~values.isnan()).sum())
        if is_reward := name.startswith(("rewards/", FURTHER)):
            means[f"{name.removesuffix('/mean')}/rows"] = float(rows)
        if rows or is_reward:
            means[name] = float(values.nanmean())
    return means


def of_rewards(metrics: Iterable[str], rewards: Collection[str]) -> list[str]:
    """Those names of `metrics` that are about one of `rewards`."""
    escaped = map(re.escape, rewards)
    patterns = [re.compile(rf"rewards/{name}/\w+|gd2po/\w+/((.+_vs_)?{name}|{name}_vs_.+)") for name in escaped]
    return [name for name in metrics if any(pattern.fullmatch(name) for pattern in patterns)]


@dataclass
class RewardWatch(Watch):
    """Warns when a reward, or the whole run, has given no signal for `PATIENCE` training batches in a row."""

    streaks: dict[str, int] = field(default_factory=dict)  # by subject, the batches in a row for which it has held

    def observe(
        self,
        names: Sequence[str],
        weights: Tensor,
        rewards: Tensor,
        result: AdvantageResult,
        gated: Container[str],
        uncalled: Container[str] = (),
    ) -> None:
        lasting = f"for {PATIENCE} generation batches in a row"
        missing = rewards.isnan().all(0).tolist()
        varies = result.reward_advantages.any(0).tolist()
        for index, name in enumerate(names):
            if name in uncalled:
                continue
            why = ", or its only_if has failed," * (name in gated)
            self._track(
                f"missing {name!r}", missing[index], f"Reward {name!r} has been None{why} for every rollout {lasting}."
            )
            self._track(
                f"constant {name!r}",
                bool(weights[index]) and not missing[index] and not varies[index],
                f"Reward {name!r} has not varied within any group {lasting}, so it teaches nothing at present.",
            )
        self._track(
            "all_dropped",
            bool(result.conflict.any()) and not result.signals[result.keep].any(),
            f"The rewards conflict on every rollout that has a signal, and the filter has dropped them all {lasting}, "
            "so nothing is being learnt. Lower snr_threshold, set target_keep_fraction, or check the rewards' signs.",
        )

    def _track(self, subject: str, holds: bool, warning: str) -> None:
        streak = self.streaks.pop(subject, 0) + 1
        if holds:
            self.streaks[subject] = streak
            if streak == PATIENCE:
                self.warn_once(subject, warning)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.streaks, self.said = dict(state["streaks"]), list(state["said"])


@dataclass
class TradeWatch(Watch):
    """Warns when one maximized reward has fallen while another has saturated."""

    courses: dict[str, "_RewardTrend"] = field(default_factory=dict)  # by the sign of its weight and its name

    def observe(self, names: Sequence[str], rewards: Tensor, maximized_weights: Sequence[float]) -> None:
        """Take note of one training batch of ungated rewards."""
        signs, trends = {}, {}
        for name, column, weight in zip(names, rewards.T, maximized_weights, strict=True):
            if weight and len(values := column[~column.isnan()]) > 1:
                signs[name] = 1 if weight > 0 else -1
                trends[name] = self.courses.setdefault(f"{signs[name]:+d} {name}", _RewardTrend())
                trends[name].add(values * signs[name])
        for name, trend in trends.items():
            winner = next((other for other in trends if other != name and trends[other].is_saturated), None)
            if winner is None or trend.best is None or not trend.has_fallen:
                continue
            best, now = signs[name] * trend.best, signs[name] * trend.mean
            level = float(f"{best:.3g}")
            goal = f"{{{json.dumps(name, ensure_ascii=False)}: {{{Bound(signs[name], level).key}: {level!r}}}}}"
            self.warn_once(
                name,
                f"Reward {name!r} has gone from {best:.3g} at its best to {now:.3g}, while {winner!r} has saturated at "
                f"{signs[winner] * trends[winner].mean:.3g}: the model gives up one for the other. To stop that, "
                f"train with reward_goals: {goal}",
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.courses = {key: _RewardTrend(**trend) for key, trend in state["courses"].items()}
        self.said = list(state["said"])


@dataclass
class _RewardTrend:
    """The recent and the best means of one maximized reward, signed so that more is better."""

    recent: list[list[float]] = field(default_factory=list)  # mean, std and count of the last batches
    best: float | None = None  # of the means over a window
    spread_at_best: float = 0.0
    widest: float = 0.0
    batches: int = 0
    squared_jumps: float = 0.0

    def add(self, values: Tensor) -> None:
        self.batches += 1
        self.squared_jumps += (float(values.mean()) - self.recent[-1][0]) ** 2 if self.recent else 0
        self.recent = [*self.recent, [float(values.mean()), float(values.std()), len(values)]][-_WINDOW:]
        self.widest = max(self.widest, self.spread)
        if len(self.recent) == _WINDOW and (self.best is None or self.mean > self.best):
            self.best, self.spread_at_best = self.mean, self.spread

    @property
    def mean(self) -> float:
        return statistics.fmean(mean for mean, _, _ in self.recent)

    @property
    def spread(self) -> float:
        return statistics.fmean(std for _, std, _ in self.recent)

    @property
    def has_fallen(self) -> bool:
        # The rollouts of a prompt are alike, so chance is also measured by how one batch differs from the next.
        noise = max(
            max(self.spread, self.spread_at_best) / math.sqrt(sum(count for _, _, count in self.recent)),
            math.sqrt(self.squared_jumps / (2 * self.batches * _WINDOW)),
        )
        return self.best is not None and self.best - self.mean > max(_FALL * self.spread_at_best, _ERRORS * noise)

    @property
    def is_saturated(self) -> bool:
        is_near_its_best = self.best is not None and self.best - self.mean <= 0.1 * self.widest
        return is_near_its_best and self.spread < _SATURATED * self.widest
