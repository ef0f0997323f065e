"""`ScoredBatch`: what the `Scorer` gives, and the `AdvantagePipeline` takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from gd2po_trl.goals.slices import Slices
from gd2po_trl.messages import UserError
from gd2po_trl.rewards.calls import RewardLog


@dataclass(frozen=True)
class ScoredBatch:
    """N rollouts with M rewards each, on the CPU. The rollouts of a prompt are consecutive."""

    names: list[str]  # (M,)
    rewards: Tensor  # (N, M) in float64, with NaN for a missing reward
    lengths: Tensor  # (N,) the tokens that the model has generated, without the results of tools
    sources: list[object]  # (N,) each rollout's `data_source`, or None
    failed: dict[str, float] = field(default_factory=dict)  # where `on_error` lets it pass, each reward's failed share
    log: RewardLog = field(default_factory=RewardLog)
    # By reward, the rollouts whose score is missing because the call failed, and not because the reward does not apply.
    failed_rows: dict[str, list[int]] = field(default_factory=dict)
    masked: Sequence[int] = ()  # the rollouts that `mask_truncated_completions` takes out of the loss
    rows_scored_on_error: dict[str, list[int]] = field(default_factory=dict)  # failed too, and have a stated score
    slices: Slices = field(default_factory=dict)  # for the goals with `per`

    def __post_init__(self) -> None:
        if self.rewards.shape != (shape := (len(self.lengths), len(self.names))):
            raise UserError(
                f"The rewards must have the shape {shape}, a row for each rollout of all processes and a column for "
                f"each of {self.names}; not {tuple(self.rewards.shape)}."
            )
        for row, column in self.rewards.isinf().nonzero()[:1].tolist():
            raise UserError(f"Reward {self.names[column]!r} is infinite for row {row} of the batch.")

    @property
    def failures(self) -> Tensor:
        """(N, M): whether each call has failed, with or without a stated score."""
        flags = torch.zeros(self.rewards.shape, dtype=torch.bool)
        for name, rows in (*self.failed_rows.items(), *self.rows_scored_on_error.items()):
            flags[rows, self.names.index(name)] = True
        return flags

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """The rollouts of all `batches` as one, without their failures and logs."""
        starts = accumulate((len(batch.lengths) for batch in batches), initial=0)
        return cls(
            batches[0].names,
            torch.cat([batch.rewards for batch in batches]),
            torch.cat([batch.lengths for batch in batches]),
            [source for batch in batches for source in batch.sources],
            masked=[start + row for start, batch in zip(starts, batches, strict=False) for row in batch.masked],
            slices={
                column: [name for batch in batches for name in batch.slices[column]] for column in batches[0].slices
            },
        )
