"""Attention over a packed row: each token attends to its own path through the tree. This chooses how.

| Way | For |
| --- | --- |
| `merged_attention.py` | A CPU, and a GPU where the rollouts share much |
| `copied_attention.py`, with the variable-length kernel | A GPU otherwise, since it is one call; and sliding windows |
| `copied_attention.py`, with SDPA | The rest: dropout, float32 on a GPU, or a kernel that has failed its check |
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from gd2po_trl.packing.copied_attention import attend_by_chain, attend_ragged, fits_one_call
from gd2po_trl.packing.kernel_check import Shape, working_kernels
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.merged_attention import CpuKernel, RaggedKernel, attend_merged

PACKED_ATTENTION = "gd2po_packed"


class MaskRule:
    """What a layer gets in place of a mask: the rule by which transformers would have built one."""

    def __init__(self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> None:
        self.is_visible = mask_function
        self.window = local_size


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # (1, heads, S, D)
    key: Tensor,  # (1, key heads, S, D)
    value: Tensor,
    attention_mask: MaskRule,
    packed_layout: PackedLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if packed_layout.witness:
        packed_layout.witness(module, query, key, attention_mask, others)
    device = query.device
    window = attention_mask.window
    window = window if window is not None and window < packed_layout.longest_path else None
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))  # (S, heads, D)
    if not dropout and _has_ragged_kernel(device, dtype):
        works = working_kernels(device, dtype, Shape(q.size(1), k.size(1), q.size(2), v.size(2)))
        if works.merged and window is None and not (works.copied and fits_one_call(packed_layout)):
            return attend_merged(RaggedKernel, q, k, v, packed_layout, scaling)[None], None
        if works.copied:
            return attend_ragged(q, k, v, packed_layout, scaling, window)[None], None
    elif not dropout and device.type == "cpu" and window is None and q.size(2) == v.size(2):
        return attend_merged(CpuKernel, q, k, v, packed_layout, scaling)[None], None
    return attend_by_chain(q, k, v, packed_layout, scaling, window, dropout)[None], None


def _has_ragged_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in (torch.float16, torch.bfloat16)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, MaskRule)
