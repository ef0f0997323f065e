"""Attention in which each chain gets a copy of the keys and values on its path. All tensors are (S, heads, D).

The index of keys follows the idea of TRL's `tree_attention`, which itself needs the FlashAttention package. Where the
copies are many, the chains go in parts, and the backward pass makes each part's copies again. So memory follows the
row's tokens, however much its rollouts share.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from gd2po_trl.packing.layout import Chain, PackedLayout, RaggedIndex

KEYS_A_TOKEN = 4  # the most copied keys of one part, for each token of the row


class _Part:
    """Consecutive chains, each with just the part of its path that it can see."""

    def __init__(self, layout: PackedLayout, chains: Sequence[Chain]) -> None:
        self.chains = chains
        self._layout = layout
        first = int(chains[0].path[chains[0].shared])
        self.queries = slice(first, first + sum(chain.length for chain in chains))
        shares = any(chain.shared for chain in chains)
        self._keys = layout.tensor([chain.path for chain in chains]) if shares else None

    def along_paths(self, states: Tensor) -> Tensor:
        return states[self.queries] if self._keys is None else states.index_select(0, self._keys.to(states.device))

    @cached_property
    def ragged(self) -> RaggedIndex:
        lengths = [chain.length for chain in self.chains], [len(chain.path) for chain in self.chains]
        return RaggedIndex.of(*lengths, self._layout.device)


def fits_one_call(layout: PackedLayout) -> bool:
    return layout.remember(("fits",), lambda: len(_split(layout, None)) == 1)


def attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None, window: int | None
) -> Tensor:
    """With PyTorch's variable-length kernel, which serves a GPU in half precision."""
    return _in_parts(partial(_call_kernel, scale=scale, window=window), query, key, value, layout, window)


def attend_by_chain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float | None,
    window: int | None,
    dropout: float = 0.0,
) -> Tensor:
    """With one SDPA call a chain."""
    if query.device.type != "cpu":  # with a mask, only the slowest GPU kernel takes grouped keys
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    attend = partial(_call_sdpa, layout=layout, scale=scale, window=window, dropout=dropout)
    return _in_parts(attend, query, key, value, layout, window)


def _in_parts(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, window: int | None
) -> Tensor:
    def run(part: _Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(part, q[part.queries], part.along_paths(k), part.along_paths(v))

    parts = layout.remember(("parts", window), lambda: [_Part(layout, each) for each in _split(layout, window)])
    if len(parts) == 1:
        return run(parts[0], query, key, value)
    return torch.cat([checkpoint(run, part, query, key, value, use_reentrant=False) for part in parts])


def _split(layout: PackedLayout, window: int | None) -> list[list[Chain]]:
    parts: list[list[Chain]] = []
    room = 0
    for length, path in layout.chains:
        visible = path if window is None else path[-(length + window - 1) :]
        if len(visible) > room:
            parts.append([])
            room = KEYS_A_TOKEN * layout.size
        parts[-1].append(Chain(length, visible))
        room -= len(visible)
    return parts


def _call_kernel(part: _Part, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    index = part.ragged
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
    return output


def _call_sdpa(
    part: _Part,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    queries = query.split([chain.length for chain in part.chains])
    keys, values = (x.split([len(chain.path) for chain in part.chains]) for x in (key, value))
    outputs = []
    for chain, *states in zip(part.chains, queries, keys, values, strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in states)
        # The causal kernel skips half of its square, so after a short prefix idle queries cost less than a mask.
        idle = chain.shared if chain.shared < chain.length else 0
        q = pad(q, (0, 0, idle, 0)) if idle else q
        mask = _mask(layout, q, k.size(2), window)
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
        )
        outputs.append(output[0, :, idle:].transpose(0, 1))
    return torch.cat(outputs)


def _mask(layout: PackedLayout, query: Tensor, num_keys: int, window: int | None) -> Tensor | None:
    """Lets the queries, which are the last of the keys, look back. None where that is the ordinary causal mask."""
    num_queries = query.size(2)
    window = window if window is not None and window < num_keys else None
    if num_queries == num_keys and window is None:
        return None

    def build() -> Tensor:
        visible = torch.ones(num_queries, num_keys, dtype=torch.bool, device=query.device).tril(num_keys - num_queries)
        if window is not None:
            visible = visible.triu(num_keys - num_queries - window + 1)
        return query.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)

    return layout.remember(("mask", num_queries, num_keys, window, query.dtype, query.device), build)
