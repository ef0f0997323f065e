"""Runs a packed row through a model, whatever attention it was loaded with."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from gd2po_trl.packing.attention import PACKED_ATTENTION
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.recurrence import recurrence_along_paths
from gd2po_trl.scoped import replaced


def without_adapter_wrapper(model: torch.nn.Module) -> PreTrainedModel:
    """The model inside PEFT's wrapper. Its layers still hold the adapter."""
    bare: Any = model
    return bare.get_base_model() if hasattr(bare, "get_base_model") else bare


@contextmanager
def reading_packed_rows(model: PreTrainedModel) -> Iterator[None]:
    """Switch `model`'s decoder to packed attention and recurrence. In the block, it takes only `packed_inputs`."""
    with with_attention(model, PACKED_ATTENTION), recurrence_along_paths(model.get_decoder()):
        yield


@contextmanager
def with_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    """Switch `model`'s decoder to the attention that is registered under `name`."""
    decoder = model.get_decoder()
    configs = (model.config.get_text_config(), getattr(decoder, "config", model.config).get_text_config())
    with ExitStack() as stack:
        for config in configs:
            stack.enter_context(replaced(config, _attn_implementation=name))
        yield


def packed_inputs(layout: PackedLayout) -> dict[str, Any]:
    """The keyword arguments for a forward pass over the packed row."""
    return {
        "input_ids": layout.tokens[None],
        "attention_mask": torch.ones_like(layout.tokens)[None],  # or transformers would read the positions as packing
        "position_ids": layout.positions[None],
        "packed_layout": layout,
    }
