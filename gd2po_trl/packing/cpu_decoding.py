"""Speeds up decoding on a CPU: weights that are laid out once, and a cache that holds each distinct prompt once.

Decoding is bound by reading memory. So the rollouts of a prompt attend to it together, as the queries of one call, and
that is merged with each one's attention to its own tokens as in `merged_attention.py`. The heads that share a key are
queries of one call too, which is several times faster than SDPA's own grouping.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing.attention import MaskRule
from gd2po_trl.packing.decoding import PreallocatedLayer
from gd2po_trl.packing.forward import with_attention

_MIN_LAYER_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_BYTES = 2**31  # the weights are copied
_SHARED_ATTENTION = "gd2po_shared_prompts"
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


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


class _OwnTokens(PreallocatedLayer):
    """One layer's keys and values of the tokens after the prompts, whose padded length it counts too."""

    def __init__(self, prompt_width: int) -> None:
        super().__init__()
        self._prompt_width = prompt_width

    def get_seq_length(self) -> int:
        return self._prompt_width + super().get_seq_length()


class GroupedCache(DynamicCache):
    """A cache with a row for each rollout, for prompts too short to be worth a second call. `is_padding` is (B, T)."""

    def __init__(self, prompts: list[tuple[Tensor, Tensor]], is_padding: Tensor) -> None:
        super().__init__()
        self.layers = [PreallocatedLayer() for _ in prompts]
        self._bias = _bias_of(is_padding, prompts[0][1])
        for index, (keys, values) in enumerate(prompts):
            self.update(keys, values, index)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._bias = self._bias[indices]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From one (B, heads, 1, D) token a rollout, and all of its keys and values, to (B, 1, heads, D)."""
        if self._bias.size(3) < key.size(2):
            self._bias = torch.nn.functional.pad(self._bias, (0, key.size(2) - self._bias.size(3)))
        dtype = self._bias.dtype
        grouped = _by_key_head(query, key).to(dtype)
        output, _ = _KERNEL(grouped, key.to(dtype), value.to(dtype), attn_mask=self._bias, scale=scale)
        return output.reshape(len(query), 1, query.size(1), -1)


class SharedCache(DynamicCache):
    """The cache of B rollouts of P distinct prompts.

    Args:
        prompts: For each layer, the (P, key heads, T, D) keys and values.
        is_padding: (P, T)
        prompt_of: (B,) each rollout's prompt.
    """

    def __init__(self, prompts: list[tuple[Tensor, Tensor]], is_padding: Tensor, prompt_of: Tensor) -> None:
        super().__init__()
        self.layers = [_OwnTokens(is_padding.size(1)) for _ in prompts]
        self._prompts = prompts
        self._bias = _bias_of(is_padding, prompts[0][1])
        self._arrange(prompt_of)

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        left, prompt_of = self._prompt_of[indices].unique(return_inverse=True)
        if len(left) < len(self._bias):
            self._prompts = [(keys[left], values[left]) for keys, values in self._prompts]
            self._bias = self._bias[left]
        self._arrange(prompt_of)

    def _arrange(self, prompt_of: Tensor) -> None:
        """Give each rollout a seat among those of its prompt. A prompt with fewer than others leaves seats empty."""
        self._prompt_of = prompt_of
        self._seat = torch.nn.functional.one_hot(prompt_of).cumsum(0).gather(1, prompt_of[:, None])[:, 0] - 1
        self._seated = prompt_of.new_zeros(len(self._bias), int(self._seat.max()) + 1)  # (P, seats)
        self._seated[prompt_of, self._seat] = torch.arange(len(prompt_of))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From one (B, heads, 1, D) token a rollout, and the keys and values of its own tokens, to (B, 1, heads, D)."""
        prompt_keys, prompt_values = self._prompts[layer]
        dtype = prompt_values.dtype
        grouped = _by_key_head(query, key).to(dtype)
        own, own_lse = _KERNEL(grouped, key.to(dtype), value.to(dtype), scale=scale)
        together = grouped[self._seated].transpose(1, 2).flatten(2, 3)  # (P, key heads, seats × heads of each, D)
        results = _KERNEL(together, prompt_keys, prompt_values, attn_mask=self._bias, scale=scale)
        shared, shared_lse = (x.unflatten(2, (-1, grouped.size(2)))[self._prompt_of, :, self._seat] for x in results)
        merged = shared.to(own_lse.dtype).lerp_(own.to(own_lse.dtype), torch.sigmoid(own_lse - shared_lse)[..., None])
        return merged.to(dtype).reshape(len(query), 1, query.size(1), -1)


@contextmanager
def reading(model: PreTrainedModel, cache: GroupedCache | SharedCache) -> Iterator[None]:
    """Within the block, `model` attends through `cache`."""

    def hand_over(_model: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, inputs | {"shared_cache": cache}

    with with_attention(model, _SHARED_ATTENTION), model.register_forward_pre_hook(hand_over, with_kwargs=True):
        yield


def _bias_of(is_padding: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(is_padding.shape).masked_fill(is_padding, -torch.inf)[:, None, None]


def _by_key_head(query: Tensor, key: Tensor) -> Tensor:
    """From (B, heads, 1, D) to (B, key heads, heads of each, D)."""
    return query.reshape(len(query), key.size(1), -1, query.size(3))


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule,
    shared_cache: GroupedCache | SharedCache,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return shared_cache.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(_SHARED_ATTENTION, _attention)
AttentionMaskInterface.register(_SHARED_ATTENTION, MaskRule)
