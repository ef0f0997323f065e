"""Rewards with TRL's signature: the paper's three for tool calling, and reward models."""

from typing import TYPE_CHECKING, Any

from gd2po_trl.rewards.tool_calling import think_length_reward, tool_correctness_reward, tool_format_reward

if TYPE_CHECKING:
    from gd2po_trl.rewards.model import RewardModel

__all__ = ["RewardModel", "think_length_reward", "tool_correctness_reward", "tool_format_reward"]


def __getattr__(name: str) -> Any:
    if name != "RewardModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gd2po_trl.rewards.model import RewardModel  # on first use: the other rewards need no torch

    return RewardModel
