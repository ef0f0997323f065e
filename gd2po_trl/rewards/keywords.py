"""The keywords that a reward gets besides TRL's: columns in its own spelling, and the text around its replies."""

import inspect
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from gd2po_trl.column_names import other_spellings
from gd2po_trl.prefills import prefill_of
from gd2po_trl.rewards import tool_calling
from gd2po_trl.rewards.calls import takes_any_keyword
from gd2po_trl.rewards.replies import ReplyDecoder
from gd2po_trl.rewards.runner import Runner
from gd2po_trl.rewards.types import FROM_TRAINER, RewardFunc

_WRITTEN_TEXTS = "written_texts"  # only for our own wrappers, which name this parameter


def keywords_for(runner: Runner, given: dict[str, Any], opening: str, decoder: ReplyDecoder) -> dict[str, Any]:
    """`given`, TRL's keywords for a batch, and those that the runner's function needs too.

    `opening` is what the chat template writes of a new reply.
    """
    added = {name: given[column] for name, column in respelled_columns(runner, given).items()}
    prompts = given["prompts"]
    if not isinstance(prompts[0], str):
        openings = [opening if (prefill := prefill_of(prompt)) is None else prefill for prompt in prompts]
        if any(openings) and takes_any_keyword(runner.func):
            added["reply_opening"] = openings
        if decoder.is_needed and _WRITTEN_TEXTS in _parameters(runner.func):
            added[_WRITTEN_TEXTS] = [*map(decoder.decode, given["completion_ids"])]
        # Parsing changes the layout and the values that these rewards grade. With tools, the calls have the chat
        # template's own format, which they can read only from the parsed messages.
        if decoder.is_needed and not decoder.has_tools and _is_tool_calling_reward(runner.func):
            texts = map(decoder.decode, given["completion_ids"])
            given = given | {"completions": [[{"role": "assistant", "content": text}] for text in texts]}
    return added | given if added else given


def respelled_columns(runner: Runner, columns: Collection[str]) -> dict[str, str]:
    """The names that a reward reads and `columns` spells differently, each with that spelling."""
    # A parameter with a default of its own is an option, which a column of a like name must not replace.
    parameters = [
        name
        for name, each in _parameters(runner.func).items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.default is each.empty or each.default is None)
    ]
    names = [*runner.options.when, *parameters, *getattr(runner.func, "reads", ())]
    not_columns = (*FROM_TRAINER, _WRITTEN_TEXTS, "prompt", "completion")
    return other_spellings([name for name in names if name not in not_columns], columns)


def _is_tool_calling_reward(func: RewardFunc) -> bool:
    func = inspect.unwrap(func)
    return getattr(func.func if isinstance(func, partial) else func, "__module__", None) == tool_calling.__name__


def _parameters(func: RewardFunc) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(func).parameters
    except ValueError:  # written in C
        return {}
