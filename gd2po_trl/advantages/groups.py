"""The group stage: steps 1 to 4, from rewards to filtered and reweighted advantages."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gd2po_trl.advantages.options import EstimatorOptions

_STD_EPSILON = 1e-6
_SNR_EPSILON = 1e-8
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

    def per_rollout(self) -> dict[str, Tensor]:
        """The fields that have one row for each rollout, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def group_stage(
    rewards: Tensor, num_generations: int, weights: Tensor, options: EstimatorOptions, scales: Tensor | None = None
) -> AdvantageResult:
    """Normalize, filter and reweight each group: a = κ · δ · Σ s, from (N, M) rewards and (M,) weights in float64."""

    def group_sum(per_rollout: Tensor) -> Tensor:
        return per_rollout.view(-1, num_generations).sum(1).repeat_interleave(num_generations)

    reward_advantages = normalize_within_groups(rewards, num_generations, scales)  # (N, M)
    signals = reward_advantages * weights  # (N, M)
    total, magnitude = signals.sum(1), signals.abs().sum(1)
    conflict = (signals > 0).any(1) & (signals < 0).any(1)
    snr = total.abs() / (magnitude + _SNR_EPSILON)
    scored = (~rewards.isnan() & (weights != 0)).any(1)
    flat = group_sum(magnitude) == 0

    keep = scored & ~flat if options.drop_flat_groups else scored
    threshold = options.snr_threshold
    if options.target_keep_fraction is not None:  # the only step that looks beyond a group
        threshold = highest_threshold(signals, snr[conflict], options.target_keep_fraction, threshold)
    if options.conflict_filter != "none":
        keep = keep & ~(conflict & (snr < threshold) if options.conflict_filter == "snr" else conflict)

    kept_share = group_sum(keep.double()) / group_sum(scored.double()).clamp(min=1)
    query_weights = kept_share if options.query_reweighting else torch.ones_like(kept_share)
    return AdvantageResult(
        advantages=torch.where(keep, query_weights * total, 0.0),
        keep=keep,
        snr=snr,
        query_weights=query_weights,
        reward_advantages=reward_advantages,
        signals=signals,
        conflict=conflict,
        scored=scored,
        flat=flat,
        snr_threshold=threshold,
    )


def normalize_within_groups(rewards: Tensor, num_generations: int, scales: Tensor | None = None) -> Tensor:
    """Standardize each reward within its group: (r − mean) / (sample std + 1e-6).

    Missing values are left out of the mean and std. They get 0, as does a deviation that is only rounding noise.
    A reward whose entry in the (M,) `scales` is not 0 is divided by that instead.
    """
    deviations, is_noise, count = _deviations(rewards, num_generations)
    divisors = (deviations.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt() + _STD_EPSILON
    if scales is not None:
        divisors = torch.where(scales > 0, scales, divisors)
    return (deviations / divisors).masked_fill(is_noise, 0.0).reshape(rewards.shape)


def centre_within_groups(rewards: Tensor, num_generations: int) -> Tensor:
    """Each reward minus its group's mean, with 0 for a missing value and for rounding noise."""
    deviations, is_noise, _ = _deviations(rewards, num_generations)
    return deviations.masked_fill(is_noise, 0.0).reshape(rewards.shape)


def _deviations(rewards: Tensor, num_generations: int) -> tuple[Tensor, Tensor, Tensor]:
    """The (P, G, M) deviations from the groups' means, which of them are noise, and the (P, 1, M) counts of values."""
    grouped = rewards.reshape(-1, num_generations, rewards.size(1))  # (P, G, M)
    present = ~grouped.isnan()
    values = grouped.nan_to_num(0.0)
    count = present.sum(1, keepdim=True)
    deviations = (values - values.sum(1, keepdim=True) / count.clamp(min=1)) * present
    # Otherwise a constant reward such as 0.3 would get a tiny signed advantage and "conflict" with the others.
    is_noise = deviations.abs() <= _FLOAT32_RESOLUTION * values.abs().amax(1, keepdim=True)
    return deviations, is_noise, count


def highest_threshold(signals: Tensor, conflict_snr: Tensor, target: float, ceiling: float) -> float:
    """The highest τ up to `ceiling` that keeps the share `target` of the rollouts with a signal in (N, M) `signals`."""
    with_signal = int((signals != 0).any(1).sum())  # the others could fill the target alone, and leave no gradient
    needed = math.ceil(target * with_signal - 1e-9) - (with_signal - len(conflict_snr))
    if needed <= 0:
        return ceiling
    return min(ceiling, float(conflict_snr.kthvalue(len(conflict_snr) - needed + 1).values))
