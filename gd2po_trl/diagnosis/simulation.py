"""Simulates the conflict filter on logged rollouts, and computes from it the statistics that the trainer logs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.advantages import conflict_stats as conflicts
from gd2po_trl.advantages.estimator import AdvantageResult, check_weights, highest_threshold
from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.common.files import without_nan
from gd2po_trl.common.messages import UserError
from gd2po_trl.diagnosis.rollout_table import RolloutTable
from gd2po_trl.goals.columns import gate, goal_table
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names, keep_fraction_under, parse_goals, steering_goals
from gd2po_trl.goals.slices import FURTHER, label_of, rows_by_slice
from gd2po_trl.runs.stored_run import Entry, LoggedRollouts

Summary = dict[str, Any]  # the content of summary.json

_THRESHOLDS = [step / 20 for step in range(21)]
_TREND_POINTS = 200
_FIRST_BATCH = 4096  # the most rollouts from which the weights of sliced goals are taken
_PARTS = 10  # into which a run's steps are cut to find a reward's peak


@dataclass(frozen=True)
class Simulation:
    """The conflict filter's effect on logged rollouts, under given weights, goals and threshold."""

    names: list[str]
    rows: Tensor  # (N,) in the table
    rewards: Tensor  # (N, M) ungated
    groups: Tensor  # (N,) numbered from 0
    steps: Tensor  # (N,)
    weights: list[float]
    goals: Mapping[str, Any]
    snr_threshold: float  # the highest; `target_keep_fraction` lowers it
    target_keep_fraction: float | None
    conflict_filter: str = "snr"
    slices: Mapping[str, np.ndarray] = field(default_factory=dict)  # by column, the (N,) names
    history: Sequence[Entry] = ()  # of a run, which has logged each start

    @property
    def active_weights(self) -> dict[str, float]:
        """The weights that are not 0, by reward."""
        return {name: weight for name, weight in zip(self.names, self.weights, strict=True) if weight}

    @cached_property
    def steering(self) -> dict[str, Goal]:
        """The goals as training sees them."""
        return steering_goals(parse_goals(self.goals))

    @cached_property
    def result(self) -> AdvantageResult:
        """The advantages and the kept rollouts, after the goals' gates and the conflict filter."""
        gated = gate(self.steering, self.names, self.rewards) if self.goals else self.rewards
        given = (gated, self.groups, self.weights, self.conflict_filter)
        apply_filter = partial(conflicts.filter_uneven_groups, *given, scales=self._scales(gated))
        result = apply_filter(self.snr_threshold)
        target = keep_fraction_under(self.steering, self.conflict_filter, self.target_keep_fraction)
        if target is None or self.conflict_filter != "snr":
            return result
        threshold = highest_threshold(result.signals, result.snr[result.conflict], target, self.snr_threshold)
        del result  # a million rollouts take 80 MB
        return apply_filter(threshold)

    def _scales(self, gated: Tensor) -> Tensor:
        """(M,) each bounded reward's deviation within groups, by which training divides it, and 0 for the others.

        Training gives a share or a slice a column and a scale of its own, which one column a reward cannot imitate.
        """
        bounded = {goal.reward for goal in self.steering.values() if goal.bounds and not (goal.per or goal.share)}
        scales = torch.zeros(len(self.names), dtype=torch.float64)
        for index, name in enumerate(self.names):
            is_scored = ~gated[:, index].isnan()
            if name in bounded and not self.steering[name].is_maximized and is_scored.any():
                values = gated[is_scored, index].double()
                _, groups, sizes = self.groups[is_scored].unique(return_inverse=True, return_counts=True)
                deviations = values - (torch.bincount(groups, values) / sizes)[groups]
                scales[index] = (deviations.square().sum() / max(len(values) - len(sizes), 1)).sqrt()
        return scales

    @cached_property
    def stats(self) -> conflicts.ConflictStats:
        return conflicts.conflict_stats(self.result, self.groups)

    @cached_property
    def distinct_steps(self) -> Tensor:
        """The steps that occur, in order. A table without steps has only step 0."""
        return self.steps[~self.steps.isnan()].unique()

    @property
    def latest_from(self) -> float:
        """The first of the latest steps, which are the last quarter of all."""
        first, last = self.distinct_steps[[0, -1]]
        return float(last - (last - first) / 4)

    @cached_property
    def is_latest(self) -> Tensor:
        return self.steps >= self.latest_from

    @cached_property
    def latest(self) -> Tensor:
        """The rewards of the last quarter of the steps, which tell where the model is now."""
        return self.rewards[self.is_latest]

    @cached_property
    def latest_groups(self) -> np.ndarray:
        return self.groups[self.is_latest].numpy()

    def rows_by_slice(self, column: str | None, among: Tensor) -> dict[str | None, np.ndarray]:
        """Group the rollouts in the mask `among` by slice, as indices among them. No column means one slice."""
        if column is None:
            return {None: np.arange(int(among.sum()))}
        return {name: np.array(rows) for name, rows in rows_by_slice(self.slices[column][among.numpy()]).items()}

    def start_of(self, goal: Goal, slice_: str | None) -> float | None:
        """A goal's start: the one that the run has logged, or else the mean of the first tenth of the steps."""
        return self._starts.get((goal.reward, goal.per, slice_)) if goal.needs_start else None

    @cached_property
    def _starts(self) -> dict[tuple[str, str | None, str | None], float]:
        first, last = self.distinct_steps[[0, -1]]
        is_first = self.steps <= first + (last - first) / _PARTS
        logged = {key: value for entry in self.history for key, value in entry.items() if key.endswith("/start")}
        starts = {}
        for name, goal in ((name, goal) for name, goal in self.steering.items() if goal.needs_start):
            values = self.rewards[is_first, self.names.index(goal.reward)]
            slices = self.rows_by_slice(goal.per, is_first)
            means = {each: float(values[rows].nanmean()) for each, rows in slices.items()}
            for each in [None] if goal.per is None else set(self.slices[goal.per]):
                start = logged.get(f"{FURTHER}{label_of(name, each)}/start", means.get(each, math.nan))
                if not math.isnan(start):
                    starts[goal.reward, goal.per, each] = start
        return starts

    def peak_before_a_fall(self, name: str) -> Tensor | None:
        """Return the rewards of the best tenth of the steps for reward `name`, or None unless it has since fallen."""
        index = self.names.index(name)
        if len(distinct := self.distinct_steps) < _PARTS:
            return None
        sign = math.copysign(1, self.weights[index])
        part = torch.searchsorted(distinct, self.steps) * _PARTS // len(distinct)
        parts = [self.rewards[part == number] for number in range(_PARTS)]
        peak = max(parts, key=lambda rows: float((sign * rows[:, index]).nanmean().nan_to_num(-math.inf)))
        column = self.rewards[:, index]
        fall = sign * (peak[:, index].nanmean() - self.latest[:, index].nanmean())
        # The rollouts of a prompt are alike, so chance goes by the number of groups.
        groups = len(peak) * (int(self.groups.max()) + 1) / len(self.rewards)
        return peak if fall > column[~column.isnan()].std() * max(0.5, 4 / math.sqrt(groups)) else None

    def with_goals(self, goals: Mapping[str, Any]) -> "Simulation":
        """A copy under `goals`, with the weights that the controller would give these rollouts as its first batch."""
        controller = GoalController(goals, self.names)
        controller.goals = {name: goal.at(math.inf) for name, goal in controller.goals.items()}  # at their last levels
        weights = controller.with_stated_weights(torch.tensor(self.weights, dtype=torch.float64))
        simulation = replace(self, goals=goals)
        rows = self.is_latest.nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / _FIRST_BATCH)] if self.slices else rows
        slices = {column: names[rows.numpy()].tolist() for column, names in self.slices.items()}
        table = goal_table(controller.goals, self.names, self.rewards[rows], slices, simulation.start_of, 0)
        controller.move(table, 0, weights, 0)
        moved = table.weights_by_reward(controller.column_weights(table, 0, weights))
        return replace(self, goals=goals, weights=moved.tolist())


