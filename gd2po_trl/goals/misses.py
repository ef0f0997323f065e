"""Follows each bound over the training batches, tells why it is missed, and warns once of each reason."""

import bisect
import math
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gd2po_trl.advantages.estimator import centre_within_groups
from gd2po_trl.common.messages import logger
from gd2po_trl.goals.columns import Column, GoalTable
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Bound
from gd2po_trl.goals.slices import describe_slice

FEWEST_BATCHES = 12  # from which a reason can be told
_MEMORY = 0.9
_MOST_POINTS = 64  # of a miss. Past that, neighbours are merged
_ERRORS = 2.5  # standard errors, from which a gap or a trend is clear
_MOSTLY_FLAT = 0.9
_SLOWEST = 20  # a trend that needs this many times the steps so far is a plateau
HIGH_MULTIPLIER = 2.0
_DOMINANT_MULTIPLIER = 10.0
PATIENCE = 30  # generation batches of a miss, before any warning
LONG_PATIENCE = 150  # while much of the run is left, in which learning may yet take off
_OPPOSED = -0.3  # a correlation of two bounds' advantages
_UNSETTLED = "it has not settled"
_STRUCTURAL, _OF_A_TREND = ("no signal", "it fights"), ("out of reach", "still moving")  # these get a warning


class Miss(NamedTuple):
    """Why a bound is missed."""

    reason: str  # a few fixed words, such as "no signal"
    advice: str  # the evidence and what to do, in sentences

    def __str__(self) -> str:
        return f"{self.reason}. {self.advice}"


@dataclass
class Watch:
    """The base of the classes that watch training, and warn once of each subject. Its fields are its stored state."""

    said: list[Any] = field(default_factory=list, init=False)  # the subjects so far, in sorted order

    def warn_once(self, subject: Any, warning: str) -> None:
        if subject not in self.said:
            bisect.insort(self.said, subject)
            logger.warning(warning)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


