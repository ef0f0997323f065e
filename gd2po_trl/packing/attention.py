"""Attention over a packed row: each token attends to its own path through the tree. Tensors are (S, heads, D).

| Way | For |
| --- | --- |
| `attend_merged` | A GPU, where the rollouts share much |
| `attend_ragged`: copied keys, and the variable-length kernel | A GPU otherwise, since it is one call; and windows |
| `attend_by_chain`: copied keys, and SDPA | The rest: a CPU, dropout, float32, or a kernel that fails its check |

The index of copied keys follows the idea of TRL's `tree_attention`, which itself needs the FlashAttention package.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from gd2po_trl.common.messages import first_line, logger
from gd2po_trl.packing.layout import Branch, Chain, PackedLayout, RaggedIndex

Shape = tuple[int, int, int, int]  # the heads, the key heads, and the widths of a key and of a value

PACKED_ATTENTION = "gd2po_packed"
KEYS_A_TOKEN = 4  # the most copied keys of one part, for each token of the row
_QUERIES_A_CALL = 256  # of SDPA, up to which short chains are joined

# For the check of the variable-length kernel.
# Each branch's length, and how many tokens it shares with the one before it. They cross the kernel's tiles of 128.
_TREE = ((200, 0), (190, 150), (151, 150), (135, 70), (40, 0))
_WINDOW = 50
_ROUNDINGS = 4  # the error that is allowed, in units of the dtype's resolution
_RESULTS = ("output", "gradient of q", "gradient of k", "gradient of v")


class MaskRule:
    """Stands in for an attention mask. It holds the function and the window from which transformers builds one."""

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
    """The attention function that transformers calls. It chooses the way for this device, precision and row."""
    if packed_layout.audit:
        packed_layout.audit(module, query, key, attention_mask, others)
    device = query.device
    window = attention_mask.window
    window = window if window is not None and window < packed_layout.longest_path else None
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))  # (S, heads, D)
    if not dropout and _has_ragged_kernel(device, dtype):
        can_copy, can_merge = working_kernels(device, dtype, (q.size(1), k.size(1), q.size(2), v.size(2)))
        if can_merge and window is None and len(_parts(packed_layout, None)) > 1:
            return attend_merged(q, k, v, packed_layout, scaling)[None], None
        if can_copy:
            return attend_ragged(q, k, v, packed_layout, scaling, window)[None], None
    return attend_by_chain(q, k, v, packed_layout, scaling, window, dropout)[None], None


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, which builds and keeps a graph for each shape. Our shapes seldom repeat."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _has_ragged_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in (torch.float16, torch.bfloat16)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, MaskRule)


def attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None, window: int | None
) -> Tensor:
    """Attend to copied keys with PyTorch's variable-length kernel, which serves a GPU in half precision."""

    def attend(part: _Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index = part.ragged
        lengths = index.query_starts.to(q.device), index.key_starts.to(q.device), index.longest_query, index.longest_key
        reach = {"window_size_left": window - 1 if window else -1, "window_size_right": 0}
        # The operator behind `torch.nn.attention.varlen_attn`, whose Python wrapper makes a small pass 8% slower.
        output, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale, **reach
        )
        return output

    return _in_parts(attend, query, key, value, _parts(layout, window))


