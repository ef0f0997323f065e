"""Follows the maximized rewards, so that the bounds wait for them to be learnt, and a fall is noticed."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from gd2po_trl.advantages.estimator import centre_within_groups

COLLAPSE = (
    "Training has stopped at step {step}, since the model has given up its maximized rewards: they are far below their "
    "start, and no group's rollouts differ in them any more, so nothing can bring them back. Train again with a lower "
    "learning_rate or more num_generations."
)
_WENT_BACK = (
    "By step {step} the maximized rewards had fallen to half of their start, so training went back to the weights of "
    "step {kept}. In any steps after that, the bounds pull more gently."
)
_COPIES = 10  # of the weights in a run, at most, to go back to
_SIGNAL_MEMORY, _RECENT_MEMORY = 0.7, 0.5  # short, since a skill can be lost in five steps
_FULL_RISE = 2.0  # spreads above the start, at which a skill counts as learnt
_FIRST_BATCHES = 5  # whose mean stands for the start
_LASTING_BATCHES = 6  # in a row, that are low or flat
_LOW_GROUPS = 24  # in those batches, so that a fall is no accident
_FLAT_GROUPS = 48  # after which no signal is expected to return


def weighted_mean(rewards: Tensor, weights: Tensor) -> float:
    """The weighted sum of the means of (N, M) `rewards`, each over the rollouts that have it."""
    return float((rewards.nanmean(0) * weights).nansum())


@dataclass
class MainSkill:
    """The running state of the maximized rewards' weighted sum, which goes into a checkpoint."""

    batches: int = 0
    signal: float = 1.0  # the running share of the groups in which a maximized reward varies
    first: float = 0.0  # the mean of the first batches
    first_spread: float = 0.0  # the standard deviation of their rollouts
    latest: float = 0.0  # the last batch's mean
    recent: float = 0.0  # the running mean
    low_batches: int = 0  # in a row, below half of the first
    low_groups: int = 0
    flat_batches: int = 0  # in a row
    flat_groups: int = 0
    kept_step: int = 0  # of the weights to go back to after a fall, or 0
    went_back: str = ""  # a sentence, once that has happened

    def observe(self, rewards: Tensor, weights: Tensor, group_size: int) -> None:
        """Take in a training batch of (N, M) rewards, of which those with one of the (M,) `weights` are maximized."""
        maximized = rewards[:, weights != 0]
        applies = ~maximized.isnan().reshape(len(rewards) // group_size, -1).all(1)
        if not applies.any():
            return
        varies = centre_within_groups(maximized, group_size).reshape(len(applies), -1).any(1)[applies]
        self.latest = mean = weighted_mean(rewards, weights)
        self.batches += 1
        self.signal += max(1 - _SIGNAL_MEMORY, 1 / self.batches) * (float(varies.double().mean()) - self.signal)
        self.recent += max(1 - _RECENT_MEMORY, 1 / self.batches) * (mean - self.recent)
        if self.batches <= _FIRST_BATCHES:
            totals = (rewards * weights).nansum(1)[~maximized.isnan().all(1)]
            self.first += (mean - self.first) / self.batches
            self.first_spread += (float(totals.std(correction=0)) - self.first_spread) / self.batches
        self.flat_batches = 0 if varies.any() else self.flat_batches + 1
        self.flat_groups = 0 if varies.any() else self.flat_groups + len(varies)
        is_low = mean < self.first - abs(self.first) / 2
        self.low_batches = self.low_batches + 1 if is_low else 0
        self.low_groups = self.low_groups + len(varies) if is_low else 0

    @property
    def has_fallen(self) -> bool:
        """Whether the maximized rewards stay below half of their start."""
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
        rise = min((self.recent - self.first) / (_FULL_RISE * self.first_spread or 1e-12), 1)
        return max(self.signal, rise) ** 4 * max(rise, progress) * (0.5 if self.went_back else 1)

    def is_worth_keeping(self, step: int, planned_steps: int) -> bool:
        """Whether the weights of `step` should become those to go back to. A run goes back only once."""
        is_due = self.batches > 0 and (not self.kept_step or step >= self.kept_step + planned_steps / _COPIES)
        return is_due and step < planned_steps and self.latest >= self.first and not self.went_back

    def go_back(self, step: int) -> None:
        """Note that the model has the weights of `kept_step` again."""
        self.went_back = _WENT_BACK.format(step=step, kept=self.kept_step)
        self.kept_step = self.low_batches = self.low_groups = self.flat_batches = self.flat_groups = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
