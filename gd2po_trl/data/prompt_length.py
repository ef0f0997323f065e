"""Enforces `max_prompt_length`, and reports how many prompts were dropped or cut."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from gd2po_trl.data.token_counts import LengthCheck, opening_of_replies, tokenize_prompts
from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import UserError, logger
from gd2po_trl.pretrained import context_length, hub_options, load_config, load_tokenizer
from gd2po_trl.shared_config import SharedConfig

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin


@dataclass
class PromptLimit:
    """Fits prompts to `max_prompt_length` or the model's context, by dropping long ones or cutting their start."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int | None
    drops: bool
    can_cut: bool
    is_multimodal: bool
    template_options: dict[str, Any]
    _warned_of_cuts: bool = False
    _dropped_from_stream: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # the rows that `apply` has dropped from tables, by label

    @classmethod
    def for_model(
        cls,
        model: str | PreTrainedModel,
        processing_class: Processor | None,
        args: SharedConfig,
        tools: list[Any] | None,
        can_cut: bool,
        served_length: int | None = None,
    ) -> "PromptLimit":
        """Build the limit for a model or its name, loading the config and tokenizer where they are not given."""
        options = hub_options(args.model_init_kwargs, args.trust_remote_code)
        config = load_config(model, **options) if isinstance(model, str) else model.config
        if processing_class is None:
            processing_class = load_tokenizer(model if isinstance(model, str) else config.name_or_path, **options)
        return cls.for_config(config, processing_class, args, tools, can_cut, served_length)

    @classmethod
    def for_config(
        cls,
        config: PreTrainedConfig,
        processing_class: Processor,
        args: SharedConfig,
        tools: list[Any] | None = None,
        can_cut: bool = True,
        served_length: int | None = None,
    ) -> "PromptLimit":
        """Build the limit for a model's config. `served_length` is the context of a vLLM server."""
        vllm_length = args.vllm_max_model_length if getattr(args, "use_vllm", False) else served_length
        context = min((length for length in (context_length(config), vllm_length) if length), default=None)
        return cls(
            tokenizer=getattr(processing_class, "tokenizer", processing_class),
            max_length=_max_prompt_length(args, context),
            drops=args.overlong_prompts == "drop",
            can_cut=can_cut,
            is_multimodal=config.get_text_config() is not config,
            template_options={"tools": tools or None, **(args.chat_template_kwargs or {})},
        )

    def apply(self, dataset: Dataset | IterableDataset, label: str) -> Dataset | IterableDataset:
        """Drop the overlong rows of `dataset`, or only warn if they are to be cut. `label` names it in messages."""
        self.dropped[label] = 0
        columns = set(first := next(iter(dataset)))
        if self.max_length is None or "prompt" not in columns:
            return dataset
        if columns & {"image", "images"} or not self._can_render(first["prompt"]):
            logger.warning(f"The {label} is not held to max_prompt_length: the tokenizer alone cannot measure it.")
            return dataset
        if isinstance(dataset, IterableDataset):
            return dataset.filter(self._fits_in_stream, input_columns="prompt") if self.drops else dataset

        check = LengthCheck(self.tokenizer, self.template_options, self.max_length)
        misfits = on_main_process(lambda: check.misfits(dataset, label))
        if (empty := [row for row, length in misfits.items() if not length]) and self.can_cut:
            raise UserError(f"Row {empty[0] + 1} of the {label} has an empty prompt.")
        if not (overlong := {row: length for row, length in misfits.items() if length}):
            return dataset
        fitting = [row for row in range(len(dataset)) if row not in overlong]
        finding = (
            f"{len(overlong)} of {len(dataset)} prompts in the {label} are longer than "
            f"max_prompt_length = {self.max_length} tokens (the longest has {max(overlong.values())})"
        )
        if self.drops and not fitting:
            raise UserError(f"{finding}. Raise it, or set overlong_prompts to 'truncate_left'.")
        if not self.drops and not self.can_cut:
            raise UserError(f"{finding}, and rollout_func tokenizes them itself. Set overlong_prompts to 'drop'.")
        logger.warning(f"{finding}. They are {'dropped' if self.drops else 'cut on the left'}.")
        self._warned_of_cuts = not self.drops
        self.dropped[label] = len(overlong) * self.drops
        return dataset.select(fitting) if self.drops else dataset

    def cut(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        """Keep the last `max_length` tokens of each prompt."""
        limit = self.max_length
        if limit is None or not (overlong := sum(len(ids) > limit for ids in prompt_ids)):
            return prompt_ids
        if not self._warned_of_cuts:
            self._warned_of_cuts = True
            logger.warning(
                f"{overlong} of {len(prompt_ids)} rollouts in this batch have a prompt longer than max_prompt_length "
                f"= {limit} tokens. These and any later ones are cut on the left."
            )
        return [ids[-limit:] for ids in prompt_ids]

    @property
    def opening_of_replies(self) -> str:
        return opening_of_replies(self.tokenizer, **self.template_options)

    def _can_render(self, prompt: Any) -> bool:
        try:
            tokenize_prompts(self.tokenizer, [prompt], **self.template_options)
        except UserError:
            if self.can_cut and not self.is_multimodal:  # otherwise a rollout_func or a processor renders prompts
                raise
            return False
        return True

    def _fits_in_stream(self, prompt: Any) -> bool:
        (ids,) = tokenize_prompts(self.tokenizer, [prompt], **self.template_options)
        if self.max_length is None or len(ids) <= self.max_length:
            return True
        self._dropped_from_stream += 1
        if str(self._dropped_from_stream).rstrip("0") == "1":  # the 1st, the 10th, the 100th, …
            logger.warning(
                f"Streamed prompts dropped so far for being longer than max_prompt_length = {self.max_length} "
                f"tokens: {self._dropped_from_stream}."
            )
        return False


def _max_prompt_length(args: SharedConfig, context: int | None) -> int | None:
    if context is None:
        return args.max_prompt_length
    room = context - (args.max_completion_length or 1)
    if room < (args.max_prompt_length or 1):
        logger.warning(
            f"The model's context of {context} tokens cannot hold the longest prompt and max_completion_length = "
            f"{args.max_completion_length} more. Lower max_completion_length or max_prompt_length."
        )
    return args.max_prompt_length or (room if room > 0 else context - 1)
