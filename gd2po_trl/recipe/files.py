"""Finds, reads and writes recipe files, and the YAML in them and in flags.

Imports no torch, so that a recipe's `env` is set before anything reads it.
"""

import io
import os
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, nodes
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from gd2po_trl.common.credentials import REDACTED, marked_texts, redact, redacted_places
from gd2po_trl.common.files import stamped, unstamped
from gd2po_trl.common.messages import UserError, first_line, logger, suggest
from gd2po_trl.data.tables import open_text

SAVED_RECIPE = "gd2po_recipe.yaml"
NOT_REDACTED = "not_redacted"  # a recipe's key: the settings in which the user has written "<redacted>"
MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# What an unquoted word stands for. All else is text, such as `007`, `0x1f`, `1:30` and a date.
_PLAIN_TYPES = {
    "null": re.compile(r"~|null|Null|NULL|"),
    "bool": re.compile(r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"),
    "int": re.compile(r"[-+]?(0|[1-9][0-9_]*)"),
    "float": re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)"),
    "merge": re.compile("<<"),
}
_TAG = "tag:yaml.org,2002:"


class SpeltNumber(float):
    """A number with its original spelling, for a setting that takes text: `1.10` or `2025_01` is a fine name."""

    spelling: str
    number: float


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
        text = file.read()
    if not isinstance(values := parse_yaml(text, str(path)), dict):
        raise UserError(f"{path} must hold `key: value` lines, as a recipe in YAML does.")
    _keep_spellings(values, parse_yaml(text, str(path), numbers=False))
    is_saved = "format_version" in values
    if not is_saved and (own := [place for place, marked in marked_texts(values).items() if marked != REDACTED]):
        values[NOT_REDACTED] = own
    return unstamped(values, path)


def _keep_spellings(values: dict[str, Any], written: dict[str, Any]) -> None:
    """Keep numbers as they were `written` where they may be meant as text: a setting, `env`, a reward's name."""
    for key, value in values.items():
        if type(value) in (int, float) and str(value) != written.get(key, str(value)) and len(str(value)) < 300:
            spelt = values[key] = SpeltNumber(value)
            spelt.spelling, spelt.number = written[key], value
    if "env" in values:
        values["env"] = written["env"]
    if isinstance(entries := values.get("reward_funcs"), list):
        for entry, as_written in zip(entries, written["reward_funcs"], strict=True):
            if isinstance(entry, dict) and "name" in entry:
                entry["name"] = as_written["name"]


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
    """Log which credentials the saved recipe will lack. Those of `env` and the Hub's token need no putting back."""
    if places := redacted_places({key: value for key, value in values.items() if key not in ("env", "hub_token")}):
        logger.info(
            f"{', '.join(places)} may hold a credential, which this run uses and {SAVED_RECIPE} leaves out. To train "
            "from that file, put it back in."
        )


def parse_yaml(text: str, source: str, numbers: bool = True) -> Any:
    """Parse YAML, or raise a `UserError` that names `source`. Without `numbers`, a number stays text as written."""
    try:
        return _yaml(numbers).load(text)
    except MaxDepthExceededError:
        raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # An unquoted password that begins with * or ! is taken for an alias or a tag.
        problem = re.sub(
            r"(alias|tag|tag handle) ['\"].*", r"\1; a value that begins with * or ! needs quotes", str(error.problem)
        )
        odd = next((n for n, line in enumerate(text.split("\n"), 1) if re.match(r" *\t|.*\xa0", line)), None)
        hint = f" Line {odd} has a tab or a no-break space, where YAML needs a plain space." if odd else ""
        raise UserError(f"{source}{place}: {problem}.{hint}") from None
    except (YAMLError, ValueError, TypeError, KeyError, IndexError, AssertionError) as error:  # a tag on a wrong value
        raise UserError(f"{source} is not valid YAML: {first_line(error)}") from None


def format_yaml(value: object, compact: bool = False) -> str:
    """Write `value` as YAML. `compact` puts each innermost list or mapping on one line."""
    yaml = _yaml()
    yaml.default_flow_style = None if compact else False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 30
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


def _yaml(numbers: bool = True) -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver if numbers else _ResolverWithoutNumbers
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.max_depth = MAX_DEPTH + 1  # ruamel counts the innermost value as a level
    return yaml


class _Resolver(VersionedResolver):
    """Gives an unquoted word the first of `types` whose pattern it matches."""

    processing_version = (1, 2)  # whatever a %YAML line says
    types = tuple(_PLAIN_TYPES)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not nodes.ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        return Tag(suffix=_TAG + next((name for name in self.types if _PLAIN_TYPES[name].fullmatch(value)), "str"))


class _ResolverWithoutNumbers(_Resolver):
    types = ("null", "bool", "merge")


class _Constructor(SafeConstructor):
    """Refuses a document whose aliases expand too far, or that repeats a key, before any value is built."""

    def construct_document(self, node: nodes.Node) -> Any:
        pending = [(node, 0)]
        for _ in range(MAX_VALUES):
            parent, depth = pending.pop()
            if depth > MAX_DEPTH:
                break
            if isinstance(parent, nodes.SequenceNode):
                pending += [(child, depth + 1) for child in parent.value]
            elif isinstance(parent, nodes.MappingNode):
                _refuse_repeated_keys(parent)
                pending += [(child, depth + 1) for pair in parent.value for child in pair]
            if not pending:
                return super().construct_document(node)
        raise MarkedYAMLError(problem=f"it expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")


def _refuse_repeated_keys(mapping: nodes.MappingNode) -> None:
    """Raise on a repeated key. ruamel misses one beside `<<`, and its message quotes values, which may be secret."""
    lines: dict[str, int] = {}
    for key in (key for key, _ in mapping.value if isinstance(key, nodes.ScalarNode)):
        if key.value in lines:
            problem = f"the key {key.value!r} is repeated; it is also on line {lines[key.value]}"
            raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[key.value] = key.start_mark.line + 1


class _Representer(SafeRepresenter):
    def represent_str(self, data: str) -> Any:
        # Only double quotes keep every character of several lines.
        return self.represent_scalar(f"{_TAG}str", data, style=None if data.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_str)
# A config from Python may hold an enum, a path or a dtype.
_Representer.add_multi_representer(object, lambda self, data: self.represent_str(str(getattr(data, "value", data))))
