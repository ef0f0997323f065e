"""Attention over a packed row: a prompt attends to itself, and a completion to its prompt and to itself.

The index of keys follows the idea of TRL's `tree_attention`, which itself needs the FlashAttention package. Here
PyTorch's own variable-length kernel serves a GPU in half precision, and one SDPA call a segment serves the rest.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from gd2po_trl.messages import first_line, logger
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.planning import Row

# Transformers builds no mask for an implementation that has no mask function.
PACKED_ATTENTION = "gd2po_packed"


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # (1, heads, S, D)
    key: Tensor,  # (1, key heads, S, D)
    value: Tensor,
    attention_mask: None,
    packed_layout: PackedLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    device = query.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    shape = (query.size(1), key.size(1), query.size(3))
    if device.type == "cuda" and not dropout and _ragged_kernel_agrees(device, dtype, *shape):
        return _attend_ragged(query, key, value, packed_layout, scaling, sliding_window), None
    return _attend_by_segment(query, key, value, packed_layout, scaling, sliding_window, dropout), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)


def _attend_by_segment(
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
    lengths = [segment.length for segment in layout.segments]
    queries, keys, values = (x.split(lengths, dim=2) for x in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(layout.segments, queries, keys, values, strict=True):
        if segment.prompt is not None:
            k, v = torch.cat([keys[segment.prompt], k], dim=2), torch.cat([values[segment.prompt], v], dim=2)
        mask = _mask(layout, q, k.size(2), window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)  # (1, S, heads, D)


def _mask(layout: PackedLayout, query: Tensor, num_keys: int, window: int | None) -> Tensor | None:
    """Lets the queries, which are the last of the keys, look back. None where that is the ordinary causal mask."""
    num_queries = query.size(2)
    window = window if window is not None and window < num_keys else None
    if num_queries == num_keys and window is None:
        return None
    name = (num_queries, num_keys, window, query.dtype, query.device)
    if name not in layout.masks:
        visible = torch.ones(num_queries, num_keys, dtype=torch.bool, device=query.device).tril(num_keys - num_queries)
        if window is not None:
            visible = visible.triu(num_keys - num_queries - window + 1)
        layout.masks[name] = query.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)
    return layout.masks[name]


def _attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None, window: int | None
) -> Tensor:
    index = layout.ragged
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))  # (S, heads, D)
    if len(index.keys) != len(k):
        k, v = (x.index_select(0, index.keys.to(x.device)) for x in (k, v))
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
def _ragged_kernel_agrees(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Tries the kernel once against SDPA, since what it supports depends on the GPU and on PyTorch's build."""
    if dtype not in (torch.float16, torch.bfloat16):
        return False
    layout = PackedLayout([Row(0, 9, 6), Row(0, 9, 4), Row(1, 5, 7)], 9, 16, device)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, count, len(layout.sources), width, generator=generator).to(device, dtype)
        for count in (heads, key_heads, key_heads)
    )
    try:
        agrees = all(
            torch.allclose(
                _attend_ragged(q, k, v, layout, None, window),
                _attend_by_segment(q, k, v, layout, None, window),
                atol=0.05,
                rtol=0.05,
            )
            for window in (None, 4)
        )
        problem = None if agrees else "its results differ from SDPA's"
    except (RuntimeError, AttributeError) as error:
        problem = first_line(error)
    if problem:
        logger.warning(f"share_prompts uses one SDPA call a rollout instead of the variable-length kernel: {problem}")
    return problem is None
