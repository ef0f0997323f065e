"""Short convolutions and the gated delta rule (Qwen3.5, LFM2) over a packed row, through the model's own kernels.

transformers' layers call these two by their names in the model's module, and hand them the forward's arguments. TRL's
`patch_tree_ops` uses the same seam, but it patches for good, and its operators exist in Triton alone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.scoped import replaced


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
    if (name := ("convolution", reach, states.device)) not in layout.memo:
        zeros = np.full(reach, layout.size)
        sources = [np.concatenate([zeros, chain.path])[chain.shared :] for chain in layout.chains]
        own = [chain.path[chain.shared :] + reach * (place + 1) for place, chain in enumerate(layout.chains)]
        layout.memo[name] = [layout.tensor(index).to(states.device) for index in (sources, own)]
    gathered, kept = layout.memo[name]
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
    """Run the delta rule on each stretch between forks, from the final state of the previous stretch on its path."""
    parents = {int(c.path[c.shared]): int(c.path[c.shared - 1]) if c.shared else None for c in layout.chains}
    cuts = sorted({*parents, *(parent + 1 for parent in parents.values() if parent is not None), layout.size})
    stretches = list(pairwise(cuts))
    parts = (x.split([stop - start for start, stop in stretches], dim=1) for x in (query, key, value, g, beta))
    state_after: dict[int | None, Tensor | None] = {None: None}
    outputs = []
    for (start, stop), q, k, v, decay, strength in zip(stretches, *parts, strict=True):
        carried = {"initial_state": state_after[parents.get(start, start - 1)], "output_final_state": True}
        output, state_after[stop - 1] = kernel(q, k, v, g=decay, beta=strength, **kwargs | carried)
        outputs.append(output)
    return torch.cat(outputs, dim=1), None
