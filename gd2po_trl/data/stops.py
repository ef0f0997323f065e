"""Where a completion ends: at a stop token, or with the token that completes one of `stop_strings`."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from gd2po_trl.common.messages import UserError, excerpt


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
    """The stop strings under transformers' name or vLLM's, or else those of the model's generation config."""
    options = generation_kwargs or {}
    given = options.get("stop_strings") or options.get("stop") or models_own or []
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) and each for each in strings):
        raise UserError(f"stop_strings must be a list of texts, as in ['</answer>']; not {excerpt(given)}.")
    return list(strings)


def for_vllm(generation_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """`generation_kwargs` with vLLM's name for `stop_strings`."""
    return {"stop" if name == "stop_strings" else name: value for name, value in (generation_kwargs or {}).items()}
