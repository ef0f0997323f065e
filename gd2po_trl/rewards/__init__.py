"""What goes into `reward_funcs`: entries with options, judges, reward models, and the built-in functions."""

from typing import TYPE_CHECKING

from gd2po_trl.common.lazy import on_first_use
from gd2po_trl.rewards.builtin import completion_length
from gd2po_trl.rewards.builtin.tool_calling import think_length_reward, tool_correctness_reward, tool_format_reward

if TYPE_CHECKING:
    from gd2po_trl.rewards.judges import Judge
    from gd2po_trl.rewards.models import RewardModel
    from gd2po_trl.rewards.reward import Reward

__all__ = [
    "Judge",
    "Reward",
    "RewardModel",
    "completion_length",
    "think_length_reward",
    "tool_correctness_reward",
    "tool_format_reward",
]
# These import torch.
__getattr__ = on_first_use(__name__, Judge=".judges", Reward=".reward", RewardModel=".models")
