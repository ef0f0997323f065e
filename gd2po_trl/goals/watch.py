"""Follows the bounds over the training batches, warns once of each reason for a miss, and keeps those reasons."""

import math
from dataclasses import asdict, replace
from itertools import combinations_with_replacement
from typing import Any

from gd2po_trl.advantages.groups import centre_within_groups
from gd2po_trl.goals.columns import Column, GoalTable
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Bound
from gd2po_trl.goals.progress import HIGH_MULTIPLIER, BoundProgress, Miss, Rival
from gd2po_trl.goals.slices import describe_slice
from gd2po_trl.messages import logger

PATIENCE = 30  # generation batches of a miss, before any warning
LONG_PATIENCE = 150  # while much of the run is left, in which learning may yet take off
_MEMORY = 0.95
_OPPOSED = -0.3  # a correlation of two bounds' advantages
_WORTH_A_WARNING = ("no signal", "it fights", "out of reach", "still moving")


class BoundWatch:
    """Warns of a bound that will not be met by the end of the run, and says why."""

    def __init__(self, controller: GoalController) -> None:
        self._controller = controller
        self._progress: dict[tuple[str, str], BoundProgress] = {}  # by label and "at_least" or "at_most"
        self._covariances: dict[tuple[str, str], float] = {}  # running, within groups, of two bounded columns
        self._said: set[tuple[str, str]] = set()  # a bound and a reason

    def observe(self, table: GoalTable, group_size: int, step: int, max_steps: int) -> None:
        """Take note of one training batch, after the controller has been updated from it."""
        places = sorted((column.label, index) for index, column in enumerate(table.columns) if column.goal.bounds)
        deviations = centre_within_groups(table.gated, group_size)  # (N, K)
        products = (deviations.T @ deviations / len(deviations)).tolist()
        is_present = (~table.values.isnan()).double()
        overlaps = (is_present.T @ is_present).tolist()  # two slices of one column have none
        for (label, row), (other, place) in combinations_with_replacement(places, 2):
            if overlaps[row][place]:
                before = self._covariances.get((label, other), 0.0)
                self._covariances[label, other] = _MEMORY * before + products[row][place]
        for index, column in enumerate(table.columns):
            groups = table.values[:, index].view(-1, group_size)
            for bound in column.target.bounds if overlaps[index][index] > 1 else ():
                progress = self._progress.setdefault((column.label, bound.key), BoundProgress())
                progress.add(bound, groups, deviations[:, index].view(-1, group_size).any(1), step)
                self._warn_if_due(column, bound, progress, max_steps)

    def running_means(self) -> dict[str, float]:
        """By label, each bounded column's mean over the last ten or so training batches that had it."""
        return {label: progress.running_mean for (label, _), progress in self._progress.items()}

    def explain(self, label: str, mean: float) -> Miss:
        """Tell why the column `label` misses its bound, given that it has been measured at `mean`."""
        column = self._controller.column_called(label)
        assert column is not None
        if column.slice is not None and label not in self.running_means():
            return Miss("training has not measured it", "No batch has had this slice. Train longer, or on more of it.")
        return self._explain(label, max(column.target.bounds, key=lambda bound: bound.gap(mean)))

    def _multiplier(self, label: str, bound: Bound) -> float:
        state = self._controller.bound_states.get((label, bound.key))
        return state.multiplier if state else 0.0

    def _explain(self, label: str, bound: Bound) -> Miss:
        progress = self._progress.get((label, bound.key), BoundProgress())
        states = self._controller.bound_states.items()
        rivals = [
            (bound.direction * rival.direction * self._correlation(label, other), column, rival)
            for (other, key), state in states
            if other != label and state.multiplier >= HIGH_MULTIPLIER
            if (column := self._controller.column_called(other))
            for rival in column.target.bounds
            if rival.key == key
        ]
        strongest = None
        if opposed := [each for each in rivals if each[0] <= _OPPOSED]:
            _, column, rival = min(opposed, key=lambda each: each[0])
            is_stuck = self._progress.get((column.label, rival.key), BoundProgress()).is_stuck(rival)
            strongest = Rival(_describe(column, rival), is_stuck)
        return progress.explain(bound, self._multiplier(label, bound), strongest)

    def _correlation(self, name: str, other: str) -> float:
        variances = self._covariances.get((name, name), 0.0) * self._covariances.get((other, other), 0.0)
        covariance = self._covariances.get((min(name, other), max(name, other)), 0.0)
        return covariance / math.sqrt(variances) if variances else 0.0

    def _warn_if_due(self, column: Column, bound: Bound, progress: BoundProgress, max_steps: int) -> None:
        steps_done = progress.step + 1
        steps_left = max(max_steps - steps_done, 0)
        patience = PATIENCE if 2 * progress.steps_missed >= steps_left else LONG_PATIENCE
        is_on_schedule = bool(bound.schedule) and steps_done < bound.schedule[-1][0]
        if progress.missed_for < patience or is_on_schedule:
            return
        trend = progress.trend(bound)
        if trend is None or trend.could_arrive_in(steps_left):
            return
        miss = self._explain(column.label, bound)
        subject = (_describe(column._replace(slice=None, start=None), bound), miss.reason)  # once for all its slices
        # The multiplier goes on rising, and may yet do what it has not done so far.
        is_low = self._multiplier(column.label, bound) < 2 * HIGH_MULTIPLIER
        is_premature = (miss.reason == "still moving" and 2 * steps_left > max_steps) or (
            miss.reason == "out of reach" and is_low and 4 * steps_left > max_steps
        )
        if miss.reason.startswith(_WORTH_A_WARNING) and subject not in self._said and not is_premature:
            self._said.add(subject)
            logger.warning(
                f"The bound {_describe(column, bound)} will not be met as things are, at a running mean of "
                f"{progress.running_mean:.4g}: {miss}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": [[*key, asdict(progress)] for key, progress in self._progress.items()],
            "covariances": [[*pair, value] for pair, value in self._covariances.items()],
            "said": sorted(map(list, self._said)),
            "shares": self._shares(),
        }

    def _shares(self) -> dict[str, str]:
        """By name, the levels of each goal with a share, on which its values depend."""
        return {name: str(goal.bounds) for name, goal in self._controller.goals.items() if goal.share}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moved = {name for name, levels in self._shares().items() if state.get("shares", {}).get(name) != levels}
        self._progress = {
            (name, key): BoundProgress(**progress)
            for name, key, progress in state["progress"]
            if self._controller.has_bound(name, key)  # a resumed run may have other goals
            if not ((column := self._controller.column_called(name)) and column.name in moved)
        }
        self._covariances = {(name, other): value for name, other, value in state["covariances"]}
        self._said = {(bound, reason) for bound, reason in state["said"]}


def _describe(column: Column, bound: Bound) -> str:
    goal = column.goal
    side = goal if goal.share else replace(goal, bounds=tuple(each for each in goal.bounds if each.key == bound.key))
    return f"{goal.reward!r} {side.describe_bounds(column.start)}{describe_slice(goal, column.slice)}"
