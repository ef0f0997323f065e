"""Turns goals into columns of values, so that one controller serves them all, and keeps each column's running scale.

The first M columns are the rewards. Each further goal adds one for each of its slices in the batch, which is missing
outside that slice. The column of a share is 1 where a rollout is within the levels and 0 elsewhere.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gd2po_trl.advantages.estimator import AdvantageResult, centre_within_groups
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import further_goals
from gd2po_trl.goals.slices import Slices, label_of, split_rows

StartOf = Callable[[Goal, str | None], float | None]  # from a goal and a slice

_FULL_BATCH = 64  # rollouts of a slice
_MEMORY = 0.8  # short, so that a reward keeps its influence while its spread shrinks
_FLOOR = 0.25  # of the first scale, or what is left of a reward that has been learnt would be blown up


class Column(NamedTuple):
    """What one column of a `GoalTable` holds: a reward, or a further goal on one slice."""

    name: str  # of its goal
    goal: Goal
    slice: str | None = None
    start: float | None = None
    data_share: float = 1.0  # the share of its reward's values in this batch that are in its slice
    batch_fill: float = 1.0  # those values as a share of a full batch, which is this one or 64 rollouts

    @property
    def label(self) -> str:
        return label_of(self.name, self.slice)

    @property
    def target(self) -> Goal:
        """The bounds on this column's mean."""
        return self.goal.on_mean(self.start)


@dataclass(frozen=True)
class GoalTable:
    """The values of N rollouts in K columns: first the M rewards, and then each further goal on each slice."""

    columns: list[Column]
    values: Tensor  # (N, K) by which the bounds are measured
    gated: Tensor  # (N, K) after `only_if`, for the estimator
    rewards: int  # M

    @property
    def labels(self) -> list[str]:
        return [column.label for column in self.columns]

    def weights_by_reward(self, weights: Tensor) -> Tensor:
        """Add the (K,) weights of the columns up to each reward's (M,) mean weight, over the rollouts that have it."""
        present = (~self.values.isnan()).sum(0).double()
        totals = weights[: self.rewards].clone()
        for index, owner in enumerate(self._owners[self.rewards :], self.rewards):
            goal = self.columns[index].goal
            sign = sum(bound.direction for bound in goal.bounds) if goal.share else 1
            totals[owner] += sign * weights[index] * present[index] / present[owner]
        return totals

    def by_reward(self, result: AdvantageResult) -> AdvantageResult:
        """Add up the signals of each reward's columns in `result`, since the metrics of conflicts go by reward."""
        if not self.rewards < len(self.columns) == result.signals.size(1):  # a subclass may have joined some
            return result
        zeros = result.signals.new_zeros(len(result.signals), self.rewards)
        signals = zeros.index_add(1, torch.tensor(self._owners), result.signals)
        return replace(result, signals=signals, reward_advantages=result.reward_advantages[:, : self.rewards])

    @property
    def _owners(self) -> list[int]:
        names = [column.name for column in self.columns]
        return [names.index(column.goal.reward, 0, self.rewards) for column in self.columns]


def goal_table(
    goals: Mapping[str, Goal], names: Sequence[str], rewards: Tensor, slices: Slices, start_of: StartOf, step: float
) -> GoalTable:
    """The columns of a batch of (N, M) `rewards`. A slice whose start is not known yet has none."""
    gated_rewards = gate(goals, names, rewards)
    columns = [Column(name, goals.get(name, Goal(reward=name))) for name in names]
    values, gated = [rewards], [gated_rewards]
    for name, goal in further_goals(goals).items():
        of_reward = rewards[:, names.index(goal.reward)]
        is_present = ~of_reward.isnan()
        is_open = conditions_hold(goal.only_if, names, gated_rewards)
        for slice_, rows in split_rows(slices, goal.per, len(rewards)).items():
            start = start_of(goal, slice_)
            if not (count := int(is_present[rows].sum())) or (goal.needs_start and start is None):
                continue
            column = torch.full_like(of_reward, torch.nan)
            column[rows] = is_within(goal.given(start).at(step), of_reward[rows]) if goal.share else of_reward[rows]
            share = count / int(is_present.sum())
            columns.append(Column(name, goal, slice_, start, share, min(max(share, count / _FULL_BATCH), 1.0)))
            values.append(column[:, None])
            gated.append(column.masked_fill(~is_open, torch.nan)[:, None])
    return GoalTable(columns, torch.cat(values, 1), torch.cat(gated, 1), len(names))


def is_within(goal: Goal, values: Tensor) -> Tensor:
    """1 for each value that is within the levels of `goal`, 0 for one beyond, and NaN for a missing one."""
    flags = torch.stack([bound.gap(values) <= 0 for bound in goal.bounds]).all(0)
    return flags.to(values.dtype).masked_fill(values.isnan(), torch.nan)


def gate(goals: Mapping[str, Goal], names: Sequence[str], rewards: Tensor) -> Tensor:
    """Apply each reward's `only_if`: a copy of `rewards`, with NaN where a condition fails or is itself missing."""
    gated = rewards.clone()
    for name, goal in goals.items():
        if goal.only_if and name == goal.reward:
            gated[~conditions_hold(goal.only_if, names, gated), names.index(name)] = torch.nan
    return gated


def conditions_hold(only_if: Mapping[str, float | None], names: Sequence[str], rewards: Tensor) -> Tensor:
    """(N,) whether each rollout meets all of the conditions."""
    holds = torch.ones(len(rewards), dtype=torch.bool, device=rewards.device)
    for name, least in only_if.items():
        values = rewards[:, names.index(name)].float()  # so that 0.7 is at least 0.7 in any precision
        holds &= values > 0 if least is None else values >= least
    return holds


@dataclass
class _Scale:
    batches: int = 0
    variance: float = 0.0  # within groups
    first: float = 0.0  # the first scale that was not 0


class RunningScales:
    """Follows the standard deviation within groups of each bounded column, by its label, over the training batches.

    A bound is on the mean, so sizes count. By a group's own z-scores, one token too many counts as much as a hundred.
    """

    def __init__(self, is_bounded: Callable[[str], object]) -> None:
        self._is_bounded = is_bounded
        self._scales: dict[str, _Scale] = {}

    def update(self, table: GoalTable, group_size: int) -> None:
        """Take in one training batch."""
        squares = centre_within_groups(table.gated, group_size).square().sum(0)  # (K,)
        present = (~table.gated.isnan()).view(-1, group_size, len(table.columns)).sum(1)  # (P, K)
        degrees_of_freedom = (present - 1).clamp(min=0).sum(0)
        for column, total, count in zip(table.columns, squares.tolist(), degrees_of_freedom.tolist(), strict=True):
            if count and column.goal.bounds:
                scale = self._scales.setdefault(column.label, _Scale())
                scale.batches += 1
                rate = max((1 - _MEMORY) * column.batch_fill, 1 / scale.batches)
                scale.variance += rate * (total / count - scale.variance)
                scale.first = scale.first or math.sqrt(scale.variance)

    def of(self, names: Sequence[str]) -> Tensor:
        """The (M,) scales, with 0 for a reward that has no bound, or has not yet varied within a group."""
        scales = (self._scales.get(name, _Scale()) for name in names)
        floored = [max(math.sqrt(each.variance), _FLOOR * each.first) for each in scales]
        return torch.tensor(floored, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(scale) for name, scale in self._scales.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scales = {name: _Scale(**scale) for name, scale in state.items() if self._is_bounded(name)}
