"""Reads a row of data: a column in any spelling, and a prompt that ends in an unfinished assistant turn (a prefill)."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any


def column_key(name: object) -> str:
    """Normalize a column name for comparison, so that `Ground Truth` and `ground_truth` are the same."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """The column called `name`, or else all those that only spell it differently."""
    return [name] if name in columns else [column for column in columns if column_key(column) == column_key(name)]


def other_spellings(names: Iterable[str], columns: Collection[str]) -> dict[str, str]:
    """Map each of `names` that is not in `columns` to the one column that only spells it differently, if any."""
    matches = {name: matching_columns(name, columns) for name in names if name not in columns}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}


def prefill_of(prompt: Any) -> str | None:
    """The text of the assistant turn in which `prompt` ends, or None. A turn that calls a tool is finished."""
    last = prompt[-1] if isinstance(prompt, list) and prompt else None
    if not isinstance(last, dict) or last.get("role") != "assistant" or last.get("tool_calls"):
        return None
    if isinstance(content := last.get("content"), list):
        return "".join(block.get("text") or "" for block in content)
    return content


def has_prefill(prompt: Any) -> bool:
    return prefill_of(prompt) is not None


def continuing_prefills(apply_chat_template: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a tokenizer's `apply_chat_template` for a batch, so that a prefill stays open and gets no new turn."""

    def render(prompts: list[Any], continues: bool, options: dict[str, Any]) -> Any:
        ending = {"add_generation_prompt": False, "continue_final_message": True} if continues else {}
        return apply_chat_template(prompts, **options | ending)

    def apply(conversation: list[Any], **options: Any) -> Any:
        continues = [*map(has_prefill, conversation)]
        if len(set(continues)) == 1:
            return render(conversation, continues[0], options)
        # transformers ends all prompts of a call in the same way.
        parts = [render([prompt], flag, options) for prompt, flag in zip(conversation, continues, strict=True)]
        if isinstance(parts[0], list):
            return [part[0] for part in parts]
        return {name: [part[name][0] for part in parts] for name in parts[0]}

    return apply
