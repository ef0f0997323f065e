"""The range of a reward's values: declared by the user, or known for a built-in one. A verdict's limits rest on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.goals.goal import ZERO_TO_ONE, LengthRange, Range
from gd2po_trl.rewards.builtin.length import completion_length
from gd2po_trl.rewards.builtin.tool_calling import think_length_reward, tool_correctness_reward, tool_format_reward

DeclaredRange = Sequence[float] | Mapping[str, Sequence[float]]

_STATED = ("declared_range", "known_range")  # attributes
_OURS = (
    (tool_correctness_reward, (-3.0, 3.0)),
    (tool_format_reward, ZERO_TO_ONE),
    (think_length_reward, ZERO_TO_ONE),
)
_TRLS = {  # by the name of the function or class: its extreme values
    "accuracy_reward": lambda _: ZERO_TO_ONE,
    "reasoning_accuracy_reward": lambda _: ZERO_TO_ONE,
    "think_format_reward": lambda _: ZERO_TO_ONE,
    "_SoftOverlongPunishment": lambda _: (-1, 0),
    "_RepetitionPenalty": lambda reward: (reward.max_penalty, 0),
    "_CosineScaledReward": lambda reward: [value for name, value in vars(reward).items() if "_value_" in name],
}


def parse_ranges(declared: object, keys: Sequence[str] | None, option: str = "range") -> list[Range | None]:
    """Read a reward's `range` or `clip`: one for each of its `keys`, or a single one."""
    if not isinstance(declared, Mapping):
        return [None if declared is None else _parse(declared, option)] * len(keys or [""])
    for key in declared.keys() - set(keys or ()):
        raise UserError(f"{option} names {excerpt(key)}, which is none of its `keys`.{suggest(key, keys or ())}")
    return [_parse(declared[key], option) if key in declared else None for key in keys or [""]]


def _parse(ends: object, option: str) -> Range:
    numbers = (
        [end for end in ends if isinstance(end, Real)] if isinstance(ends, list | tuple) and len(ends) == 2 else []
    )
    if len(numbers) < 2 or not -1e38 < numbers[0] < numbers[1] < 1e38:  # type: ignore[operator]
        raise UserError(
            f"{option} must be two finite numbers, the lower one first, as in [0, 10]; not {excerpt(ends)}."
        )
    return float(numbers[0]), float(numbers[1])


def range_of(func: Any, longest_completion: float | None) -> Range | None:
    """The declared or known range of an item of `reward_funcs`, or None where it has neither."""
    return with_score_on_error(func, _range_of_answers(func, longest_completion))


def with_score_on_error(func: Any, ends: Range | None) -> Range | None:
    """Widen `ends` to the score that `on_error` gives a failed call, since that score counts in the reward's mean."""
    score = func.runner.failure_scores[func.index] if hasattr(func, "runner") else None
    if ends is None or score is None or ends[0] <= score <= ends[1]:
        return ends
    return min(ends[0], score), max(ends[1], score)


def _range_of_answers(func: Any, longest_completion: float | None) -> Range | None:
    layers = list(unwrapped(func))
    stated = next(filter(None, (getattr(each, name, None) for each in layers for name in _STATED)), None)
    func = layers[-1]
    if func is completion_length and longest_completion:
        shortest, longest = stated or (0.0, math.inf)
        if shortest < longest_completion <= longest and math.isfinite(longest_completion):
            return LengthRange(shortest, float(longest_completion))
    if known := stated or next((ends for ours, ends in _OURS if func is ours), None):
        return known
    is_trls = str(getattr(func, "__module__", "")).startswith("trl.rewards.") and not hasattr(func, "__wrapped__")
    if is_trls and (extremes := _TRLS.get(type(func).__name__) or _TRLS.get(getattr(func, "__name__", ""))):
        lowest, *_, highest = sorted(map(float, extremes(func)))
        return (lowest, highest) if lowest < highest else None
    return None


def unwrapped(func: Any) -> Iterator[Any]:
    """`func` and what lies inside it, through our own wrappers. A user's decorator may change the values."""
    yield func
    if isinstance(func, partial):
        yield from unwrapped(func.func)
    inner = getattr(func, "__wrapped__", None) or getattr(func, "trls_reward", None)
    if inner and type(func).__module__.startswith("gd2po_trl."):
        yield from unwrapped(inner)
