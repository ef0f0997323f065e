"""The reward names of open-r1's recipes. Its package needs an older TRL, so they lead to TRL's built-ins."""

from typing import Any, NamedTuple

from gd2po_trl.messages import UserError, suggest


class Equivalent(NamedTuple):
    """TRL's reward that does what one of open-r1's does."""

    built_in: str
    arguments: dict[str, tuple[str, float]]  # by the key of open-r1's script: TRL's parameter, and open-r1's default


_COSINE = {"max_len": 1000, "min_value_wrong": 0.0, "max_value_wrong": -0.5}
_COSINE |= {"min_value_correct": 0.5, "max_value_correct": 1.0}
EQUIVALENTS = {
    "accuracy": Equivalent("accuracy_reward", {}),
    "cosine": Equivalent("get_cosine_scaled_reward", {f"cosine_{key}": (key, value) for key, value in _COSINE.items()}),
    "repetition_penalty": Equivalent(
        "get_repetition_penalty_reward",
        {"repetition_n_grams": ("ngram_size", 3), "repetition_max_penalty": ("max_penalty", -1.0)},
    ),
    "soft_overlong_punishment": Equivalent(
        "get_soft_overlong_punishment",
        {"max_completion_len": ("max_completion_len", 16384), "soft_punish_cache": ("soft_punish_cache", 4096)},
    ),
}
# Those without an equivalent, each with the nearest built-in if there is one.
OTHERS = {
    **dict.fromkeys(["format", "tag_count"], "think_format_reward, which asks for <think> and not for <answer>"),
    "length": "get_cosine_scaled_reward, which also favours the shorter of two right answers",
    **dict.fromkeys(["reasoning_steps", "code", "binary_code", "code_format", "ioi_code", "cf_code"]),
}


def advice(name: str) -> str:
    """What to do about one of `OTHERS`."""
    nearest = f"take {OTHERS[name]}, or " if OTHERS[name] else ""
    return f" It is open-r1's, whose package does not work with this TRL: {nearest}copy its function into a file."


def as_built_in(name: str, args: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The built-in for one of `EQUIVALENTS`, with its arguments. `args` has keys such as `cosine_max_len`."""
    built_in, arguments = EQUIVALENTS[name]
    for key in args.keys() - arguments.keys():
        raise UserError(f"open-r1's reward {name!r} has no argument {key!r}.{suggest(key, arguments)}")
    return built_in, {parameter: args.get(key, default) for key, (parameter, default) in arguments.items()}
