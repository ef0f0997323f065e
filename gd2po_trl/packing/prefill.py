"""Generation that reads each common prefix of its prompts once, through transformers' own `generate` and cache."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from gd2po_trl.messages import first_line, logger
from gd2po_trl.packing.check import Verdict, errors_by_token, probe_tokens, rounding_tolerance, without_training
from gd2po_trl.packing.cpu_decoding import weights_laid_out_once
from gd2po_trl.packing.forward import packed_inputs, reading_packed_rows, without_adapter_wrapper
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.pretrained import steady_rotary_length

# The generation options that leave the cache an ordinary one, with one row a prompt.
PLAIN_GENERATION_KWARGS = {
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
    "eos_token_id",
    "pad_token_id",
    "suppress_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
}
_SPARE_TOKENS = 64
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # a processor gives them for text too, as zeros

_Fill = Callable[[torch.nn.Module, Tensor, Tensor], DynamicCache | None]


class SharedPrefill:
    """Wraps `generate` to prefill common prefixes once, if a trial on the model shows that its logits stay the same."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._fill: _Fill | None = None
        self._has_chosen = False

    def generate(
        self,
        model: torch.nn.Module,
        generate: Callable[..., Any],
        input_ids: Tensor,  # (B, T), padded on the left
        attention_mask: Tensor,
        generation_config: GenerationConfig,
        **others: Any,
    ) -> Any:
        """Call `generate`, with a prefilled cache where the prompts allow one. The first call runs the trial."""
        if not self._has_chosen:
            self._fill = self._choose_fill(model, generate, input_ids.device, generation_config)
            self._has_chosen = True
        is_text = all(name in _TOKEN_TYPES and not value.any() for name, value in others.items())
        longest = steady_rotary_length(without_adapter_wrapper(model).config) or input_ids.size(1)
        if self._fill and is_text and 2 < input_ids.size(1) <= longest:
            others = _prefilled(self._fill, model, input_ids, attention_mask) or others
        with weights_laid_out_once(model, len(input_ids)):
            return generate(
                input_ids=input_ids, attention_mask=attention_mask, generation_config=generation_config, **others
            )

    def _choose_fill(
        self, model: torch.nn.Module, generate: Callable[..., Any], device: torch.device, config: GenerationConfig
    ) -> _Fill | None:
        bare = without_adapter_wrapper(model)
        ids = torch.from_numpy(probe_tokens(bare, 9)).to(device).repeat(3, 1)
        ids[2] = ids[2].roll(2)
        mask = torch.ones_like(ids)
        mask[2, :2] = 0
        config = copy.deepcopy(config)
        config.update(max_new_tokens=1, min_new_tokens=None, output_logits=True, return_dict_in_generate=True)
        first_logits = partial(generate, input_ids=ids, attention_mask=mask, generation_config=config)
        try:
            with (
                without_training(model),
                torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            ):
                if (fill := self._fill_for(bare)) is None:
                    problem = "the config has a sliding window, which the cache follows and attention may not"
                else:
                    logits = first_logits(**_prefilled(fill, model, ids, mask)).logits[0]
                    if errors_by_token(logits, first_logits().logits[0]).max() <= rounding_tolerance(bare, device):
                        return fill
                    problem = "the model's logits come out differently"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model with a cache of its own may fail on ours in any way
            problem = f"the model fails on a filled cache ({type(error).__name__}: {first_line(error)[:120]})"
        logger.warning(f"Prompt sharing in generation is off: {problem}. use_vllm brings it back.")
        return None

    def _fill_for(self, bare: PreTrainedModel) -> _Fill | None:
        kinds = {type(layer) for layer in DynamicCache(config=bare.config).layers}
        if DynamicSlidingWindowLayer in kinds and not self._verdict.has_windows:
            return None
        holds_only_keys = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        return _fill_from_tree if holds_only_keys and not self._verdict.problem else _fill_from_distinct_prompts


def _prefilled(fill: _Fill, model: torch.nn.Module, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """Arguments for `generate`, with a cache of all but the last token of each prompt."""
    cache = fill(model, ids[:, :-1], mask[:, :-1])
    # Given a cache, a model for images would add to the positions what its last images left behind.
    return {} if cache is None else {"cache": cache, "position_ids": _positions(mask)}


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class _PreallocatedLayer(DynamicLayer):
    """A cache layer with room for the next tokens. transformers' own copies all that it holds for each one."""

    _buffers: list[Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cached = self.get_seq_length()
        length = cached + key_states.size(2)
        if self._buffers is None or length > self._buffers[0].size(2):
            states = super().update(key_states, value_states, *args, **kwargs)
            self._buffers = [pad(x, (0, 0, 0, _SPARE_TOKENS)) for x in states]
        else:
            self._buffers[0][:, :, cached:length], self._buffers[1][:, :, cached:length] = key_states, value_states
        self.keys, self.values = (x[:, :, :length] for x in self._buffers)
        return self.keys, self.values


def _fill_from_tree(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    prompts = [row[kept] for row, kept in zip(ids.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)]
    if not any(map(len, prompts)):
        return None
    bare = without_adapter_wrapper(model)
    layout = PackedLayout.of(prompts, ids.device)
    packed, cache = DynamicCache(), DynamicCache(config=bare.config)
    with reading_packed_rows(bare):
        model(**packed_inputs(layout), cache=packed, use_cache=True, logits_to_keep=1)
    cache.layers = [_PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    places = layout.tensor([np.pad(path, (ids.size(1) - len(path), 0))[None] for path in layout.paths])  # (B, T)
    for index, layer in enumerate(packed.layers):
        keys, values = (x[0][:, places.to(x.device)].transpose(0, 1) for x in (layer.keys, layer.values))
        cache.update(keys, values, index)
        layer.keys = layer.values = None
    return cache


def _fill_from_distinct_prompts(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    distinct, copies = torch.cat([ids, mask], dim=1).unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids):
        return None
    ids, mask = distinct.chunk(2, dim=1)
    cache = DynamicCache(config=without_adapter_wrapper(model).config)
    model(
        input_ids=ids, attention_mask=mask, position_ids=_positions(mask), cache=cache, use_cache=True, logits_to_keep=1
    )
    cache.reorder_cache(copies)
    return cache
