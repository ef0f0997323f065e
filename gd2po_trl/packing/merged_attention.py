"""Attention that copies no key for any rollout. All tensors are (S, heads, D).

Each stretch of the tree is attended to once, by all of the tokens that can see it. A token's results are then merged
by their log-sum-exps, as in Hydragen (arXiv 2402.05099):

    lse = log Σ exp(lse_b),    output = Σ exp(lse_b − lse) · output_b

Given that merged output and lse, a kernel's backward pass for one block gives that block's part of the gradient.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.packing.layout import PackedLayout, RaggedIndex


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
