"""Reads and writes the YAML of recipes and flags, by one set of rules and with limits on depth and size."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from gd2po_trl.common.messages import UserError, first_line

MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

# What an unquoted word stands for. All else is text, such as `007`, `0x1f`, `1:30` and a date.
_PLAIN_TYPES = {
    "null": re.compile(r"~|null|Null|NULL|"),
    "bool": re.compile(r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"),
    "int": re.compile(r"[-+]?(0|[1-9][0-9_]*)"),
    "float": re.compile(r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)"),
    "merge": re.compile("<<"),
}
_TAG = "tag:yaml.org,2002:"
_NUMBERS = (f"{_TAG}int", f"{_TAG}float")


class Spelt(float):
    """A number with its original spelling, for a setting that takes text: `1.10` or `2025_01` is a fine name."""

    spelling: str
    number: float


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # whatever a %YAML line says

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not nodes.ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        return Tag(suffix=_TAG + next((name for name, form in _PLAIN_TYPES.items() if form.fullmatch(value)), "str"))


class _Representer(SafeRepresenter):
    def represent_str(self, data: str) -> Any:
        # Only double quotes keep every character of several lines.
        return self.represent_scalar(f"{_TAG}str", data, style=None if data.isprintable() else '"')


_Representer.add_representer(str, _Representer.represent_str)
# A config from Python may hold an enum, a path or a dtype.
_Representer.add_multi_representer(object, lambda self, data: self.represent_str(str(getattr(data, "value", data))))


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Representer = _Resolver, _Representer
    return yaml


def format_yaml(value: object, compact: bool = False) -> str:
    """Write `value` as YAML. `compact` puts each innermost list or mapping on one line."""
    yaml = _yaml()
    yaml.default_flow_style = None if compact else False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 30
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


def parse_yaml(text: str, source: str, keep_spellings: bool = False) -> Any:
    """Parse YAML, or raise a `UserError` that names `source`.

    `keep_spellings` is for a whole recipe: a setting's number that Python would print differently, such as `1.10`,
    becomes a `Spelt`.
    """
    try:
        depth = 0
        for event in _yaml().parse(text):  # first without recursion, which deep nesting would overflow
            depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
        yaml = _yaml()
        if (root := yaml.compose(text)) is None:
            return None
        _check_nodes(root, source)
        if keep_spellings:
            _keep_names_as_text(root)
        value = yaml.constructor.construct_document(root)
        return _with_spellings(value, root) if keep_spellings else value
    except MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        # An unquoted password that begins with * or ! is taken for an alias or a tag.
        problem = re.sub(
            r"(alias|tag|tag handle) ['\"].*", r"\1; a value that begins with * or ! needs quotes", str(error.problem)
        )
        raise UserError(f"{source}{place}: {problem}.{_hint_at_odd_space(text)}") from None
    except UserError:
        raise
    except (YAMLError, ValueError, TypeError, KeyError, IndexError, AssertionError) as error:  # a tag on a wrong value
        raise UserError(f"{source} is not valid YAML: {first_line(error)}") from None


def _hint_at_odd_space(text: str) -> str:
    """A sentence on the first indent, or space after a key, that is a tab or a no-break space. Editors hide those."""
    if not (odd := re.search(r"^ *(\t|(-|[\w.]+:)?\xa0)", text, re.MULTILINE)):
        return ""
    line = text.count("\n", 0, odd.start()) + 1
    kind = "a tab" if "\t" in odd[0] else "a no-break space"
    return f" Line {line} has {kind} where YAML needs a plain space."


def _check_nodes(root: nodes.Node, source: str) -> None:
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, nodes.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, nodes.MappingNode):
            _join_merges(node)
            _refuse_repeated_keys(node)
            pending += [(child, depth + 1) for pair in node.value for child in pair]
    raise UserError(f"{source} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels.")


def _join_merges(mapping: nodes.MappingNode) -> None:
    """Join several `<<` into the one that ruamel allows. In a list the first wins, and of several lines the last."""
    merges = [(key, value) for key, value in mapping.value if key.tag == f"{_TAG}merge"]
    if len(merges) > 1:
        parts = [p for _, v in reversed(merges) for p in (v.value if isinstance(v, nodes.SequenceNode) else [v])]
        others = [pair for pair in mapping.value if pair not in merges]
        mapping.value = [(merges[0][0], nodes.SequenceNode(f"{_TAG}seq", parts)), *others]


def _refuse_repeated_keys(mapping: nodes.MappingNode) -> None:
    """Raise on a repeated key before ruamel does, whose message quotes both values: one may be a credential."""
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, nodes.ScalarNode):
            if key.value in lines:
                problem = f"the key {key.value!r} is repeated; it is also on line {lines[key.value]}"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _keep_names_as_text(root: nodes.Node) -> None:
    """Read the values of `env` and the names of rewards as text, even where they look like numbers."""
    for key, node in _pairs(root):
        entries = node.value if key == "reward_funcs" and isinstance(node, nodes.SequenceNode) else []
        texts = [value for entry in entries for name, value in _pairs(entry) if name == "name"]
        for text in [*texts, *(value for _, value in _pairs(node) if key == "env")]:
            if text.tag in _NUMBERS:
                text.tag = f"{_TAG}str"


def _with_spellings(values: Any, root: nodes.Node) -> Any:
    for key, node in _pairs(root) if isinstance(values, dict) else []:
        number = values.get(key)
        is_number = node.tag in _NUMBERS and type(number) in (int, float)
        if is_number and str(number) != node.value and len(node.value) < 300:
            written = values[key] = Spelt(number)
            written.spelling, written.number = node.value, number
    return values


def _pairs(node: nodes.Node) -> list[tuple[str, nodes.Node]]:
    """A mapping's keys and value nodes. Of a repeated key the last counts, since merged ones come first."""
    pairs = node.value if isinstance(node, nodes.MappingNode) else []
    return list({key.value: value for key, value in pairs if isinstance(key, nodes.ScalarNode)}.items())
