"""Writes a run's settings, and reads them from whichever files hold them. Nothing in a pickle is imported or called."""

import io
import json
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import DamagedFile, read_json, write_json
from gd2po_trl.common.messages import logger
from gd2po_trl.recipe.files import SAVED_RECIPE, read_recipe_file
from gd2po_trl.runs import checkpoints, layout
from gd2po_trl.runs.layout import SETTINGS
from gd2po_trl.runs.migrations import read_current

_MOST_PICKLED_BYTES = 10_000_000


def write_settings(run: Path, settings: Mapping[str, Any]) -> None:
    """Write a run's settings file. A value that JSON cannot hold is written as the name of its type."""
    write_json(run / SETTINGS, {"settings": settings}, default=lambda value: type(value).__name__)


def read_settings(run: Path, log_folder: Path) -> dict[str, Any]:
    """Read all of a run's settings. `log_folder` holds its log, and is `run` itself or one of its checkpoints."""
    recipe = saved_recipe(run)
    if (run / SETTINGS).is_file():
        settings = _written_settings(run)
    else:  # plain TRL, or our first release
        places = [log_folder, *layout.list_checkpoints(run)]
        pickles = (place / layout.TRAINING_ARGS for place in places)
        settings = next((_pickled_settings(path) for path in pickles if path.is_file()), {})
        settings |= _settings_in_manifests(places)
        if adapter := read_json(log_folder / layout.ADAPTER_CONFIG):
            settings = {"model": adapter.get("base_model_name_or_path"), **settings}
        if layout.weight_files(log_folder):
            settings |= adapter_settings(adapter)
    return json.loads(json.dumps(recipe | settings, default=str))


def read_recipe_settings(run: Path) -> dict[str, Any]:
    """Read the settings that we have stored with a run, and none of plain TRL's. `gd2po diagnose` goes by these."""
    if (run / SETTINGS).is_file():  # it overrides the recipe, since YAML that is cut at a line's end still looks whole
        return saved_recipe(run) | _written_settings(run)
    return saved_recipe(run) or _settings_in_manifests([run, *layout.list_checkpoints(run)])


def saved_recipe(run: Path) -> dict[str, Any]:
    """The keys and values of the recipe in a run's folder, or none if it has no such file."""
    return read_recipe_file(run / SAVED_RECIPE) if (run / SAVED_RECIPE).is_file() else {}


def _written_settings(run: Path) -> dict[str, Any]:
    with suppress(DamagedFile):
        if isinstance(settings := read_current(run / SETTINGS).get("settings"), dict):
            return settings
    raise DamagedFile(f"{run / SETTINGS} is damaged. Without it, the settings are read from the other files.")


def _settings_in_manifests(places: Iterable[Path]) -> dict[str, Any]:
    """The settings in the first of these checkpoints that has them."""
    for place in places:
        try:
            if settings := (checkpoints.read_manifest(place) or {}).get("settings"):
                return settings
        except DamagedFile as error:
            logger.warning(f"{error} It is passed over.")
    return {}


def stored_goals(settings: Mapping[str, Any]) -> Any:
    """The unparsed `reward_goals` of stored settings, in which they are JSON text if they came from a flag."""
    goals = settings.get("reward_goals")
    with suppress(ValueError):
        goals = json.loads(goals) if isinstance(goals, str) else goals
    return goals


def adapter_settings(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings that record an adapter's kind and shape, from its PEFT config."""
    shape = {name: (config or {}).get(name) for name in checkpoints.SHAPE_OF_ADAPTER}
    ordered = {name: sorted(value) if isinstance(value, set | list) else value for name, value in shape.items()}
    kind = ordered.pop("peft_type")
    return {"adapter": kind, **{f"adapter's {name}": value for name, value in ordered.items() if kind}}


class _Placeholder:
    """Stands for any object of a pickle, and only keeps what it would have been made from."""

    given: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *given: Any) -> None:
        self.given = given

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlaceholderUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Placeholder,), {})


def _pickled_settings(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            config = _PlaceholderUnpickler(io.BytesIO(archive.open(name).read(_MOST_PICKLED_BYTES))).load()
        plain = json.loads(json.dumps(dict(config.state), default=_enum_value, skipkeys=True))
    except Exception:  # a pickle can fail in any way
        logger.warning(f"{path} cannot be read, so that run's settings are not known.")
        return {}
    settings = {name: value for name, value in plain.items() if not name.startswith("_")}
    return {**redact(settings), "trainer": type(config).__name__.removesuffix("Config") + "Trainer"}


def _enum_value(value: Any) -> Any:
    """The value of a pickled enum, which is made from that alone, or None for any other object."""
    is_enum = isinstance(value, _Placeholder) and len(value.given) == 1 and isinstance(value.given[0], str)
    return value.given[0] if is_enum else None
