"""The GD²PO advantage estimator (Liu et al., arXiv 2606.16771): tensors in, tensors out.

Shapes: N rollouts in P consecutive groups of G, with M rewards each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

CONFLICT_FILTERS = ("snr", "hard", "none")
NORMALIZATIONS = ("token", "rollout", "none")

_STD_EPSILON = 1e-6
_EPSILON = 1e-8
_FLOAT32_RESOLUTION = 2.0**-23


@dataclass(frozen=True)
class AdvantageResult:
    """The advantages of a batch, and each step on the way to them."""

    advantages: Tensor  # (N,)
    keep: Tensor  # (N,) bool, δ
    snr: Tensor  # (N,)
    query_weights: Tensor  # (N,) κ of the rollout's group
    reward_advantages: Tensor  # (N, M) A, before the weights
    signals: Tensor  # (N, M) s = w · A
    conflict: Tensor  # (N,) bool
    scored: Tensor  # (N,) bool, has a value for some reward whose weight is not 0
    flat: Tensor  # (N,) bool, every s of the rollout's group is 0
    snr_threshold: float  # the τ that was used


def compute_advantages(
    rewards: Tensor,
    num_generations: int,
    weights: Tensor | Sequence[float] | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    conflict_filter: str = "snr",
    *,
    snr_threshold: float = 0.8,
    query_reweighting: bool = True,
    advantage_normalization: str = "token",
    drop_flat_groups: bool = False,
    target_keep_fraction: float | None = None,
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
        lengths: (N,) tokens that count in the loss, 1 each by default.

    The other options are those of `GD2POConfig`. Results are on the device of `rewards`, in float64 when it is and
    in float32 otherwise.
    """
    check_options(conflict_filter, snr_threshold, advantage_normalization, target_keep_fraction)
    rewards = torch.as_tensor(rewards).detach()
    device = torch.device("cpu") if rewards.device.type == "mps" else rewards.device  # MPS has no float64
    values = rewards.to(device).double()
    _check_rewards(values, num_generations)
    count, num_rewards = values.shape
    weights = _vector(weights, num_rewards, device)
    check_weights(weights, num_rewards)
    lengths = _vector(lengths, count, device)
    if lengths.shape != (count,) or not (lengths.isfinite() & (lengths >= 0)).all():
        raise ValueError(f"lengths must be {count} token counts of 0 or more, one a rollout.")

    def over_groups(per_rollout: Tensor) -> Tensor:
        return per_rollout.view(-1, num_generations).sum(1).repeat_interleave(num_generations)

    reward_advantages = _normalize_within_groups(values, num_generations)  # (N, M)
    signals = reward_advantages * weights  # (N, M)
    total, magnitude = signals.sum(1), signals.abs().sum(1)
    conflict = (signals > 0).any(1) & (signals < 0).any(1)
    snr = total.abs() / (magnitude + _EPSILON)
    scored = (~values.isnan() & (weights != 0)).any(1)
    flat = over_groups(magnitude) == 0

    keep = scored & ~flat if drop_flat_groups else scored
    if target_keep_fraction is not None:
        missing = math.ceil(target_keep_fraction * int(scored.sum()) - 1e-9) - int((keep & ~conflict).sum())
        snr_threshold = _highest_threshold(snr[conflict], missing, snr_threshold)
    if conflict_filter != "none":
        keep = keep & ~(conflict & (snr < snr_threshold) if conflict_filter == "snr" else conflict)

    kept_share = over_groups(keep.double()) / over_groups(scored.double()).clamp(min=1)
    query_weights = kept_share if query_reweighting else torch.ones_like(kept_share)
    advantages = query_weights * total
    if advantage_normalization != "none":
        mass = keep * lengths if advantage_normalization == "token" else keep.double()
        advantages = _normalize_over_batch(advantages, mass)

    dtype = torch.float64 if rewards.dtype == torch.float64 else torch.float32

    def returned(tensor: Tensor) -> Tensor:
        return (tensor.to(dtype) if tensor.is_floating_point() else tensor).to(rewards.device)

    return AdvantageResult(
        advantages=returned(torch.where(keep, advantages, 0.0)),
        keep=returned(keep),
        snr=returned(snr),
        query_weights=returned(query_weights),
        reward_advantages=returned(reward_advantages),
        signals=returned(signals),
        conflict=returned(conflict),
        scored=returned(scored),
        flat=returned(flat),
        snr_threshold=snr_threshold,
    )


def check_options(
    conflict_filter: str, snr_threshold: float, advantage_normalization: str, target_keep_fraction: float | None
) -> None:
    if conflict_filter not in CONFLICT_FILTERS:
        raise ValueError(f"conflict_filter must be one of {CONFLICT_FILTERS}, not {conflict_filter!r}.")
    if advantage_normalization not in NORMALIZATIONS:
        raise ValueError(f"advantage_normalization must be one of {NORMALIZATIONS}, not {advantage_normalization!r}.")
    if not _is_share(snr_threshold):
        raise ValueError(f"snr_threshold must be a number from 0 to 1, not {snr_threshold!r}.")
    if target_keep_fraction is None:
        return
    if not _is_share(target_keep_fraction):
        raise ValueError(f"target_keep_fraction must be a number from 0 to 1, not {target_keep_fraction!r}.")
    if conflict_filter != "snr":
        raise ValueError(f"target_keep_fraction adapts τ, so it needs conflict_filter 'snr', not {conflict_filter!r}.")


def check_weights(weights: Tensor, num_rewards: int) -> None:
    if weights.shape != (num_rewards,):
        raise ValueError(f"There are {num_rewards} rewards and {weights.numel()} weights: give one weight a reward.")
    if not weights.isfinite().all() or not weights.any():
        raise ValueError(f"The reward weights must be finite numbers, at least one not 0; got {weights.tolist()}.")


def _is_share(value: float) -> bool:
    return not isinstance(value, str | bool | None) and 0 <= value <= 1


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


def _normalize_within_groups(rewards: Tensor, num_generations: int) -> Tensor:
    """(r − mean) / (sample std + 1e-6) over the values that a group has; 0 for a missing one or for rounding noise."""
    grouped = rewards.reshape(-1, num_generations, rewards.size(1))  # (P, G, M)
    present = ~grouped.isnan()
    values = grouped.nan_to_num(0.0)
    count = present.sum(1, keepdim=True)
    deviations = (values - values.sum(1, keepdim=True) / count.clamp(min=1)) * present
    std = (deviations.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    # Otherwise a constant reward such as 0.3 would get a tiny signed advantage and "conflict" with the others.
    is_noise = deviations.abs() <= _FLOAT32_RESOLUTION * values.abs().amax(1, keepdim=True)
    return (deviations / (std + _STD_EPSILON)).masked_fill(is_noise, 0.0).reshape(rewards.shape)


def _highest_threshold(conflict_snr: Tensor, needed: int, ceiling: float) -> float:
    """The highest τ up to `ceiling` that keeps `needed` of the conflicting rollouts, or 0 when there are too few."""
    if needed <= 0:
        return ceiling
    if needed > len(conflict_snr):
        return 0.0
    return min(ceiling, float(conflict_snr.kthvalue(len(conflict_snr) - needed + 1).values))


def _normalize_over_batch(values: Tensor, mass: Tensor) -> Tensor:
    """Whiten `values`, each counted `mass` times. A total mass under 2 has no variance, and gives zeros."""
    total = mass.sum()
    if total < 2:
        return torch.zeros_like(values)
    centered = values - (mass * values).sum() / total
    return centered / ((mass * centered.square()).sum() / (total - 1) + _EPSILON).sqrt()
