"""Finds a reward's function by its name in a recipe, which may be open-r1's, and gives it its arguments."""

import inspect
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import trl.rewards
from trl.trainer.utils import get_callable_name

import gd2po_trl.rewards
from gd2po_trl.common import user_code
from gd2po_trl.common.messages import RewardError, UserError, suggest
from gd2po_trl.rewards.builtin.from_trl import wrapped_if_trls
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.outputs import takes_any_keyword
from gd2po_trl.rewards.verl import text_parameter

_OURS = tuple(name for name in gd2po_trl.rewards.__all__ if name.islower())
_TRLS = (
    "accuracy_reward",
    "reasoning_accuracy_reward",
    "think_format_reward",
    "get_soft_overlong_punishment",
    "get_repetition_penalty_reward",
    "get_cosine_scaled_reward",
)
# What TRL's own script passes.
_DEFAULT_ARGS = {"get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}}


class Imported:
    """A reward that is given by name. It pickles as that name, since another process could not find a closure."""

    def __init__(self, source: str, args: dict[str, Any], folder: Path) -> None:
        self.__wrapped__ = _build(source, args, folder)
        self._given = (source, args, folder)
        self.origin = Origin(source, args)
        self.__name__ = get_callable_name(self.__wrapped__)

    def __call__(self, **kwargs: Any) -> Any:
        return self.__wrapped__(**kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Imported, self._given


def with_args(found: Any, args: dict[str, Any], source: str) -> Any:
    """The reward that `found` gives with `args`: `found` with them bound, or what it builds from them."""
    parameters = inspect.signature(found).parameters
    takes_any = takes_any_keyword(found)
    check_args(found, args, source, is_strict=source in _OURS + _TRLS or not takes_any)
    if source == "think_length_reward":
        found([], **args)  # refuses a bad target now, not at the first step
    is_reward = (
        takes_any or {"completions", "completion_ids"} & parameters.keys() or text_parameter(partial(found, **args))
    )
    if is_reward and not inspect.isclass(found):
        return partial(found, **args) if args else found
    try:
        inspect.signature(found).bind(**args)
    except TypeError as error:
        raise UserError(
            f"The reward {source!r} takes no `completions`, so it is taken to build a reward from its args: {error}. "
            "If it scores one completion, call the parameter for that text `solution_str`."
        ) from None
    try:
        built = found(**args)
    except Exception as error:
        raise RewardError(f"Building the reward {source!r} raised {type(error).__name__}: {error}") from error
    if not callable(built):
        raise UserError(f"The reward {source!r} takes no `completions`, and returns no function that does.")
    return built


def check_args(func: Any, args: dict[str, Any], source: str, is_strict: bool) -> None:
    """Refuse an argument that `func` does not name, which its **kwargs would swallow."""
    parameters = inspect.signature(func).parameters.values()
    known = [
        p.name
        for p in parameters
        if p.kind is not p.VAR_KEYWORD and p.name not in ("completions", "completion_ids", "model")
    ]
    for key in args:
        if key not in known and is_strict:
            raise UserError(f"The reward {source!r} has no argument {key!r}.{suggest(key, known)} It has {known}.")


def check_sources(sources: Iterable[str]) -> None:
    """Refuse reward names that are neither built in nor a path to a function, all of them in one message."""
    unknown = [
        f"Unknown reward {source!r}." + (advice(source) if source in OTHERS else suggest(source, _OURS + _TRLS))
        for source in sources
        if source not in (*_OURS, *_TRLS, *EQUIVALENTS) and not user_code.is_reference(source)
    ]
    if unknown:
        raise UserError(
            f"{' '.join(unknown)} Give a built-in ({', '.join(_OURS + _TRLS)}), package.module.function, or "
            "file.py:function."
        )


def _build(source: str, args: dict[str, Any], folder: Path) -> Any:
    check_sources([source])
    if source in EQUIVALENTS:
        source, args = as_built_in(source, args)
    return wrapped_if_trls(with_args(_find(source, folder), {**_DEFAULT_ARGS.get(source, {}), **args}, source))


def _find(source: str, folder: Path) -> Any:
    if source in _OURS + _TRLS:
        return getattr(gd2po_trl.rewards if source in _OURS else trl.rewards, source)
    return user_code.find(source, folder, "reward")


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
