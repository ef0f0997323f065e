"""Decodes in batches with transformers' `generate`, and has the settings that every way to decode takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import release_memory
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.trainer.utils import pad

from gd2po_trl.common.pretrained import context_length
from gd2po_trl.config import SharedConfig
from gd2po_trl.data.tokens import Stops, stop_strings
from gd2po_trl.packing.check import check_packing, needs_whole_rows
from gd2po_trl.packing.forward import without_adapter_wrapper
from gd2po_trl.packing.prefill import PLAIN_GENERATION_KWARGS, SharedPrefill
from gd2po_trl.runs.policy import Policy

SAMPLING_KEYS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")
TOKENS_WITHOUT_A_LIMIT = 1024  # where max_completion_length is null
SMALLEST_BATCH, _LARGEST_BATCH = 8, 128  # where the user gives no size
_TOKENS_A_BATCH = 32_768  # their cache takes 4 GB in an 8B Llama
_SEEDS_APART = 1_000_003


def name_decoding(temperature: float | None) -> str:
    """The `decoding` of completions. A comparison tells by this text whether two were made alike."""
    return f"sampled at temperature {temperature:g}" if temperature else "greedy"


@dataclass(frozen=True)
class Sampling:
    """The settings of decoding. By default it is greedy, and ignores the model's own generation config."""

    options: dict[str, Any] = field(default_factory=dict)  # for `generate`, or for vLLM's `SamplingParams`
    is_random: bool = False
    uses_model_defaults: bool = False
    autocast: torch.dtype | None = None
    seed: int = 0
    shares_prompts: bool = True

    @property
    def description(self) -> str:
        return name_decoding(self.options["temperature"] if self.is_random else None)

    @property
    def recorded(self) -> dict[str, Any]:
        """What an evaluation's folder records of these settings."""
        special = {name: value for name, value in self.options.items() if (name, value) != ("repetition_penalty", 1)}
        return ({"generation": special} if special else {}) | ({"seed": self.seed} if self.is_random else {})

    def stops(
        self, defaults: GenerationConfig, tokenizer: PreTrainedTokenizerBase, is_chat: bool, uses_vllm: bool
    ) -> Stops:
        """What ends a completion in training: the tokenizer's and the model's stops, and a chat's end of turn."""
        has_turns = is_chat and tokenizer.chat_template
        end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer) if has_turns else None
        found = [tokenizer.eos_token_id, defaults.eos_token_id, end_of_turn, self.options.get("eos_token_id")]
        tokens = (token for each in found for token in (each if isinstance(each, list) else [each]))
        models_own = defaults.stop_strings if self.uses_model_defaults and not uses_vllm else None
        strings = stop_strings(self.options, models_own)
        return Stops(tokenizer, [token for token in dict.fromkeys(tokens) if token is not None], strings)

    def is_as_in_training(self, args: SharedConfig) -> bool:
        """Whether this samples, or else training is greedy too."""
        return self.is_random or not (args.generation_kwargs or {}).get("do_sample", True)

    def seed_after(self, already_done: int) -> int:
        """Sampling that goes on after some completions draws other random numbers, or it would repeat those."""
        return (self.seed + _SEEDS_APART * already_done) % 2**32

    @classmethod
    def of_training(cls, args: SharedConfig, is_random: bool) -> "Sampling":
        """The generation settings of a training config. Unless `is_random`, those of sampling are left out."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # the async config lacks some
        options: dict[str, Any] = {name: getattr(args, name, None) for name in names}
        options |= getattr(args, "generation_kwargs", None) or {}
        if getattr(args, "use_vllm", False) and args.vllm_structured_outputs_regex is not None:
            options["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
        is_random = is_random and options.pop("do_sample", True)
        left_out = ("max_new_tokens", "max_tokens", *(() if is_random else SAMPLING_KEYS))  # each prompt has a budget
        kept = {name: value for name, value in options.items() if name not in left_out and value is not None}
        autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        return cls(kept, is_random, True, autocast, args.seed, getattr(args, "share_prompts", True))


def decode_with_transformers(
    policy: Policy,
    sampling: Sampling,
    stops: list[int],
    prompts: list[list[int]],
    budgets: list[int],
    batch_size: int | None,
) -> Iterator[list[int]]:
    """Yield the new tokens of each prompt, padded after its stop. The longest prompt must come first."""
    model = policy.load()
    if not sampling.uses_model_defaults:  # its own config may hold a repetition penalty, for one
        without_adapter_wrapper(model).generation_config = GenerationConfig()
    if not sampling.is_random:  # or transformers would warn that the model's own settings of sampling are ignored
        model.generation_config.update(**dict.fromkeys(SAMPLING_KEYS))
    pad_id = stops[0] if policy.tokenizer.pad_token_id is None else policy.tokenizer.pad_token_id
    options = {"pad_token_id": pad_id, "eos_token_id": stops, "do_sample": sampling.is_random}
    if (image_token := getattr(policy.config, "image_token_id", None)) is not None and sampling.uses_model_defaults:
        options["suppress_tokens"] = [image_token]
    generate = partial(model.generate, tokenizer=policy.tokenizer)  # which stop_strings needs
    if prefill := _shared_prefill(model, sampling):
        generate = partial(prefill.generate, model, generate)
    for rows in _batches(policy.config, prompts, budgets, batch_size):
        config = GenerationConfig(**options | sampling.options, max_new_tokens=max(budgets[row] for row in rows))
        tensors = [torch.tensor(prompts[row], device=model.device) for row in rows]
        ids, mask = pad(tensors, pad_id, "left"), pad([*map(torch.ones_like, tensors)], 0, "left")
        with torch.no_grad(), torch.autocast(ids.device.type, sampling.autocast, enabled=bool(sampling.autocast)):
            completions = generate(input_ids=ids, attention_mask=mask, generation_config=config)[:, ids.size(1) :]
        yield from (tokens[: budgets[row]] for row, tokens in zip(rows, completions.tolist(), strict=True))
    del model, generate
    release_memory()


def _shared_prefill(model: PreTrainedModel | PeftModel, sampling: Sampling) -> SharedPrefill | None:
    defaults = model.generation_config
    is_plain = sampling.options.keys() <= PLAIN_GENERATION_KWARGS and not defaults.cache_implementation
    if not (sampling.shares_prompts and is_plain) or (defaults.num_beams or 1) > 1 or needs_whole_rows(model):
        return None
    return SharedPrefill(check_packing(model, without_adapter_wrapper(model), model.device))


def _batches(
    config: PreTrainedConfig, prompts: list[list[int]], budgets: list[int], size: int | None
) -> Iterator[list[int]]:
    """Yield the rows of each batch: `size` of them, or else more where they are shorter."""
    # A row that has used its budget runs on with its batch, which a table of positions does not allow.
    ceiling = None if hasattr(config.get_text_config(), "rope_parameters") else context_length(config)
    batch: list[int] = []
    for row, budget in enumerate(budgets):
        width = len(prompts[batch[0] if batch else row]) + budget
        most = size or min(max(_TOKENS_A_BATCH // width, SMALLEST_BATCH), _LARGEST_BATCH)
        if len(batch) >= most or (batch and ceiling and width > ceiling):
            yield batch
            batch = []
        batch.append(row)
    yield batch
