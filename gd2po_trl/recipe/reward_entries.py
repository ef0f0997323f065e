"""Turns the `reward_funcs` of a recipe into callables."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import trl.rewards
from trl.trainer.utils import get_callable_name, is_async_callable

import gd2po_trl.rewards
from gd2po_trl.messages import RewardError, UserError, suggest
from gd2po_trl.rewards.adapters import (
    Adapter,
    OnceABatch,
    Origin,
    ScoreByKey,
    VerlReward,
    is_verl_function,
    named,
    takes_any_keyword,
)
from gd2po_trl.rewards.types import RewardFunc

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


@dataclass
class RewardEntry:
    name: str | None = None
    func: str | None = None
    model: str | None = None
    args: dict[str, Any] | None = None
    keys: list[str] | None = None


def load_rewards(
    entries: Sequence[str | RewardEntry] | None, first: RewardEntry | None, folder: Path
) -> list[RewardFunc]:
    """One callable for each entry, or for each of its `keys`."""
    given = [RewardEntry(func=entry) if isinstance(entry, str) else entry for entry in entries or []]
    return [reward for entry in filter(None, [first, *given]) for reward in _load(entry, folder)]


def _load(entry: RewardEntry, folder: Path) -> list[RewardFunc]:
    if (entry.func is None) == (entry.model is None):
        raise UserError(f"The reward {entry.name or entry.func or ''!r} needs either `func` or `model`, and not both.")
    if entry.keys is not None and (entry.model or not entry.keys):
        raise UserError(f"The reward {entry.name or entry.func or entry.model!r}: `keys` lists scores of a `func`.")
    source = entry.func or entry.model or ""
    func: RewardFunc
    is_async = False
    if entry.model:
        from gd2po_trl.rewards.model import RewardModel

        _check_args(RewardModel, entry.args or {}, source, is_strict=True)
        func = RewardModel(entry.model, **{"name": entry.name, **(entry.args or {})})
        default_name = func.__name__
    else:
        func = _Imported(source, entry.args or {}, folder.resolve())
        default_name, is_async = get_callable_name(func.__wrapped__), is_async_callable(func.__wrapped__)
        if is_verl_function(func):
            func = VerlReward(func, takes_all_scores=entry.keys is not None, is_async=is_async)
    origin = Origin(source, entry.args or {})
    if entry.keys is None:
        return [named(func, entry.name or default_name, origin, is_async)]
    shared = OnceABatch(func)
    return [
        named(ScoreByKey(shared, key), f"{entry.name}_{key}" if entry.name else key, origin, is_async)
        for key in entry.keys
    ]


class _Imported(Adapter):
    """Pickles as its place and arguments, since another process can find neither a closure nor a file's module."""

    def __init__(self, source: str, args: dict[str, Any], folder: Path) -> None:
        super().__init__(_with_args(_find(source, folder), {**_DEFAULT_ARGS.get(source, {}), **args}, source))
        self._given = (source, args, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Imported, self._given


def _with_args(found: Any, args: dict[str, Any], source: str) -> Any:
    parameters = inspect.signature(found).parameters
    takes_any = takes_any_keyword(found)
    is_reward = takes_any or {"completions", "completion_ids", "solution_str"} & parameters.keys()
    _check_args(found, args, source, is_strict=source in _OURS + _TRLS or not takes_any)
    if source == "think_length_reward":
        found([], **args)  # refuses a bad target now, not at the first step
    if is_reward and not inspect.isclass(found):
        return partial(found, **args) if args else found
    try:
        inspect.signature(found).bind(**args)
    except TypeError as error:
        raise UserError(
            f"The reward {source!r} takes no `completions`, so it is taken to build a reward from its args: {error}."
        ) from None
    try:
        built = found(**args)
    except Exception as error:
        raise RewardError(f"Building the reward {source!r} raised {type(error).__name__}: {error}") from error
    if not callable(built):
        raise UserError(f"The reward {source!r} takes no `completions`, and returns no function that does.")
    return built


def _check_args(func: Any, args: dict[str, Any], source: str, is_strict: bool) -> None:
    """Every reward takes **kwargs, which would swallow a misspelt argument."""
    parameters = inspect.signature(func).parameters.values()
    known = [
        p.name
        for p in parameters
        if p.kind is not p.VAR_KEYWORD and p.name not in ("completions", "completion_ids", "model")
    ]
    for key in args:
        if key not in known and is_strict:
            raise UserError(f"The reward {source!r} has no argument {key!r}.{suggest(key, known)} It has {known}.")


def _find(source: str, folder: Path) -> Any:
    if source in _OURS + _TRLS:
        return getattr(gd2po_trl.rewards if source in _OURS else trl.rewards, source)
    location, _, name = source.rpartition(":" if ":" in source else ".")
    if not location or source.endswith(".py"):
        raise UserError(
            f"Unknown reward {source!r}.{suggest(source, _OURS + _TRLS)} Give a built-in ({', '.join(_OURS + _TRLS)}), "
            "package.module.function, or file.py:function."
        )
    try:
        module = _import_file(_locate(location, folder)) if location.endswith(".py") else _import(location, folder)
    except UserError:
        raise
    except Exception as error:
        raise RewardError(f"Importing {location} raised {type(error).__name__}: {error}") from error
    found = getattr(module, name, None)
    if not callable(found):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"{location} has no function {name!r}.{suggest(name, functions)}")
    return found


def _locate(file: str, folder: Path) -> Path:
    for path in (Path(file).expanduser(), folder / file):
        if path.is_file():
            return path.resolve()
    raise UserError(f"There is no reward file {file}, in the working directory or beside the recipe.")


@cache
def _import_file(path: Path) -> Any:
    # Its folder goes last, for its own imports: a file named like a library must still get the library.
    sys.path[:] = [*(place for place in sys.path if Path(place).resolve() != path.parent), str(path.parent)]
    name = path.stem
    while name in sys.modules or _is_found_elsewhere(name, path):
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_found_elsewhere(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and Path(spec.origin or "").resolve() != path


def _import(name: str, folder: Path) -> Any:
    if name.startswith("."):
        raise UserError(f"The reward module {name!r} must be an absolute import path, or a file given as file.py:name.")
    sys.path[:0] = [place for place in (str(Path.cwd()), str(folder.resolve())) if place not in sys.path]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks one of its own imports
        raise UserError(f"There is no module {name!r} to take a reward from.") from None
