"""Follows the maximized rewards, so that the bounds wait for them to be learnt, and a fall is noticed."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gd2po_trl.advantages.estimator import centre_within_groups

COLLAPSE = (
    "Training has stopped at step {step}, since the model has given up its maximized rewards: they are far below their "
    "start, and no group's rollouts differ in them any more, so nothing can bring them back. Train again with a lower "
    "learning_rate or more num_generations, or loosen a bound that works against them."
)
_WENT_BACK = (
    "By step {step} the maximized rewards had fallen halfway from their start to their worst, so training went back to "
    "the weights of step {kept}."
)
_COPIES = 10  # of the weights in a run, at most, to go back to
_SIGNAL_MEMORY, _RECENT_MEMORY = 0.7, 0.5  # short, since a skill can be lost in five steps
_FULL_RISE = 2.0  # spreads above the start, at which a skill counts as learnt
_FIRST_BATCHES = 5  # whose mean stands for the start
_LASTING_BATCHES = 6  # in a row, that are low or flat
_LOW_GROUPS = 24  # in those batches, so that a fall is no accident
_FLAT_GROUPS = 48  # after which no signal is expected to return


class MainReward(NamedTuple):
    """The maximized rewards' weighted sum: on some rollouts, at the run's start, and with each at its worst value."""

    mean: float = 0.0
    start: float = 0.0
    worst: float = 0.0

    def has_fallen_halfway(self, origin: float) -> bool:
        """Whether the mean is nearer to the worst than to `origin`. That does not depend on where a reward's 0 is."""
        return self.mean < (origin + self.worst) / 2


@dataclass
class RewardHistory:
    """One reward's values in a run. They are kept apart from its weight, which may change."""

    lowest: float
    highest: float
    batches: int = 0
    first: float = 0.0  # the mean of the first batches
    first_spread: float = 0.0  # the standard deviation of their rollouts
    recent: float = 0.0  # the running mean

    def add(self, values: Tensor) -> None:
        mean = float(values.mean())
        self.lowest, self.highest = min(self.lowest, float(values.min())), max(self.highest, float(values.max()))
        self.batches += 1
        self.recent += max(1 - _RECENT_MEMORY, 1 / self.batches) * (mean - self.recent)
        if self.batches <= _FIRST_BATCHES:
            self.first += (mean - self.first) / self.batches
            self.first_spread += (float(values.std(correction=0)) - self.first_spread) / self.batches


@dataclass
class MainSkill:
    """The running state of the maximized rewards, which goes into a checkpoint."""

    histories: dict[str, RewardHistory] = field(default_factory=dict)  # by reward
    batches: int = 0
    signal: float = 1.0  # the running share of the groups in which a maximized reward varies
    rise: float = 0.0  # of their running mean above their start, in spreads
    is_below_start: bool = False  # in the last batch
    low_batches: int = 0  # in a row, that have fallen halfway
    low_groups: int = 0
    flat_batches: int = 0  # in a row
    flat_groups: int = 0
    kept_step: int = 0  # of the weights to go back to after a fall, or 0
    went_back: str = ""  # a sentence, once that has happened

    def observe(self, names: Sequence[str], rewards: Tensor, weights: Tensor, group_size: int) -> None:
        """Take in a training batch of (N, M) rewards, of which those with one of the (M,) `weights` are maximized."""
        maximized = rewards[:, weights != 0]
        applies = ~maximized.isnan().reshape(len(rewards) // group_size, -1).all(1)
        if not applies.any():
            return
        for name, column in zip(names, rewards.T, strict=True):
            if len(values := column[~column.isnan()]):
                self.histories.setdefault(name, RewardHistory(float(values[0]), float(values[0]))).add(values)
        weighted = [(self.histories.get(name), weight) for name, weight in zip(names, weights.tolist(), strict=True)]
        gain = sum(weight * (history.recent - history.first) for history, weight in weighted if history)
        spread = math.hypot(*(weight * history.first_spread for history, weight in weighted if history))
        self.rise = gain / (spread or 1e-12)

        varies = centre_within_groups(maximized, group_size).reshape(len(applies), -1).any(1)[applies]
        self.batches += 1
        self.signal += max(1 - _SIGNAL_MEMORY, 1 / self.batches) * (float(varies.double().mean()) - self.signal)
        self.flat_batches = 0 if varies.any() else self.flat_batches + 1
        self.flat_groups = 0 if varies.any() else self.flat_groups + len(varies)

        main = self.main_reward(names, rewards, weights)
        self.is_below_start = main.mean < main.start
        is_low = self.is_below_start and main.has_fallen_halfway(main.start)
        self.low_batches = self.low_batches + 1 if is_low else 0
        self.low_groups = self.low_groups + len(varies) if is_low else 0

    def main_reward(self, names: Sequence[str], rewards: Tensor, weights: Tensor) -> MainReward:
        """Sum up (N, M) `rewards` and the run's by the same (M,) `weights`. One without a value here is left out."""
        mean = start = worst = 0.0
        for name, column, weight in zip(names, rewards.T, weights.tolist(), strict=True):
            if len(values := column[~column.isnan()]) and (history := self.histories.get(name)):
                mean += weight * float(values.mean())
                start += weight * history.first
                worst += min(weight * history.lowest, weight * history.highest, float((weight * values).min()))
        return MainReward(mean, start, worst)

    @property
    def has_fallen(self) -> bool:
        """Whether the maximized rewards stay halfway or more from their start to the worst values seen."""
        return self.low_batches >= _LASTING_BATCHES and self.low_groups >= _LOW_GROUPS

    @property
    def has_collapsed(self) -> bool:
        """Whether the maximized rewards have fallen, and no group has a signal any more."""
        return self.has_fallen and self.flat_batches >= _LASTING_BATCHES and self.flat_groups >= _FLAT_GROUPS

    def readiness(self, progress: float) -> float:
        """From 0 to 1: how well the skill can bear the bounds' pull, when the share `progress` of the run is done.

        One that has risen far is ready. One that has not gets ready with time, so long as it varies in most groups.
        """
        if not self.batches:  # there is nothing to wait for
            return 1.0
        rise = min(self.rise / _FULL_RISE, 1)
        return max(self.signal, rise) ** 4 * max(rise, progress) * (0.5 if self.went_back else 1)

    def is_worth_keeping(self, step: int, planned_steps: int) -> bool:
        """Whether the weights of `step` should become those to go back to. A run goes back only once."""
        is_due = self.batches > 0 and (not self.kept_step or step >= self.kept_step + planned_steps / _COPIES)
        return is_due and step < planned_steps and not (self.is_below_start or self.went_back)

    def go_back(self, step: int) -> None:
        """Note that the model has the weights of `kept_step` again."""
        self.went_back = _WENT_BACK.format(step=step, kept=self.kept_step)
        self.kept_step = self.low_batches = self.low_groups = self.flat_batches = self.flat_groups = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        histories = {name: RewardHistory(**history) for name, history in state.get("histories", {}).items()}
        vars(self).update(state, histories=histories)
