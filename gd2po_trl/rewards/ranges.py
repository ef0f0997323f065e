"""The range of a reward's values: declared by the user, or known for a built-in one. A verdict's limits rest on it."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from gd2po_trl.goals.evidence import Range
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.length import completion_length
from gd2po_trl.rewards.tool_calling import think_length_reward, tool_correctness_reward, tool_format_reward

DeclaredRange = Sequence[float] | Mapping[str, Sequence[float]]

_ZERO_TO_ONE = (0.0, 1.0)
_OURS = (
    (tool_correctness_reward, (-3.0, 3.0)),
    (tool_format_reward, _ZERO_TO_ONE),
    (think_length_reward, _ZERO_TO_ONE),
)
_TRLS = {  # by the name of the function or class: its extreme values
    "accuracy_reward": lambda _: _ZERO_TO_ONE,
    "reasoning_accuracy_reward": lambda _: _ZERO_TO_ONE,
    "think_format_reward": lambda _: _ZERO_TO_ONE,
    "_SoftOverlongPunishment": lambda _: (-1, 0),
    "_RepetitionPenalty": lambda reward: (reward.max_penalty, 0),
    "_CosineScaledReward": lambda reward: [value for name, value in vars(reward).items() if "_value_" in name],
}


def parse_ranges(declared: object, keys: Sequence[str] | None) -> list[Range | None]:
    """Read a reward's `range`: one for each of its `keys`, or a single one."""
    if not isinstance(declared, Mapping):
        return [None if declared is None else _parse(declared)] * len(keys or [""])
    for key in declared.keys() - set(keys or ()):
        raise UserError(f"range names {excerpt(key)}, which is none of its `keys`.{suggest(key, keys or ())}")
    return [_parse(declared[key]) if key in declared else None for key in keys or [""]]


def _parse(ends: object) -> Range:
    numbers = (
        [end for end in ends if isinstance(end, Real)] if isinstance(ends, list | tuple) and len(ends) == 2 else []
    )
    if len(numbers) < 2 or not -1e38 < numbers[0] < numbers[1] < 1e38:  # type: ignore[operator]
        raise UserError(f"range must be two finite numbers, the lower one first, as in [0, 10]; not {excerpt(ends)}.")
    return float(numbers[0]), float(numbers[1])


def range_of(func: Any, longest_completion: float | None) -> Range | None:
    """The declared or known range of an item of `reward_funcs`, looked for through our own wrappers."""
    if known := getattr(func, "declared_range", None) or getattr(func, "known_range", None):
        return known
    if func is completion_length:
        return (0.0, float(longest_completion)) if longest_completion and math.isfinite(longest_completion) else None
    if known := next((ends for ours, ends in _OURS if func is ours), None):
        return known
    if isinstance(func, partial):
        return range_of(func.func, longest_completion)
    if type(func).__module__.startswith("gd2po_trl."):  # a user's decorator may change the values
        inner = getattr(func, "__wrapped__", None) or getattr(func, "trls_reward", None)
        return range_of(inner, longest_completion) if inner else None
    is_trls = str(getattr(func, "__module__", "")).startswith("trl.rewards.") and not hasattr(func, "__wrapped__")
    if is_trls and (extremes := _TRLS.get(type(func).__name__) or _TRLS.get(getattr(func, "__name__", ""))):
        lowest, *_, highest = sorted(map(float, extremes(func)))
        return (lowest, highest) if lowest < highest else None
    return None
