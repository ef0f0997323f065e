"""Speeds up transformers' own `generate`, from a cache that is prefilled with each common prefix computed once.

While it decodes, finished rows are not computed, and the cache is not copied for each token. On a CPU, decoding is
bound by reading memory. So there the weights are laid out once, and the cache holds each distinct prompt once.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, GenerationConfig, LogitsProcessorList
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from gd2po_trl.common.messages import first_line, logger
from gd2po_trl.common.pretrained import steady_rotary_length
from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing.attention import MaskRule, without_cudnn
from gd2po_trl.packing.check import (
    PackingSupport,
    errors_by_token,
    is_only_rounding,
    probe_tokens,
    rounding_tolerance,
    without_training,
)
from gd2po_trl.packing.cpu_linear import weights_laid_out_once
from gd2po_trl.packing.forward import packed_inputs, reading_packed_rows, with_attention, without_adapter_wrapper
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
_WORTH_DRAWING = 4096  # tokens of the vocabulary
_BLOCK = 256  # tokens of the vocabulary, about its square root
_TRIAL_PROMPT = 9  # tokens
_SPARE_TOKENS = 64
_BY_ROW = ("input_ids", "attention_mask", "position_ids")
_WORTH_DROPPING = 1 / 8  # of the rows
_SHARED_ATTENTION = "gd2po_shared_prompts"
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

# From the model and its prompts' ids and mask, a cache that holds those prompts, or None where that would not help.
_Fill = Callable[[nn.Module, Tensor, Tensor], DynamicCache | None]


class SharedPrefill:
    """Wraps `generate` to prefill common prefixes once, if a trial on the model shows that its logits stay the same."""

    def __init__(self, support: PackingSupport) -> None:
        self._support = support
        self._fill: _Fill | None = None
        self._has_chosen = False

    def generate(
        self,
        model: nn.Module,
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
        keeps_its_rope = _tokens_until_rope_changes(model, input_ids, generation_config) >= 0
        fill = self._fill if keeps_its_rope and not others and input_ids.size(1) > 2 else None
        with _decoding(fill, model, input_ids, attention_mask, generation_config) as given:
            return generate(**given, **others)

    def _choose_fill(
        self, model: nn.Module, generate: Callable[..., Any], device: torch.device, config: GenerationConfig
    ) -> _Fill | None:
        bare = without_adapter_wrapper(model)
        kinds = {type(layer) for layer in DynamicCache(config=bare.config).layers}
        holds_only_keys = kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not self._support.problem
        fill: _Fill = _fill_from_tree if holds_only_keys else _fill_from_distinct_prompts
        with (
            without_training(model),
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        ):
            trial = _Trial(model, generate, device, config)
            if DynamicSlidingWindowLayer in kinds and not self._support.has_windows:
                problem: str | None = "the config has a sliding window, which the cache follows and attention may not"
            elif not (problem := trial.find_problem(fill)):
                # On a GPU its further calls may cost more than the copies do, which has not been measured.
                may_share = device.type == "cpu" and holds_only_keys and not self._support.has_windows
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
        self, model: nn.Module, generate: Callable[..., Any], device: torch.device, config: GenerationConfig
    ) -> None:
        self._model = model
        self._generate = generate
        steps = steps_between_checks(device) + 2
        probes = torch.from_numpy(probe_tokens(without_adapter_wrapper(model), _TRIAL_PROMPT + steps)).to(device)
        self._ids = torch.stack([probes[:_TRIAL_PROMPT].roll(shift) for shift in (1, 0, 0, 2)])
        self._mask = torch.ones_like(self._ids)
        self._mask[3, :2] = 0
        self._tokens = torch.stack([probes[_TRIAL_PROMPT:].roll(row) for row in range(len(self._ids))])
        self._tokens[0] = stop = int(probes.max()) + 1
        self._config = copy.deepcopy(config)
        self._config.update(max_new_tokens=steps, do_sample=True, eos_token_id=stop, stop_strings=None)
        self._config.update(output_logits=True, return_dict_in_generate=True)
        self._config.max_new_tokens = max(steps + min(_tokens_until_rope_changes(model, self._ids, self._config), 0), 1)

    def find_problem(self, fill: _Fill) -> str | None:
        try:
            with _decoding(fill, self._model, self._ids, self._mask, self._config) as given:
                logits = self._logits(**given)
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
        return self._logits(input_ids=self._ids, attention_mask=self._mask, generation_config=self._config)

    def _logits(self, **given: Any) -> Tensor:
        """Generate, and return the (rows, steps, vocabulary) logits of the rows that do not stop."""
        output = self._generate(**given, logits_processor=LogitsProcessorList([self._force_next_token]))
        return torch.stack(output.logits, dim=1)[1:]

    def _force_next_token(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = self._tokens[:, input_ids.size(1) - _TRIAL_PROMPT, None].to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter(1, forced, 0.0)


def _tokens_until_rope_changes(model: nn.Module, ids: Tensor, config: GenerationConfig) -> float:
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
    fill: _Fill | None, model: nn.Module, ids: Tensor, mask: Tensor, config: GenerationConfig
) -> Iterator[dict[str, Any]]:
    """Set the model up for decoding, and yield `generate`'s arguments. A cache lacks each prompt's last token."""
    bare = without_adapter_wrapper(model)
    with ExitStack() as stack:
        stack.enter_context(without_cudnn())  # dropping finished rows gives ever new batch sizes
        if fill:  # the trial has checked the two together
            stack.enter_context(weights_laid_out_once(model, len(ids)))
        # Like `generate`, this bypasses an adapter's wrapper, and so any autocast on it.
        cache = fill(bare, ids[:, :-1], mask[:, :-1]) if fill else None
        if isinstance(cache, GroupedCache | SharedCache):
            stack.enter_context(with_attention(bare, _SHARED_ATTENTION))
            stack.enter_context(bare.register_forward_pre_hook(partial(_pass_on_cache, cache), with_kwargs=True))
        # A recurrent layer's state cannot be cut down by rows.
        if cache is not None and fill is not _fill_from_distinct_prompts and config.eos_token_id is not None:
            rows = _UnfinishedRows(cache, torch.tensor(config.eos_token_id, device=ids.device))
            stack.enter_context(bare.register_forward_pre_hook(rows.select, with_kwargs=True))
            stack.enter_context(bare.register_forward_hook(rows.restore))
        # Given a cache, a model for images would add to the positions what its last images left behind.
        prefilled = {} if cache is None else {"cache": cache, "position_ids": _positions(mask)}
        if cache is not None:  # a model saved with use_cache false would read all tokens again, on top of the cache
            config = copy.copy(config)
            config.use_cache = True
        if fill and ids.is_cpu and bare.config.get_text_config().vocab_size >= _WORTH_DRAWING:
            stack.enter_context(replaced(bare, _get_logits_processor=partial(_with_draw, bare._get_logits_processor)))
        yield {"input_ids": ids, "attention_mask": mask, "generation_config": config, **prefilled}


def _with_draw(get_processors: Callable[..., Any], generation_config: GenerationConfig, **others: Any) -> Any:
    """Sample in a last logits processor. On a CPU, `generate` would draw a number for each possible token."""
    processors = get_processors(generation_config=generation_config, **others)
    if generation_config.do_sample:
        processors.append(_keep_one_token)
        generation_config.do_sample = False  # of `generate`'s own copy, so that it takes the token that is left
    return processors


def _keep_one_token(_input_ids: Tensor, scores: Tensor) -> Tensor:
    """Draw each row's token from its `scores`, first a block of tokens and then one in it, and rule out all others."""
    blocks = pad(scores.softmax(1), (0, -scores.size(1) % _BLOCK)).unflatten(1, (-1, _BLOCK))  # (B, blocks, tokens)
    block = torch.multinomial(blocks.sum(2), 1)
    within = torch.multinomial(blocks[torch.arange(len(scores)), block[:, 0]], 1)
    return torch.full_like(scores, -torch.inf).scatter_(1, block * _BLOCK + within, 0.0)


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _read_tree(model: nn.Module, ids: Tensor, mask: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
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


def _fill_from_tree(model: nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    """Fill an ordinary cache from one packed pass over the prompts."""
    if not mask.any():
        return None
    cache = DynamicCache(config=model.config)
    cache.layers = [PreallocatedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    for index, (keys, values) in enumerate(_read_tree(model, ids, mask)):
        cache.update(keys, values, index)
    return cache


def _fill_shared(model: nn.Module, ids: Tensor, mask: Tensor, least: int = _WORTH_SHARING) -> DynamicCache | None:
    """Fill a CPU's cache: a `SharedCache` where that spares `least` tokens of copies, and else a `GroupedCache`."""
    if not mask.any(1).all():
        return _fill_from_tree(model, ids, mask)
    distinct, prompt_of = torch.cat([ids, mask], dim=1).unique(dim=0, return_inverse=True)
    is_shared = (len(ids) - len(distinct)) * ids.size(1) >= least
    ids, mask = distinct.chunk(2, dim=1) if is_shared else (ids, mask)
    prompts = [
        (keys.to(values.dtype).contiguous(), values.contiguous()) for keys, values in _read_tree(model, ids, mask)
    ]
    return SharedCache(prompts, mask == 0, prompt_of) if is_shared else GroupedCache(prompts, mask == 0)


def _fill_from_distinct_prompts(model: nn.Module, ids: Tensor, mask: Tensor) -> DynamicCache | None:
    """Fill a cache of any kind, such as a recurrent one, from one padded pass over the distinct prompts."""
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


class PreallocatedLayer(DynamicLayer):
    """A cache layer with spare space for the next tokens. transformers' own copies all that it holds for each one."""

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


def steps_between_checks(device: torch.device) -> int:
    """How often to check for finished rows. A check makes the host wait for a GPU, and dropping copies the cache."""
    return 4 if device.type == "cpu" else 16


class _UnfinishedRows:
    """Hooks on a model's forward pass, which drop each row from it and from the cache once it has written a stop.

    `generate` still gets logits for every row, and pads the finished ones as ever.
    """

    def __init__(self, cache: DynamicCache, stops: Tensor) -> None:
        self._cache = cache
        self._stops = stops
        self._interval = steps_between_checks(stops.device)
        self._written: list[Tensor] | None = None  # (B, 1) each, since the last check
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


class _OwnTokens(PreallocatedLayer):
    """A cache layer that holds only the tokens after the prompts. Its length includes the padded prompts."""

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
        """Attend with one (B, heads, 1, D) query a rollout to all of its keys. Returns (B, 1, heads, D)."""
        if self._bias.size(3) < key.size(2):
            self._bias = pad(self._bias, (0, key.size(2) - self._bias.size(3)))
        dtype = self._bias.dtype
        grouped = _by_key_head(query, key).to(dtype)
        output, _ = _KERNEL(grouped, key.to(dtype), value.to(dtype), attn_mask=self._bias, scale=scale)
        return output.reshape(len(query), 1, query.size(1), -1)


class SharedCache(DynamicCache):
    """A cache for B rollouts that holds each of their P distinct prompts once.

    The rollouts of a prompt attend to it together, as the queries of one call, and that is merged with each one's
    attention to its own tokens as in `attend_merged`.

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
        """Number the rollouts of each prompt, and list them in a (P, slots) table. Unused slots hold rollout 0."""
        self._prompt_of = prompt_of
        self._slot = torch.nn.functional.one_hot(prompt_of).cumsum(0).gather(1, prompt_of[:, None])[:, 0] - 1
        self._rollouts_of = prompt_of.new_zeros(len(self._bias), int(self._slot.max()) + 1)  # (P, slots)
        self._rollouts_of[prompt_of, self._slot] = torch.arange(len(prompt_of))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Attend with one (B, heads, 1, D) query a rollout to its prompt and its own keys, as (B, 1, heads, D)."""
        prompt_keys, prompt_values = self._prompts[layer]
        dtype = prompt_values.dtype
        grouped = _by_key_head(query, key).to(dtype)
        own, own_lse = _KERNEL(grouped, key.to(dtype), value.to(dtype), scale=scale)
        together = grouped[self._rollouts_of].transpose(1, 2).flatten(2, 3)  # (P, key heads, slots × heads of each, D)
        results = _KERNEL(together, prompt_keys, prompt_values, attn_mask=self._bias, scale=scale)
        shared, shared_lse = (x.unflatten(2, (-1, grouped.size(2)))[self._prompt_of, :, self._slot] for x in results)
        merged = shared.to(own_lse.dtype).lerp_(own.to(own_lse.dtype), torch.sigmoid(own_lse - shared_lse)[..., None])
        return merged.to(dtype).reshape(len(query), 1, query.size(1), -1)


def _bias_of(is_padding: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(is_padding.shape).masked_fill(is_padding, -torch.inf)[:, None, None]


def _by_key_head(query: Tensor, key: Tensor) -> Tensor:
    """Reshape to (B, key heads, heads of each, D): as queries of one call, grouped heads are several times faster."""
    return query.reshape(len(query), key.size(1), -1, query.size(3))


def _pass_on_cache(cache: DynamicCache, _model: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, inputs | {"shared_cache": cache}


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
