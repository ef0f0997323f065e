"""Prompts that end in an unfinished assistant turn, a prefill, which the model continues."""

from collections.abc import Callable
from typing import Any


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
