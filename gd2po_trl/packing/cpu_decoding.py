"""Speeds up decoding on a CPU, where BLAS would otherwise lay out every weight matrix anew for each token."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from gd2po_trl.scoped import replaced

_MIN_LAYER_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_BYTES = 2**31  # the weights are copied


@contextmanager
def weights_laid_out_once(model: nn.Module, rows: int) -> Iterator[None]:
    """Within the block, run large linear layers on a copy of their weights in oneDNN's layout, with their LoRA.

    These layers then compute no gradients. `rows` is the batch size that the layout is tuned for.
    """
    layers: list[Any] = [layer for layer in model.modules() if _can_lay_out(layer)]
    fits_memory = sum(layer.weight.numel() * _dtype_of(layer).itemsize for layer in layers) <= _MAX_BYTES
    adapted = {layer.base_layer: layer for layer in model.modules() if _is_plain_lora(layer)}
    with ExitStack() as stack:
        for layer in layers if fits_memory else ():
            stack.enter_context(replaced(adapted.get(layer, layer), forward=_laid_out(layer, adapted.get(layer), rows)))
        yield


def _dtype_of(layer: nn.Linear) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else layer.weight.dtype


def _is_untouched(layer: nn.Module) -> bool:
    return "forward" not in vars(layer)


def _can_lay_out(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or not _is_untouched(layer) or not torch.backends.mkldnn.is_available():
        return False
    dtype = _dtype_of(layer)
    is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return is_supported and layer.weight.is_cpu and layer.weight.numel() >= _MIN_LAYER_WEIGHTS


def _is_plain_lora(layer: Any) -> bool:
    """Whether the layer adds just scaling * B A x to its base."""
    if type(layer) is not lora.Linear or not _is_untouched(layer) or layer.merged or layer.disable_adapters:
        return False
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in layer.lora_variant or layer.lora_B[names[0]].bias is not None:
        return False
    dropout = layer.lora_dropout[names[0]]
    return not (dropout.training and getattr(dropout, "p", 0))


def _laid_out(layer: nn.Linear, adapter: Any, rows: int) -> Callable[[Tensor], Tensor]:
    dtype = _dtype_of(layer)
    weight = layer.weight.detach().to(dtype)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    if adapter is None:
        return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight, rows), bias)
    name = next(name for name in adapter.active_adapters if name in adapter.lora_A)
    down = adapter.lora_A[name].weight.detach().to(dtype)
    up = (adapter.lora_B[name].weight.detach() * adapter.scaling[name]).to(dtype)
    if dtype == torch.float32:
        return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight.addmm(up, down), rows), bias)
    # Merged into bfloat16, most of a small update would be rounded away.
    # A call of oneDNN costs more than a small product does, so A x comes with the base's.
    both, up = (torch.ops.mkldnn._reorder_linear_weight(each, rows) for each in (torch.cat([weight, down]), up))
    return partial(_with_lora, both, up, bias, len(weight))


def _linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(
        states.to(weight.dtype).contiguous(), weight, bias, "none", [], ""
    )


def _with_lora(weight_and_down: Tensor, up: Tensor, bias: Tensor | None, width: int, states: Tensor) -> Tensor:
    both = _linear(weight_and_down, None, states)
    return _linear(up, bias, both[..., width:]).add_(both[..., :width])