class BoundWatch(Watch):
    """Warns of a bound that will not be met by the end of the run, and says why."""

    def __init__(self, controller: GoalController) -> None:
        super().__init__()
        self._controller = controller
        self._progress: dict[tuple[str, str], BoundProgress] = {}  # by label and "at_least" or "at_most"
        self._covariances: dict[tuple[str, str], float] = {}  # running, within groups, of two bounded columns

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

    def forget_trends(self) -> None:
        """After the weights have gone back, the earlier batches say nothing about the pace towards a level."""
        for progress in self._progress.values():
            progress.forget_trend()

    def running_means(self) -> dict[str, float]:
        """By label, each bounded column's mean over the last ten or so training batches that had it."""
        return {label: progress.running_mean for (label, _), progress in self._progress.items()}

    def explain(self, label: str, mean: float) -> Miss:
        """Tell why the column `label` misses its bound, given that it has been measured at `mean`."""
        if (column := self._controller.column_called(label)) is None:
            return Miss(
                "training does not pursue it",
                "It has train: false. If the model has gamed a reward, make that one stricter. If it has forgotten a "
                "skill, train on some prompts for it, or at a lower learning rate.",
            )
        if column.slice is not None and label not in self.running_means():
            return Miss("training has not measured it", "No batch has had this slice. Train longer, or on more of it.")
        return self._explain(label, max(column.target.bounds, key=lambda bound: bound.gap(mean)))

    def _multiplier(self, label: str, key: str) -> float:
        state = self._controller.bound_states.get((label, key))
        return state.multiplier if state else 0.0

    def _explain(self, label: str, bound: Bound) -> Miss:
        progress = self._progress.get((label, bound.key), BoundProgress())
        miss = progress.explain(bound, self._multiplier(label, bound.key), self._rival_of(label, bound))
        if miss.reason == _UNSETTLED and self._controller.has_constant_rate:
            miss = miss._replace(advice=f"{miss.advice} A learning rate that falls to 0 helps the model to settle.")
        if progress.best_value is not None and bound.gap(progress.best_value) == 0:
            note = "No rollout has done better than the level, so a single worse one misses it: leave a little room."
            return miss._replace(advice=f"{miss.advice} {note}")
        return miss

    def _rival_of(self, label: str, bound: Bound) -> "Rival | None":
        """Find the bound whose advantages are the most opposed to this one's, of those that pull hard or stay missed.

        Under the cap, two rivals take turns at having a high multiplier.
        """
        missed = {place for place, progress in self._progress.items() if progress.missed_for >= PATIENCE}
        rivals = [
            (bound.direction * rival.direction * self._correlation(label, other), column, rival)
            for (other, key), state in self._controller.bound_states.items()
            if other != label and (state.multiplier >= HIGH_MULTIPLIER or (other, key) in missed)
            if (column := self._controller.column_called(other))
            if (rival := self._controller.bound_called(other, key))
        ]
        if not (opposed := [each for each in rivals if each[0] <= _OPPOSED]):
            return None
        _, column, rival = min(opposed, key=lambda each: each[0])
        trend = self._progress.get((column.label, rival.key), BoundProgress()).trend(rival)
        return Rival(_describe(column, rival), is_stuck=trend is not None and not trend.clear_speed)

    def _correlation(self, name: str, other: str) -> float:
        variances = self._covariances.get((name, name), 0.0) * self._covariances.get((other, other), 0.0)
        covariance = self._covariances.get((min(name, other), max(name, other)), 0.0)
        return covariance / math.sqrt(variances) if variances else 0.0

    def _warn_if_due(self, column: Column, bound: Bound, progress: "BoundProgress", max_steps: int) -> None:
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
        subject = [_describe(column._replace(slice=None, start=None), bound), miss.reason]  # once for all its slices
        # A trend may yet change while the multiplier rises, so what rests on one waits for the run's second half.
        if miss.reason.startswith(_STRUCTURAL + _OF_A_TREND * (2 * steps_left <= max_steps)):
            self.warn_once(
                subject,
                f"The bound {_describe(column, bound)} will not be met as things are, at a running mean of "
                f"{progress.running_mean:.4g}: {miss}",
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "progress": [[*key, asdict(progress)] for key, progress in self._progress.items()],
            "covariances": [[*pair, value] for pair, value in self._covariances.items()],
            "said": list(self.said),
            "shares": self._shares(),
        }

    def _shares(self) -> dict[str, str]:
        """Return each share goal's thresholds, so that resuming can detect a change."""
        return {name: str(goal.bounds) for name, goal in self._controller.goals.items() if goal.share}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moved = {name for name, levels in self._shares().items() if state.get("shares", {}).get(name) != levels}
        self._progress = {
            (name, key): BoundProgress(**{k: v for k, v in progress.items() if k in BoundProgress.__dataclass_fields__})
            for name, key, progress in state["progress"]
            if self._controller.bound_called(name, key)  # a resumed run may have other goals
            if not ((column := self._controller.column_called(name)) and column.name in moved)
        }
        self._covariances = {(name, other): value for name, other, value in state["covariances"]}
        self.said = list(state["said"])


def _describe(column: Column, bound: Bound) -> str:
    goal = column.goal
    side = goal if goal.share else replace(goal, bounds=tuple(each for each in goal.bounds if each.key == bound.key))
    return f"{goal.reward!r} {side.describe_bounds(column.start)}{describe_slice(goal, column.slice)}"


class Rival(NamedTuple):
    """Another bound that pulls in the opposite direction."""

    name: str
    is_stuck: bool


class Trend(NamedTuple):
    """A line through the batches of a miss, signed so that the gap has to fall to 0."""

    gap: float  # at the last batch
    gap_error: float
    speed: float  # by which the gap falls in a step
    speed_error: float
    clear_speed: float  # the speed where the fall is beyond the noise, and otherwise 0
    noise: float  # of one batch's mean about the line
    is_clear_miss: bool  # the mean gap is beyond that noise

    def could_arrive_in(self, steps: float) -> bool:
        return self.gap - _ERRORS * self.gap_error <= max(self.speed + _ERRORS * self.speed_error, 0) * steps


