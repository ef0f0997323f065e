"""Gives the values of a recipe, and the words of a command line, the types that their fields declare."""

import dataclasses
import re
import types
import typing
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pydantic

from gd2po_trl.credentials import redact
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.recipe.dialect import Spelt, parse_yaml

Field = dataclasses.Field[Any]

_MAX_UNKNOWN_KEYS = 50
_STRICT_KEYS = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_ALSO_TAKE_BOOLEANS = ("resume_from_checkpoint", "scale_rewards", "include_num_input_tokens_seen")
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}


def split_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Parse `--key value …`, `--key=value` and a bare `--key` into the words that follow each key."""
    flags: dict[str, list[str]] = {}
    current = None
    for word in words:
        if word.startswith("--"):
            key, has_value, value = word[2:].partition("=")
            setting, dot, entry = key.partition(".")  # after the dot comes a name of the user's
            current = flags[setting.replace("-", "_") + dot + entry] = [value] if has_value else []
        elif current is None:
            raise UserError(f"{word!r} follows no flag. Settings are given as --key value.")
        else:
            current.append(word)
    return flags


def describe_unknown(keys: Iterable[object], known: Collection[str], where: str) -> list[str]:
    """One error line for each of `keys` that is not `known`, with the nearest known key."""

    def shown(key: object) -> str:
        return excerpt(re.sub(r"=.*", "=…", str(key), flags=re.DOTALL))  # it may be a line of a .env file

    unknown = [key for key in keys if key not in known]
    return [
        f"Unknown key {shown(key)} {where}.{suggest(key, known, cutoff=0.8)}" for key in unknown[:_MAX_UNKNOWN_KEYS]
    ]


def from_words(field: Field, words: list[str]) -> Any:
    """Parse the words after a flag into a value for `field`. Lists and mappings may be written as YAML or JSON."""
    flag = f"--{field.name}"
    kinds = _allowed_types(field)
    if not words:
        if bool not in kinds:
            raise UserError(f"{flag} needs a value.")
        return True
    first = words[0]
    if len(words) == 1:
        if first in ("null", "None") or (first == "none" and str not in kinds):
            return None
        if (first.startswith("[") and list in kinds) or (first.startswith("{") and dict in kinds):
            return parse_yaml(first, flag)
        if list not in kinds or str in kinds:
            is_number = kinds & {int, float} and re.fullmatch(r"-?[\d.]+(e-?\d+)?", first)
            is_boolean = bool in kinds and first.lower() in ("true", "false")
            return parse_yaml(first, flag) if is_number or is_boolean else first
    if list not in kinds:
        raise UserError(f"{flag} takes one value, not {len(words)}.")
    return [parse_yaml(word, flag) if word.startswith("{") else word for word in words]


def typed(field: Field, value: Any) -> Any:
    """Convert `value` to the type that `field` declares, or raise a `UserError` that says what is allowed."""
    kinds = _allowed_types(field)
    if isinstance(value, Spelt):
        value = value.spelling if str in kinds and not kinds & {int, float} else value.number
    if isinstance(value, bool):
        if bool in kinds:
            return value
        if value is False and field.default in ("no", "steps", "none", "every_save"):  # YAML reads `no` as false
            return "none" if field.default == "none" else "no"
    elif type(value) in kinds & {int, str} or (type(value) is int and float in kinds):
        return value
    elif value is None and field.default is None:
        return None
    elif isinstance(value, str) and list in kinds and not kinds & {str, dict}:
        value = [value]
    problem = ""
    if not isinstance(value, bool):
        try:
            return pydantic.TypeAdapter(list[field.type], config=_STRICT_KEYS).validate_python([value])[0]  # type: ignore[name-defined]
        except pydantic.ValidationError as error:
            problem = _explain(error, field)
    if problem:
        raise UserError(f"{field.name}: {problem}")
    allowed = " or ".join(sorted({_DESCRIPTIONS.get(kind, "a list") for kind in kinds & {*_DESCRIPTIONS, list}}))
    raise UserError(f"{field.name} must be {allowed}, not {excerpt(redact(value, field.name))}.")


def _explain(error: pydantic.ValidationError, field: Field) -> str:
    """What is wrong inside a list or a mapping. Nothing, when it is the value as a whole."""
    detail = max(error.errors(), key=lambda item: (item["type"].startswith("unexpected"), len(item["loc"])))
    key = detail["loc"][-1]
    if detail["type"].startswith("unexpected"):
        return f"unknown key {key!r}.{suggest(key, _nested_keys(field.type))}"
    if detail["type"] == "missing":
        return f"an entry has no {key!r}."
    is_inside = (
        len(detail["loc"]) > 1 and not isinstance(detail["input"], dict | list) and _allowed_types(field) & {list, dict}
    )
    return f"{excerpt(redact(detail['input'], key))} does not fit. {detail['msg']}." if is_inside else ""


def _nested_keys(annotation: Any) -> list[str]:
    if dataclasses.is_dataclass(annotation):
        return [field.name for field in dataclasses.fields(annotation)]
    return [key for argument in typing.get_args(annotation) for key in _nested_keys(argument)]


def _allowed_types(field: Field) -> set[Any]:
    is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
    kinds = {typing.get_origin(kind) or kind for kind in (typing.get_args(field.type) if is_union else [field.type])}
    return kinds | {bool} if field.name in _ALSO_TAKE_BOOLEANS or typing.Literal in kinds else kinds
