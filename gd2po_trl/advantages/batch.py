"""The batch stage, which gives the advantages of a generation batch one scale (step 5 of the estimator)."""

import torch
from torch import Tensor

from gd2po_trl.advantages.options import DEFAULTS, EstimatorOptions

_EPSILON = 1e-8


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
    return torch.where(keep, centered / ((counts * centered.square()).sum() / (total - 1) + _EPSILON).sqrt(), 0.0)
