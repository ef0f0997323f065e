"""The goals' bounds on the latest logged rollouts, with one sparse column for each bound and slice."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.goals.checks import Check
from gd2po_trl.goals.columns import is_within
from gd2po_trl.goals.goal import Bound, Goal
from gd2po_trl.goals.standing import Limits
from gd2po_trl.goals.verdict import sides


class BoundColumn(NamedTuple):
    """One bound on one slice: the rollouts that have a value, and those values."""

    check: Check  # with their mean
    rows: np.ndarray  # among the latest rollouts
    values: np.ndarray
    groups: np.ndarray  # of those rows, numbered from 0

    @property
    def bound(self) -> Bound:
        """On the mean of `values`."""
        return self.check.target.bounds[0]

    @property
    def group_means(self) -> np.ndarray:
        return np.bincount(self.groups, self.values) / np.bincount(self.groups)

    def group_extremes(self, direction: int) -> np.ndarray:
        """Each group's highest value, or with a `direction` of −1 its lowest."""
        extremes = np.full(self.groups.max() + 1, -np.inf)
        np.maximum.at(extremes, self.groups, direction * self.values)
        return direction * extremes


def bound_columns(simulation: Simulation, goals: Mapping[str, Goal]) -> list[BoundColumn]:
    """The columns of each slice that has a value, and a start if it needs one."""
    groups = simulation.groups[simulation.is_latest].numpy()
    columns = []
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        rewards = simulation.latest[:, simulation.names.index(goal.reward)].numpy()
        for slice_, of_slice in simulation.rows_by_slice(goal.per, simulation.is_latest).items():
            rows = of_slice[~np.isnan(rewards[of_slice])]
            start = simulation.start_of(goal, slice_)
            if not len(rows) or (goal.is_relative and start is None):
                continue
            values = rewards[rows]
            values = is_within(goal.given(start), torch.from_numpy(values)).numpy() if goal.share else values
            numbers = np.unique(groups[rows], return_inverse=True)[1]
            limits = Limits(float(values.mean()), prompts=int(numbers.max()) + 1)
            columns += [
                BoundColumn(Check(name, side, limits, slice_, start), rows, values, numbers) for side in sides(goal)
            ]
    return columns
