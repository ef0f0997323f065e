"""Decodes with a model, an adapter or a checkpoint: where a completion stops, and which library makes it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from transformers import GenerationConfig, set_seed
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from gd2po_trl.common.optional_packages import require
from gd2po_trl.common.pretrained import hub_options
from gd2po_trl.data.stops import Stops, stop_strings
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.evaluation.with_transformers import decode_with_transformers
from gd2po_trl.evaluation.with_vllm import EngineSettings, decode_with_vllm
from gd2po_trl.runs.policy import Policy


@dataclass
class Decoder:
    """Generates completions of tokenized prompts with a policy, through transformers or vLLM."""

    policy: Policy
    batch_size: int
    vllm: EngineSettings | None = None  # None decodes with transformers
    sampling: Sampling = field(default_factory=Sampling)
    is_chat: bool = True

    def __post_init__(self) -> None:
        if self.vllm:
            require("vllm", "use_vllm")
        self.tokenizer = self.policy.tokenizer

    @cached_property
    def stops(self) -> Stops:
        """What ends a completion in training: the tokenizer's and the model's stops, and a chat's end of turn."""
        declared = GenerationConfig.from_model_config(self.policy.config)
        with suppress(OSError):  # a model need not have a generation config
            declared = GenerationConfig.from_pretrained(self.policy.base, **hub_options(self.policy.options, False))
        has_turns = self.is_chat and self.tokenizer.chat_template
        end_of_turn = get_chat_template_end_of_turn_token_id(self.tokenizer) if has_turns else None
        options = self.sampling.options
        found = [self.tokenizer.eos_token_id, declared.eos_token_id, end_of_turn, options.get("eos_token_id")]
        tokens = (token for each in found for token in (each if isinstance(each, list) else [each]))
        models_own = declared.stop_strings if self.sampling.uses_model_defaults and not self.vllm else None
        strings = stop_strings(options, models_own)
        return Stops(self.tokenizer, [token for token in dict.fromkeys(tokens) if token is not None], strings)

    def decode(
        self, prompts: Sequence[list[int]], budgets: Sequence[int], already_done: int = 0
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and its new tokens, at most its budget of them, the longest prompt first.

        The model is loaded for this call alone, which leaves the device to the reward models afterwards.
        """
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        yield from ((row, []) for row in order if budgets[row] < 1)
        if not (rows := [row for row in order if budgets[row] > 0]):
            return
        ends = list(self.stops.tokens)
        work = (self.policy, self.sampling, ends, [prompts[row] for row in rows], [budgets[row] for row in rows])
        seed = self.sampling.seed_after(already_done)
        if self.vllm:
            decoded = decode_with_vllm(*work, EngineSettings({**self.vllm.options, "seed": seed}))
        else:
            set_seed(seed)
            decoded = decode_with_transformers(*work, self.batch_size)
        for row, tokens in zip(rows, decoded, strict=True):
            yield row, self.stops.until_stop(tokens)

    def text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
