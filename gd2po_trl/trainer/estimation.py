"""From a generation batch's rewards to its advantages, through whichever estimator the trainer has."""

from dataclasses import replace

import torch
from torch import Tensor

from gd2po_trl.advantages.groups import AdvantageResult, group_stage
from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.messages import UserError, excerpt


def as_result(returned: object, rewards: Tensor, num_generations: int, weights: Tensor) -> AdvantageResult:
    """What `compute_advantages` has returned, checked and on the CPU. Bare advantages count as unfiltered."""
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
