"""Checks a recipe's values and flags, sorts them into what each part of a run takes, and builds its rewards."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import ModelConfig

from gd2po_trl.common.credentials import marked_texts
from gd2po_trl.common.messages import UserError, first_line, safe_cause
from gd2po_trl.common.optional_packages import install_advice
from gd2po_trl.config import AsyncGD2POConfig, GD2POConfig, option, own_fields
from gd2po_trl.data.splits import DataSettings
from gd2po_trl.recipe.files import NOT_REDACTED
from gd2po_trl.recipe.older_keys import REWARD_KEYS, with_reward_args
from gd2po_trl.recipe.values import GOALS, apply_flags, describe_unknown, typed
from gd2po_trl.rewards.judges import Judge
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.reward import Imported, Reward, check_args, check_sources
from gd2po_trl.rewards.runner import CallOptions
from gd2po_trl.rewards.text import RewardFunc


@dataclass
class RewardEntry:
    """One mapping in a recipe's `reward_funcs`."""

    name: str | None = None
    func: str | None = None
    model: str | None = None
    args: dict[str, Any] | None = None
    keys: list[str] | None = None
    judge: str | None = None
    when: dict[str, Any] | None = None
    concurrency: int | None = None
    timeout: float | None = None
    retries: int | None = None
    on_error: Any = None  # `Reward` checks it: a declared type would turn `true` into a score
    range: Any = None
    clip: Any = None


@dataclass
class RewardSettings:
    """The reward keys of a recipe."""

    reward_funcs: list[str | RewardEntry] | None = option(  # noqa: RUF009
        None, "Rewards: built-in names, import paths, file.py:function, or mappings."
    )
    reward_model_name_or_path: str | None = option(None, "One reward model, placed before reward_funcs, as in TRL.")


@dataclass
class AgentSettings:
    """The recipe keys that choose the trainer, the chat template, and the model's tools or environments."""

    trainer: str = option("sync", "'sync', or 'async', which trains while a vLLM server generates.")
    chat_template: str | None = option(None, "A Jinja template, in place of the tokenizer's.")
    tools: list[str] | None = option(None, "Functions that the model may call, as file.py:name.")  # noqa: RUF009
    environment_factory: str | dict[str, str] | None = option(  # noqa: RUF009
        None, "file.py:Class, or several by the names in the data's `environment` column."
    )


def _fields_of(*parts: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for part in parts for field in dataclasses.fields(part) if field.init}


_CONFIGS = {"sync": GD2POConfig, "async": AsyncGD2POConfig}
_PARTS = (ModelConfig, DataSettings, RewardSettings, AgentSettings)
_FIELDS = _fields_of(AsyncGD2POConfig, GD2POConfig, *_PARTS)
_SAMPLING = ("num_generations", "max_completion_length")  # their defaults differ between the two configs
_IMPLIED_BY_ASYNC = {"use_vllm": True, "vllm_mode": "server"}


@dataclass
class Recipe:
    """The checked settings of a run, sorted by the part that takes them."""

    args: GD2POConfig | AsyncGD2POConfig
    model: ModelConfig
    data: DataSettings
    rewards: RewardSettings
    agent: AgentSettings
    values: dict[str, Any]  # as given, with GD²PO's own defaults written out
    folder: Path  # where its reward files are looked for, after the working directory

    @property
    def model_init_kwargs(self) -> dict[str, Any]:
        """The options for loading the model: the recipe's model keys, overridden by its `model_init_kwargs`."""
        model = self.model
        given = {"revision": model.model_revision, "attn_implementation": model.attn_implementation}
        return {
            "dtype": model.dtype,
            **{name: value for name, value in given.items() if value is not None},
            **(self.args.model_init_kwargs or {}),
        }


def build_recipe(
    from_file: dict[str, Any], flags: dict[str, list[str]], path: Path | None, trains: bool = True
) -> Recipe:
    """Build a checked `Recipe` from a file's settings, overridden by the command line's `flags`.

    With `trains=False`, an async recipe also gets a `GD2POConfig`, with the settings that both configs have.
    """
    values = dict(from_file)
    environment = values.pop("env", None)
    own_marks = values.pop(NOT_REDACTED, None)
    for key in [*flags]:  # --no_key is --key false
        if key not in _FIELDS and key.removeprefix("no_") in _FIELDS and not flags[key]:
            del flags[key]
            flags.setdefault(key.removeprefix("no_"), ["false"])
    unknown = describe_unknown(values, [*_FIELDS, *REWARD_KEYS, "env"], f"in {path}")
    plain_flags = [flag for flag in flags if not flag.startswith(f"{GOALS}.")]
    if unknown := unknown + describe_unknown(plain_flags, _FIELDS, "on the command line"):
        raise UserError("\n".join(unknown))
    for place in marked_texts({key: value for key, value in values.items() if key not in flags}):
        if not isinstance(own_marks, list) or place not in own_marks:
            raise UserError(
                f"{place} was taken out of this recipe when it was saved, as it may hold a credential. Put it back in."
            )
    values = with_reward_args(apply_flags(values, flags, _FIELDS))

    checked = {key: typed(_FIELDS[key], value) for key, value in values.items()}
    config = _choose_config(checked, trains)
    if config is GD2POConfig and checked.get("trainer") == "async":
        sampling = {name: checked.get(name, getattr(AsyncGD2POConfig, name)) for name in _SAMPLING}
        args = _build(config, checked | sampling | {"per_device_train_batch_size": sampling["num_generations"]})
    else:
        args = _build(config, checked)
    model, data, rewards, agent = (_build(part, checked) for part in _PARTS)
    if model.dtype not in (dtypes := _FIELDS["dtype"].metadata["choices"]):
        raise UserError(f"dtype must be one of {dtypes}, not {model.dtype!r}.")
    plain = {key: values[key] if _has_entries(value) else value for key, value in checked.items()}
    defaults = {field.name: field.default for field in own_fields(config) if field.name not in plain}
    resolved = {**({"env": environment} if environment else {}), **plain, **defaults}
    data.folder = path.parent if path else Path()
    data.has_environment = bool(agent.environment_factory)
    return Recipe(args, model, data, rewards, agent, resolved, data.folder)


