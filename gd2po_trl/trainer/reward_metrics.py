"""TRL's metrics of the rewards, for rollouts that did not reach it as one batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from trl.trainer.utils import nanstd


def weighted_totals(rewards: Tensor, weights: Tensor) -> Tensor:
    return (rewards * weights.cpu()).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def reward_metrics(rewards: Tensor, names: Sequence[str], weights: Tensor, flat: Tensor) -> dict[str, float]:
    totals = weighted_totals(rewards, weights)
    metrics = {"reward": totals.nanmean(), "reward_std": nanstd(totals), "frac_reward_zero_std": flat.double().mean()}
    for name, column in zip(names, rewards.T, strict=True):
        metrics |= {f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)}
    return {name: float(value) for name, value in metrics.items()}