@dataclass
class BoundProgress:
    """One bound's running statistics in training. A miss lasts while the running mean is beyond the level."""

    batches: int = 0
    running_mean: float = 0.0
    best_mean: float | None = None  # of the running means
    best_value: float | None = None  # of single rollouts
    has_varied: bool = False  # within any group
    shortfall: float = 0.0  # running, of the groups that miss the level
    flat_shortfall: float = 0.0  # the part of it that is in groups where the reward does not vary
    missed_for: int = 0  # batches
    points: list[list[float]] = field(default_factory=list)  # of the miss: batches, and their sums of steps and means
    batches_a_point: int = 1
    step: int = 0

    def add(self, bound: Bound, groups: Tensor, varies: Tensor, step: int) -> None:
        """Take in one batch: the reward's (P, G) values, and (P,) whether it gives each group a signal."""
        bound = bound.at(step)
        better = max if bound.direction > 0 else min
        values = groups[~groups.isnan()]
        mean = float(values.mean())
        self.step = step
        self.batches += 1
        rate = max(1 - _MEMORY, 1 / self.batches)
        self.running_mean += rate * (mean - self.running_mean)
        is_first = self.best_mean is None or self.batches <= FEWEST_BATCHES  # so that no lucky first batch counts
        self.best_mean = self.running_mean if is_first else better(self.best_mean or 0.0, self.running_mean)
        self.best_value = better(values.tolist() + ([] if self.best_value is None else [self.best_value]))
        self.has_varied |= bool(varies.any())
        shortfalls = bound.gap(groups.nanmean(1)).nan_to_num(0.0).clamp(min=0)  # (P,)
        self.shortfall += rate * (float(shortfalls.mean()) - self.shortfall)
        self.flat_shortfall += rate * (float((shortfalls * ~varies).mean()) - self.flat_shortfall)
        if bound.gap(self.running_mean) > 0:
            self._add_point(step, mean)
        else:
            self.forget_trend()

    def forget_trend(self) -> None:
        self.missed_for = 0
        self.points = []
        self.batches_a_point = 1

    def _add_point(self, step: int, mean: float) -> None:
        self.missed_for += 1
        if not self.points or self.points[-1][0] == self.batches_a_point:
            if len(self.points) == _MOST_POINTS:
                self.points = np.reshape(self.points, (-1, 2, 3)).sum(1).tolist()
                self.batches_a_point *= 2
            self.points.append([0, 0, 0])
        count, steps, means = self.points[-1]
        self.points[-1] = [count + 1, steps + step, means + mean]

    @property
    def steps_missed(self) -> float:
        """For how many optimizer steps the present miss has lasted."""
        return self.step + 1 - self.points[0][1] / self.points[0][0] if self.points else 0.0

    def trend(self, bound: Bound) -> Trend | None:
        """Fit a line to the later half of the present miss. None if that is too short, or within the noise."""
        if self.missed_for < FEWEST_BATCHES:
            return None
        later = self._fit(bound, self.points[len(self.points) // 2 :])
        if not later.is_clear_miss:
            return None
        if later.clear_speed:
            return later
        whole = self._fit(bound, self.points)  # a falling learning rate can hide the later half's trend in the noise
        return later._replace(clear_speed=whole.clear_speed) if later.speed > whole.speed / 5 else later

    def _fit(self, bound: Bound, points: list[list[float]]) -> Trend:
        counts, steps, means = np.array(points, dtype=float).T
        gaps = bound.gap(means / counts)
        steps = steps / counts
        middle = np.average(steps, weights=counts)
        mean_gap = float(np.average(gaps, weights=counts))
        span = counts @ (steps - middle) ** 2 or math.inf  # all of the batches may belong to one step
        slope = counts @ ((steps - middle) * gaps) / span
        noise = math.sqrt(counts @ (gaps - mean_gap - slope * (steps - middle)) ** 2 / (len(counts) - 2))
        ahead = self.step - middle
        speed_error = noise / math.sqrt(span)
        return Trend(
            gap=float(mean_gap + slope * ahead),
            gap_error=noise * math.sqrt(1 / counts.sum() + ahead**2 / span),
            speed=float(-slope),
            speed_error=speed_error,
            clear_speed=float(-slope) if -slope > _ERRORS * speed_error else 0.0,
            noise=noise,
            is_clear_miss=mean_gap > _ERRORS * noise / math.sqrt(counts.sum()),
        )

    def explain(self, bound: Bound, multiplier: float, rival: Rival | None) -> Miss:
        """Tell why the bound is missed, given that it is."""
        if self.batches < FEWEST_BATCHES:
            batches = "1 generation batch has" if self.batches == 1 else f"{self.batches} generation batches have"
            return Miss("too early to tell", f"Only {batches} measured it. Train longer.")
        if bound.schedule and self.step + 1 < bound.schedule[-1][0]:
            return Miss("still moving", f"Its schedule ends only at step {bound.schedule[-1][0]}. Train past that.")
        trend = self.trend(bound)
        if trend is None:
            return self._unsettled(bound)
        speed = trend.clear_speed
        rival = rival if multiplier >= HIGH_MULTIPLIER else None
        is_at_the_rivals_cost = rival is not None and rival.is_stuck
        if speed and trend.gap < _SLOWEST * (self.step + 1) * speed and not is_at_the_rivals_cost:
            steps = float(f"{max(trend.gap / speed, FEWEST_BATCHES):.2g}")
            return Miss(
                "still moving",
                f"At its present pace it needs about {steps:.0f} more steps. Train longer, or raise the learning rate.",
            )
        if rival:
            return Miss(
                f"it fights {rival.name}",
                "They pull the same rollouts in opposite directions. Loosen one of them.",
            )
        # A model that always gives the best value there is has no signal either, and nothing left to learn.
        is_beyond_all = self.has_varied and self.best_value is not None and bound.gap(self.best_value) > 0
        if self.flat_shortfall >= _MOSTLY_FLAT * self.shortfall > 0 and not is_beyond_all:
            earlier = " It used to vary, so a lower learning rate may keep the model exploring." * self.has_varied
            return Miss(
                "no signal",
                "The reward does not vary within the groups that miss the level, so no weight can teach it. Raise "
                f"num_generations or the temperature, grade more finely, or train on examples first.{earlier}",
            )
        # While the other rewards are still pulling the model away, the multiplier has yet to catch up.
        best_gap = bound.gap(self.best_mean or 0.0)
        has_lost_ground = best_gap <= 0 or trend.gap - best_gap > max(trend.noise, trend.gap / 10)
        noise_may_hide_a_trend = trend.could_arrive_in((self.step + 1) / 2)
        if (
            multiplier < HIGH_MULTIPLIER
            or noise_may_hide_a_trend
            or (has_lost_ground and multiplier < _DOMINANT_MULTIPLIER)
        ):
            return self._unsettled(bound)
        return Miss(
            "out of reach",
            f"At {multiplier:.0f} times the weight of the maximized rewards it comes no nearer, and the best mean "
            f"that held for a while was {self.best_mean:.4g}. Loosen it. If no reward has moved, raise the learning "
            "rate.",
        )

    def _unsettled(self, bound: Bound) -> Miss:
        if bound.gap(self.running_mean) <= 0:
            return Miss(
                "it held in training",
                f"The running mean there was {self.running_mean:.4g}, against {bound.level:.4g}. The prompts that "
                "measured it may be few, or unlike those of training. Measure on more, or train on prompts "
                "like them.",
            )
        return Miss(
            _UNSETTLED,
            f"The running mean in training was {self.running_mean:.4g}, and shows no clear cause. Train longer or on "
            "larger batches.",
        )
