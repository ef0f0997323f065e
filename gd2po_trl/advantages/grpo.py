"""Plain GRPO (Shao et al., arXiv 2402.03300), with the options and the epsilon that TRL has for it."""

from torch import Tensor

_EPSILON = 1e-4


def grpo_advantages(rewards: Tensor, num_generations: int, weights: Tensor, scale_rewards: str) -> Tensor:
    """(Σ w·r − its group mean) / (its std + 1e-4), with the std of the "group", of the "batch", or "none".

    A rollout without any reward is left out, and gets 0.
    """
    totals = (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), float("nan"))
    groups = totals.view(-1, num_generations)  # (P, G)
    deviations = groups - groups.nanmean(1, keepdim=True)
    if scale_rewards != "none":
        deviations = deviations / (nanstd(groups if scale_rewards == "group" else totals[None])[:, None] + _EPSILON)
    return deviations.flatten().nan_to_num(0.0)


def nanstd(rows: Tensor) -> Tensor:
    """The sample standard deviation of the values that each row has, and 0 for fewer than two."""
    squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1)
    return (squares / ((~rows.isnan()).sum(1) - 1).clamp(min=1)).sqrt()
