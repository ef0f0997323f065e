"""Gives a recipe's values and a command line's words their types, and applies the flags that change one goal."""

import copy
import dataclasses
import re
import types
import typing
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pydantic

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.messages import UserError, excerpt, logger, suggest
from gd2po_trl.goals.language import GOAL_KEYS
from gd2po_trl.recipe.dialect import Spelt, parse_yaml

Field = dataclasses.Field[Any]

_MAX_UNKNOWN_KEYS = 50
_STRICT_KEYS = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_ALSO_TAKE_BOOLEANS = ("resume_from_checkpoint", "scale_rewards", "include_num_input_tokens_seen")
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_GOALS = "reward_goals"

# The new value, or None to remove it, by a reward such as "tokens" or its entry such as "tokens.2", and a key.
GoalEdits = dict[tuple[str, str | None], Any]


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


def split_goal_flags(flags: dict[str, list[str]]) -> tuple[dict[str, list[str]], GoalEdits]:
    """Take `--reward_goals.REWARD[.ENTRY][.KEY]` out of `flags`, and parse their values."""
    others = {flag: words for flag, words in flags.items() if not flag.startswith(f"{_GOALS}.")}
    edits: GoalEdits = {}
    for flag in (flag for flag in flags if flag not in others):
        if len(flags[flag]) != 1 or not flags[flag][0].strip():
            raise UserError(f"--{flag} takes one value, such as '{{at_most: 400}}', 'start * 0.7', a number or null.")
        name = flag.removeprefix(f"{_GOALS}.")
        reward, _, last = name.rpartition(".")  # a reward's name may have dots too
        key = last.replace("-", "_") if reward and last.replace("-", "_") in GOAL_KEYS else None
        (word,) = flags[flag]
        value = None if word in ("None", "none") else parse_yaml(word, f"--{flag}")
        if key is None and not isinstance(value, dict | list | None):
            raise UserError(
                f"--{flag} takes a goal such as '{{at_most: 400}}', or null; not {excerpt(word)}. For one of its keys, "
                f"write --{_GOALS}.REWARD.KEY, with one of {GOAL_KEYS}."
            )
        edits[reward if key else name, key] = value
    return others, edits


def edit_goals(given: Any, edits: GoalEdits) -> dict[str, Any] | None:
    """A copy of the `given` goals with the `edits` made."""
    goals = _as_goals(given)
    if goals is None:
        return given  # which gets its own error
    for (name, key), value in edits.items():
        reward, place = _entry_named(name, goals)
        if place is not None and key is None:
            goals[reward][place : place + 1] = [value]
            continue
        holder = goals if key is None else _entry_with(key, reward, place, goals)
        if value is not None:
            holder[key or reward] = value
        elif holder.pop(key or reward, None) is None:
            path = f"{name}.{key}" if key else name
            raise UserError(f"There is no {_GOALS}.{path} to remove.{suggest(key or reward, holder)}")
    kept = {
        name: [each for each in goal if each is not None] if isinstance(goal, list) else goal
        for name, goal in goals.items()
    }
    return {reward: goal for reward, goal in kept.items() if goal} or None


def _entry_named(name: str, goals: dict[str, Any]) -> tuple[str, int | None]:
    """The reward in "tokens" or "tokens.2", and the index of the entry. One past the last adds an entry."""
    reward, _, number = name.rpartition(".")
    if name in goals or reward not in goals or not (number.isdecimal() and len(number) < 9):
        return name, None
    entries = goals[reward] = goals[reward] if isinstance(goals[reward], list) else [goals[reward]]
    if not 1 <= int(number) <= len(entries) + 1:
        raise UserError(f"There is no {_GOALS}.{name}: the entries of {reward!r} count from 1 to {len(entries)}.")
    return reward, int(number) - 1


def _entry_with(key: str, reward: str, place: int | None, goals: dict[str, Any]) -> dict[str, Any]:
    """The entry in which a flag sets `key`: that at `place`, or else the only one, or the only one with that key."""
    entries = goals.setdefault(reward, {})
    if not isinstance(entries, list):
        return entries
    if place is not None:
        entries[place : place + 1] = [entries[place] if place < len(entries) else {}]
    candidates = entries if place is None else entries[place : place + 1]
    found = [each for each in candidates if isinstance(each, dict) and (key in each or len(candidates) == 1)]
    if len(found) != 1:
        raise UserError(
            f"{_GOALS} of {reward!r} has {len(entries)} entries, and {len(found) or 'none'} of them with {key}. "
            f"Name one by its number, as in --{_GOALS}.{reward}.{len(entries)}.{key}."
        )
    return found[0]


def warn_of_dropped_entries(
    from_file: Mapping[str, Any], values: Mapping[str, Any], flags: Collection[str], edits: GoalEdits
) -> None:
    """Name what the file's mappings had and `values` lack, since a flag replaces a whole mapping."""
    for key in flags:
        if key != _GOALS and isinstance(from_file.get(key), dict) and isinstance(values[key], dict):
            dropped = [str(name) for name in from_file[key] if name not in values[key]]
            if dropped:
                logger.warning(f"--{key} replaces the recipe's whole mapping, and so drops {', '.join(dropped)}.")
    after = _as_goals(values.get(_GOALS)) or {}
    removed = [path for path, value in edits.items() if value is None]
    edited_entries = {name.rpartition(".")[0] for name, _ in edits}
    dropped = [
        f"{reward}.{key}: {value}"
        for reward, goal in (_as_goals(from_file.get(_GOALS)) or {}).items()
        for key, value in _unmatched(goal, after.get(reward, {}))
        if (reward, None) not in removed and (reward, key) not in removed and reward not in edited_entries
    ]
    if dropped:
        logger.warning(
            f"The command line drops these of the recipe's {_GOALS}: {'; '.join(dropped)}. A reward without a bound is "
            f"maximized. To change one value and keep the others, write --{_GOALS}.REWARD.KEY VALUE."
        )


def _unmatched(goal: Any, other: Any) -> Iterator[tuple[str, Any]]:
    """The keys and values in the entries of `goal` for which `other` has no such key left."""
    left = Counter(key for entry in _entries(other) for key in entry)
    for key, value in (item for entry in _entries(goal) for item in entry.items()):
        left[key] -= 1
        if left[key] < 0:
            yield key, value


def _entries(goal: Any) -> list[dict[str, Any]]:
    return [entry for entry in (goal if isinstance(goal, list) else [goal]) if isinstance(entry, dict)]


def _as_goals(given: Any) -> dict[str, Any] | None:
    """A copy of each reward's entry or entries, or None where `given` is not of that form."""
    goals = (parse_yaml(given, _GOALS) if isinstance(given, str) else given) or {}
    if not isinstance(goals, dict) or not all(isinstance(goal, dict | list) for goal in goals.values()):
        return None
    return {
        str(name): [*map(copy.copy, goal)] if isinstance(goal, list) else dict(goal) for name, goal in goals.items()
    }
