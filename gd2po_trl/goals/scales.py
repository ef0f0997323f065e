"""The running scale of each bounded reward, which takes the place of each group's own standard deviation.

A group's z-scores forget sizes: one token too many counts as much as a hundred. A bound is on the mean, so sizes count.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.advantages.groups import centre_within_groups

_MEMORY = 0.8  # short, so that a reward keeps its voice while the model becomes sure of itself
_FLOOR = 0.25  # of the first scale, or what is left of a reward that has been learnt would be blown up


@dataclass
class _Scale:
    batches: int = 0
    variance: float = 0.0  # within groups
    first: float = 0.0  # the first scale that was not 0


class RunningScales:
    """Follows the standard deviation within groups of each bounded column, by its label, over the training batches."""

    def __init__(self, is_bounded: Callable[[str], object]) -> None:
        self._is_bounded = is_bounded
        self._scales: dict[str, _Scale] = {}

    def update(
        self, names: Sequence[str], rewards: Tensor, group_size: int, paces: Sequence[float] | None = None
    ) -> None:
        """Take in one training batch of (N, M) gated columns. `paces` are theirs, as in `Column`."""
        squares = centre_within_groups(rewards, group_size).square().sum(0)  # (M,)
        present = (~rewards.isnan()).view(-1, group_size, len(names)).sum(1)  # (P, M)
        degrees_of_freedom = (present - 1).clamp(min=0).sum(0)
        columns = zip(names, squares.tolist(), degrees_of_freedom.tolist(), paces or [1.0] * len(names), strict=True)
        for name, total, count, pace in columns:
            if count and self._is_bounded(name):
                scale = self._scales.setdefault(name, _Scale())
                scale.batches += 1
                scale.variance += max((1 - _MEMORY) * pace, 1 / scale.batches) * (total / count - scale.variance)
                scale.first = scale.first or math.sqrt(scale.variance)

    def of(self, names: Sequence[str]) -> Tensor:
        """The (M,) scales, with 0 for a reward that has no bound, or has not yet varied within a group."""
        scales = (self._scales.get(name, _Scale()) for name in names)
        return torch.tensor(
            [max(math.sqrt(each.variance), _FLOOR * each.first) for each in scales], dtype=torch.float64
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: asdict(scale) for name, scale in self._scales.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scales = {name: _Scale(**scale) for name, scale in state.items() if self._is_bounded(name)}
