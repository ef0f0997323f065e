"""The rewards that open-r1's recipes name, taken from the user's own installation of `open_r1`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gd2po_trl import user_code
from gd2po_trl.messages import RewardError, UserError, suggest
from gd2po_trl.rewards.types import RewardFunc

# Each name, with TRL's built-in for the same purpose if there is one.
NAMES = {
    "accuracy": "accuracy_reward",
    "format": "think_format_reward",
    "cosine": "get_cosine_scaled_reward",
    "repetition_penalty": "get_repetition_penalty_reward",
    "soft_overlong_punishment": "get_soft_overlong_punishment",
    **dict.fromkeys(["reasoning_steps", "tag_count", "length", "code", "binary_code", "code_format"]),
    **dict.fromkeys(["ioi_code", "cf_code"]),
}


def is_available(name: str) -> bool:
    return name in NAMES and find_spec("open_r1") is not None


def advice(name: str) -> str:
    """What to do about one of `NAMES` where `open_r1` is missing."""
    built_in = f" TRL's built-in for it is {NAMES[name]!r}." if NAMES[name] else ""
    return f" It is open-r1's, and open_r1 is not installed.{built_in}"


def build(name: str, args: dict[str, Any]) -> RewardFunc:
    """Have open-r1 build its reward `name`. `args` are keys of its script, such as `cosine_max_len`."""
    settings_class = user_code.find("open_r1.configs.GRPOScriptArguments", Path(), "reward")
    get_reward_funcs = user_code.find("open_r1.rewards.get_reward_funcs", Path(), "reward")
    settings = settings_class(dataset_name="unused", reward_funcs=[name])  # it insists on a data set
    for key, value in args.items():
        if not hasattr(settings, key):
            raise UserError(f"open-r1's reward {name!r} has no argument {key!r}.{suggest(key, vars(settings))}")
        setattr(settings, key, value)
    try:
        return get_reward_funcs(settings)[0]
    except Exception as error:
        raise RewardError(f"Building open-r1's reward {name!r} raised {type(error).__name__}: {error}") from error
