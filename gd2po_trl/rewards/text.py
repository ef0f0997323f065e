"""Prompts and completions as TRL gives them to rewards, and their text: what the model wrote, and what came before."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any, Self

from gd2po_trl.common.rows import prefill_of

Message = dict[str, Any]
Prompt = str | list[Message]
Completion = str | list[Message]
RewardFunc = Callable[..., Any]  # keywords in, one score a completion out; may be async
ScoreList = list[float | None]  # one a rollout; None is a missing reward

FROM_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class Rollouts:
    """Rollouts that are yet to be scored. Every list has one item a rollout."""

    prompts: list[Prompt]
    completions: list[Completion]
    completion_ids: list[list[int]]
    columns: Mapping[str, list[Any]]  # the other columns of the data

    @classmethod
    def of_rows(
        cls, rows: Sequence[Mapping[str, Any]], completions: Sequence[Completion], completion_ids: Sequence[list[int]]
    ) -> Self:
        """Build the rollouts from each one's row of the data, which has its "prompt"."""
        columns = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
        return cls([row["prompt"] for row in rows], list(completions), list(completion_ids), columns)


def content_text(content: Any) -> str:
    """The text of a message's content, which is a string or a list of typed blocks."""
    if isinstance(content, list):
        return "".join(block.get("text") or "" for block in content if isinstance(block, dict))
    return content if isinstance(content, str) else ""


def completion_text(completion: Any) -> str:
    """The text that the model wrote in a completion, without the tool results in between."""
    if not isinstance(completion, list):
        return content_text(completion)
    turns = (turn for turn in completion if isinstance(turn, dict) and turn.get("role", "assistant") == "assistant")
    return "\n".join(_turn_text(turn) for turn in turns)


def transcript(messages: Any) -> str:
    """A prompt or a completion as a person reads it. Where it has several turns, each begins with its role."""
    if not isinstance(messages, list):
        return content_text(messages)
    turns = [(turn.get("role", "assistant"), _turn_text(turn)) for turn in messages if isinstance(turn, dict)]
    return turns[0][1] if len(turns) == 1 else "\n".join(f"[{role}] {text}" for role, text in turns)


def _turn_text(turn: dict[str, Any]) -> str:
    """The text of a turn, with the thought and the tool calls that TRL has parsed out of its content."""
    parts = []
    if (thought := turn.get("reasoning_content", turn.get("thinking"))) is not None:
        parts.append(f"<think>{thought}</think>")
    if calls := turn.get("tool_calls"):
        parts.append("\n".join(["<tool_call>", *map(_call_line, calls), "</tool_call>"]))
    if content := content_text(turn.get("content")):
        parts.append(content)
    return "\n".join(parts)


def _call_line(call: Any) -> str:
    try:
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters"))
        return json.dumps({"name": function.get("name"), "parameters": arguments})
    except (AttributeError, TypeError, ValueError, RecursionError):
        return "unreadable call"


def whole_reply(text: str, before: object) -> str:
    """Put `<think>` back at the start of `text` if `before`, the text that precedes it, ends with that tag."""
    is_open = isinstance(before, str) and before.rstrip().endswith("<think>")
    return f"<think>{text}" if is_open and not text.lstrip().startswith("<think>") else text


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


def from_the_opened_thought(completions: Sequence[Completion], keywords: Mapping[str, Any]) -> list[str]:
    """The text of each completion, after the start of its thought where the template or the prompt has opened one."""
    openings = keywords.get("reply_opening") or [""] * len(completions)
    prompts = keywords.get("prompts") or [None] * len(completions)
    replies = []
    for text, opening, prompt in zip(map(completion_text, completions), openings, prompts, strict=True):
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


def encodable(value: Any) -> Any:
    """Escape each half of a surrogate pair in the text within `value`, since no file or table can store one."""
    if isinstance(value, str):
        return str.encode(value, errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(encodable, value))
    return value
