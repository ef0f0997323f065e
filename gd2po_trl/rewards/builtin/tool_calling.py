"""The three tool-calling rewards of the GD²PO paper, which takes them from ToolRL (Qian et al.).

No completion makes one of them raise, and each takes time linear in the completion's length.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.rewards.text import Completion, ScoreList, from_the_opened_thought

Call = dict[str, Any]

_BEST, _WORST = 3.0, -3.0


def tool_correctness_reward(
    completions: Sequence[Completion], ground_truth: Sequence[str | None], **kwargs: Any
) -> ScoreList:
    """Score from −3 to 3 how well the tool calls' names, parameter names and values match those of `ground_truth`.

    0 where the ground truth has no call, and None for a row without a ground truth.
    """
    return _score_each(_correctness, from_the_opened_thought(completions, kwargs), ground_truth)


def tool_format_reward(
    completions: Sequence[Completion], ground_truth: Sequence[str | None], **kwargs: Any
) -> ScoreList:
    """Score 1 for a think block followed by exactly the blocks that `ground_truth` has, and 0 otherwise."""
    return _score_each(_format, from_the_opened_thought(completions, kwargs), ground_truth)


def think_length_reward(completions: Sequence[Completion], target_words: int = 512, **kwargs: Any) -> list[float]:
    """Score the words of the last think block as a share of `target_words`, from 0 to 1. Longer is better."""
    if isinstance(target_words, str) or not target_words > 0:
        raise UserError(f"target_words must be a number above 0, not {target_words!r}.")
    return [
        length_score(text.rpartition("<think>")[2].partition("</think>")[0], target_words)
        if "<think>" in text and "</think>" in text
        else 0.0
        for text in from_the_opened_thought(completions, kwargs)
    ]


def length_score(thought: str, target_words: int = 512) -> float:
    """The word count of `thought` as a share of `target_words`, rounded to two places and capped at 1."""
    return min(1.0, round(len(thought.split()) / target_words, 2))


def tool_call_lines(text: str) -> list[str] | None:
    """The lines from the first `<tool_call>` to the next such tag of either kind. None when a tag is missing."""
    if "<tool_call>" not in text or "</tool_call>" not in text:
        return None
    return text.split("<tool_call>", 2)[1].partition("</tool_call>")[0].strip().split("\n")


def parse_json(line: str) -> Any:
    """The value on `line`, or None when it has none that Python can read."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def true_calls(ground_truth: Any) -> list[Call]:
    """Parse the tool calls of a ground truth. Raises `UserError` when it is malformed."""
    if not isinstance(ground_truth, str):
        raise UserError(f"ground_truth must be text, not {excerpt(ground_truth)}.")
    if not any(tag in ground_truth for tag in ("<think>", "<tool_call>", "<response>")):
        raise UserError(f"ground_truth has no <think>, <tool_call> or <response> block: {excerpt(ground_truth)}.")
    for tag in ("tool_call", "response"):
        if (f"<{tag}>" in ground_truth) != (f"</{tag}>" in ground_truth):
            raise UserError(f"ground_truth has only one of <{tag}> and </{tag}>.")
    calls = []
    for line in tool_call_lines(ground_truth) or []:
        call = parse_json(line)
        if not _has_scalar_name(call) or not isinstance(call.get("parameters"), dict):
            raise UserError(f'ground_truth has a call that is not {{"name": …, "parameters": {{…}}}}: {excerpt(line)}.')
        calls.append(call)
    return calls


def _score_each(
    score: Callable[[str, str], float], replies: list[str], ground_truth: Sequence[str | None]
) -> ScoreList:
    return [
        None if truth is None else score(text.strip(), truth) for text, truth in zip(replies, ground_truth, strict=True)
    ]


def _format(text: str, ground_truth: str) -> float:
    # Blocks come off the end one by one. The obvious regular expression takes quadratic time.
    for tag, margin in (("response", ""), ("tool_call", "\n")):
        opening, closing = f"<{tag}>", f"</{tag}>"
        if opening not in ground_truth:
            continue
        if text.count(opening) != 1 or text.count(closing) != 1:
            return 0.0
        text, found, block = text.partition(f"\n{opening}{margin}")
        if not found or not block.endswith(margin + closing):
            return 0.0
        if tag == "response" and "<tool_call>" in ground_truth and ("<tool_call>" in block or "</tool_call>" in block):
            return 0.0
    return float(text.startswith("<think>") and text.endswith("</think>"))


def _correctness(text: str, ground_truth: str) -> float:
    expected = true_calls(ground_truth)
    if not expected:
        return 0.0
    lines = tool_call_lines(text) or [""]
    predicted = list(takewhile(_has_scalar_name, map(parse_json, lines)))
    if len(predicted) < len(lines):
        return _WORST
    if predicted == expected:
        return _BEST

    score = _overlap([call["name"] for call in expected], [call["name"] for call in predicted])
    for call in expected:
        candidates = [index for index, other in enumerate(predicted) if other["name"] == call["name"]]
        if not all(isinstance(predicted[index].get("parameters"), dict) for index in candidates):
            return _WORST
        scores = [_parameter_score(call["parameters"], predicted[index]["parameters"]) for index in candidates]
        if (best := max(scores, default=0.0)) > 0:
            score += best
            del predicted[candidates[scores.index(best)]]
    highest = 1 + sum(1 + len(call["parameters"]) for call in expected)
    return (_BEST - _WORST) * score / highest + _WORST


def _has_scalar_name(call: Any) -> bool:
    return isinstance(call, dict) and "name" in call and not isinstance(call["name"], list | dict)


def _parameter_score(expected: dict[str, Any], predicted: dict[str, Any]) -> float:
    equal_values = sum(name in predicted and predicted[name] == value for name, value in expected.items())
    return _overlap(expected.keys(), predicted.keys()) + equal_values


def _overlap(expected: Collection[Any], predicted: Collection[Any]) -> float:
    """|x ∩ y| / |x ∪ y| on multisets, and 1 for two empty ones."""
    wanted = Counter(expected)
    common = (wanted & Counter(item for item in predicted if item in wanted)).total()
    return common / (len(expected) + len(predicted) - common) if expected or predicted else 1.0
