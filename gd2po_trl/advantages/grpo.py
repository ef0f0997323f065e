"""Plain GRPO (Shao et al., arXiv 2402.03300), with the options and the epsilon that TRL has for it."""

import torch
from torch import Tensor

from gd2po_trl.advantages.groups import normalize_within_groups

_EPSILON = 1e-4


def weighted_totals(rewards: Tensor, weights: Tensor) -> Tensor:
    """(N,) each rollout's Σ w·r over the rewards that it has, and NaN where it has none."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def grpo_advantages(rewards: Tensor, num_generations: int, weights: Tensor, scale_rewards: str) -> Tensor:
    """Compute GRPO's advantages: (Σ w·r − its group mean) / (its std + 1e-4).

    `scale_rewards` picks the std of the "group", of the "batch", or "none". A rollout without any reward is left out of
    the mean and std, and gets 0.
    """
    totals = weighted_totals(rewards, weights)
    groups = totals.view(-1, num_generations)  # (P, G)
    deviations = groups - groups.nanmean(1, keepdim=True)
    if scale_rewards != "none":
        deviations = deviations / (_nanstd(groups if scale_rewards == "group" else totals[None])[:, None] + _EPSILON)
    return deviations.flatten().nan_to_num(0.0)


def on_common_scale(rewards: Tensor, num_generations: int, weights: Tensor, bounded: Tensor) -> Tensor:
    """Centre each `bounded` reward in its groups, and scale it to the spread of the strongest maximized reward.

    GRPO adds raw values up, so otherwise a ceiling on tokens would start hundreds of times too strong.
    """
    grouped = rewards.view(-1, num_generations, rewards.size(1))  # (P, G, M)
    deviations = (grouped - grouped.nanmean(1, keepdim=True)).view_as(rewards)
    deviations = deviations * (normalize_within_groups(rewards, num_generations) != 0)  # rounding is no signal
    spreads = deviations.square().nanmean(0).sqrt().nan_to_num(0.0)  # (M,)
    maximized = (weights * ~bounded).abs()
    width = float((maximized * spreads).max() / maximized.max().clamp(min=1e-30)) or 1.0
    return torch.where(bounded, deviations * width / spreads.masked_fill(spreads == 0, 1), rewards)


def _nanstd(rows: Tensor) -> Tensor:
    """The sample standard deviation of the values that each row has, and 0 for fewer than two."""
    squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1)
    return (squares / ((~rows.isnan()).sum(1) - 1).clamp(min=1)).sqrt()