def attend_by_chain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float | None,
    window: int | None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend to copied keys with SDPA: one call for each long chain, and one for each run of short ones."""

    def attend(part: _Part, queries: Tensor, *copies: Tensor) -> Tensor:
        lengths = [chain.length for chain in part.chains]
        keys, values = (x.split([len(chain.path) for chain in part.chains]) for x in copies)
        outputs = []
        for chain, *states in zip(part.chains, queries.split(lengths), keys, values, strict=True):
            q, k, v = map(_as_batch, states)
            build_mask = partial(_mask, layout, chain, window, q)
            mask = layout.remember(("mask", chain.path[-1], window, q.dtype, q.device), build_mask)
            idle = chain.shared if mask is None else 0  # SDPA's own causal mask starts at the first key
            q = pad(q, (0, 0, idle, 0)) if idle else q
            with without_cudnn():
                output = scaled_dot_product_attention(
                    q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=q.size(1) != k.size(1)
                )
            outputs.append(output[0, :, idle:].transpose(0, 1))
        return torch.cat(outputs)

    if query.device.type != "cpu":  # with a mask, only the slowest GPU kernel takes grouped keys
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), dim=1) for x in (key, value))
    # A window's keys are cut from one path, and the NaN of an audit would pass through a mask.
    joined = 0 if window or layout.audit else _QUERIES_A_CALL
    return _in_parts(attend, query, key, value, _parts(layout, window, joined))


class _Part:
    """The chains of one attention call, with the index that copies the keys which each of them can see."""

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


def _parts(layout: PackedLayout, window: int | None, joined: int = 0) -> list[_Part]:
    """Split the chains, `joined` up to that length, into parts that copy `KEYS_A_TOKEN` keys a token at most."""

    def split() -> list[_Part]:
        parts: list[list[Chain]] = []
        keys_left = 0
        for length, path in layout.joined_chains(joined):
            visible = path if window is None else path[-(length + window - 1) :]
            if len(visible) > keys_left:
                parts.append([])
                keys_left = KEYS_A_TOKEN * layout.size
            parts[-1].append(Chain(length, visible))
            keys_left -= len(visible)
        return [_Part(layout, chains) for chains in parts]

    return layout.remember(("parts", window, joined), split)


def _in_parts(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, parts: list[_Part]) -> Tensor:
    """Call `attend` on each part of the row, with the keys and values copied along its chains' paths.

    The backward pass makes each part's copies again. So memory follows the row's tokens, however much is shared.
    """

    def run(part: _Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(part, q[part.queries], part.along_paths(k), part.along_paths(v))

    if len(parts) == 1:
        return run(parts[0], query, key, value)
    return torch.cat([checkpoint(run, part, query, key, value, use_reentrant=False) for part in parts])


def _mask(layout: PackedLayout, chain: Chain, window: int | None, like: Tensor) -> Tensor | None:
    """The additive mask by which each of a chain's tokens sees its own path, or None where a causal one is faster."""
    is_one_path = layout.ends[chain.path].min() > chain.path[-1]
    # The causal kernel skips half of its square, so after a short prefix idle queries cost less than a mask.
    if is_one_path and chain.shared < chain.length and (window is None or len(chain.path) <= window):
        return None
    keys, ends = (layout.tensor([each]) for each in (chain.path, layout.ends[chain.path]))
    queries = keys[chain.shared :, None]
    visible = (keys <= queries) & (queries < ends)
    if window is not None:
        visible &= layout.positions[queries] - layout.positions[keys] < window
    return like.new_zeros(visible.shape).masked_fill(~visible.to(like.device), -torch.inf)


def _as_batch(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def attend_merged(query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float | None) -> Tensor:
    """Attend to each stretch of the tree once, with all of the tokens that can see it, and copy no keys.

    A token's results are merged by their log-sum-exps, as in Hydragen (arXiv 2402.05099):

        lse = log Σ exp(lse_b),    output = Σ exp(lse_b − lse) · output_b

    Given that merged output and lse, the kernel's backward pass for one block gives that block's part of the gradient.
    """
    blocks = layout.remember(("blocks", query.device), lambda: blocks_of(layout, query.device))
    return _MergedAttention.apply(query, key, value, blocks, scale)


class Block(NamedTuple):
    """The queries and keys of one call of the variable-length kernel. No token is twice in either."""

    queries: slice | Tensor
    keys: slice | Tensor
    lengths: RaggedIndex
    is_causal: bool


def blocks_of(layout: PackedLayout, device: torch.device) -> list[Block]:
    """First a block in which each stretch sees itself, and then one for each level in which its descendants see it."""

    def lengths(queries: list[np.ndarray], keys: list[np.ndarray]) -> RaggedIndex:
        index = RaggedIndex.of([*map(len, queries)], [*map(len, keys)], device)
        return index._replace(longest_query=max(index.longest_query, 2))  # avoids the kernel's path for single queries

    tokens = [np.arange(each.start, each.stop) for each in layout.stretches]
    descendants = [np.arange(each.stop, each.end) for each in layout.stretches]
    blocks = [Block(slice(None), slice(None), lengths(tokens, tokens), is_causal=True)]
    for level in layout.levels[:-1]:
        parents = [index for index in level if len(descendants[index])]
        queries, keys = [descendants[index] for index in parents], [tokens[index] for index in parents]
        rows, columns = layout.tensor(queries).to(device), layout.tensor(keys).to(device)
        blocks.append(Block(rows, columns, lengths(queries, keys), is_causal=False))
    return blocks


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float | None
    ) -> Tensor:
        ctx.scale, ctx.calls = scale, []
        for block in blocks:
            rows, columns, lengths, is_causal = block
            own_output, own_lse, *random_state, _ = torch.ops.aten._flash_attention_forward(
                query[rows], key[columns], value[columns], *lengths, 0.0, is_causal, False, scale=scale
            )
            ctx.calls.append((block, random_state))
            if block is blocks[0]:
                output, lse = own_output.float(), own_lse.T.clone()  # (S, heads, D) and (S, heads)
            else:
                share = torch.sigmoid(own_lse.T - lse[rows])  # exp(own lse − merged lse)
                output[rows] = output[rows].lerp(own_output.float(), share[..., None])
                lse[rows] = torch.logaddexp(lse[rows], own_lse.T)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=lse.dtype) for x in (query, key, value)]
        for (rows, columns, lengths, is_causal), random_state in ctx.calls:
            states = (upstream[rows], query[rows], key[columns], value[columns], output[rows], lse[rows].T)
            gradients = torch.ops.aten._flash_attention_backward(
                *(x.contiguous() for x in states), *lengths, 0.0, is_causal, *random_state, scale=ctx.scale
            )
            for total, place, gradient in zip(totals, (rows, columns, columns), gradients, strict=True):
                total[place] += gradient
        return *(total.to(query.dtype) for total in totals), None, None


