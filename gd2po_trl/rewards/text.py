"""The text of prompts and completions, which TRL hands over as strings or as messages."""

import json
from typing import Any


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
    """Puts back the blocks that TRL takes out of the content when the tokenizer has a response template."""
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
