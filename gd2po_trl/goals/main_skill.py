"""Follows how much signal the maximized rewards give, so that the bounds wait for it, and a collapse is noticed."""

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
    "At step {step} the model had given up its maximized rewards, so training went back to the weights of step {kept}, "
    "and on from there with bounds that pull more gently."
)
_COPIES = 10  # of the weights in a run, at most, to go back to
_MEMORY = 0.7  # short, since a skill can be lost in five steps
_FIRST_BATCHES = 5  # whose mean stands for the start
_FLAT_BATCHES, _FLAT_GROUPS = 6, 48  # in a row, after which no signal is expected to return


def weighted_mean(rewards: Tensor, weights: Tensor) -> float:
    """The weighted sum of the means of (N, M) `rewards`, each over the rollouts that have it."""
    return float((rewards.nanmean(0) * weights).nansum())


@dataclass
class MainSkill:
    """The running state of the maximized rewards' weighted sum, which goes into a checkpoint."""

    batches: int = 0
    signal: float = 1.0  # the running share of the groups in which a maximized reward varies
    first: float = 0.0  # the mean of the first batches
    flat_batches: int = 0  # in a row
    flat_groups: int = 0
    flat_mean: float = 0.0  # over those batches
    latest: float = 0.0  # the last batch's mean
    kept_step: int = 0  # of the weights to go back to after a collapse, or 0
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
        self.signal += max(1 - _MEMORY, 1 / self.batches) * (float(varies.double().mean()) - self.signal)
        self.first += (mean - self.first) / self.batches if self.batches <= _FIRST_BATCHES else 0
        self.flat_batches = 0 if varies.any() else self.flat_batches + 1
        self.flat_groups = 0 if varies.any() else self.flat_groups + len(varies)
        self.flat_mean += (mean - self.flat_mean) / max(self.flat_batches, 1)

    @property
    def has_collapsed(self) -> bool:
        """Whether the maximized rewards have fallen below half of their start, and no group has a signal any more."""
        is_flat = self.flat_batches >= _FLAT_BATCHES and self.flat_groups >= _FLAT_GROUPS
        return is_flat and self.flat_mean < self.first - abs(self.first) / 2

    @property
    def leave_to_pull(self) -> float:
        """From 0 to 1: how far the bounds may pull ahead of the run's progress. After a collapse, not at all."""
        return 0.0 if self.went_back else self.signal**4

    def is_worth_keeping(self, step: int, planned_steps: int) -> bool:
        """Whether the weights of `step` should become those to go back to. A run goes back only once."""
        is_due = self.batches > 0 and (not self.kept_step or step >= self.kept_step + planned_steps / _COPIES)
        return is_due and step < planned_steps and self.latest >= self.first and not self.went_back

    def go_back(self, step: int) -> None:
        """Note that the model has the weights of `kept_step` again."""
        self.went_back = _WENT_BACK.format(step=step, kept=self.kept_step)
        self.kept_step = self.flat_batches = self.flat_groups = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
