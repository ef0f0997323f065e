"""Batched decoding with a model, an adapter or a checkpoint, through transformers or vLLM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file
from trl.trainer.utils import pad

from gd2po_trl.messages import UserError
from gd2po_trl.packing.architectures import PACKABLE_MODEL_TYPES
from gd2po_trl.packing.prefill import generate_with_shared_prefill
from gd2po_trl.pretrained import context_length, hub_options, load_config, load_tokenizer, loading

_VLLM_PROMPTS_A_CALL = 512  # vLLM batches by itself; this is how often completions reach the disk


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    top_k: int = 0


@dataclass
class Decoder:
    """Reads the tokenizer and the config at once, and the weights only when there is something to decode."""

    name: str
    options: dict[str, Any]  # for `from_pretrained`
    batch_size: int
    use_vllm: bool = False
    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        if self.use_vllm and find_spec("vllm") is None:
            raise UserError("--use_vllm needs vLLM: install the vllm extra.")
        where = hub_options(self.options, False)
        with loading("model", self.name):
            is_adapter = find_adapter_config_file(
                self.name, **{k: v for k, v in where.items() if k != "trust_remote_code"}
            )
            self._adapter = PeftConfig.from_pretrained(self.name, **where) if is_adapter else None
        self._base = self._adapter.base_model_name_or_path if self._adapter else self.name
        self.config = load_config(self._base, **where)
        try:
            self.tokenizer = load_tokenizer(self.name, **where)
        except UserError:  # an adapter need not bring one
            self.tokenizer = load_tokenizer(self._base, **where)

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
        with loading("model", self.name):
            model = AutoModelForCausalLM.from_pretrained(self._base, **self.options)
            stops = model.generation_config.eos_token_id
            stops = [self.tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
            # A fresh config, since the model's own may hold a repetition penalty or other sampling settings.
            model.generation_config = GenerationConfig(eos_token_id=[token for token in stops if token is not None])
            if self._adapter:
                model = PeftModel.from_pretrained(model, self.name, token=self.options.get("token"))
        if "device_map" not in self.options:
            model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return model.eval()

    @torch.no_grad()
    def _decode_with_transformers(self, prompts: list[list[int]], budgets: list[int]) -> list[list[int]]:
        model, stops = self._model, self._model.generation_config.eos_token_id
        pad_id = stops[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        rows = [torch.tensor(ids, device=model.device) for ids in prompts]
        ids, mask = pad(rows, pad_id, "left"), pad([torch.ones_like(row) for row in rows], 0, "left")
        options = {"max_new_tokens": max(budgets), "pad_token_id": pad_id, "do_sample": self.sampling.temperature > 0}
        if options["do_sample"]:
            options.update(vars(self.sampling))
        if self.config.model_type in PACKABLE_MODEL_TYPES:
            output = generate_with_shared_prefill(model, model.generate, ids, mask, **options)
        else:
            output = model.generate(input_ids=ids, attention_mask=mask, **options)
        completions = []
        for tokens, budget in zip(output[:, ids.size(1) :].tolist(), budgets, strict=True):
            end = next((place + 1 for place, token in enumerate(tokens) if token in stops), len(tokens))
            completions.append(tokens[: min(end, budget)])
        return completions

    @cached_property
    def _engine(self) -> Any:
        from vllm import LLM

        lora = {}
        if self._adapter:  # vLLM takes only some ranks as its maximum
            lora = {"enable_lora": True, "max_lora_rank": max(8, 1 << (self._adapter.r - 1).bit_length())}
        known = {key: self.options[key] for key in ("dtype", "revision", "trust_remote_code") if key in self.options}
        return LLM(model=self._base, **known, **lora)

    def _decode_with_vllm(self, prompts: list[list[int]], budgets: list[int]) -> list[list[int]]:
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        outputs = self._engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts],
            [SamplingParams(max_tokens=budget, **vars(self.sampling)) for budget in budgets],
            lora_request=LoRARequest("adapter", 1, self.name) if self._adapter else None,
            use_tqdm=False,
        )
        return [list(output.outputs[0].token_ids) for output in outputs]
