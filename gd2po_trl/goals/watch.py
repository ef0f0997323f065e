"""Follows the bounds over the training batches, warns once of each reason for a miss, and keeps those reasons."""

import math
from dataclasses import asdict
from itertools import combinations_with_replacement
from typing import Any

from torch import Tensor

from gd2po_trl.advantages.groups import centre_within_groups
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.language import Bound, Goal
from gd2po_trl.goals.progress import HIGH_MULTIPLIER, BoundProgress, Miss, Rival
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
        self._progress: dict[tuple[str, str], BoundProgress] = {}  # by reward and "at_least" or "at_most"
        self._covariances: dict[tuple[str, str], float] = {}  # running, within groups, of two bounded rewards
        self._said: set[tuple[str, str]] = set()  # a bound and a reason

    def observe(self, rewards: Tensor, group_size: int, step: int, max_steps: int) -> None:
        """Take note of one training batch of ungated rewards, after the controller has been updated from it."""
        names = list(self._controller.names)
        deviations = centre_within_groups(self._controller.gate(rewards), group_size)  # (N, M)
        columns = {name: deviations[:, names.index(name)] for name, _ in self._bounds()}
        for pair in combinations_with_replacement(sorted(columns), 2):
            product = float((columns[pair[0]] * columns[pair[1]]).mean())
            self._covariances[pair] = _MEMORY * self._covariances.get(pair, 0.0) + product
        for name, bound in self._bounds():
            groups = rewards[:, names.index(name)].view(-1, group_size)
            if (~groups.isnan()).sum() > 1:
                progress = self._progress.setdefault((name, bound.key), BoundProgress())
                progress.add(bound, groups, columns[name].view(-1, group_size).any(1), step)
                self._warn_if_due(name, bound, progress, max_steps)

    def running_means(self) -> dict[str, float]:
        """Each bounded reward's mean over the last ten or so training batches."""
        return {name: progress.running_mean for (name, _), progress in self._progress.items()}

    def explain(self, name: str, mean: float) -> Miss:
        """Tell why the reward `name` misses its bound, given that it has been measured at `mean`."""
        return self._explain(name, max(self._controller.goals[name].bounds, key=lambda bound: bound.gap(mean)))

    def _bounds(self) -> list[tuple[str, Bound]]:
        return [(name, bound) for name, goal in self._controller.goals.items() for bound in goal.bounds]

    def _multiplier(self, name: str, bound: Bound) -> float:
        state = self._controller.bound_states.get((name, bound.key))
        return state.multiplier if state else 0.0

    def _explain(self, name: str, bound: Bound) -> Miss:
        progress = self._progress.get((name, bound.key), BoundProgress())
        correlations = {
            (other, rival): bound.direction * rival.direction * self._correlation(name, other)
            for other, rival in self._bounds()
            if other != name and self._multiplier(other, rival) >= HIGH_MULTIPLIER
        }
        strongest = None
        if min(correlations.values(), default=0) <= _OPPOSED:
            other, rival = min(correlations, key=correlations.__getitem__)
            is_stuck = self._progress.get((other, rival.key), BoundProgress()).is_stuck(rival)
            strongest = Rival(_describe(other, rival), is_stuck)
        return progress.explain(bound, self._multiplier(name, bound), strongest)

    def _correlation(self, name: str, other: str) -> float:
        variances = self._covariances.get((name, name), 0.0) * self._covariances.get((other, other), 0.0)
        covariance = self._covariances.get((min(name, other), max(name, other)), 0.0)
        return covariance / math.sqrt(variances) if variances else 0.0

    def _warn_if_due(self, name: str, bound: Bound, progress: BoundProgress, max_steps: int) -> None:
        steps_done = progress.step + 1
        steps_left = max(max_steps - steps_done, 0)
        patience = PATIENCE if 2 * progress.steps_missed >= steps_left else LONG_PATIENCE
        is_on_schedule = bool(bound.schedule) and steps_done < bound.schedule[-1][0]
        if progress.missed_for < patience or is_on_schedule:
            return
        trend = progress.trend(bound)
        if trend is None or trend.could_arrive_in(steps_left):
            return
        miss = self._explain(name, bound)
        subject = (_describe(name, bound), miss.reason)
        # The multiplier goes on rising, and may yet do what it has not done so far.
        is_low = self._multiplier(name, bound) < 2 * HIGH_MULTIPLIER
        is_premature = (miss.reason == "still moving" and 2 * steps_left > max_steps) or (
            miss.reason == "out of reach" and is_low and 4 * steps_left > max_steps
        )
        if miss.reason.startswith(_WORTH_A_WARNING) and subject not in self._said and not is_premature:
            self._said.add(subject)
            logger.warning(
                f"The bound {subject[0]} will not be met as things are, at a running mean of "
                f"{progress.running_mean:.4g}: {miss}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": [[*key, asdict(progress)] for key, progress in self._progress.items()],
            "covariances": [[*pair, value] for pair, value in self._covariances.items()],
            "said": sorted(map(list, self._said)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current = {(name, bound.key) for name, bound in self._bounds()}  # a resumed run may have other goals
        self._progress = {
            (name, key): BoundProgress(**progress)
            for name, key, progress in state["progress"]
            if (name, key) in current
        }
        self._covariances = {(name, other): value for name, other, value in state["covariances"]}
        self._said = {(bound, reason) for bound, reason in state["said"]}


def _describe(name: str, bound: Bound) -> str:
    return f"{name!r} {Goal((bound,)).describe_bounds()}"
