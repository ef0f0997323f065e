"""Attention over a packed row: each token attends to its own path through the tree. This chooses how.

| Way | For |
| --- | --- |
| `merged_attention.py` | A CPU, and a GPU where the rollouts share much |
| `copied_attention.py`, with the variable-length kernel | A GPU otherwise, since it is one call; and sliding windows |
| `copied_attention.py`, with SDPA | The rest: dropout, float32 on a GPU, or a kernel that has failed its check |
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from gd2po_trl.common.messages import first_line, logger
from gd2po_trl.packing.attention_kernels import (
    CpuKernel,
    RaggedKernel,
    attend_by_chain,
    attend_merged,
    attend_ragged,
    fits_one_call,
)
from gd2po_trl.packing.layout import Branch, PackedLayout

PACKED_ATTENTION = "gd2po_packed"
# Each branch's length, and how many tokens it shares with the one before it. They cross the kernel's tiles of 128.
_TREE = ((200, 0), (190, 150), (151, 150), (135, 70), (40, 0))
_WINDOW = 50
_ROUNDINGS = 4  # the error that is allowed, in units of the dtype's resolution
_PARTS = ("output", "gradient of q", "gradient of k", "gradient of v")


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


class Shape(NamedTuple):
    heads: int
    key_heads: int
    width: int
    value_width: int


class Working(NamedTuple):
    """The ways in which the kernel has agreed with float32."""

    copied: bool
    merged: bool


@cache
def working_kernels(device: torch.device, dtype: torch.dtype, shape: Shape) -> Working:
    """Which ways give the right output and gradients for heads of this `shape`. A warning names any that does not."""
    layout = PackedLayout([Branch(np.arange(length), shared) for length, shared in _TREE], device)
    compare = partial(_find_problem, layout, dtype, shape)
    # This runs inside a model's pass, whose checkpointing must not count these tensors among its own.
    own_saving = torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_saving:
        copied = compare(partial(attend_ragged, window=None), None)
        copied = copied or compare(partial(attend_ragged, window=_WINDOW), _WINDOW)
        merged = copied or compare(partial(attend_merged, RaggedKernel), None)
    if copied:
        _say_once(
            f"share_prompts uses one SDPA call a rollout instead of the variable-length kernel: {copied}. That kernel "
            "takes an Ampere or newer GPU, and heads at most 256 wide, alike for keys and values."
        )
    elif merged:
        _say_once(f"share_prompts copies shared keys for each rollout, which is slower: without copies, {merged}.")
    return Working(not copied, not merged)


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
    for name, ours, exact in zip(_PARTS, actual, expected, strict=True):
        # By token, so that one wrong branch is not lost among the others. A first token's gradient of q is 0.
        sizes = exact.flatten(1).norm(dim=1)
        errors = (ours - exact).flatten(1).norm(dim=1) / sizes.clamp(min=float(sizes.mean()))
        if not errors.max() <= _ROUNDINGS * torch.finfo(dtype).eps:
            return f"its {name} differs from float32's{' with a sliding window' * bool(window)}"
    return None


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float, window: int | None
) -> Tensor:
    """The definition, from matrix products alone. All tensors are (S, heads, D)."""
    visible = np.zeros((layout.size, layout.size), dtype=bool)
    for path in layout.paths:
        for place, token in enumerate(path):
            visible[token, path[max(place + 1 - window, 0) if window else 0 : place + 1]] = True
    q, k, v = (x.repeat_interleave(query.size(1) // x.size(1), dim=1).transpose(0, 1) for x in (query, key, value))
    scores = (scale * q @ k.mT).masked_fill(~torch.from_numpy(visible).to(q.device), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1)
