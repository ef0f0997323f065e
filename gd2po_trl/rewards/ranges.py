"""Finds the range of a reward's values, which a verdict needs, and says how to give one to a reward that has none."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.goal import Goal, LengthRange, Range, cannot_be_missed
from gd2po_trl.rewards.builtin import built_in_range, completion_length
from gd2po_trl.rewards.environments import EpisodeScores
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Imported, RewardColumn


def range_of(func: Any, longest_completion: float | None, default: Range | None = None) -> Range | None:
    """The declared or known range of an item of `reward_funcs`, or else `default`.

    It is widened to the score that `on_error` gives a failed call, since that score counts in the reward's mean.
    """
    layers = list(unwrapped(func))
    stated = next(filter(None, (getattr(each, "declared_range", None) for each in layers)), None)
    ends = stated or built_in_range(layers[-1]) or default
    if layers[-1] is completion_length and longest_completion:
        shortest, longest = stated or (0.0, math.inf)
        if shortest < longest_completion <= longest and math.isfinite(longest_completion):
            ends = LengthRange(shortest, float(longest_completion))
    score = func.failure_score if isinstance(func, RewardColumn) else None
    if ends is None or score is None or ends[0] <= score <= ends[1]:
        return ends
    return min(ends[0], score), max(ends[1], score)


def unwrapped(func: Any) -> Iterator[Any]:
    """Yield `func` and each function inside our own wrappers, but not inside a user's, which may change the values."""
    yield func
    if isinstance(func, partial):
        yield from unwrapped(func.func)
    inner = getattr(func, "__wrapped__", None) or getattr(func, "trls_reward", None)
    if inner and type(func).__module__.startswith("gd2po_trl."):
        yield from unwrapped(inner)


def check_can_be_missed(goals: Mapping[str, Goal], ranges: Mapping[str, Range | None]) -> None:
    """Refuse a bound that every value of its reward meets. It would steer nothing, and pass any model."""
    for goal in goals.values():
        if not (ends := ranges.get(goal.reward)):
            continue
        for bound in (bound for bound in goal.bounds if cannot_be_missed(bound, ends)):
            stated = f"{goal.reward} {Goal((bound,)).describe()} cannot be missed"
            if isinstance(ends, LengthRange) and bound.direction < 0:
                raise UserError(
                    f"{stated}: every reply is cut off at a length of {ends.longest:g}, so even a model that never "
                    "stops would meet it. Raise max_completion_length above the level, and any max_new_tokens, or "
                    "lower the level."
                )
            raise UserError(
                f"{stated}, since the reward's values are from {ends[0]:g} to {ends[1]:g}. Move the level inside "
                "that range, or take the bound out."
            )


def may_return_bool(func: Any) -> bool:
    """Whether a reward could return `bool`, and so get a range at its first call. A model or a length cannot."""
    return not (is_model(func) or completion_length in unwrapped(func))


def how_to_give_a_range(name: str, func: Any) -> str:
    """The advice for a bounded reward without a range, which ends with the line to add."""
    if ends := range_of(func, None):
        return (
            f"{name} has values outside its range of {ends[0]:g} to {ends[1]:g}, as a subclass's _calculate_rewards "
            "may give it. Declare the range of the values that the subclass returns."
        )
    layers = list(unwrapped(func))
    lack = f"{name} has no range, and without one no number of prompts can decide its bound."
    if completion_length in layers:
        return f"{lack} Set max_completion_length, or with a rollout_func: Reward(completion_length, range=(0, HIGH))"
    source = func if isinstance(func, str) else str(Origin.of(func))
    if is_model(func):
        return (
            f"{lack} Clip its scores to those that matter. In a recipe: {{model: {_as_yaml(source)}, "
            f"clip: [LOW, HIGH]}}, and in Python: Reward(RewardModel({json.dumps(source)}), clip=(LOW, HIGH))"
        )
    lack += " State the lowest and the highest value that it can ever take, such as 0 and 1"
    keys = func.runner.keys if isinstance(func, RewardColumn) else None
    key = keys[func.index] if keys else None
    in_python = f"{{{json.dumps(key)}: (LOW, HIGH)}}" if key else "(LOW, HIGH)"
    if any(isinstance(each, EpisodeScores) for each in layers):
        return f"{lack}, in the environment's class: score_range = {in_python}"
    is_imported = any(isinstance(each, Imported) for each in layers)
    if key:
        line = f"range: {{{_as_yaml(key)}: [LOW, HIGH]}}" if is_imported else f"range={in_python}"
        return f"{lack}. Add this to its entry in reward_funcs, beside its keys: {line}"
    if is_imported:
        return f"{lack}, in its entry of reward_funcs: {{func: {_as_yaml(source)}, range: [LOW, HIGH]}}"
    return f"{lack}, in reward_funcs: Reward({source if source.isidentifier() else 'FUNCTION'}, range={in_python})"


def is_model(func: Any) -> bool:
    """Whether a reward is a model that runs on this machine, or the name of one."""
    return any(isinstance(each, str | torch.nn.Module | RewardModel) for each in unwrapped(func))


def _as_yaml(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+(:\w+)?", text) else json.dumps(text, ensure_ascii=False)
