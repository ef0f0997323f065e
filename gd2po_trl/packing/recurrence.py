"""Short convolutions and the gated delta rule (Qwen3.5, LFM2) over a packed row, through the model's own kernels.

transformers' layers call these two by their names in the model's module, and hand them the forward's arguments. TRL's
`patch_tree_ops` uses the same seam, but it patches for good, and its operators exist in Triton alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing.layout import PackedLayout

_MOST_PADDED = 2  # tokens of one call of the delta rule, for each token of the row


@contextmanager
def recurrence_along_paths(decoder: torch.nn.Module) -> Iterator[None]:
    """Patch the decoder's recurrent kernels to follow packed paths. Calls without a `packed_layout` are unchanged."""
    packed_ops: dict[str, Callable[..., Any]] = {"causal_conv1d_fn": _convolve, "torch_chunk_gated_delta_rule": _scan}
    with ExitStack() as stack:
        for name in {cls.__module__ for cls in type(decoder).__mro__ if cls.__module__ in sys.modules}:
            kernels = vars(sys.modules[name])
            found = {key: partial(_dispatch, op, kernels[key]) for key, op in packed_ops.items() if key in kernels}
            stack.enter_context(replaced(sys.modules[name], **found))
        yield


def _dispatch(packed_op: Callable[..., Any], kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    layout = kwargs.pop("packed_layout", None)
    return kernel(*args, **kwargs) if layout is None else packed_op(kernel, layout, *args, **kwargs)


def _convolve(
    kernel: Callable[..., Tensor], layout: PackedLayout, states: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Convolve in one call, on a row in which each chain is preceded by the earlier tokens of its path, or zeros."""
    reach = (weight.size(-1) - 1) * kwargs.get("dilation", 1)

    def index() -> list[Tensor]:
        zeros = np.full(reach, layout.size)
        sources = [np.concatenate([zeros, chain.path])[chain.shared :] for chain in layout.chains]
        own = [chain.path[chain.shared :] + reach * (place + 1) for place, chain in enumerate(layout.chains)]
        return [layout.tensor(each).to(states.device) for each in (sources, own)]

    gathered, kept = layout.remember(("convolution", reach, states.device), index)
    by_token = torch.nn.functional.pad(states.transpose(1, 2), (0, 0, 0, 1))  # (1, S + 1, channels)
    output = kernel(by_token.index_select(1, gathered).transpose(1, 2), weight, *args, **kwargs)
    return output.transpose(1, 2).index_select(1, kept).transpose(1, 2)


def _scan(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    layout: PackedLayout,
    query: Tensor,  # (1, S, heads, D)
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run the delta rule on each level of the tree as one batch, from the final states of the level above.

    A token whose `g` and `beta` are 0 leaves the state as it is, so zeros can pad the shorter stretches.
    """
    batches, kept = layout.remember(("scan", query.device), lambda: _plan_scan(layout, query.device))
    tokens = torch.cat([batch.tokens.flatten() for batch in batches])
    sizes = [batch.tokens.numel() for batch in batches]
    padded = (torch.cat([x[0], torch.zeros_like(x[0, :1])]) for x in (query, key, value, g, beta))
    parts = [x.index_select(0, tokens).split(sizes) for x in padded]
    states: list[list[Tensor]] = [[] for _ in layout.levels]
    outputs = []
    for batch, *inputs in zip(batches, *parts, strict=True):
        q, k, v, decay, strength = (x.unflatten(0, batch.tokens.shape) for x in inputs)
        initial = torch.cat(states[batch.level - 1]).index_select(0, batch.parents) if batch.level else None
        carried = {"initial_state": initial, "output_final_state": batch.level + 1 < len(states)}
        output, state = kernel(q, k, v, g=decay, beta=strength, **kwargs | carried)
        states[batch.level].append(state)
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, kept)[None], None


class _ScanBatch(NamedTuple):
    """Stretches of one level, which the kernel takes as a batch."""

    level: int
    tokens: Tensor  # (stretches, longest) places in the row, with the row's size for padding
    parents: Tensor  # (stretches,) places among the final states of the level above


def _plan_scan(layout: PackedLayout, device: torch.device) -> tuple[list[_ScanBatch], Tensor]:
    """The batches, and where each of the row's tokens is among their outputs."""
    batches = []
    all_tokens = []
    places: dict[int | None, int] = {None: 0}
    for level, members in enumerate(layout.levels):
        spans = {index: np.arange(*layout.stretches[index][:2]) for index in members}
        waiting = sorted(members, key=lambda index: -len(spans[index]))
        places |= {index: place for place, index in enumerate(waiting)}
        while waiting:  # once, unless one long stretch among many short ones would take too much padding
            longest = len(spans[waiting[0]])
            taken = waiting[: _MOST_PADDED * layout.size // longest]
            waiting = waiting[len(taken) :]
            tokens = [
                np.pad(spans[each], (0, longest - len(spans[each])), constant_values=layout.size) for each in taken
            ]
            parents = torch.tensor([places[layout.stretches[each].parent] for each in taken], device=device)
            batches.append(_ScanBatch(level, torch.from_numpy(np.stack(tokens)).to(device), parents))
            all_tokens += tokens
    return batches, torch.from_numpy(np.concatenate(all_tokens).argsort()[: layout.size]).to(device)
