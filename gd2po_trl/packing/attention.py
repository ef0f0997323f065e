"""Attention over a packed row: each chain attends to its own path through the tree.

The index of keys follows the idea of TRL's `tree_attention`, which itself needs the FlashAttention package. Here
PyTorch's own variable-length kernel serves a GPU in half precision, and one SDPA call a chain serves the rest.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from gd2po_trl.messages import first_line, logger
from gd2po_trl.packing.layout import Branch, PackedLayout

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
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    shape = (query.size(1), key.size(1), query.size(3), value.size(3))
    if device.type == "cuda" and not dropout and _ragged_kernel_agrees(device, dtype, *shape):
        return _attend_ragged(query, key, value, packed_layout, scaling, window), None
    return _attend_by_chain(query, key, value, packed_layout, scaling, window, dropout), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, MaskRule)


def _along_paths(states: Tensor, layout: PackedLayout) -> Tensor:
    states = states[0].transpose(0, 1)  # (S, heads, D)
    return states if layout.keys is None else states.index_select(0, layout.keys.to(states.device))


def _attend_by_chain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float | None,
    window: int | None,
    dropout: float = 0.0,
) -> Tensor:
    if query.device.type != "cpu":  # with a mask, only the slowest GPU kernel takes grouped keys
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    queries = query[0].transpose(0, 1).split([chain.length for chain in layout.chains])
    keys, values = (_along_paths(x, layout).split([len(c.path) for c in layout.chains]) for x in (key, value))
    outputs = []
    for chain, *states in zip(layout.chains, queries, keys, values, strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in states)
        # The causal kernel skips half of its square, so after a short prefix idle queries cost less than a mask.
        idle = chain.shared if chain.shared < chain.length else 0
        q = pad(q, (0, 0, idle, 0)) if idle else q
        mask = _mask(layout, q, k.size(2), window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
        ).transpose(1, 2)
        outputs.append(output[:, idle:] if idle else output)
    return torch.cat(outputs, dim=1)  # (1, S, heads, D)


def _mask(layout: PackedLayout, query: Tensor, num_keys: int, window: int | None) -> Tensor | None:
    """Lets the queries, which are the last of the keys, look back. None where that is the ordinary causal mask."""
    num_queries = query.size(2)
    window = window if window is not None and window < num_keys else None
    if num_queries == num_keys and window is None:
        return None
    name = (num_queries, num_keys, window, query.dtype, query.device)
    if name not in layout.memo:
        visible = torch.ones(num_queries, num_keys, dtype=torch.bool, device=query.device).tril(num_keys - num_queries)
        if window is not None:
            visible = visible.triu(num_keys - num_queries - window + 1)
        layout.memo[name] = query.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)
    return layout.memo[name]


def _attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None, window: int | None
) -> Tensor:
    index = layout.ragged
    q, k, v = query[0].transpose(0, 1), _along_paths(key, layout), _along_paths(value, layout)
    # The operator behind `torch.nn.attention.varlen_attn`, whose Python wrapper makes a small pass 8% slower.
    output, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        index.query_starts.to(q.device),
        index.key_starts.to(q.device),
        index.longest_query,
        index.longest_key,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return output.unsqueeze(0)


@cache
def _ragged_kernel_agrees(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int, value_width: int
) -> bool:
    """Tries the kernel once against SDPA, since what it supports depends on the GPU and on PyTorch's build."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    layout = PackedLayout([Branch(np.arange(14), 0), Branch(np.arange(12), 9), Branch(np.arange(11), 0)], device)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, count, layout.size, depth, generator=generator).to(device, dtype)
        for count, depth in ((heads, width), (key_heads, width), (key_heads, value_width))
    )
    try:
        agrees = all(
            torch.allclose(
                _attend_ragged(q, k, v, layout, None, window),
                _attend_by_chain(q, k, v, layout, None, window),
                atol=0.05,
                rtol=0.05,
            )
            for window in (None, 4)
        )
        problem = None if agrees else "its results differ from SDPA's"
    except (RuntimeError, AttributeError) as error:
        problem = first_line(error)
    if problem:
        logger.warning(
            f"share_prompts uses one SDPA call a rollout instead of the variable-length kernel: {problem}. That kernel "
            "takes an Ampere or newer GPU, and heads at most 256 wide, alike for keys and values."
        )
    return problem is None
