"""Wraps the rewards of `trl.rewards` that read text, so that they grade ordinary data rightly.

Each of them reads only the content of a completion's first message, and the gold answer only as marked LaTeX.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name

from gd2po_trl.rewards.gold_answers import readable_gold
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.replies import from_the_opened_thought
from gd2po_trl.rewards.text import completion_text, content_text
from gd2po_trl.rewards.types import Completion, RewardFunc, Scores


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
