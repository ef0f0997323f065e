"""The estimator that a config states, and the check of what a user's own has returned."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from gd2po_trl.advantages.estimator import compute_advantages
from gd2po_trl.advantages.groups import AdvantageResult, group_stage, normalize_within_groups
from gd2po_trl.advantages.grpo import grpo_advantages
from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.scored_batch import ScoredBatch
from gd2po_trl.shared_config import SharedConfig, estimator_options, is_plain_grpo

_ROUNDING = 1e-9  # of sums that are equal on paper


def configured_advantages(
    args: SharedConfig,
    rewards: Tensor,
    num_generations: int,
    reward_weights: Tensor,
    lengths: Tensor,
    scales: Tensor | None = None,
) -> AdvantageResult:
    """GD²PO's advantages with the options in `args`, or plain GRPO's where those ask for it."""
    options = asdict(estimator_options(args))
    result = compute_advantages(rewards, num_generations, reward_weights, lengths, reward_scales=scales, **options)
    if not is_plain_grpo(args):
        return result
    return replace(result, advantages=grpo_advantages(rewards, num_generations, reward_weights, args.scale_rewards))


def unscaled_advantages(
    args: SharedConfig, rewards: Tensor, size: int, weights: Tensor, scales: Tensor | None
) -> AdvantageResult:
    """The advantages after the filter, before anything is scaled over the batch."""
    result = group_stage(rewards, size, weights, estimator_options(args), scales)
    return (
        replace(result, advantages=grpo_advantages(rewards, size, weights, "none")) if is_plain_grpo(args) else result
    )


def live_groups(args: SharedConfig, batch: ScoredBatch, unscaled: AdvantageResult, size: int) -> Tensor:
    """(P,) whether a group has a gradient, and with `refill_rewards`, whether one of those varies in it as well."""
    has_gradient = (unscaled.advantages.abs() > _ROUNDING) & (batch.lengths > 0)
    has_gradient[list(batch.masked)] = False
    live = has_gradient.view(-1, size).any(1)
    if getattr(args, "refill_rounds", 0) and (names := args.refill_rewards):
        deciding = batch.rewards[:, [name in names for name in batch.names]]
        live &= normalize_within_groups(deciding, size).view(len(live), -1).any(1)
    return live


def checked_result(returned: object, rewards: Tensor, num_generations: int, weights: Tensor) -> AdvantageResult:
    """Check what `compute_advantages` has returned, and bring it to the CPU. Bare advantages count as unfiltered."""
    advantages = returned.advantages if isinstance(returned, AdvantageResult) else returned
    if not isinstance(advantages, Tensor) or advantages.shape != (len(rewards),):
        given = f"the shape {tuple(advantages.shape)}" if isinstance(advantages, Tensor) else excerpt(advantages)
        raise UserError(f"compute_advantages must return a tensor of {len(rewards)} advantages, not {given}.")
    if not advantages.isfinite().all():
        rollout = int((~advantages.isfinite()).nonzero()[0])
        raise UserError(
            f"compute_advantages returned {float(advantages[rollout])} for rollout {rollout}, whose rewards are "
            f"{rewards[rollout].tolist()}. NaN there stands for a missing reward."
        )
    if not isinstance(returned, AdvantageResult):
        unfiltered = group_stage(rewards, num_generations, weights, replace(DEFAULTS, snr_threshold=0.0))
        returned = replace(unfiltered, advantages=advantages, keep=unfiltered.keep | (advantages.cpu() != 0))
    for name in ("keep", "conflict", "scored", "flat"):
        flags = getattr(returned, name)
        if not isinstance(flags, Tensor) or flags.dtype != torch.bool or flags.shape != advantages.shape:
            raise UserError(f"compute_advantages must return {name} as a boolean tensor of {len(rewards)} values.")
    on_cpu = {name: tensor.detach().cpu() for name, tensor in returned.per_rollout().items()}
    on_cpu["advantages"] = torch.where(on_cpu["keep"], on_cpu["advantages"], 0.0)
    return AdvantageResult(**on_cpu, snr_threshold=returned.snr_threshold)
