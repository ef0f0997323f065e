"""Batched decoding with a model, an adapter or a checkpoint, through transformers or vLLM."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedModel
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.trainer.utils import pad

from gd2po_trl.config import GD2POConfig
from gd2po_trl.evaluation.policy import Policy
from gd2po_trl.messages import UserError
from gd2po_trl.packing.check import check_packing
from gd2po_trl.packing.forward import without_adapter_wrapper
from gd2po_trl.packing.prefill import PLAIN_GENERATION_KWARGS, SharedPrefill
from gd2po_trl.pretrained import context_length, hub_options

_VLLM_PROMPTS_A_CALL = 512  # vLLM batches by itself; this is how often completions reach the disk
_RANDOM_CHOICE = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")


@dataclass(frozen=True)
class Sampling:
    """Greedy, and without the model's own generation settings, unless it is a recipe's."""

    options: dict[str, Any] = field(default_factory=dict)  # for `generate`, or for vLLM's `SamplingParams`
    is_random: bool = False
    follows_the_model: bool = False
    autocast: torch.dtype | None = None

    @classmethod
    def of_training(cls, args: GD2POConfig, is_random: bool) -> "Sampling":
        options = {
            name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        }
        options |= args.generation_kwargs or {}
        is_random = is_random and options.pop("do_sample", True)
        left_out = ("max_new_tokens", "max_tokens", *(() if is_random else _RANDOM_CHOICE))  # each prompt has a budget
        kept = {name: value for name, value in options.items() if name not in left_out and value is not None}
        return cls(kept, is_random, True, torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None)


@dataclass
class Decoder:
    policy: Policy
    batch_size: int
    use_vllm: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    is_chat: bool = True

    def __post_init__(self) -> None:
        if self.use_vllm and find_spec("vllm") is None:
            raise UserError("--use_vllm needs vLLM: install the vllm extra.")
        self.tokenizer, self.config = self.policy.tokenizer, self.policy.config

    @cached_property
    def stops(self) -> list[int]:
        """As in training: the tokenizer's end, the model's, and in a chat the template's end of turn."""
        declared = GenerationConfig.from_model_config(self.config).eos_token_id
        with suppress(OSError):  # a model need not have a generation config
            where = hub_options(self.policy.options, False)
            declared = GenerationConfig.from_pretrained(self.policy.base, **where).eos_token_id
        has_turns = self.is_chat and self.tokenizer.chat_template
        end_of_turn = get_chat_template_end_of_turn_token_id(self.tokenizer) if has_turns else None
        found = [self.tokenizer.eos_token_id, declared, end_of_turn, self.sampling.options.get("eos_token_id")]
        tokens = (token for each in found for token in (each if isinstance(each, list) else [each]))
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def until_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in self.stops), None)]

    def decode(self, prompts: Sequence[list[int]], budgets: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index with at most its budget of new tokens, in the order in which they finish."""
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        yield from ((row, []) for row in order if budgets[row] < 1)
        run = self._decode_with_vllm if self.use_vllm else self._decode_with_transformers
        for rows in self._batches([row for row in order if budgets[row] > 0], prompts, budgets):
            yield from zip(rows, run([prompts[row] for row in rows], [budgets[row] for row in rows]), strict=True)

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _batches(self, rows: list[int], prompts: Sequence[list[int]], budgets: Sequence[int]) -> Iterator[list[int]]:
        size = _VLLM_PROMPTS_A_CALL if self.use_vllm else self.batch_size
        # A row that has used its budget runs on with its batch, which a table of positions does not allow.
        has_rotary = self.use_vllm or hasattr(self.config.get_text_config(), "rope_parameters")
        ceiling = None if has_rotary else context_length(self.config)
        batch: list[int] = []
        for row in rows:
            if len(batch) == size or (batch and ceiling and len(prompts[batch[0]]) + budgets[row] > ceiling):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    @cached_property
    def _model(self) -> PreTrainedModel | PeftModel:
        model = self.policy.load()
        if not self.sampling.follows_the_model:  # its own config may hold a repetition penalty, for one
            (model.get_base_model() if self.policy.adapter else model).generation_config = GenerationConfig()
        return model

    @cached_property
    def _prefill(self) -> SharedPrefill:
        return SharedPrefill(check_packing(self._model, without_adapter_wrapper(self._model), self._model.device))

    @torch.no_grad()
    def _decode_with_transformers(self, prompts: list[list[int]], budgets: list[int]) -> list[list[int]]:
        model, sampling = self._model, self.sampling
        pad_id = self.stops[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        rows = [torch.tensor(ids, device=model.device) for ids in prompts]
        ids, mask = pad(rows, pad_id, "left"), pad([torch.ones_like(row) for row in rows], 0, "left")
        options = {"pad_token_id": pad_id, "eos_token_id": self.stops, "do_sample": sampling.is_random}
        if (image_token := getattr(self.config, "image_token_id", None)) is not None and sampling.follows_the_model:
            options["suppress_tokens"] = [image_token]
        config = GenerationConfig(**options | sampling.options, max_new_tokens=max(budgets))
        defaults = model.generation_config
        is_plain = sampling.options.keys() <= PLAIN_GENERATION_KWARGS and not defaults.cache_implementation
        with torch.autocast(model.device.type, sampling.autocast, enabled=sampling.autocast is not None):
            if is_plain and (defaults.num_beams or 1) == 1:
                output = self._prefill.generate(model, model.generate, ids, mask, config)
            else:
                output = model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
        completions = zip(output[:, ids.size(1) :].tolist(), budgets, strict=True)
        return [self.until_stop(tokens[:budget]) for tokens, budget in completions]

    @cached_property
    def _engine(self) -> Any:
        from vllm import LLM

        lora = {}
        if self.policy.adapter:  # vLLM takes only some ranks as its maximum
            lora = {"enable_lora": True, "max_lora_rank": max(8, 1 << (self.policy.adapter.r - 1).bit_length())}
        known = {
            key: self.policy.options[key]
            for key in ("dtype", "revision", "trust_remote_code")
            if key in self.policy.options
        }
        return LLM(model=self.policy.base, **known, **lora)

    def _decode_with_vllm(self, prompts: list[list[int]], budgets: list[int]) -> list[list[int]]:
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        options = {"stop_token_ids": self.stops, "temperature": 0.0, **self.sampling.options}
        outputs = self._engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            [SamplingParams(max_tokens=budget, **options) for budget in budgets],
            lora_request=LoRARequest("adapter", 1, self.policy.name) if self.policy.adapter else None,
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]