def _choose_config(values: dict[str, Any], trains: bool) -> Any:
    if (name := values.get("trainer", "sync")) not in _CONFIGS:
        raise UserError(f"trainer must be one of {tuple(_CONFIGS)}, not {name!r}.")
    if name == "async" and not trains:
        return GD2POConfig
    known = _fields_of(_CONFIGS[name], *_PARTS).keys()
    refused = ["load_in_4bit", "load_in_8bit", "attn_implementation"] if name == "async" else []
    unsupported = [
        key
        for key, value in values.items()
        if (key not in known or key in refused) and value not in (_FIELDS[key].default, _IMPLIED_BY_ASYNC.get(key))
    ]
    if unsupported:
        owner = "the ordinary trainer, trainer: sync" if name == "async" else "trainer: async"
        keys = ", ".join(unsupported)
        raise UserError(f"These settings cannot work with trainer: {name}: {keys}. They are for {owner}.")
    return _CONFIGS[name]


def _has_entries(value: Any) -> bool:
    """Whether `value` holds a `Source` or a `RewardEntry`, which a saved recipe needs as the mapping that it was."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return any(map(dataclasses.is_dataclass, items))


def _build(part: Any, values: dict[str, Any]) -> Any:
    names = _fields_of(part)
    try:
        # A deep copy, since the config classes change some of what they are given.
        return part(**{key: copy.deepcopy(value) for key, value in values.items() if key in names})
    except UserError:
        raise
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise UserError(install_advice(error) or first_line(error)) from safe_cause(error)


def describe_settings() -> str:
    """The `--help` text for the recipe keys that this package adds or extends."""
    recipe_fields = _fields_of(RewardSettings, AgentSettings, DataSettings).values()
    lines = []
    for field in (*recipe_fields, *own_fields(), _FIELDS["window_groups"]):
        if "help" in field.metadata:
            default = "" if field.default in (None, dataclasses.MISSING) else f" (default: {field.default})"
            lines.append(f"  --{field.name}{default}\n      {field.metadata['help']}")
    return "\n".join(lines)


def load_rewards(
    entries: Sequence[str | RewardEntry] | None, first: RewardEntry | None, folder: Path
) -> list[RewardFunc]:
    """Build a recipe's rewards: one for each entry, or for each of its `keys` or criteria."""
    given = [RewardEntry(func=entry) if isinstance(entry, str) else entry for entry in entries or []]
    check_sources(entry.func for entry in given if entry.func)
    return [column for entry in filter(None, [first, *given]) for column in _load_reward(entry, folder).columns]


def _load_reward(entry: RewardEntry, folder: Path) -> Reward:
    sources = [source for source in (entry.func, entry.model, entry.judge) if source is not None]
    label = entry.name or next(iter(sources), "")
    args = entry.args or {}
    if len(sources) != 1:
        raise UserError(f"The reward {label!r} needs either `func` or `model` or `judge`, and only one of them.")
    if entry.keys is not None and entry.func is None:
        raise UserError(f"The reward {label!r}: `keys` lists scores of a `func`.")
    names = [*_fields_of(CallOptions), "range", "clip"]
    options = {name: value for name in names if (value := getattr(entry, name)) is not None}
    if entry.judge is not None:
        if entry.range is not None or entry.clip is not None:
            raise UserError(f"The judge {label!r} takes no `range` or `clip`: its scores are from 0 to 1.")
        if "api_key" in args:
            raise UserError(
                f"The judge {label!r} takes its key from the variable that api_key_env names, not from args."
            )
        check_args(Judge, args, entry.judge, is_strict=True)
        return Judge(entry.judge, **{"criteria": None, "name": entry.name or "judge", **args, **options})
    if entry.model is not None:
        check_args(RewardModel, args, entry.model, is_strict=True)
        return Reward(RewardModel(entry.model, **{"name": entry.name, **args}), entry.name, **options)
    return Reward(Imported(sources[0], args, folder.resolve()), entry.name, keys=entry.keys, **options)
