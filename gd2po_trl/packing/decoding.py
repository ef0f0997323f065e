"""Decoding through transformers' own `generate`, without computing the rows that have finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64
_BY_ROW = ("input_ids", "attention_mask", "position_ids")
_WORTH_DROPPING = 1 / 8  # of the rows


class PreallocatedLayer(DynamicLayer):
    """A cache layer with room for the next tokens. transformers' own copies all that it holds for each one."""

    _buffers: list[Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cached = super().get_seq_length()
        length = cached + key_states.size(2)
        if self._buffers is None or length > self._buffers[0].size(2):
            states = super().update(key_states, value_states, *args, **kwargs)
            self._buffers = [pad(x, (0, 0, 0, _SPARE_TOKENS)) for x in states]
        else:
            self._buffers[0][:, :, cached:length], self._buffers[1][:, :, cached:length] = key_states, value_states
        self.keys, self.values = (x[:, :, :length] for x in self._buffers)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._buffers is not None:
            self._buffers = [x[indices] for x in self._buffers]
            self.keys, self.values = (x[:, :, : self.keys.size(2)] for x in self._buffers)


def steps_between_looks(device: torch.device) -> int:
    """How often finished rows are looked for. A look makes the host wait for a GPU, and dropping copies the cache."""
    return 4 if device.type == "cpu" else 16


@contextmanager
def dropping_finished_rows(model: PreTrainedModel, cache: DynamicCache, stops: Tensor) -> Iterator[None]:
    """Within the block, `model` and its `cache` keep only the rows that have not yet written one of the `stops`.

    `generate` still gets logits for every row, and pads the finished ones as ever. So it draws the same random numbers.
    """
    rows = _UnfinishedRows(cache, stops)
    with model.register_forward_pre_hook(rows.select, with_kwargs=True), model.register_forward_hook(rows.restore):
        yield


class _UnfinishedRows:
    def __init__(self, cache: DynamicCache, stops: Tensor) -> None:
        self._cache = cache
        self._stops = stops
        self._interval = steps_between_looks(stops.device)
        self._written: list[Tensor] | None = None  # (B, 1) each, since the last look
        self._computed: Tensor | None = None  # None while that is every row

    def select(self, _model: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._written is None:  # this is each prompt's last token, which may well be a stop
            self._written = []
            self._is_finished = torch.zeros_like(inputs["input_ids"][:, 0], dtype=torch.bool)
            return args, inputs
        self._written.append(inputs["input_ids"])
        if len(self._written) == self._interval:
            self._is_finished |= torch.isin(torch.cat(self._written, dim=1), self._stops).any(1)
            self._written = []
            self._shrink()
        if self._computed is None:
            return args, inputs
        return args, inputs | {name: inputs[name][self._computed] for name in _BY_ROW if inputs.get(name) is not None}

    def _shrink(self) -> None:
        computed = torch.arange(len(self._is_finished), device=self._stops.device)
        computed = computed if self._computed is None else self._computed
        kept = (~self._is_finished[computed]).nonzero()[:, 0]
        if 0 < len(kept) <= (1 - _WORTH_DROPPING) * len(computed):
            self._cache.batch_select_indices(kept.cpu())  # its layers may lie on several devices, and all take these
            self._computed = computed[kept]

    def restore(self, _model: Any, _args: Any, output: Any) -> Any:
        if self._computed is not None:
            whole = output.logits.new_zeros(len(self._is_finished), *output.logits.shape[1:])
            output.logits = whole.index_copy_(0, self._computed.to(whole.device), output.logits)
        return output
