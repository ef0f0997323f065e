"""The caches for decoding on a CPU, of which one holds each distinct prompt once, and the attention that reads them.

Decoding is bound by reading memory. So the rollouts of a prompt attend to it together, as the queries of one call, and
that is merged with each one's attention to its own tokens as in `merged_attention.py`. The heads that share a key are
queries of one call too, which is several times faster than SDPA's own grouping.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from gd2po_trl.packing.attention import MaskRule
from gd2po_trl.packing.decoding import PreallocatedLayer
from gd2po_trl.packing.forward import with_attention

_SHARED_ATTENTION = "gd2po_shared_prompts"
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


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
