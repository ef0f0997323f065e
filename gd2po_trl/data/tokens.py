"""Turns prompts into tokens, deals with those that the model cannot take, and finds where a completion stops.

An overlong prompt is dropped or cut. One that ends in an unfinished assistant turn (a prefill) is refused where that
turn cannot be continued.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import datasets
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from gd2po_trl.common.files import DamagedFile, read_json, write_json
from gd2po_trl.common.messages import UserError, excerpt, first_line, logger
from gd2po_trl.common.pretrained import context_length, hub_options, load_config, load_tokenizer
from gd2po_trl.common.processes import on_main_process, with_progress
from gd2po_trl.common.rows import continuing_prefills, prefill_of
from gd2po_trl.config import SharedConfig
from gd2po_trl.data.preprocessing import Data

Processor: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin
_BATCH_PROMPTS = 1000
_RENDERING_VERSION = 3  # raise it when the same prompt becomes other tokens, so that cached lengths are not used
_MAX_SPECIAL_TOKENS = 8  # more than any tokenizer adds around a text


@dataclass
class PromptLimit:
    """Fits prompts to `max_prompt_length` or the model's context, by dropping long ones or cutting their start."""

    tokenizer: PreTrainedTokenizerBase
    max_length: int | None
    drops: bool = True
    can_cut: bool = True  # not with a rollout_func, which tokenizes prompts itself
    is_multimodal: bool = False
    template_options: dict[str, Any] = field(default_factory=dict)
    _warned_of_cuts: bool = False
    _dropped_from_stream: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # the rows that `apply` has dropped from tables, by label

    @classmethod
    def for_model(
        cls,
        model: str | PreTrainedModel | PreTrainedConfig,
        processing_class: Processor | None,
        args: SharedConfig,
        tools: list[Any] | None = None,
        can_cut: bool = True,
        served_length: int | None = None,
    ) -> "PromptLimit":
        """Build the limit for a model, its name or its config. `served_length` is the context of a vLLM server."""
        options = hub_options(args.model_init_kwargs, args.trust_remote_code)
        config = load_config(model, **options) if isinstance(model, str) else getattr(model, "config", model)
        if processing_class is None:
            processing_class = load_tokenizer(model if isinstance(model, str) else config.name_or_path, **options)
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

        misfits = on_main_process(lambda: self.misfits(dataset, label))
        if (empty := [row for row, length in misfits.items() if not length]) and self.can_cut:
            raise UserError(f"Row {empty[0] + 1} of the {label} has an empty prompt.")
        if not (overlong := {row: length for row, length in misfits.items() if length}):
            return dataset
        finding = (
            f"{len(overlong)} of {len(dataset)} prompts in the {label} are longer than "
            f"max_prompt_length = {self.max_length} tokens (the longest has {max(overlong.values())})"
        )
        if self.drops and len(overlong) == len(dataset):
            raise UserError(f"{finding}. Raise it, or set overlong_prompts to 'truncate_left'.")
        if not self.drops and not self.can_cut:
            raise UserError(f"{finding}, and rollout_func tokenizes them itself. Set overlong_prompts to 'drop'.")
        logger.warning(f"{finding}. They are {'dropped' if self.drops else 'cut on the left'}.")
        self._warned_of_cuts = not self.drops
        self.dropped[label] = len(overlong) * self.drops
        return dataset.select([row for row in range(len(dataset)) if row not in overlong]) if self.drops else dataset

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

    def misfits(self, dataset: Dataset, label: str) -> dict[int, int]:
        """Measure the empty and the overlong prompts, by row. Cached in `datasets`' folder for a large set."""
        is_large = len(dataset) > _BATCH_PROMPTS
        # A transform may give other prompts each time.
        if not is_large or not datasets.is_caching_enabled() or dataset.format["type"] == "custom":
            return dict(self._measure(dataset, label))
        path = Path(datasets.config.HF_DATASETS_CACHE, "gd2po_prompt_lengths", f"{self._fingerprint(dataset)}.json")
        with suppress(DamagedFile):  # as two runs that start together may leave it
            if stored := read_json(path):
                return dict(stored["misfits"])
        found = list(self._measure(dataset, label))
        with suppress(OSError, UserError):  # such as a read-only cache
            write_json(path, {"misfits": found}, indent=None)
        return dict(found)

    def _measure(self, dataset: Dataset, label: str) -> Iterator[tuple[int, int]]:
        limit = self.max_length or math.inf
        source = dataset if dataset.format["type"] == "custom" else dataset.select_columns("prompt")
        batches, count = source.iter(_BATCH_PROMPTS), math.ceil(len(dataset) / _BATCH_PROMPTS)
        if count > 1:
            batches = with_progress(batches, f"Measuring the {label}, in batches", count)
        for number, batch in enumerate(batches):
            texts = render_prompts(self.tokenizer, batch["prompt"], **self.template_options)
            doubtful = {
                row: text
                for row, text in enumerate(texts, start=number * _BATCH_PROMPTS)
                # Most prompts fit without being tokenized, since ASCII has at least one character a token.
                if len(text) + _MAX_SPECIAL_TOKENS > limit or not text.isascii() or not text.strip()
            }
            tokens = _tokenize(self.tokenizer, doubtful.values(), isinstance(batch["prompt"][0], str))
            yield from ((row, len(ids)) for row, ids in zip(doubtful, tokens, strict=True) if not 0 < len(ids) <= limit)

    def _fingerprint(self, dataset: Dataset) -> str:
        """Hash the tokenizer and the prompts themselves: a data set's own fingerprint changes with its file's time."""
        hasher = Hasher()
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else self.tokenizer
        hasher.update([vocabulary, self.tokenizer.chat_template, self.tokenizer.special_tokens_map])
        hasher.update([self.template_options, self.max_length, _RENDERING_VERSION])
        for table in dataset.select_columns("prompt").with_format("arrow").iter(100 * _BATCH_PROMPTS):
            for batch in table.combine_chunks().to_batches():
                hasher.m.update(batch.serialize())
        return hasher.hexdigest()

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
    available = context - (args.max_completion_length or 1)
    if available < (args.max_prompt_length or 1):
        logger.warning(
            f"The model's context of {context} tokens cannot hold the longest prompt and max_completion_length = "
            f"{args.max_completion_length} more. Lower max_completion_length or max_prompt_length."
        )
    return args.max_prompt_length or (available if available > 0 else context - 1)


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
    """The text that the chat template writes at the start of the model's reply: an open `<think>`, or nothing."""
    try:
        (text,) = render_prompts(tokenizer, [[{"role": "user", "content": "x"}]], **template_options)
    except UserError:
        return ""
    return text[text.rindex("<think>") :] if text.rstrip().endswith("<think>") else ""


