"""Runs a model's linear layers faster while it decodes on a CPU: from a copy of their weights in oneDNN's layout.

A call of oneDNN costs more than a small product does. So layers that read the same input share one, with their LoRA.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from gd2po_trl.common.scoped import replaced

_MIN_LAYER_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_BYTES = 2**31  # the weights are copied
_READS_THE_INPUT_OF = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


@contextmanager
def weights_laid_out_once(model: nn.Module, rows: int) -> Iterator[None]:
    """Within the block, run large linear layers on a copy of their weights in oneDNN's layout, with their LoRA.

    These layers then compute no gradients. `rows` is the batch size that the layout is tuned for.
    """
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if _can_lay_out(layer)}
    fits_memory = sum(layer.weight.numel() * _dtype_of(layer).itemsize for layer in layers.values()) <= _MAX_BYTES
    adapted = {layer.base_layer: layer for layer in model.modules() if _is_plain_lora(layer)}
    by_input = defaultdict(list)
    for name, layer in layers.items() if fits_memory else ():
        parent, _, own = (name.removesuffix(".base_layer") if layer in adapted else name).rpartition(".")
        place = (parent, _READS_THE_INPUT_OF.get(own, own), layer.in_features, _dtype_of(layer))
        by_input[place].append(adapted.get(layer, layer))
    with ExitStack() as stack:
        for siblings in by_input.values():
            joined = _JoinedLayers(siblings, rows)
            for index, layer in enumerate(siblings):
                forward = partial(joined.output_of, index) if len(siblings) > 1 else joined.all_outputs
                stack.enter_context(replaced(layer, forward=forward))
        yield


class _JoinedLayers:
    """Linear layers, each with plain LoRA or without, whose outputs are computed side by side."""

    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        dtype = _dtype_of(bases[0])
        self._widths = [base.out_features for base in bases]
        self._states: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}  # the outputs for those states that no layer has returned yet

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([part.detach().to(dtype) for part in parts])

        biases = [torch.zeros(base.out_features) if base.bias is None else base.bias for base in bases]
        self._bias = joined(biases) if any(base.bias is not None for base in bases) else None
        downs, ups = zip(*map(_lora_factors, layers), strict=True)
        weight, down, up = joined([base.weight for base in bases]), joined(downs), torch.block_diag(*ups).to(dtype)
        lay_out = partial(torch.ops.mkldnn._reorder_linear_weight, batch_size=rows)
        if len(down) and dtype != torch.float32:  # merged into bfloat16, most of a small update would be rounded away
            self._weight, self._up = lay_out(torch.cat([weight, down])), lay_out(up)
        else:
            self._weight, self._up = lay_out(weight.addmm_(up, down) if len(down) else weight), None

    def all_outputs(self, states: Tensor) -> Tensor:
        if self._up is None:
            return _linear(self._weight, self._bias, states)
        width = len(self._up)
        both = _linear(self._weight, None, states)
        return _linear(self._up, self._bias, both[..., width:]).add_(both[..., :width])

    def output_of(self, index: int, states: Tensor) -> Tensor:
        """One layer's output. The first layer that is given these `states` computes it for the others too."""
        if states is not self._states or index not in self._waiting:
            outputs = self.all_outputs(states).split(self._widths, -1)
            self._waiting = {place: output.contiguous() for place, output in enumerate(outputs)}
        output = self._waiting.pop(index)
        self._states = states if self._waiting else None
        return output


def _linear(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(
        states.to(weight.dtype).contiguous(), weight, bias, "none", [], ""
    )


def _lora_factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A layer's A and scaling * B. Without LoRA, their rank is 0."""
    if type(layer) is nn.Linear:
        return torch.empty(0, layer.in_features), torch.empty(layer.out_features, 0)
    name = next(name for name in layer.active_adapters if name in layer.lora_A)
    return layer.lora_A[name].weight, layer.lora_B[name].weight.detach() * layer.scaling[name]


def _dtype_of(layer: nn.Linear) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else layer.weight.dtype


def _is_untouched(layer: nn.Module) -> bool:
    """Whether no hook or replaced method acts on `layer` or within it. Pruning, for one, sets the weight in a hook."""
    return not any(
        "forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks for part in layer.modules()
    )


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
