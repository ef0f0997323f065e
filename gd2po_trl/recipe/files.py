"""Finds, reads and writes recipe files. Imports no torch, so that a recipe's `env` is set before anything reads it."""

import os
from pathlib import Path
from typing import Any

from gd2po_trl.common.credentials import REDACTED, marked_texts, redact, redacted_places
from gd2po_trl.common.files import stamped, unstamped
from gd2po_trl.common.messages import UserError, logger, suggest
from gd2po_trl.data.tables import open_text
from gd2po_trl.recipe.dialect import format_yaml, parse_yaml

SAVED_RECIPE = "gd2po_recipe.yaml"
NOT_REDACTED = "not_redacted"  # a recipe's key: the places whose own text holds the mark of a redaction
MAX_BYTES = 1_000_000

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_recipes() -> list[str]:
    """The names of the recipes that come with the package."""
    paths = (path.relative_to(SHIPPED) for path in sorted(SHIPPED.rglob("*.yaml")))
    return [path.with_suffix("").as_posix() for path in paths if path.parts[0] != "accelerate"]


def find_recipe(name: str) -> Path:
    """The path of a recipe, given as a file or as the name of a shipped one."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    shipped = shipped_recipes()
    if (short := name.removeprefix("configs/").removesuffix(".yaml")) in shipped:
        return SHIPPED / f"{short}.yaml"
    raise UserError(f"There is no recipe file {name!r}.{suggest(name, shipped)} Shipped: {', '.join(shipped)}.")


def read_recipe_file(path: Path) -> dict[str, Any]:
    """Read a recipe's keys and values, without checking them against the settings."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, the most that a recipe may be.")
    with open_text(path) as file:
        values = parse_yaml(file.read(), str(path), keep_spellings=True)
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines, as a recipe in YAML does.")
    is_saved = "format_version" in values
    if not is_saved and (own := [place for place, text in marked_texts(values).items() if text != REDACTED]):
        values[NOT_REDACTED] = own
    return unstamped(values, path)


def apply_environment(variables: Any) -> None:
    """Set the variables of a recipe's `env`. A credential that was redacted on saving keeps its real value."""
    if not isinstance(variables, dict | None):
        raise UserError("env must be a mapping from the names of environment variables to their values.")
    for name, value in (variables or {}).items():
        if isinstance(value, dict | list | None) or "=" in str(name) or "\0" in f"{name}{value}":
            raise UserError(f"env: {name!r} must be a plain name with text or a number as its value.")
        if REDACTED not in str(value):
            os.environ[str(name)] = str(value)
        elif str(name) not in os.environ:
            logger.warning(f"env.{name} was taken out of this recipe when it was saved, and that variable is not set.")


def save_recipe(values: dict[str, Any], folder: Path) -> None:
    """Write a recipe into a run's folder, without its credentials."""
    values = {key: value for key, value in values.items() if key != "hub_token"}
    public = redact(values)
    taken_out = redacted_places(values)
    if own := [place for place in marked_texts(public) if place not in taken_out]:
        public[NOT_REDACTED] = own
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SAVED_RECIPE).write_text(format_yaml(stamped(public)), encoding="utf-8")


def note_redactions(values: dict[str, Any]) -> None:
    """Say which values the saved recipe will lack. Those of `env` and the Hub's token need no putting back."""
    if places := redacted_places({key: value for key, value in values.items() if key not in ("env", "hub_token")}):
        logger.info(
            f"{', '.join(places)} may hold a credential, which this run uses and {SAVED_RECIPE} leaves out. To train "
            "from that file, put it back in."
        )
