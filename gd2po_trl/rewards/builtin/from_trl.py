"""TRL's rewards: their names in a recipe, open-r1's names for them, and wrappers that make them read ordinary data.

Unwrapped, each reads only the content of a completion's first message, and the gold answer only as marked LaTeX.
"""

import math
import re
import unicodedata
from decimal import Decimal
from operator import add
from typing import Any

import trl.rewards
from trl.trainer.utils import get_callable_name

from gd2po_trl.common.messages import UserError, suggest
from gd2po_trl.rewards.builtin import built_in_name
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.text import (
    Completion,
    RewardFunc,
    ScoreList,
    completion_text,
    content_text,
    from_the_opened_thought,
)

TRL_NAMES = (
    "accuracy_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "get_soft_overlong_punishment",
    "get_repetition_penalty_reward",
    "get_cosine_scaled_reward",
)
# What TRL's own script passes.
_DEFAULT_ARGS = {"get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}}
_COSINE = {"max_len": 1000, "min_value_wrong": 0.0, "max_value_wrong": -0.5}
_COSINE |= {"min_value_correct": 0.5, "max_value_correct": 1.0}
# By open-r1's name: TRL's reward for the same purpose, and by key of open-r1's script, TRL's parameter and the default.
EQUIVALENTS: dict[str, tuple[str, dict[str, tuple[str, float]]]] = {
    "accuracy": ("accuracy_reward", {}),
    "cosine": ("get_cosine_scaled_reward", {f"cosine_{key}": (key, value) for key, value in _COSINE.items()}),
    "repetition_penalty": (
        "get_repetition_penalty_reward",
        {"repetition_n_grams": ("ngram_size", 3), "repetition_max_penalty": ("max_penalty", -1.0)},
    ),
    "soft_overlong_punishment": (
        "get_soft_overlong_punishment",
        {"max_completion_len": ("max_completion_len", 16384), "soft_punish_cache": ("soft_punish_cache", 4096)},
    ),
}
# open-r1's other rewards, each with the nearest built-in if there is one.
_WITHOUT_EQUIVALENT = {
    **dict.fromkeys(["format", "tag_count"], "think_format_reward, which asks for <think> and not for <answer>"),
    "length": "get_cosine_scaled_reward, which also favours the shorter of two right answers",
    **dict.fromkeys(["reasoning_steps", "code", "binary_code", "code_format", "ioi_code", "cf_code"]),
}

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


def trl_reward(name: str, args: dict[str, Any]) -> tuple[RewardFunc, dict[str, Any]]:
    """Look up a reward by TRL's name or open-r1's, and return it with all the arguments that TRL's function takes."""
    if name not in EQUIVALENTS:
        return getattr(trl.rewards, name), _DEFAULT_ARGS.get(name, {}) | args
    built_in, arguments = EQUIVALENTS[name]
    for key in args.keys() - arguments.keys():
        raise UserError(f"open-r1's reward {name!r} has no argument {key!r}.{suggest(key, arguments)}")
    return trl_reward(built_in, {parameter: args.get(key, default) for key, (parameter, default) in arguments.items()})


def open_r1_advice(name: str) -> str:
    """A sentence on what to do about one of open-r1's rewards that has no equivalent. Empty for any other name."""
    if name not in _WITHOUT_EQUIVALENT:
        return ""
    nearest = f"take {_WITHOUT_EQUIVALENT[name]}, or " if _WITHOUT_EQUIVALENT[name] else ""
    return f" It is open-r1's, whose package does not work with this TRL: {nearest}copy its function into a file."


def wrapped_if_trls(func: RewardFunc) -> RewardFunc:
    """Wrap `func` if it is one of TRL's rewards that read text, and otherwise return it as it is."""
    name = "" if isinstance(func, _Wrapper) else built_in_name(func)
    if name in ("accuracy_reward", "reasoning_accuracy_reward", "cosine_scaled_reward"):
        return AccuracyWrapper(func)
    return _FormatWrapper(func) if name == "think_format_reward" else func


class _Wrapper:
    """Gives one of TRL's rewards each text as the single message that it expects."""

    def __init__(self, func: RewardFunc) -> None:
        self.trls_reward = func
        self.origin = Origin.of(func)
        self.__name__ = get_callable_name(func)

    def _score(self, texts: list[str], **keywords: Any) -> ScoreList:
        return self.trls_reward(completions=[[{"role": "assistant", "content": text}] for text in texts], **keywords)


class _FormatWrapper(_Wrapper):
    def __call__(self, completions: list[Completion], written_texts: list[str] | None = None, **kwargs: Any) -> Any:
        return self._score(from_the_opened_thought(written_texts or completions, kwargs))


class AccuracyWrapper(_Wrapper):
    """Wraps a reward that compares an answer with the gold one, by math-verify."""

    def __call__(
        self, completions: list[Completion], solution: list[Any], written_texts: list[str] | None = None, **kwargs: Any
    ) -> ScoreList:
        openings = kwargs.get("reply_opening") or [""] * len(solution)
        if self.__name__ == "reasoning_accuracy_reward":  # it looks for the end of the thought in the whole reply
            texts = [*map(add, openings, written_texts or map(completion_text, completions))]
        else:  # the last turn follows any tool calls. A reply that TRL has parsed has its opening already
            turns = map(_last_content, completions)
            texts = list(turns if written_texts else map(add, openings, turns))
        golds = [*map(readable_gold, solution)]
        scores = self._score(texts, solution=[gold or "" for gold in golds], **kwargs)
        return [score if gold else None for score, gold in zip(scores, golds, strict=True)]


def _last_content(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    turns = [turn for turn in completion if turn.get("role", "assistant") == "assistant"]
    return content_text(turns[-1].get("content")) if turns else ""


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
