"""Takes the policy's thinking out of a completion, so that a judge grades only what a user would see."""

from gd2po_trl.rewards.text import content_text
from gd2po_trl.rewards.types import Completion, Message, Prompt

_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # where a response template puts the thought
_OPEN = "<think>"
_CLOSE = "</think>"


def without_thinking(completion: Completion, prompt: Prompt, reply_opening: str = "") -> Completion:
    """`completion` without the thought that begins each of its assistant turns. An unclosed one is the whole turn.

    A think block later in a turn's content stays, or the policy could put anything there, out of the judge's sight.
    """
    template_opens = reply_opening.rstrip().endswith(_OPEN)
    starts_open = _ends_in_thought(prompt, template_opens)
    if isinstance(completion, str):
        return _after_thought(completion, starts_open)
    return [_shown(turn, template_opens if index else starts_open) for index, turn in enumerate(completion)]


def _ends_in_thought(prompt: Prompt, template_opens: bool) -> bool:
    if isinstance(prompt, str):
        return prompt.rstrip().endswith(_OPEN)
    if prompt and prompt[-1].get("role") == "assistant":  # an unfinished turn, which the completion continues
        begun = content_text(prompt[-1].get("content"))
        return begun.lstrip().startswith(_OPEN) and _CLOSE not in begun
    return template_opens


def _shown(turn: Message, is_open: bool) -> Message:
    if turn.get("role", "assistant") != "assistant":
        return turn
    shown = {key: value for key, value in turn.items() if key not in _THOUGHT_KEYS}
    if any(turn.get(key) is not None for key in _THOUGHT_KEYS):  # TRL has parsed the thought out
        return shown
    is_open = is_open and not turn.get("tool_calls")  # a call comes after the thought, which was then empty
    return shown | {"content": _after_thought(content_text(turn.get("content")), is_open)}


def _after_thought(text: str, is_open: bool) -> str:
    return text.partition(_CLOSE)[2].lstrip() if is_open or text.lstrip().startswith(_OPEN) else text
