"""A recipe: the YAML file and the command line, checked and sorted into what each part of a run takes."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import ModelConfig

from gd2po_trl.common.credentials import marked_texts
from gd2po_trl.common.messages import UserError, first_line, logger, safe_cause
from gd2po_trl.common.optional_packages import install_advice
from gd2po_trl.config import AsyncGD2POConfig, GD2POConfig, option, own_fields
from gd2po_trl.data.splits import DataSettings
from gd2po_trl.recipe.files import NOT_REDACTED
from gd2po_trl.recipe.older_keys import REWARD_KEYS, with_reward_args
from gd2po_trl.recipe.reward_entries import RewardEntry
from gd2po_trl.recipe.values import (
    describe_unknown,
    edit_goals,
    from_words,
    split_goal_flags,
    typed,
    warn_of_dropped_entries,
)


@dataclass
class RewardSettings:
    """The reward keys of a recipe."""

    reward_funcs: list[str | RewardEntry] | None = option(  # noqa: RUF009
        None, "Rewards: built-in names, import paths, file.py:function, or mappings."
    )
    reward_model_name_or_path: str | None = option(None, "One reward model, placed before reward_funcs, as in TRL.")


@dataclass
class AgentSettings:
    """How the model is prompted, and what it can act on."""

    chat_template: str | None = option(None, "A Jinja template, in place of the tokenizer's.")
    tools: list[str] | None = option(None, "Functions that the model may call, as file.py:name.")  # noqa: RUF009
    environment_factory: str | dict[str, str] | None = option(  # noqa: RUF009
        None, "file.py:Class, or several by the names in the data's `environment` column."
    )


@dataclass
class TrainerChoice:
    """The recipe key that picks the ordinary or the async trainer."""

    trainer: str = option("sync", "'sync', or 'async', which trains while a vLLM server generates.")


def _fields_of(*parts: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for part in parts for field in dataclasses.fields(part) if field.init}


_CONFIGS = {"sync": GD2POConfig, "async": AsyncGD2POConfig}
_PARTS = (ModelConfig, DataSettings, RewardSettings, AgentSettings)
_FIELDS = _fields_of(AsyncGD2POConfig, GD2POConfig, *_PARTS, TrainerChoice)
_SAMPLING = ("num_generations", "max_completion_length")  # their defaults differ between the two configs
_IMPLIED_BY_ASYNC = {"use_vllm": True, "vllm_mode": "server"}
_UNUSED_TRL_KEY = "ignore_bias_buffers"  # valid in TRL's own script, which does not read it either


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
    flags, goal_flags = split_goal_flags(flags)
    switched_off = [
        key for key, words in flags.items() if key not in _FIELDS and key.removeprefix("no_") in _FIELDS and not words
    ]
    flags = {
        **{key.removeprefix("no_"): ["false"] for key in switched_off},
        **{k: w for k, w in flags.items() if k not in switched_off},
    }
    unknown = describe_unknown(values, [*_FIELDS, *REWARD_KEYS, "env", _UNUSED_TRL_KEY], f"in {path}")
    if unknown := unknown + describe_unknown(flags, _FIELDS, "on the command line"):
        raise UserError("\n".join(unknown))
    marked = marked_texts({key: value for key, value in values.items() if key not in flags})
    values |= {key: from_words(_FIELDS[key], words) for key, words in flags.items()}
    if goal_flags:
        values["reward_goals"] = edit_goals(values.get("reward_goals"), goal_flags)
    warn_of_dropped_entries(from_file, values, flags, goal_flags)
    values = with_reward_args(values)
    if values.pop(_UNUSED_TRL_KEY, False):
        logger.warning(f"{_UNUSED_TRL_KEY} is ignored, as in TRL's own GRPO script.")
    if place := next((place for place in marked if not isinstance(own_marks, list) or place not in own_marks), None):
        raise UserError(
            f"{place} was taken out of this recipe when it was saved, as it may hold a credential. Put it back in."
        )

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
    return Recipe(args, model, data, rewards, agent, resolved, data.folder)


def _choose_config(values: dict[str, Any], trains: bool) -> Any:
    if (name := values.get("trainer", "sync")) not in _CONFIGS:
        raise UserError(f"trainer must be one of {tuple(_CONFIGS)}, not {name!r}.")
    if name == "async" and not trains:
        return GD2POConfig
    known = _fields_of(_CONFIGS[name], *_PARTS, TrainerChoice).keys()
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
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return any(map(dataclasses.is_dataclass, items))


def _build(part: Any, values: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(part)}
    try:
        # A deep copy, since the config classes change some of what they are given.
        return part(**{key: copy.deepcopy(value) for key, value in values.items() if key in names})
    except UserError:
        raise
    except (ValueError, TypeError, ImportError, OSError) as error:
        raise UserError(install_advice(error) or first_line(error)) from safe_cause(error)


def describe_settings() -> str:
    """The `--help` text for the recipe keys that this package adds or extends."""
    recipe_fields = _fields_of(RewardSettings, AgentSettings, DataSettings, TrainerChoice).values()
    lines = []
    for field in (*recipe_fields, *own_fields(), _FIELDS["window_groups"]):
        if "help" in field.metadata:
            default = "" if field.default in (None, dataclasses.MISSING) else f" (default: {field.default})"
            lines.append(f"  --{field.name}{default}\n      {field.metadata['help']}")
    return "\n".join(lines)
