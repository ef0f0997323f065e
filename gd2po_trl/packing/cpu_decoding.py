"""Speeds up decoding on a CPU, where BLAS would otherwise lay out every weight matrix anew for each token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gd2po_trl.scoped import replaced

_MIN_LAYER_WEIGHTS = 2**17  # below this, the call costs more than it saves
_MAX_MODEL_WEIGHTS = 2**29  # they are copied: 2 GiB


@contextmanager
def weights_laid_out_once(model: nn.Module, rows: int) -> Iterator[None]:
    """Within the block, run large float32 linear layers on a copy of their weights in oneDNN's layout.

    These layers then compute no gradients. `rows` is the batch size that the layout is tuned for.
    """
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
        and layer.weight.numel() >= _MIN_LAYER_WEIGHTS
    ]
    fits_memory = sum(layer.weight.numel() for layer in layers) <= _MAX_MODEL_WEIGHTS
    is_supported = torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    with ExitStack() as stack:
        for layer in layers if fits_memory and is_supported else ():
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), rows)
            stack.enter_context(replaced(layer, forward=partial(_linear, weight, layer.bias)))
        yield


def _linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, "none", [], "")
