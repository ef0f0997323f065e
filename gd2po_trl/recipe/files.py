"""Finds, reads and writes recipe files. Imports no torch, so that a recipe's `env` is set before anything reads it."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from gd2po_trl.credentials import REDACTED, redact
from gd2po_trl.data.text_files import open_text
from gd2po_trl.messages import UserError, excerpt, first_line, suggest

FORMAT_VERSION = 1
SAVED_RECIPE = "gd2po_recipe.yaml"
MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads numbers as YAML 1.2 does: `1e-1` is one, while `007` and `1:30` are text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"the key {key.value!r} is repeated; it is also on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


_INT, _FLOAT, _DATE = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "timestamp"))
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT, _DATE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?(0|[1-9][0-9_]*)$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)$"),
    list("-+.0123456789"),
)


def parse_yaml(text: str, source: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # first without recursion, which deep nesting would overflow
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
        _check_expanded_size(yaml.compose(text, _Loader), source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{place}: {error.problem}.") from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {first_line(error)}") from None


def _check_expanded_size(root: yaml.Node | None, source: str) -> None:
    waiting = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
    raise UserError(f"{source} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")


def shipped_recipes() -> list[str]:
    paths = (path.relative_to(SHIPPED) for path in sorted(SHIPPED.rglob("*.yaml")))
    return [path.with_suffix("").as_posix() for path in paths if path.parts[0] != "accelerate"]


def find_recipe(name: str) -> Path:
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    shipped = shipped_recipes()
    if (short := name.removeprefix("configs/").removesuffix(".yaml")) in shipped:
        return SHIPPED / f"{short}.yaml"
    raise UserError(f"There is no recipe file {name!r}.{suggest(name, shipped)} Shipped: {', '.join(shipped)}.")


def read_recipe_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, the most that a recipe may be.")
    with open_text(path) as file:
        values = parse_yaml(file.read(), str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines, not {excerpt(values)}.")
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(f"{path} has format_version {version!r}; this release reads {FORMAT_VERSION}. Upgrade it.")
    return values


def apply_environment(variables: Any) -> None:
    """Sets a recipe's `env` block. A credential that was taken out on saving is left to the real environment."""
    if not isinstance(variables, dict | None):
        raise UserError("env must be a mapping from the names of environment variables to their values.")
    for name, value in (variables or {}).items():
        if isinstance(value, dict | list | None) or "=" in str(name) or "\0" in f"{name}{value}":
            raise UserError(f"env: {name!r} must be a plain name with text or a number as its value.")
        if REDACTED not in str(value):
            os.environ[str(name)] = str(value)


def save_recipe(values: dict[str, Any], folder: Path) -> None:
    public = {"format_version": FORMAT_VERSION, **redact({k: v for k, v in values.items() if k != "hub_token"})}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SAVED_RECIPE).write_text(yaml.safe_dump(public, sort_keys=False, allow_unicode=True), encoding="utf-8")
