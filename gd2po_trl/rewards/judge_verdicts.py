"""Reads a judge's response. Only a verdict that the judge has finished, and written itself, counts."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.judge_prompts import SCORES, TOP_SCORE, as_json
from gd2po_trl.rewards.judge_refusals import Refusal
from gd2po_trl.rewards.runner import GivenUp
from gd2po_trl.rewards.text import content_text

# Values of `finish_reason`. Any other one counts as a refusal where it comes without a verdict.
_NORMAL = ("stop", "eos", "end", "complete", "tool_call", "function_call", "none")
_REFUSED = ("content_filter", "refusal", "safety", "prohibited_content", "sensitive", "guardrail", "blocklist")
_OUT_OF_TOKENS = ("length", "max_tokens", "model_length")
_BROKEN_OFF = ("abort", "error", "repetition", "network_error", "insufficient_system_resource")
_END_OF_THOUGHT = re.compile(r"</(?:think|thought)>")
_FENCE = re.compile(r"\A```(?:json)?|```\Z", re.IGNORECASE)
_SPACE_IN_JSON = re.compile(r"\s|\\[nrt]")
_BACKSLASH = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')  # one of JSON's escapes, or else a stray one
_SMALLEST_CONTEXT = 1000  # tokens. A count below it is a server's own way of counting
# What tokenizers split a text into before they look tokens up: Chinese, Japanese or Korean, words, digits and signs.
_PIECE = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,2}|[^\w\s]?[^\W\d_\u3040-\ud7af]+|\d{1,3}|(?:[^\w\s]|_)+")
_TOKENS_A_PIECE = 0.85  # at the least, since a few tokens span two


class Verdict(NamedTuple):
    """A judge's answer for one completion: its reasoning, and a score for each criterion."""

    reasoning: str
    scores: dict[str, int]


def read_verdict(response: Any, criteria: Sequence[str], messages: Sequence[Mapping[str, str]]) -> Verdict:
    """Parse the response to `messages`. Raises `Refusal`, or an error that says why there is no verdict."""
    text, ending = _finished_text(response)
    _check_all_was_read(response, messages)
    try:
        answer, written = _final_object(text)
    except UserError:
        if ending and not ending.startswith(_NORMAL):
            raise Refusal(ending) from None
        raise
    if _SPACE_IN_JSON.sub("", as_json(written)[1:-1]) in _SPACE_IN_JSON.sub("", messages[-1]["content"]):
        raise UserError(f"the judge's answer only quotes what it was to grade: {excerpt(written)}.")
    for name in criteria:
        if isinstance(score := answer.get(name), bool) or score not in (*SCORES, *range(TOP_SCORE + 1)):
            raise UserError(f"the judge gave {name!r} {excerpt(score)}, not a whole number from 0 to {TOP_SCORE}.")
    return Verdict(str(answer.get("reasoning", "")), {name: int(answer[name]) for name in criteria})


def _finished_text(response: Any) -> tuple[str, str]:
    """The answer's text, and its `finish_reason`."""
    try:
        choice = response.choices[0]
        message, ending = choice.message, str(choice.finish_reason).lower()
    except (AttributeError, LookupError, TypeError):
        raise UserError(f"the judge's answer has no text: {excerpt(response, 300)}.") from None
    if (refusal := getattr(message, "refusal", None)) or ending.startswith(_REFUSED):
        raise Refusal(str(refusal or ending))
    text = content_text(getattr(message, "content", None)).strip()
    if ending in _OUT_OF_TOKENS:
        raise UserError(
            f"the judge ran out of tokens before it had finished: {excerpt(text)}. Its thinking counts too: raise "
            "max_completion_tokens in `request`, or the server's context."
        )
    if ending in _BROKEN_OFF:
        raise UserError(f"the server broke off the judge's answer, with finish_reason {ending!r}: {excerpt(text)}.")
    if not text and (not ending or ending.startswith(_NORMAL)):
        has_thought = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
        raise UserError(f"the judge's answer has no text{', only a thought' if has_thought else ''}.")
    return text, ending


def _check_all_was_read(response: Any, messages: Sequence[Mapping[str, str]]) -> None:
    """Notice a server that silently cuts a request to its context, by the fewest tokens that it can have."""
    tokens = getattr(response.usage, "prompt_tokens", None)
    fewest = int(_TOKENS_A_PIECE * sum(len(_PIECE.findall(message["content"])) for message in messages))
    if isinstance(tokens, int) and _SMALLEST_CONTEXT <= tokens < fewest:
        raise GivenUp(
            f"the server read only {tokens} tokens of a request with {fewest} or more, so the judge has not seen all "
            "of it. Give the server a longer context."
        )


def _final_object(text: str) -> tuple[dict[str, Any], str]:
    """The JSON object that is all of `text` after any thought, and its own text.

    An object inside other text may be a quotation of the graded reply. A thought need not have an opening tag, which
    the judge's chat template may have written. Line breaks and LaTeX's backslashes may stand unescaped in a string, as
    a judge without a schema writes them, or the replies that it reasons about in that way would get no score.
    """
    for start in (0, *(match.end() for match in _END_OF_THOUGHT.finditer(text))):
        written = _FENCE.sub("", text[start:].strip()).strip()
        escaped = _BACKSLASH.sub(lambda match: match[1] or "\\\\", written)
        with suppress(json.JSONDecodeError, RecursionError):
            if isinstance(answer := json.loads(escaped, strict=False, object_pairs_hook=_without_repeats), dict):
                return answer, written
    if text.startswith(("<think>", "<thought>")) and not _END_OF_THOUGHT.search(text):
        raise UserError(f"the judge's answer ends inside its thought: {excerpt(text)}.")
    raise UserError(f"the judge's answer is no JSON object: {excerpt(text)}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A quotation whose quotes the judge has not escaped can add a second score under the same name."""
    answer = dict(pairs)
    if any(answer[name] != value for name, value in pairs):
        raise UserError(f"the judge's answer has two values under one name: {excerpt(pairs)}.")
    return answer
