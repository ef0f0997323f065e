"""Turns prompts into the model's tokens, and finds those of a data set that have too many."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
from datasets import Dataset
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from gd2po_trl.messages import UserError, first_line
from gd2po_trl.prefills import continuing_prefills
from gd2po_trl.progress import with_progress

_BATCH_PROMPTS = 1000
_RENDERING_VERSION = 3  # raise it when the same prompt becomes other tokens, so that cached lengths are not used
_MAX_SPECIAL_TOKENS = 8  # more than any tokenizer adds around a text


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
