"""The estimators: GD²PO's five steps, which `compute_advantages` composes, and plain GRPO (arXiv 2402.03300)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gd2po_trl.advantages.options import DEFAULTS, EstimatorOptions

_STD_EPSILON = 1e-6
_SNR_EPSILON = 1e-8
_FLOAT32_RESOLUTION = 2.0**-23
_BATCH_EPSILON = 1e-8
_GRPO_EPSILON = 1e-4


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

    def map(self, change: Callable[[Tensor], Tensor]) -> "AdvantageResult":
        """A copy with `change` applied to each of those fields."""
        changed = {name: change(values) for name, values in self.per_rollout().items()}
        return AdvantageResult(**changed, snr_threshold=self.snr_threshold)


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
    return result.map(lambda each: (each.to(dtype) if each.is_floating_point() else each).to(rewards.device))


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


def batch_stage(
    advantages: Tensor,  # (N,)
    keep: Tensor,  # (N,) bool
    lengths: Tensor,  # (N,)
    advantage_normalization: str = DEFAULTS.advantage_normalization,
) -> Tensor:
    """Normalize the kept advantages over the batch: δ · (a − μ) / √(v + 1e-8).

    The mean μ and variance v count each kept rollout by its length ("token") or once ("rollout"). A total count under 2
    has no variance, and gives zeros. "none" only zeroes the rollouts that are not kept.
    """
    EstimatorOptions(advantage_normalization=advantage_normalization)  # refuses an unknown one
    advantages, keep, lengths = (torch.as_tensor(values) for values in (advantages, keep, lengths))
    if advantages.dim() != 1 or not advantages.shape == keep.shape == lengths.shape or keep.dtype != torch.bool:
        shapes = [tuple(values.shape) for values in (advantages, keep, lengths)]
        raise ValueError(f"advantages, a boolean keep and lengths must each have the shape (N,), not {shapes}.")
    kept = torch.where(keep, advantages, 0.0)
    if advantage_normalization == "none":
        return kept
    counts = (keep * lengths if advantage_normalization == "token" else keep).to(kept.dtype)
    total = counts.sum()
    if total < 2:
        return torch.zeros_like(kept)
    centered = kept - (counts * kept).sum() / total
    return torch.where(keep, centered / ((counts * centered.square()).sum() / (total - 1) + _BATCH_EPSILON).sqrt(), 0.0)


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
        stds = _nanstd(groups if scale_rewards == "group" else totals[None])
        deviations = deviations / (stds[:, None] + _GRPO_EPSILON)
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
