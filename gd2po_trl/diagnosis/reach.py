"""Which levels of its bounds a model can reach by reweighting its own samples, without any new behaviour.

The unknowns are the chances of each prompt's rollouts. Every mean is linear in those, so each question is a linear
program. Training can go further than these samples, so nothing here shows that a level is impossible.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linprog

from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.evaluation.verdict import BoundResult
from gd2po_trl.goals.columns import is_within
from gd2po_trl.goals.goal import Bound, Goal

MOST_ROLLOUTS = 8000  # in one program. Of more, the first groups in a fixed random order are taken
_POINTS = 9  # of a curve
_TOLERANCE = 1e-7  # in spreads


class BoundColumn(NamedTuple):
    """One bound on one slice: the rollouts that have a value, and those values."""

    goal: Goal  # one side of it
    result: BoundResult  # with their mean
    rows: np.ndarray  # among the latest rollouts
    values: np.ndarray
    groups: np.ndarray  # of those rows, numbered from 0

    @property
    def bound(self) -> Bound:
        """On the mean of `values`."""
        return self.result.target.bounds[0]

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
            found = {"mean": float(values.mean()), "prompts": int(numbers.max()) + 1}
            columns += [
                BoundColumn(side, BoundResult.of(name, side, "", slice_, start, **found), rows, values, numbers)
                for side in goal.sides
            ]
    return columns


class Curve(NamedTuple):
    """The highest main reward, as one goal's levels are all tightened by each of `shifts`."""

    shifts: list[float]
    main: list[float]


class Reweighting:
    """The programs over some rollouts.

    Args:
        groups: (N,) of the rollouts that the columns' `rows` count.
    """

    def __init__(self, groups: np.ndarray) -> None:
        numbers = np.unique(groups, return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(numbers.max() + 1)
        count = max(int((np.bincount(numbers)[order].cumsum() <= MOST_ROLLOUTS).sum()), 1)
        self._is_taken = np.isin(numbers, order[:count])
        self._place = self._is_taken.cumsum() - 1
        self._groups = np.unique(numbers[self._is_taken], return_inverse=True)[1]
        self._size = len(self._groups)
        self._sum_to_one = sparse.csr_array((np.ones(self._size), (self._groups, np.arange(self._size))))

    def rivals(self, columns: Sequence[BoundColumn]) -> list[BoundColumn]:
        """The bounds that cannot all hold at once, the most hindering first. None where all of them can."""
        if not (columns := self._present(columns)):
            return []
        gaps, _ = self._gaps(columns)
        worst_gap = self._solve(np.zeros(self._size), 1.0, gaps, -np.ones(len(columns)), (0, None))
        if worst_gap.fun <= _TOLERANCE:
            return []
        prices = -worst_gap.ineqlin.marginals
        return [columns[index] for index in np.argsort(-prices) if prices[index] > _TOLERANCE]

    def curve(self, main: np.ndarray, moved: Sequence[BoundColumn], held: Sequence[BoundColumn]) -> Curve | None:
        """From the level at which the `moved` bounds cost nothing, to the tightest at which the `held` ones hold.

        `main` has the (N,) values of the reward to maximize.
        """
        moved, held = self._present(moved), self._present(held)
        main = main[self._is_taken]
        has_value = ~np.isnan(main)
        counts = np.bincount(self._groups, has_value)
        if not moved or not counts.any():
            return None
        means = np.bincount(self._groups, np.nan_to_num(main)) / counts.clip(min=1)
        gains = np.where(has_value, main, means[self._groups]) / np.count_nonzero(counts)  # a missing one is no gain
        gaps, spreads = self._gaps([*moved, *held])
        per_shift = np.where(np.arange(len(spreads)) < len(moved), 1 / spreads, 0.0)
        tightest = self._solve(np.zeros(self._size), -1.0, gaps, per_shift, (None, None))
        if not tightest.success:
            return None
        # Of the reweightings with the highest main reward, this is the one that suits the moved bounds best.
        nudge = 1e-6 * (np.abs(gains).sum() or 1.0) * per_shift.max()
        free = self._solve(-gains, -nudge, gaps, per_shift, (None, None))
        lowest, highest = min(free.x[-1], 0.0), tightest.x[-1]
        lowest -= (highest - lowest) / 8 or spreads[0] / 8
        shifts = np.unique(
            [*np.linspace(lowest, highest - 1e-6 * (highest - lowest), _POINTS), *[0.0] * int(highest > 0)]
        )
        solved = [(shift, self._solve(-gains, 0.0, gaps, per_shift, (shift, shift))) for shift in shifts.tolist()]
        return Curve(*map(list, zip(*((shift, -each.fun) for shift, each in solved if each.success), strict=True)))

    def _present(self, columns: Sequence[BoundColumn]) -> list[BoundColumn]:
        return [column for column in columns if self._is_taken[column.rows].any()]

    def _gaps(self, columns: Sequence[BoundColumn]) -> tuple[Any, np.ndarray]:
        """A matrix whose product with the chances is each bound's gap in its spreads, and those spreads."""
        rows, spreads = [], []
        for column in columns:
            is_taken = self._is_taken[column.rows]
            gaps = column.bound.direction * (column.bound.level - column.values[is_taken])
            spreads.append(float(np.sqrt(np.mean(gaps**2))) or 1.0)
            places = self._place[column.rows[is_taken]]
            scaled = gaps / spreads[-1] / len(np.unique(self._groups[places]))
            rows.append(sparse.csr_array((scaled, (np.zeros_like(places), places)), shape=(1, self._size)))
        return sparse.vstack(rows), np.array(spreads)

    def _solve(self, costs: np.ndarray, cost: float, gaps: Any, per_unit: np.ndarray, ends: tuple[Any, Any]) -> Any:
        """Minimize `costs` · chances + `cost` * x, with `gaps` · chances + `per_unit` * x ≤ 0 and x within `ends`."""
        groups = self._sum_to_one.shape[0]
        return linprog(
            np.append(costs, cost),
            A_ub=sparse.hstack([gaps, per_unit[:, None]]),
            b_ub=np.zeros(len(per_unit)),
            A_eq=sparse.hstack([self._sum_to_one, np.zeros((groups, 1))]),
            b_eq=np.ones(groups),
            bounds=[(0, None)] * self._size + [ends],
        )