def _tokenize(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], is_plain: bool) -> list[list[int]]:
    """Tokenize `texts` with special tokens, unless a chat template wrote them or they begin with the BOS."""
    bos = tokenizer.bos_token
    runs = groupby(texts, lambda text: is_plain and not (bos and text.startswith(bos)))
    options = {"return_attention_mask": False, "verbose": False}
    return [ids for adds, run in runs for ids in tokenizer(list(run), add_special_tokens=adds, **options)["input_ids"]]


def checked_for_prefills(dataset: Data, obstacle: str) -> Data:
    """Return `dataset` if no prompt has a prefill. A stream is checked as it is read.

    `obstacle` ends the sentence "… cannot be continued", as in "by the async trainer".
    """
    if "prompt" not in (first := next(iter(dataset))):  # an environment writes them
        return dataset
    _refuse_prefills(obstacle, first["prompt"])
    if not isinstance(dataset, Dataset):
        return dataset.filter(partial(_refuse_prefills, obstacle), input_columns="prompt")
    if dataset.format["type"] != "custom":  # a transform may be costly, and differ each time
        for prompt in dataset["prompt"]:
            _refuse_prefills(obstacle, prompt)
    return dataset


def refuse_prefills_beside(prompts: list[Any], has_environment: bool) -> None:
    """Refuse a batch's prefills if it also has environments or images."""
    if has_environment:
        _refuse_prefills("with an environment, whose observation is added to the last turn", *prompts)
    contents = (turn.get("content") for prompt in prompts for turn in prompt)
    if any(block.get("type") == "image" for content in contents if isinstance(content, list) for block in content):
        _refuse_prefills("in a batch with images", *prompts)


def _refuse_prefills(obstacle: str, *prompts: Any) -> bool:
    """Raise if a prompt has a prefill. Otherwise return True, so that this can be a stream's filter."""
    for prompt in prompts:
        if (prefill := prefill_of(prompt)) is not None:
            raise UserError(
                f"A prompt ends in an unfinished assistant turn, {excerpt(prefill)}, which cannot be continued "
                f"{obstacle}. End each prompt with the user's turn."
            )
    return True


@dataclass(frozen=True)
class Stops:
    """The tokens and the strings that end a completion."""

    tokenizer: PreTrainedTokenizerBase
    tokens: Sequence[int]
    strings: Sequence[str]

    def until_stop(self, ids: list[int]) -> list[int]:
        """Cut a completion after its first stop, and so take off the padding with which `generate` fills a batch."""
        ids = ids[: next((place + 1 for place, token in enumerate(ids) if token in self.tokens), None)]
        if not self.strings:
            return ids
        ids = ids[: bisect_left(range(len(ids)), True, key=lambda length: self._has_string(ids[:length]))]
        # `generate` also stops at a string that has begun in the prompt.
        while len(ids) > 1 and ids[-1] == self.tokenizer.pad_token_id and ids[-1] not in self.tokens:
            ids = ids[:-1]
        return ids

    def is_cut_off(self, ids: Sequence[int]) -> bool:
        """Whether a completion has ended only because its tokens were used up."""
        return not (ids and (ids[-1] in self.tokens or self._has_string(ids)))

    def _has_string(self, ids: Sequence[int]) -> bool:
        text = self.tokenizer.decode(ids) if self.strings else ""
        return any(string in text for string in self.strings)


def stop_strings(generation_kwargs: Mapping[str, Any] | None, models_own: Any = None) -> list[str]:
    """Read the stop strings from `generation_kwargs`, by transformers' key or vLLM's, or else take the model's own."""
    options = generation_kwargs or {}
    given = options.get("stop_strings") or options.get("stop") or models_own or []
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) and each for each in strings):
        raise UserError(f"stop_strings must be a list of texts, as in ['</answer>']; not {excerpt(given)}.")
    return list(strings)


def for_vllm(generation_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Rename `stop_strings` in `generation_kwargs` to vLLM's `stop`."""
    return {"stop" if name == "stop_strings" else name: value for name, value in (generation_kwargs or {}).items()}
