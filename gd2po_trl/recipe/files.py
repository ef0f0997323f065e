"""Finds, reads and writes recipe files. Imports no torch, so that a recipe's `env` is set before anything reads it."""

import os
from pathlib import Path
from typing import Any

from gd2po_trl.credentials import REDACTED, redact
from gd2po_trl.data.text_files import open_text
from gd2po_trl.formats import stamped, unstamped
from gd2po_trl.messages import UserError, suggest
from gd2po_trl.recipe.dialect import format_yaml, parse_yaml

SAVED_RECIPE = "gd2po_recipe.yaml"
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


def save_recipe(values: dict[str, Any], folder: Path) -> None:
    """Write a recipe into a run's folder, without its credentials."""
    public = stamped(redact({k: v for k, v in values.items() if k != "hub_token"}))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SAVED_RECIPE).write_text(format_yaml(public), encoding="utf-8")