def simulate(
    table: RolloutTable,
    source: LoggedRollouts,
    given_weights: list[float] | None,
    given_goals: Any,
    given_threshold: float | None,
) -> Simulation:
    """Filter a table's rollouts with the given weights, goals and SNR threshold, or else with those of its source."""
    groups = torch.from_numpy(table.groups)
    rows = (torch.bincount(groups)[groups] > 1).nonzero()[:, 0]  # those that are not alone in their group
    if not len(rows):
        raise UserError(
            f"Every row has its own {' and '.join(table.group_columns)}, so no rollouts can be compared. "
            "Name the columns that the rollouts of a prompt share with --group_by."
        )
    names = table.reward_names
    # A reward that an environment adds comes last, and has weight 1.
    of_run = dict(zip(source.reward_names or names, source.settings.get("reward_weights") or [], strict=False))
    weights = given_weights or [float(of_run.get(name, 1.0)) for name in names]
    goals = given_goals
    if goals is None:  # the source's own, without those on a reward that --rewards has left out
        own = parse_goals(source.goals).values()
        unusable = {goal.reward for goal in own if not {goal.reward, *goal.only_if} <= {*names}}
        goals = {name: entries for name, entries in source.goals.items() if name not in unusable}
    check_reward_names(parse_goals(goals), names)
    try:
        if given_weights or not goals:
            check_weights(torch.tensor(weights), len(names))
    except ValueError as error:
        raise UserError(f"{error} The rewards are {names}.") from None
    steps = torch.from_numpy(table.steps)[rows]
    thresholds = (given_threshold, source.settings.get("snr_threshold"), DEFAULTS.snr_threshold)
    simulation = Simulation(
        names=names,
        rows=rows,
        rewards=torch.from_numpy(table.rewards)[rows],
        groups=groups[rows].unique(return_inverse=True)[1],
        steps=steps.nan_to_num() if steps.isnan().all() else steps,
        weights=weights,
        goals=goals,
        snr_threshold=next(threshold for threshold in thresholds if threshold is not None),
        target_keep_fraction=source.settings.get("target_keep_fraction") if given_threshold is None else 0,
        slices={column: each[rows.numpy()] for column, each in table.slices.items()},
        history=source.history,
    )
    if not goals or given_weights:
        return simulation
    if given_goals is None and source.logged_weights.keys() >= {*names}:
        return replace(simulation, weights=[source.logged_weights[name] for name in names])
    return simulation.with_goals(goals)


def summarize(table: RolloutTable, simulation: Simulation) -> Summary:
    """Compute the conflict statistics of `summary.json`, under the SNR filter and the hard one."""
    result = simulation.result
    if not result.scored.any():
        raise UserError(f"No row has a value for any of the rewards {table.reward_names} whose weight is not 0.")
    stats = {"hard": replace(simulation, conflict_filter="hard").stats, "snr": simulation.stats}
    chance = conflicts.conflicts_by_chance(result, simulation.groups)
    sizes = torch.bincount(simulation.groups)
    kept = conflicts.keep_fraction_by_threshold(result, torch.tensor(_THRESHOLDS, dtype=torch.float64))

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
        "trend": _trend(simulation.steps, result),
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
