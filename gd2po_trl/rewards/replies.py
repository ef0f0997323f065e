"""The text of each reply: what the model wrote of it, and what the prompt had written before."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any

from gd2po_trl.prefills import prefill_of
from gd2po_trl.rewards.text import content_text, whole_reply
from gd2po_trl.rewards.types import Completion, Prompt


@dataclass
class ReplyDecoder:
    """Decodes the model's own tokens where TRL parses them into messages, from which the text cannot be rebuilt."""

    tokenizer: Any = None
    has_tools: bool = False
    _tool_masks: dict[tuple[int, ...], list[int]] = field(default_factory=dict)

    @property
    def is_needed(self) -> bool:
        """Whether TRL parses this tokenizer's replies, as it does in every run with tools."""
        return any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))

    def note_tool_masks(self, completion_ids: Sequence[list[int]], masks: Sequence[list[int]] | None) -> None:
        """Remember which tokens of the latest batch are the model's (1), and which are results of tools (0)."""
        self._tool_masks = dict(zip(map(tuple, completion_ids), masks, strict=True)) if masks else {}

    def decode(self, ids: list[int]) -> str:
        """The model's turns without special tokens, joined by line breaks."""
        own = compress(ids, self._tool_masks.get(tuple(ids)) or [1] * len(ids))
        end = self.tokenizer.eos_token_id
        turns = [list(tokens) for is_end, tokens in groupby(own, lambda token: token == end) if not is_end]
        return "\n".join(self.tokenizer.decode(turn, skip_special_tokens=True) for turn in turns)


def from_the_opened_thought(texts: Sequence[str], keywords: Mapping[str, Any]) -> list[str]:
    """Each of `texts` from its `<think>` on, where the template or the prompt wrote that tag for the model."""
    openings = keywords.get("reply_opening") or [""] * len(texts)
    prompts = keywords.get("prompts") or [None] * len(texts)
    replies = []
    for text, opening, prompt in zip(texts, openings, prompts, strict=True):
        _, tag, thought = (opening or "").partition("<think>")
        replies.append(tag + thought + text if tag and not text.lstrip().startswith(tag) else whole_reply(text, prompt))
    return replies


def with_prefill_in_the_reply(prompt: Prompt, completion: Completion) -> tuple[Prompt, Completion]:
    """Move a prompt's unfinished assistant turn to the start of its completion, so that the two are one turn."""
    if (prefill := prefill_of(prompt)) is None:
        return prompt, completion
    first, *others = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    content = content_text(first.get("content"))
    # Where TRL parses replies, it begins at the start of the turn.
    has_prefill = first.keys() & {"reasoning_content", "thinking"} or content.lstrip().startswith(prefill.strip())
    return prompt[:-1], [first if has_prefill else {**first, "content": prefill + content}, *others]
