"""The built-in rewards: `completion_length`, and how ours and TRL's are recognized, with their ranges."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

# By the name of a built-in reward: its extreme values.
_EXTREMES: dict[str, Callable[[Any], Iterable[float]]] = {
    "tool_correctness_reward": lambda _: (-3, 3),
    "tool_format_reward": lambda _: (0, 1),
    "think_length_reward": lambda _: (0, 1),
    "accuracy_reward": lambda _: (0, 1),
    "reasoning_accuracy_reward": lambda _: (0, 1),
    "think_format_reward": lambda _: (0, 1),
    "soft_overlong_punishment_reward": lambda _: (-1, 0),
    "repetition_penalty_reward": lambda reward: (reward.max_penalty, 0),
    "cosine_scaled_reward": lambda reward: [value for name, value in vars(reward).items() if "_value_" in name],
}


SERVED_TOKENS = "served_tokens"  # the keyword with a server's own count for each completion


def completion_length(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
    """Count each completion's tokens, with its end token and tool results. Give it `at_most`, or a negative weight."""
    return [*map(float, kwargs.get(SERVED_TOKENS) or map(len, completion_ids))]


def built_in_name(func: Any) -> str:
    """The name of `func` if it is a reward of ours or TRL's, and otherwise "", also for a user's wrapper of one."""
    while isinstance(func, partial):
        func = func.func
    is_built_in = str(getattr(func, "__module__", "")).startswith(("trl.rewards.", "gd2po_trl.rewards.builtin"))
    return getattr(func, "__name__", "") if is_built_in and not hasattr(func, "__wrapped__") else ""


def built_in_range(func: Any) -> tuple[float, float] | None:
    """The lowest and the highest value of `func`, if it is a built-in reward with a fixed range."""
    extremes = _EXTREMES.get(built_in_name(func))
    values = sorted(set(map(float, extremes(func)))) if extremes else []
    return (values[0], values[-1]) if len(values) > 1 else None