@cache
def working_kernels(device: torch.device, dtype: torch.dtype, shape: Shape) -> tuple[bool, bool]:
    """Whether the variable-length kernel agrees with float32 on copied keys, and when merged. If not, this warns."""
    layout = PackedLayout([Branch(np.arange(length), shared) for length, shared in _TREE], device)
    compare = partial(_find_problem, layout, dtype, shape)
    # This runs inside a model's pass, whose checkpointing must not count these tensors among its own.
    own_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_saving:
        copied = compare(partial(attend_ragged, window=None), None)
        copied = copied or compare(partial(attend_ragged, window=_WINDOW), _WINDOW)
        merged = copied or compare(attend_merged, None)
    if copied:
        _say_once(
            f"share_prompts uses SDPA instead of the variable-length kernel: {copied}. That kernel "
            "takes an Ampere or newer GPU, and heads at most 256 wide, alike for keys and values."
        )
    elif merged:
        _say_once(f"share_prompts copies shared keys for each rollout, which is slower: without copies, {merged}.")
    return not copied, not merged


@cache
def _say_once(warning: str) -> None:
    logger.warning(warning)


def _find_problem(
    layout: PackedLayout, dtype: torch.dtype, shape: Shape, attend: Callable[..., Tensor], window: int | None
) -> str | None:
    heads, key_heads, width, value_width = shape
    generator = torch.Generator().manual_seed(0)
    *states, upstream = (
        torch.randn(layout.size, *size, generator=generator, device="cpu").to(layout.device, dtype)
        for size in ((heads, width), (key_heads, width), (key_heads, value_width), (heads, value_width))
    )
    scale = 1.5 / width**0.5  # not the default, so that a kernel which ignores it is caught

    def results(compute: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [each.to(precision, copy=True).requires_grad_() for each in states]
        output = compute(*leaves, layout, scale=scale)
        return [
            each.float() for each in (output.detach(), *torch.autograd.grad(output, leaves, upstream.to(precision)))
        ]

    expected = results(partial(plain_attention, window=window), torch.float32)
    try:
        actual = results(attend, dtype)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AttributeError, IndexError) as error:
        return first_line(error)
    for name, ours, exact in zip(_RESULTS, actual, expected, strict=True):
        # By token, so that one wrong branch is not lost among the others. A first token's gradient of q is 0.
        sizes = exact.flatten(1).norm(dim=1)
        errors = (ours - exact).flatten(1).norm(dim=1) / sizes.clamp(min=float(sizes.mean()))
        if not errors.max() <= _ROUNDINGS * torch.finfo(dtype).eps:
            return f"its {name} differs from float32's{' with a sliding window' * bool(window)}"
    return None


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float, window: int | None
) -> Tensor:
    """Reference attention over a packed row, from matrix products alone. All tensors are (S, heads, D)."""
    visible = np.zeros((layout.size, layout.size), dtype=bool)
    for path in layout.paths:
        for place, token in enumerate(path):
            visible[token, path[max(place + 1 - window, 0) if window else 0 : place + 1]] = True
    q, k, v = (x.repeat_interleave(query.size(1) // x.size(1), dim=1).transpose(0, 1) for x in (query, key, value))
    scores = (scale * q @ k.mT).masked_fill(~torch.from_numpy(visible).to(q.device), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1)
