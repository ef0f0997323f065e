"""`compute_advantages`: checks its input, and composes the group stage and the batch stage."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gd2po_trl.advantages.batch import batch_stage
from gd2po_trl.advantages.groups import AdvantageResult, group_stage
from gd2po_trl.advantages.options import DEFAULTS, EstimatorOptions


def compute_advantages(
    rewards: Tensor,
    num_generations: int,
    weights: Tensor | Sequence[float] | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    conflict_filter: str = DEFAULTS.conflict_filter,
    *,
    reward_weights: Tensor | Sequence[float] | None = None,
    snr_threshold: float = DEFAULTS.snr_threshold,
    query_reweighting: bool = DEFAULTS.query_reweighting,
    advantage_normalization: str = DEFAULTS.advantage_normalization,
    drop_flat_groups: bool = DEFAULTS.drop_flat_groups,
    target_keep_fraction: float | None = DEFAULTS.target_keep_fraction,
    reward_scales: Tensor | Sequence[float] | None = None,
) -> AdvantageResult:
    """Normalize each reward within its group, drop the rollouts on which the rewards conflict, and reweight.

        A = (r − group mean) / (group std + 1e-6),  s = w · A
        a rollout conflicts when its s has both signs,  SNR = |Σ s| / (Σ |s| + 1e-8)
        a = κ · δ · Σ s,  with δ = 1 for a kept rollout and κ the kept share of its group

    and `a` is then normalized over the kept rollouts of the batch. A dropped rollout gets exactly 0.

    Args:
        rewards: (N, M), in consecutive groups of `num_generations`. NaN is a missing reward.
        num_generations: G, the rollouts of one prompt.
        weights: (M,), 1 each by default. 0 leaves a reward out, and a negative weight turns a cost into a reward.
        reward_weights: The same as `weights`, under the name that the config has.
        lengths: (N,) tokens that count in the loss, 1 each by default.
        reward_scales: (M,) to divide by in place of each group's own std, as the trainer does for a bounded reward.
            A reward whose scale is 0 keeps the std.

    The other options are those of `GD2POConfig`. Results are on the device of `rewards`, in float64 when it is and
    in float32 otherwise.
    """
    options = EstimatorOptions(
        conflict_filter,
        snr_threshold,
        query_reweighting,
        advantage_normalization,
        drop_flat_groups,
        target_keep_fraction,
    )
    if weights is not None and reward_weights is not None:
        raise ValueError("weights and reward_weights are two names for one thing: give one of them.")
    rewards = torch.as_tensor(rewards).detach()
    device = torch.device("cpu") if rewards.device.type == "mps" else rewards.device  # MPS has no float64
    values = rewards.to(device).double()
    _check_rewards(values, num_generations)
    count, num_rewards = values.shape
    weights = _vector(reward_weights if weights is None else weights, num_rewards, device)
    check_weights(weights, num_rewards)
    lengths = _vector(lengths, count, device)
    if lengths.shape != (count,) or not (lengths.isfinite() & (lengths >= 0)).all():
        raise ValueError(f"lengths must be {count} token counts of 0 or more, one a rollout.")

    scales = None if reward_scales is None else _vector(reward_scales, num_rewards, device)
    if scales is not None and (scales.shape != (num_rewards,) or not (scales.isfinite() & (scales >= 0)).all()):
        raise ValueError(f"reward_scales must be {num_rewards} finite numbers of 0 or more, one a reward.")

    groups = group_stage(values, num_generations, weights, options, scales)
    result = replace(groups, advantages=batch_stage(groups.advantages, groups.keep, lengths, advantage_normalization))

    dtype = torch.float64 if rewards.dtype == torch.float64 else torch.float32
    returned = {
        name: (tensor.to(dtype) if tensor.is_floating_point() else tensor).to(rewards.device)
        for name, tensor in result.per_rollout().items()
    }
    return AdvantageResult(**returned, snr_threshold=result.snr_threshold)


def check_weights(weights: Tensor, num_rewards: int) -> None:
    """Raise `ValueError` unless there is one finite weight for each reward, and not all of them are 0."""
    if weights.dim() != 1:
        raise ValueError(f"The reward weights must be a flat list, not of the shape {tuple(weights.shape)}.")
    if len(weights) != num_rewards:
        raise ValueError(f"There are {num_rewards} rewards and {weights.numel()} weights: give one weight a reward.")
    if not weights.isfinite().all() or not weights.any():
        raise ValueError(f"The reward weights must be finite numbers, at least one not 0; got {weights.tolist()}.")


def _check_rewards(rewards: Tensor, num_generations: int) -> None:
    if rewards.dim() != 2 or rewards.size(1) == 0:
        raise ValueError(f"rewards must have the shape (rollouts, rewards), not {tuple(rewards.shape)}.")
    if num_generations < 1 or len(rewards) % num_generations:
        raise ValueError(f"{len(rewards)} rollouts do not divide into groups of num_generations = {num_generations}.")
    if rewards.isinf().any():
        rollout, reward = rewards.isinf().nonzero()[0].tolist()
        raise ValueError(f"Reward {reward} is infinite for rollout {rollout}. Use NaN for a missing reward.")


def _vector(values: Tensor | Sequence[float] | None, size: int, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to(device).double()
    if values is None:
        return torch.ones(size, dtype=torch.float64, device=device)
    return torch.tensor(values, dtype=torch.float64, device=device)
