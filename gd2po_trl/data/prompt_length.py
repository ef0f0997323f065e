"""Turns prompts into tokens, and enforces `max_prompt_length` on them."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import pyarrow
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.pretrained import context_length, hub_options, load_config, load_tokenizer
from gd2po_trl.common.processes import on_main_process, with_progress
from gd2po_trl.common.rows import continuing_prefills
from gd2po_trl.config import SharedConfig

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_BATCH_PROMPTS = 1000
_RENDERING_VERSION = 3  # raise it when the same prompt becomes other tokens, so that cached lengths are not used
_MAX_SPECIAL_TOKENS = 8  # more than any tokenizer adds around a text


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


def render_prompts(tokenizer: PreTrainedTokenizerBase, prompts: list[Any], **template_options: Any) -> list[str]:
    """Render prompts as text: messages go through the chat template, and plain text stays as it is."""
    if all(isinstance(prompt, str) for prompt in prompts):
        return prompts
    try:
        render = continuing_prefills(tokenizer.apply_chat_template)
        return render(prompts, add_generation_prompt=True, tokenize=False, **template_options)
    except Exception as error:  # a template is a program of its own, and may raise anything
        raise UserError(f"The model's chat template cannot render the prompts: {first_line(error)}") from error


def tokenize_prompts(
    tokenizer: PreTrainedTokenizerBase, prompts: list[Any], **template_options: Any
) -> list[list[int]]:
    """Render and tokenize prompts, into the token ids that the model gets."""
    return _tokenize(tokenizer, render_prompts(tokenizer, prompts, **template_options), isinstance(prompts[0], str))


def opening_of_replies(tokenizer: PreTrainedTokenizerBase, **template_options: Any) -> str:
    """The `<think>` with which some chat templates begin the model's turn, so that no completion has it."""
    try:
        (text,) = render_prompts(tokenizer, [[{"role": "user", "content": "x"}]], **template_options)
    except UserError:
        return ""
    return text[text.rindex("<think>") :] if text.rstrip().endswith("<think>") else ""


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str], is_plain: bool) -> list[list[int]]:
    def encode(batch: list[str], adds: bool) -> list[list[int]]:
        return tokenizer(batch, add_special_tokens=adds, return_attention_mask=False, verbose=False)["input_ids"]

    return _in_batches(encode, tokenizer, texts, is_plain)


def _in_batches(
    encode: Callable[[list[str], bool], list[Any]], tokenizer: PreTrainedTokenizerBase, texts: list[str], is_plain: bool
) -> list[Any]:
    """Encode each run of texts with special tokens, unless a chat template wrote them or they begin with the BOS."""
    bos = tokenizer.bos_token
    runs = groupby(texts, lambda text: is_plain and not (bos and text.startswith(bos)))
    return [encoded for adds, run in runs for encoded in encode(list(run), adds)]


@dataclass(frozen=True)
class LengthCheck:
    """Finds the prompts of a data set that are empty or longer than `max_length` tokens."""

    tokenizer: PreTrainedTokenizerBase
    template_options: dict[str, Any]
    max_length: int

    def misfits(self, dataset: Dataset, label: str) -> dict[int, int]:
        """The length of each empty or overlong prompt, by row. Cached in `datasets`' folder for a large set."""
        is_large = len(dataset) > _BATCH_PROMPTS
        # A transform may give other prompts each time.
        if not is_large or not datasets.is_caching_enabled() or dataset.format["type"] == "custom":
            return dict(self._measure(dataset, label))
        path = Path(datasets.config.HF_DATASETS_CACHE, "gd2po_prompt_lengths", f"{self._fingerprint(dataset)}.npy")
        if path.is_file():
            return dict(np.load(path).tolist())
        found = list(self._measure(dataset, label))
        if os.access(next(folder for folder in path.parents if folder.exists()), os.W_OK):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                np.save(draft, np.array(found))
            os.replace(draft.name, path)
        return dict(found)

    def _measure(self, dataset: Dataset, label: str) -> Iterator[tuple[int, int]]:
        source = dataset if dataset.format["type"] == "custom" else dataset.select_columns("prompt")
        batches, count = source.iter(_BATCH_PROMPTS), math.ceil(len(dataset) / _BATCH_PROMPTS)
        if count > 1:
            batches = with_progress(batches, f"Measuring the {label}, in batches", count)
        for number, batch in enumerate(batches):
            texts = render_prompts(self.tokenizer, batch["prompt"], **self.template_options)
            rows = [row for row, text in enumerate(texts) if not self._surely_fits(text)]
            is_plain = isinstance(batch["prompt"][0], str)
            lengths = zip(rows, self._lengths([texts[row] for row in rows], is_plain), strict=True)
            start = number * _BATCH_PROMPTS
            yield from ((start + row, length) for row, length in lengths if not 0 < length <= self.max_length)

    def _lengths(self, texts: list[str], is_plain: bool) -> list[int]:
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            return [*map(len, _tokenize(self.tokenizer, texts, is_plain))]
        # transformers sets these two anew at each of its own calls.
        backend.no_truncation()
        backend.no_padding()
        return _in_batches(
            lambda batch, adds: [*map(len, backend.encode_batch_fast(batch, add_special_tokens=adds))],
            self.tokenizer,
            texts,
            is_plain,
        )

    def _surely_fits(self, text: str) -> bool:
        """Whether `text` fits without being tokenized, as most do: ASCII has at least one character a token."""
        return len(text) + _MAX_SPECIAL_TOKENS <= self.max_length and text.isascii() and bool(text.strip())

    def _fingerprint(self, dataset: Dataset) -> str:
        """Hash the tokenizer and the prompts themselves: a data set's own fingerprint changes with its file's time."""
        hasher = Hasher()
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else self.tokenizer
        hasher.update([vocabulary, self.tokenizer.chat_template, self.tokenizer.special_tokens_map])
        hasher.update([self.template_options, self.max_length, _RENDERING_VERSION])
        table: pyarrow.Table
        for table in dataset.select_columns("prompt").with_format("arrow").iter(100 * _BATCH_PROMPTS):
            for batch in table.combine_chunks().to_batches():
                hasher.m.update(batch.serialize())
        return hasher.hexdigest()
