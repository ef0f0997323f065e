"""Two ways to attend over a prefix tree: with copied keys, or by merging shared parts. Tensors are (S, heads, D).

The index of keys follows the idea of TRL's `tree_attention`, which itself needs the FlashAttention package. Where the
copies are many, the chains go in parts, and the backward pass makes each part's copies again. So memory follows the
row's tokens, however much its rollouts share.

Each stretch of the tree is attended to once, by all of the tokens that can see it. A token's results are then merged
by their log-sum-exps, as in Hydragen (arXiv 2402.05099):

    lse = log Σ exp(lse_b),    output = Σ exp(lse_b − lse) · output_b

Given that merged output and lse, a kernel's backward pass for one block gives that block's part of the gradient.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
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


class Block(NamedTuple):
    """The queries and keys of one call of a kernel. No token is twice in either."""

    queries: slice | Tensor
    keys: slice | Tensor
    is_first: bool  # no earlier block has these queries
    is_causal: bool = True
    ragged: RaggedIndex | None = None


class Kernel(Protocol):
    """An attention kernel that gives its log-sum-exp, as (S, heads) in float32 or more."""

    @staticmethod
    def blocks(layout: PackedLayout, device: torch.device) -> list[Block]: ...

    @staticmethod
    def forward(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp, and whatever else `backward` needs."""

    @staticmethod
    def backward(block: Block, states: list[Tensor], lse: Tensor, saved: Any, scale: float | None) -> list[Tensor]:
        """The gradients of q, k and v. `states` are the output's gradient, those three, and the output."""


class CpuKernel:
    """SDPA's own kernel on a CPU. Its causal mask starts at the first key, so a call serves the descendants too."""

    @staticmethod
    def blocks(layout: PackedLayout, device: torch.device) -> list[Block]:
        return [Block(slice(s.start, s.end), slice(s.start, s.stop), s.parent is None) for s in layout.stretches]

    @staticmethod
    def forward(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Any]:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = attend(*map(_as_batch, (q, k, v)), is_causal=True, scale=scale)
        return output[0].transpose(0, 1), lse[0].T, None

    @staticmethod
    def backward(block: Block, states: list[Tensor], lse: Tensor, saved: Any, scale: float | None) -> list[Tensor]:
        differentiate = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = differentiate(*map(_as_batch, states), lse.T[None], 0.0, True, scale=scale)
        return [gradient[0].transpose(0, 1) for gradient in gradients]


def _as_batch(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


class RaggedKernel:
    """The variable-length kernel of a GPU: one call in which each stretch sees itself, and one for each level above."""

    @staticmethod
    def blocks(layout: PackedLayout, device: torch.device) -> list[Block]:
        lengths = [each.stop - each.start for each in layout.stretches]
        blocks = [Block(slice(None), slice(None), True, True, RaggedIndex.of(lengths, lengths, device))]
        for level in layout.levels[:-1]:
            parents = [each for each in map(layout.stretches.__getitem__, level) if each.end > each.stop]
            queries = [np.arange(each.stop, each.end) for each in parents]
            keys = [np.arange(each.start, each.stop) for each in parents]
            ragged = RaggedIndex.of([*map(len, queries)], [*map(len, keys)], device)
            blocks.append(
                Block(layout.tensor(queries).to(device), layout.tensor(keys).to(device), False, False, ragged)
            )
        return blocks

    @staticmethod
    def forward(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Any]:
        output, lse, random_state, unused, _ = torch.ops.aten._flash_attention_forward(
            q, k, v, *_lengths(block), 0.0, block.is_causal, False, scale=scale
        )
        return output, lse.T, (random_state, unused)

    @staticmethod
    def backward(block: Block, states: list[Tensor], lse: Tensor, saved: Any, scale: float | None) -> list[Tensor]:
        given = [each.contiguous() for each in (*states, lse.T)]
        return torch.ops.aten._flash_attention_backward(
            *given, *_lengths(block), 0.0, block.is_causal, *saved, scale=scale
        )


def _lengths(block: Block) -> RaggedIndex:
    """The longest lengths need only be bounds, and 2 avoids the kernel's special path for single queries."""
    assert block.ragged
    return block.ragged._replace(longest_query=max(block.ragged.longest_query, 2))


def attend_merged(
    kernel: type[Kernel], query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None
) -> Tensor:
    blocks = layout.remember((kernel, query.device), lambda: kernel.blocks(layout, query.device))
    return _MergedAttention.apply(query, key, value, kernel, blocks, scale)


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel: type[Kernel],
        blocks: list[Block],
        scale: float | None,
    ) -> Tensor:
        exact = torch.promote_types(query.dtype, torch.float32)
        is_merged = not all(block.is_first for block in blocks)
        output = query.new_empty(query.shape, dtype=exact if is_merged else None)
        lse = query.new_empty(query.shape[:2], dtype=exact)
        saved = []
        for block in blocks:
            rows = block.queries
            own_output, own_lse, extra = kernel.forward(block, query[rows], key[block.keys], value[block.keys], scale)
            saved.append(extra)
            if block.is_first:
                output[rows] = own_output
                lse[rows] = own_lse
            else:
                share = torch.sigmoid(own_lse - lse[rows])  # exp(own lse − merged lse)
                output[rows] = output[rows].lerp(own_output.to(exact), share[..., None])
                lse[rows] = torch.logaddexp(lse[rows], own_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.calls = kernel, list(zip(blocks, saved, strict=True)), scale, is_merged
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        kernel, calls, scale, is_merged = ctx.calls
        totals = [torch.zeros_like(x, dtype=lse.dtype if is_merged else None) for x in (query, key, value)]
        for block, saved in calls:
            rows = block.queries
            states = [upstream[rows], query[rows], key[block.keys], value[block.keys], output[rows]]
            gradients = kernel.backward(block, states, lse[rows], saved, scale)
            for total, place, gradient in zip(totals, (rows, block.keys, block.keys), gradients, strict=True):
                total[place] += gradient
        return *(total.to(query.dtype) for total in totals), None, None, None
