"""Row operations on TRL's batches: dicts whose tensors have one row a rollout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad, permute_sequence_dict

Batch = dict[str, Any]

# How each loss type normalizes: by the rows of its micro-batch, or by a count that spans the generation batch.
_MEAN_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
_MEAN_OVER_GENERATION_BATCH = ("dapo", "cispo", "vespo")
_PER_TOKEN_KEYS = (
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "sampling_mask",
    "advantages",
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
)


def loss_mask(batch: Batch) -> Tensor:
    """The mask of the tokens that count in the loss: the completion's, without tool results."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)


def has_images(batch: Batch) -> bool:
    """Whether a batch, or the keyword arguments with which TRL scores one, holds images."""
    return batch.get("images") is not None


def join(batches: Sequence[Batch]) -> Batch:
    """Concatenate the rows of `batches`, padded to the widest: prompts on the left, the rest on the right."""
    joined = dict(batches[0])
    for key, value in joined.items():
        parts = [batch[key] for batch in batches]
        if isinstance(value, list):
            joined[key] = [item for part in parts for item in part]
        elif isinstance(value, Tensor) and value.dim():
            same_width = all(part.shape[1:] == value.shape[1:] for part in parts)
            filler = -1 if key == "sampling_mask" else 0
            side = "left" if key in ("prompt_ids", "prompt_mask") else "right"
            joined[key] = torch.cat(parts) if same_width else pad([row for part in parts for row in part], filler, side)
    return joined


def take(batch: Batch, rows: Sequence[int], multiple: int | None) -> Batch:
    """Select `rows`, and trim the completion padding that all of them have, to a width that `multiple` divides."""
    taken = permute_sequence_dict(batch, torch.tensor(rows))
    width = max(int(taken["completion_mask"].sum(1).max()), 2)  # TRL reads a width of 1 as "one value a sequence"
    return _cut_completions(taken, width + -width % (multiple or 1))


def placeholder(batch: Batch) -> Batch:
    """Build a dummy batch whose loss is zero, so that every weight still gets a gradient.

    It has one row of three tokens, none of which counts in the loss.
    """
    unneeded = ("old_per_token_logps", "sampling_mask")
    row = permute_sequence_dict({k: v for k, v in batch.items() if k not in unneeded}, torch.tensor([0]))
    row = _cut_completions(row, 2)
    return {
        **row,
        "prompt_ids": row["prompt_ids"][:, -1:],
        "prompt_mask": row["prompt_mask"][:, -1:],
        "completion_mask": torch.ones_like(row["completion_mask"]),
        "tool_mask": torch.zeros_like(row["completion_mask"]),
        "advantages": torch.zeros_like(row["advantages"]),
    }


def loss_scale(loss_type: str, computed: Batch, whole: Batch, micro_batch_size: int) -> float | Tensor:
    """The factor by which to scale TRL's loss on the `computed` rows, so that the gradient is that of `whole`."""
    if loss_type in _MEAN_OVER_GENERATION_BATCH:
        return 1.0
    if loss_type in _MEAN_OVER_ROWS:
        return len(computed["advantages"]) / micro_batch_size
    if loss_type == "bnpo":
        return loss_mask(computed).sum() / loss_mask(whole).sum().clamp(min=1)
    raise NotImplementedError(f"The denominator of loss type {loss_type!r} is not known.")


def _cut_completions(batch: Batch, width: int) -> Batch:
    return {
        key: value[:, :width] if key in _PER_TOKEN_KEYS and value.dim() > 1 else value for key, value in batch.items()
    }
