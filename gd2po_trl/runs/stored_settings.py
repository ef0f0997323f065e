"""The settings that a run had, from whichever of its files tell them. Nothing in a pickle is imported or called."""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gd2po_trl.credentials import redact
from gd2po_trl.formats import unstamped
from gd2po_trl.messages import UserError, logger
from gd2po_trl.recipe.files import SAVED_RECIPE, read_recipe_file
from gd2po_trl.runs import checkpoints
from gd2po_trl.runs.output_folder import SETTINGS

_PICKLED = "training_args.bin"
_MOST_PICKLED_BYTES = 10_000_000


def read_settings(run: Path, saved: Path) -> dict[str, Any]:
    """`saved` is the folder with the run's log: `run` itself, or one of its checkpoints."""
    recipe = read_recipe_file(run / SAVED_RECIPE) if (run / SAVED_RECIPE).is_file() else {}
    if (run / SETTINGS).is_file():
        settings = unstamped(checkpoints.read_json(run / SETTINGS) or {}, run / SETTINGS).get("settings")
        if not isinstance(settings, dict):
            raise UserError(f"{run / SETTINGS} is damaged. Without it, the settings are read from the other files.")
    else:  # plain TRL, or our first release
        places = [saved, *checkpoints.list_checkpoints(run)]
        settings = next((_pickled_settings(place / _PICKLED) for place in places if (place / _PICKLED).is_file()), {})
        settings |= next(filter(None, map(checkpoints.read_manifest, places)), {}).get("settings", {})
        if adapter := checkpoints.read_json(saved / "adapter_config.json"):
            settings = {"model": adapter.get("base_model_name_or_path"), **settings}
        if checkpoints.weight_files(saved):
            settings |= adapter_settings(adapter)
    return json.loads(json.dumps(recipe | settings, default=str))


def adapter_settings(config: Mapping[str, Any] | None) -> dict[str, Any]:
    shape = {name: (config or {}).get(name) for name in checkpoints.SHAPE_OF_ADAPTER}
    ordered = {name: sorted(value) if isinstance(value, set | list) else value for name, value in shape.items()}
    kind = ordered.pop("peft_type")
    return {"adapter": kind, **{f"adapter's {name}": value for name, value in ordered.items() if kind}}


class _Inert:
    """Stands for any object of a pickle, and only keeps what it would have been made from."""

    given: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *given: Any) -> None:
        self.given = given

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _pickled_settings(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            config = _InertUnpickler(io.BytesIO(archive.open(name).read(_MOST_PICKLED_BYTES))).load()
        plain = json.loads(json.dumps(dict(config.state), default=_plain, skipkeys=True))
    except Exception:  # a pickle can fail in any way
        logger.warning(f"{path} cannot be read, so that run's settings are not known.")
        return {}
    settings = {name: value for name, value in plain.items() if not name.startswith("_")}
    return {**redact(settings), "trainer": type(config).__name__.removesuffix("Config") + "Trainer"}


def _plain(value: Any) -> Any:
    """An enum is made from its value alone."""
    is_enum = isinstance(value, _Inert) and len(value.given) == 1 and isinstance(value.given[0], str)
    return value.given[0] if is_enum else None
