"""Wraps the rewards of `trl.rewards` that read text, so that they grade ordinary data rightly.

Each of them reads only the content of a completion's first message, and the gold answer only as marked LaTeX.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name

from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.text import (
    Completion,
    RewardFunc,
    Scores,
    completion_text,
    content_text,
    from_the_opened_thought,
)

# LaTeX's delimiters, the marks of a final answer, and Python's power, which is no LaTeX.
_IS_MARKED = re.compile(r"(?<!\\)\$|\\boxed|\\fbox|(?<!\\)\\[(\[]|####|\*\*")
_NO_ANSWER = re.compile(r"#?n/a|nan|null|[-–—?]?", re.IGNORECASE)  # as tables mark an empty cell
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")
_NOT_FOR_LATEX = re.compile(r"[€£¥₹][\d.,]+|-?\d{1,3}( \d{3})+(\.\d+)?")  # numbers that math-verify reads only in text
# A number with a unit that LaTeX would read as a product of variables.
_QUANTITY = re.compile(
    r"(?:[A-Z]{3} )?(-?[\d.,]+)(?: ?°[CF]?| [A-Z]{2,}| (?:[kcm]?m|ft|in|mi|k?g)(?:/[a-z]+)?(?:\^[23]|[²³])?)?"
)
_CALCULATION = re.compile(r"[-+*/()\d. ]+= *(-?[\d./]+)")
# Mathematics as it is typed without LaTeX.
_TO_LATEX = {
    r"(?<![\\A-Za-z])pi\b": r"\\pi",
    r"(?:(?<![\\A-Za-z])sqrt|√)\(([^()]*)\)": r"\\sqrt{\1}",
    r"√(\d+|[a-z])": r"\\sqrt{\1}",
    r"^(-?\d+) (\d+)/(\d+)$": r"\1\\frac{\2}{\3}",
}
_FRACTION = re.compile("[¼-¾⅐-⅞]")
_EXPONENT = re.compile("⁻?[⁰¹²³⁴-⁹]+")
# A word of prose, outside of braces. Two small letters are rather a product, or a unit.
_WORD = re.compile(r"((?<!\S)(?:[A-Z][a-z]+|[a-z]{3,}|is)[.,:]?(?!\S)(?![^{]*\})|[^\W\x00-\x7f]{2,}(?![^{]*\}))")


class _Wrapper:
    def __init__(self, func: RewardFunc) -> None:
        self.trls_reward = func
        self.origin = Origin.of(func)
        self.__name__ = get_callable_name(func)

    def _score(self, texts: list[str], **keywords: Any) -> Scores:
        return self.trls_reward(completions=[[{"role": "assistant", "content": text}] for text in texts], **keywords)


class _ThinkFormat(_Wrapper):
    def __call__(
        self, completions: Sequence[Completion], written_texts: list[str] | None = None, **kwargs: Any
    ) -> Scores:
        return self._score(from_the_opened_thought(written_texts or [*map(completion_text, completions)], kwargs))


class AccuracyWrapper(_Wrapper):
    """Wraps a reward that compares an answer with the gold one, by math-verify."""

    def __call__(
        self,
        completions: Sequence[Completion],
        solution: Sequence[Any],
        written_texts: list[str] | None = None,
        **kwargs: Any,
    ) -> Scores:
        golds = [*map(readable_gold, solution)]
        texts = self._texts(completions, written_texts, kwargs.get("reply_opening") or [""] * len(golds))
        scores = self._score(texts, solution=[gold or "" for gold in golds], **kwargs)
        return [score if gold else None for score, gold in zip(scores, golds, strict=True)]

    def _texts(self, completions: Sequence[Completion], written: list[str] | None, openings: list[str]) -> list[str]:
        """Each reply's last turn, which follows any tool calls. A reply that TRL has parsed has its opening already."""
        answers = [*map(_last_content, completions)]
        return answers if written else _joined(openings, answers)


class _ReasoningAccuracy(AccuracyWrapper):
    def _texts(self, completions: Sequence[Completion], written: list[str] | None, openings: list[str]) -> list[str]:
        """Each whole reply, since TRL looks for the end of the thought in it."""
        return _joined(openings, written or [*map(completion_text, completions)])


_WRAPPERS: dict[str, type[_ThinkFormat | AccuracyWrapper]] = {
    "accuracy_reward": AccuracyWrapper,
    "cosine_scaled_reward": AccuracyWrapper,
    "reasoning_accuracy_reward": _ReasoningAccuracy,
    "think_format_reward": _ThinkFormat,
}


def wrapped_if_trls(func: RewardFunc) -> RewardFunc:
    """The wrapper of `func` if that is one of TRL's rewards that read text, and otherwise `func` itself."""
    inner = func.func if isinstance(func, partial) else func
    is_trls = str(getattr(inner, "__module__", "")).startswith("trl.rewards.") and not hasattr(inner, "__wrapped__")
    wrapper = _WRAPPERS.get(get_callable_name(inner)) if is_trls else None
    return wrapper(func) if wrapper else func


def _last_content(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    turns = [turn for turn in completion if turn.get("role", "assistant") == "assistant"]
    return content_text(turns[-1].get("content")) if turns else ""


def _joined(openings: list[str], texts: list[str]) -> list[str]:
    return [opening + text for opening, text in zip(openings, texts, strict=True)]


def readable_gold(gold: object) -> str | None:
    """`gold` as text with its mathematics marked, or None where the row has no single answer."""
    if isinstance(gold, list) and len(gold) == 1:
        (gold,) = gold
    if not isinstance(gold, str | int | float | Decimal) or (isinstance(gold, float) and not math.isfinite(gold)):
        return None
    text = str(gold).strip()
    if _NO_ANSWER.fullmatch(text):
        return None
    if _SCIENTIFIC.fullmatch(text):  # LaTeX takes the e for Euler's number
        text = format(Decimal(text), "f")
    if _IS_MARKED.search(text) or _NOT_FOR_LATEX.fullmatch(text):
        return text
    if number := _QUANTITY.fullmatch(text) or _CALCULATION.fullmatch(text):
        return _marked(number[1])
    text = _EXPONENT.sub(_as_exponent, _FRACTION.sub(_as_fraction, text))
    for typed, latex in _TO_LATEX.items():
        text = re.sub(typed, latex, text)
    pieces = _WORD.split(text)
    if len(pieces) == 1:
        return _marked(text)
    return "".join(f" {_marked(piece)} " if "\\" in piece or "^" in piece else piece for piece in pieces)


def _as_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _as_exponent(match: re.Match[str]) -> str:
    digits = unicodedata.normalize("NFKC", match[0]).replace("\N{MINUS SIGN}", "-")
    return f"^{{{digits}}}"


def _marked(mathematics: str) -> str:
    without_full_stop = re.sub(r"(?<!\\right)\.$", "", mathematics.strip())
    return f"$${without_full_stop}$$"
