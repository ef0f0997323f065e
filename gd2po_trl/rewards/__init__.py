"""Rewards with TRL's signature: the paper's three for tool calling, the length, and reward models."""

from typing import TYPE_CHECKING

from gd2po_trl.lazy import on_first_use
from gd2po_trl.rewards.length import completion_length
from gd2po_trl.rewards.tool_calling import think_length_reward, tool_correctness_reward, tool_format_reward

if TYPE_CHECKING:
    from gd2po_trl.rewards.model import RewardModel

__all__ = ["RewardModel", "completion_length", "think_length_reward", "tool_correctness_reward", "tool_format_reward"]
__getattr__ = on_first_use(__name__, RewardModel="model")  # the other rewards need no torch
