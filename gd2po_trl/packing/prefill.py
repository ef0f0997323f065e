"""Generation that reads each common prefix of its prompts once, through transformers' own `generate` and cache."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from gd2po_trl.common.messages import first_line, logger
from gd2po_trl.common.pretrained import steady_rotary_length
from gd2po_trl.packing.check import (
    Verdict,
    errors_by_token,
    is_only_rounding,
    probe_tokens,
    rounding_tolerance,
    without_training,
)
from gd2po_trl.packing.cpu_decoding import GroupedCache, SharedCache, reading, weights_laid_out_once
from gd2po_trl.packing.decoding import PreallocatedLayer, dropping_finished_rows, steps_between_looks
from gd2po_trl.packing.forward import packed_inputs, reading_packed_rows, without_adapter_wrapper
from gd2po_trl.packing.layout import PackedLayout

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
    "stop_strings",
}
_WORTH_SHARING = 2000  # tokens of the cache. Under that, the second call of attention costs more than it saves
_TRIAL_PROMPT = 9  # tokens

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
        is_served = not others and input_ids.size(1) > 2 and _room_after(model, input_ids, generation_config) >= 0
        with _decoding(self._fill if is_served else None, model, input_ids, attention_mask, generation_config) as given:
            return generate(**given, **others)

    def _choose_fill(
        self, model: torch.nn.Module, generate: Callable[..., Any], device: torch.device, config: GenerationConfig
    ) -> _Fill | None:
        bare = without_adapter_wrapper(model)
        kinds = {type(layer) for layer in DynamicCache(config=bare.config).layers}
        holds_only_keys = kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not self._verdict.problem
        fill: _Fill = _fill_from_tree if holds_only_keys else _fill_from_distinct_prompts
        with (
            without_training(model),
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        ):
            trial = _Trial(model, generate, device, config)
            if DynamicSlidingWindowLayer in kinds and not self._verdict.has_windows:
                problem: str | None = "the config has a sliding window, which the cache follows and attention may not"
            elif not (problem := trial.find_problem(fill)):
                # On a GPU its further calls may cost more than the copies do, which has not been measured.
                may_share = device.type == "cpu" and holds_only_keys and not self._verdict.has_windows
                may_share &= not getattr(bare.config.get_text_config(), "attention_dropout", 0)
                both: list[_Fill] = [_fill_shared, partial(_fill_shared, least=0)]
                return _fill_shared if may_share and not any(map(trial.find_problem, both)) else fill
        logger.warning(f"Prompt sharing in generation is off: {problem}. use_vllm brings it back.")
        return None


class _Trial:
    """Decodes fixed tokens with a filled cache and without one, and compares the logits of every step.

    It has two equal prompts, a padded one, and one that stops at once. It lasts until that row has been dropped.
    """

    def __init__(
        self, model: torch.nn.Module, generate: Callable[..., Any], device: torch.device, config: GenerationConfig
    ) -> None:
        self._model = model
        self._generate = generate
        steps = steps_between_looks(device) + 2
        probes = torch.from_numpy(probe_tokens(without_adapter_wrapper(model), _TRIAL_PROMPT + steps)).to(device)
        self._ids = torch.stack([probes[:_TRIAL_PROMPT].roll(shift) for shift in (1, 0, 0, 2)])
        self._mask = torch.ones_like(self._ids)
        self._mask[3, :2] = 0
        self._tokens = torch.stack([probes[_TRIAL_PROMPT:].roll(row) for row in range(len(self._ids))])
        self._tokens[0] = stop = int(probes.max()) + 1
        self._config = copy.deepcopy(config)
        self._config.update(max_new_tokens=steps, do_sample=True, eos_token_id=stop, stop_strings=None)
        self._config.update(output_logits=True, return_dict_in_generate=True)
        self._config.max_new_tokens = max(steps + min(_room_after(model, self._ids, self._config), 0), 1)

    def find_problem(self, fill: _Fill) -> str | None:
        try:
            logits = self._logits(fill)
            errors = errors_by_token(logits.flatten(0, 1), self._plain_logits.flatten(0, 1)).view(logits.shape[:2])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model with a cache of its own may fail on ours in any way
            return f"the model fails on a filled cache ({type(error).__name__}: {first_line(error)[:120]})"
        tolerance = rounding_tolerance(without_adapter_wrapper(self._model), self._ids.device)
        is_same = all(is_only_rounding(each, tolerance) for each in (*errors, *errors.T))
        return None if is_same else "the model's logits come out differently"

    @cached_property
    def _plain_logits(self) -> Tensor:
        return self._generated_logits(input_ids=self._ids, attention_mask=self._mask, generation_config=self._config)

    def _logits(self, fill: _Fill) -> Tensor:
        with _decoding(fill, self._model, self._ids, self._mask, self._config) as given:
            return self._generated_logits(**given)

    def _generated_logits(self, **given: Any) -> Tensor:
        """(rows, steps, vocabulary), of the rows that do not stop."""
        output = self._generate(**given, logits_processor=LogitsProcessorList([self._force_next_token]))
        return torch.stack(output.logits, dim=1)[1:]

    def _force_next_token(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = self._tokens[:, input_ids.size(1) - _TRIAL_PROMPT, None].to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, forced, 0.0)


def _room_after(model: torch.nn.Module, ids: Tensor, config: GenerationConfig) -> float:
    """The tokens left after the longest completion, until the model's RoPE changes. Below 0, our cache cannot serve.

    From that length on, a row's positions depend on which others are computed, and Phi-3 throws its cache away.
    """
    shape = without_adapter_wrapper(model).config
    limits = (steady_rotary_length(shape), getattr(shape, "original_max_position_embeddings", None))
    if (steady := min(filter(None, limits), default=None)) is None:
        return math.inf
    return steady - ids.size(1) - (config.max_new_tokens or math.inf)


@contextmanager
def _decoding(
    fill: _Fill | None, model: torch.nn.Module, ids: Tensor, mask: Tensor, config: GenerationConfig
) -> Iterator[dict[str, Any]]:
    """Ready the model, and give `generate`'s arguments, with any cache of each prompt but for its last token."""
    bare = without_adapter_wrapper(model)
    with ExitStack() as stack:
        stack.enter_context(weights_laid_out_once(model, len(ids)))
        # Like `generate`, this bypasses an adapter's wrapper, and so any autocast on it.
        cache = fill(bare, ids[:, :-1], mask[:, :-1]) if fill else None
        if isinstance(cache, GroupedCache | SharedCache):
            stack.enter_context(reading(bare, cache))
        # A recurrent layer's state cannot be cut down by rows.
        if cache is not None and fill is not _fill_from_distinct_prompts and config.eos_token_id is not None:
            stops = torch.tensor(config.eos_token_id, device=ids.device)
            stack.enter_context(dropping_finished_rows(bare, cache, stops))
        # Given a cache, a model for images would add to the positions what its last images left behind.
        prefilled = {} if cache is None else {"cache": cache, "position_ids": _positions(mask)}
        if cache is not None:  # a model saved with use_cache false would read all tokens again, on top of the cache
            config = copy.copy(config)
            config.use_cache = True
        yield {"input_ids": ids, "attention_mask": mask, "generation_config": config, **prefilled}


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _read_tree(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Compute the prompts as one packed row, and yield each layer's (B, key heads, T, D) keys and values."""
    prompts = [row[kept] for row, kept in zip(ids.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)]
    layout = PackedLayout.of(prompts, ids.device)
    packed = DynamicCache()
    with reading_packed_rows(model):
        model(**packed_inputs(layout), cache=packed, use_cache=True, logits_to_keep=1)
    places = layout.tensor([np.pad(path, (ids.size(1) - len(path), 0))[None] for path in layout.paths])  # (B, T)
    for layer in packed.layers:
        keys, values = (x[0][:, places.to(x.device)].transpose(0, 1) for x in (layer.keys, layer.values))
        layer.keys = layer.values = None
        yield keys, values


def _fill_from_tree(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    if not mask.any():
        return None
    cache = DynamicCache(config=model.config)
    cache.layers = [PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    for index, (keys, values) in enumerate(_read_tree(model, ids, mask)):
        cache.update(keys, values, index)
    return cache


def _fill_shared(model: torch.nn.Module, ids: Tensor, mask: Tensor, least: int = _WORTH_SHARING) -> DynamicCache | None:
    """For a CPU: a `SharedCache` where that spares `least` tokens of copies or more, and otherwise a `GroupedCache`."""
    if not mask.any(1).all():
        return _fill_from_tree(model, ids, mask)
    distinct, prompt_of = torch.cat([ids, mask], dim=1).unique(dim=0, return_inverse=True)
    is_shared = (len(ids) - len(distinct)) * ids.size(1) >= least
    ids, mask = distinct.chunk(2, dim=1) if is_shared else (ids, mask)
    prompts = [
        (keys.to(values.dtype).contiguous(), values.contiguous()) for keys, values in _read_tree(model, ids, mask)
    ]
    return SharedCache(prompts, mask == 0, prompt_of) if is_shared else GroupedCache(prompts, mask == 0)


def _fill_from_distinct_prompts(model: torch.nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    distinct, copies = torch.cat([ids, mask], dim=1).unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids):
        return None
    ids, mask = distinct.chunk(2, dim=1)
    cache = DynamicCache(config=model.config)
    model(
        input_ids=ids, attention_mask=mask, position_ids=_positions(mask), cache=cache, use_cache=True, logits_to_keep=1
    )
    cache.reorder_cache(copies)
    return cache
