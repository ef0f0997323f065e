"""The logged rollouts under given settings, so that the report and each of its suggestions are computed alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import ConflictStats, conflict_stats, filter_uneven_groups
from gd2po_trl.advantages.groups import AdvantageResult, highest_threshold
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.language import keep_fraction_under, parse_goals

_PARTS = 10


@dataclass(frozen=True)
class Trial:
    names: list[str]
    rewards: Tensor  # (N, M) ungated
    groups: Tensor  # (N,) numbered from 0
    steps: Tensor | None  # (N,)
    weights: list[float]
    goals: Mapping[str, Any]
    snr_threshold: float  # the highest; `target_keep_fraction` lowers it
    target_keep_fraction: float | None
    conflict_filter: str = "snr"
    flags_for_snr: str = ""  # what a run with another method needs beside any advice on the filter

    @cached_property
    def result(self) -> AdvantageResult:
        gated = GoalController(self.goals, self.names).gate(self.rewards) if self.goals else self.rewards
        result = filter_uneven_groups(gated, self.groups, self.weights, self.conflict_filter, self.snr_threshold)
        target = keep_fraction_under(parse_goals(self.goals), self.conflict_filter, self.target_keep_fraction)
        if target is None or self.conflict_filter != "snr":
            return result
        needed = target * int(result.scored.sum()) - int((result.scored & ~result.conflict).sum())
        threshold = highest_threshold(result.snr[result.conflict], needed, self.snr_threshold)
        return filter_uneven_groups(gated, self.groups, self.weights, "snr", threshold)

    @cached_property
    def stats(self) -> ConflictStats:
        return conflict_stats(self.result, self.groups)

    @cached_property
    def latest(self) -> Tensor:
        """The rewards of the last quarter of the steps, which tell where the model is now."""
        if self.steps is None or self.steps.isnan().all():
            return self.rewards
        first, last = (extreme(self.steps[~self.steps.isnan()]) for extreme in (torch.min, torch.max))
        return self.rewards[self.steps >= last - (last - first) / 4]

    def peak_before_a_fall(self, name: str) -> Tensor | None:
        """The rewards of the tenth of the steps in which `name` was best, where it has clearly fallen since."""
        index = self.names.index(name)
        if self.steps is None or len(distinct := self.steps[~self.steps.isnan()].unique()) < _PARTS:
            return None
        sign, part = (
            math.copysign(1, self.weights[index]),
            torch.searchsorted(distinct, self.steps) * _PARTS // len(distinct),
        )
        parts = [self.rewards[part == number] for number in range(_PARTS)]
        peak = max(parts, key=lambda rows: float((sign * rows[:, index]).nanmean().nan_to_num(-math.inf)))
        column = self.rewards[:, index]
        fall = sign * (peak[:, index].nanmean() - self.latest[:, index].nanmean())
        # The rollouts of a prompt are alike, so chance goes by the number of groups.
        groups = len(peak) * (int(self.groups.max()) + 1) / len(self.rewards)
        return peak if fall > column[~column.isnan()].std() * max(0.5, 4 / math.sqrt(groups)) else None

    def with_goals(self, goals: Mapping[str, Any]) -> "Trial":
        """With the weights that the controller would give these rollouts as its first batch."""
        controller = GoalController(goals, self.names)
        weights = controller.with_stated_weights(torch.tensor(self.weights, dtype=torch.float64))
        return replace(self, goals=goals, weights=controller.update(self.latest, 0, weights).tolist())
