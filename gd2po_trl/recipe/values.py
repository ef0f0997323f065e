"""Gives a recipe's values and a command line's words their types, and applies the flags to the recipe."""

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
from gd2po_trl.recipe.files import SpeltNumber, parse_yaml

Field = dataclasses.Field[Any]

_MAX_UNKNOWN_KEYS = 50
_STRICT_KEYS = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_ALSO_TAKE_BOOLEANS = ("resume_from_checkpoint", "scale_rewards", "include_num_input_tokens_seen")
_DESCRIPTIONS = {
    list: "a list",
    dict: "a mapping",
    float: "a number",
    int: "a whole number",
    str: "text",
    bool: "true or false",
}
_NOTHING = ("null", "None", "none", "~")
GOALS = "reward_goals"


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
    return [
        # A key may be a whole line of a .env file.
        f"Unknown key {excerpt(re.sub(r'(?s)=.*', '=…', str(key)))} {where}.{suggest(key, known, cutoff=0.8)}"
        for key in [key for key in keys if key not in known][:_MAX_UNKNOWN_KEYS]
    ]


def _from_words(field: Field, words: list[str]) -> Any:
    """Parse the words after a flag into a value for `field`. Lists and mappings may be written as YAML or JSON."""
    flag = f"--{field.name}"
    kinds = _allowed_types(field.type, field.name)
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
    kinds = _allowed_types(field.type, field.name)
    if isinstance(value, SpeltNumber):
        value = value.spelling if str in kinds and not kinds & {int, float} else value.number
    # pydantic would make a float of an int, which would change the digest by which a finished run is known.
    if type(value) in kinds & {bool, int, str} or (type(value) is int and float in kinds):
        return value
    if value is None and field.default is None:
        return None
    if value is False and field.default in ("no", "steps", "none", "every_save"):  # YAML reads `no` as false
        return "none" if field.default == "none" else "no"
    is_lone_item = isinstance(value, str) and list in kinds and dict not in kinds
    return validated(field.name, field.type, [value] if is_lone_item else value)


def validated(name: str, annotation: Any, value: Any) -> Any:
    """Convert the value of the setting `name` to `annotation` with pydantic, and put its error into plain words."""
    kinds = _allowed_types(annotation, name)
    try:
        if not isinstance(value, bool):  # which pydantic would take for a number
            # In a list, since a dataclass by itself takes no config.
            return pydantic.TypeAdapter(list[annotation], config=_STRICT_KEYS).validate_python([value])[0]
    except pydantic.ValidationError as error:
        detail = max(error.errors(), key=lambda item: (item["type"].startswith("unexpected"), len(item["loc"])))
        key = detail["loc"][-1]
        if detail["type"].startswith("unexpected"):
            raise UserError(f"{name}: unknown key {key!r}.{suggest(key, _nested_keys(annotation))}") from None
        if detail["type"] == "missing":
            raise UserError(f"{name}: an entry has no {key!r}.") from None
        if kinds & {list, dict} and len(detail["loc"]) > 1 and not isinstance(detail["input"], dict | list):
            shown = excerpt(redact(detail["input"], key))
            raise UserError(f"{name}: {shown} does not fit. {detail['msg']}.") from None
    allowed = " or ".join(text for kind, text in _DESCRIPTIONS.items() if kind in kinds)
    raise UserError(f"{name} must be {allowed}, not {excerpt(redact(value, name))}.")


def _nested_keys(annotation: Any) -> list[str]:
    if dataclasses.is_dataclass(annotation):
        return [field.name for field in dataclasses.fields(annotation)]
    return [key for argument in typing.get_args(annotation) for key in _nested_keys(argument)]


def _allowed_types(annotation: Any, name: str) -> set[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = {typing.get_origin(kind) or kind for kind in (typing.get_args(annotation) if is_union else [annotation])}
    return kinds | {bool} if name in _ALSO_TAKE_BOOLEANS or typing.Literal in kinds else kinds


def apply_flags(values: dict[str, Any], flags: dict[str, list[str]], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Override a recipe's `values` with the command line's `flags`, and warn of what a replaced mapping drops."""
    result = values | {key: _from_words(fields[key], words) for key, words in flags.items() if key in fields}
    for key in flags:
        is_replaced = key != GOALS and isinstance(values.get(key), dict) and isinstance(result[key], dict)
        if is_replaced and (names := [str(name) for name in values[key] if name not in result[key]]):
            logger.warning(f"--{key} replaces the recipe's whole mapping, and so drops {', '.join(names)}.")
    goal_flags = {flag: words for flag, words in flags.items() if flag.startswith(f"{GOALS}.")}
    if not (goal_flags or GOALS in flags) or (goals := _as_goals(result.get(GOALS))) is None:
        return result  # malformed goals get their own error
    for flag, words in goal_flags.items():
        _edit_goal(goals, flag, words)
        kept = {reward: _entries(goal) if isinstance(goal, list) else goal for reward, goal in goals.items()}
        result[GOALS] = {reward: goal for reward, goal in kept.items() if goal} or None
    dropped = []
    for reward, goal in (_as_goals(values.get(GOALS)) or {}).items():
        words = goal_flags.get(f"{GOALS}.{reward}", ["null"])
        if GOALS in flags or words[0] not in _NOTHING:
            dropped += [f"{reward}.{item}" for item in _lost_items(goal, goals.get(reward))]
    if dropped:
        logger.warning(
            f"The command line drops these of the recipe's {GOALS}: {'; '.join(dropped)}. A reward without a bound is "
            f"maximized. To change one value and keep the others, write --{GOALS}.REWARD.KEY VALUE."
        )
    return result


def _edit_goal(goals: dict[str, Any], flag: str, words: list[str]) -> None:
    """Apply one `--reward_goals.REWARD[.ENTRY][.KEY]` to `goals`. The value null removes what the flag names."""
    if len(words) != 1 or not words[0].strip():
        raise UserError(f"--{flag} takes one value, such as '{{at_most: 400}}', 'start * 0.7', a number or null.")
    value = None if words[0] in _NOTHING else parse_yaml(words[0], f"--{flag}")
    reward, number, key = _parse_goal_flag(flag, goals)
    if key is None and not isinstance(value, dict | list | None):
        raise UserError(
            f"--{flag} takes a goal such as '{{at_most: 400}}', or null; not {excerpt(words[0])}. For one of its keys, "
            f"write --{GOALS}.REWARD.KEY, with one of {GOAL_KEYS}."
        )
    holder = goals
    if number is not None or key is not None:
        is_list = isinstance(goal := goals.get(reward, {}), list)
        entries = list(goal) if is_list else [goal]
        place = _place_of_entry(entries, reward, number, key)
        holder = next((dict(entry) for entry in _entries(entries[place : place + 1])), {})  # YAML may have aliased it
        # A removed entry stays as None, so that the numbers in later flags still fit.
        entries[place : place + 1] = [holder if key else value]
        goals[reward] = entries if is_list or number is not None else holder
        if key is None:
            return
    if value is not None:
        holder[key or reward] = value
    elif holder.pop(key or reward, None) is None:
        raise UserError(f"There is no {flag} to remove.{suggest(key or reward, holder)}")


def _parse_goal_flag(flag: str, rewards: Collection[str]) -> tuple[str, int | None, str | None]:
    """Split a flag into the reward, the entry's number and the key. A reward's name may have dots and digits too."""
    name = flag.removeprefix(f"{GOALS}.")
    start, _, last = name.rpartition(".")
    name, key = (start, last.replace("-", "_")) if start and last.replace("-", "_") in GOAL_KEYS else (name, None)
    numbered = re.fullmatch(r"(.+)\.(\d{1,8})", name)
    if numbered and name not in rewards and numbered[1] in rewards:
        return numbered[1], int(numbered[2]), key
    return name, None, key


def _place_of_entry(entries: list[Any], reward: str, number: int | None, key: str | None) -> int:
    """Find the entry that a flag changes: that of its `number`, or else the only one, or the only one with `key`."""
    if number is not None:
        if not 1 <= number <= len(entries) + 1:  # one past the last adds an entry
            raise UserError(f"There is no {GOALS}.{reward}.{number}: its entries count from 1 to {len(entries)}.")
        return number - 1
    found = [place for place, entry in enumerate(entries) if isinstance(entry, dict) and key in entry]
    if len(found) != 1 and len(entries) != 1:
        raise UserError(
            f"{GOALS} of {reward!r} has {len(entries)} entries, and {len(found) or 'none'} of them with {key}. "
            f"Name one by its number, as in --{GOALS}.{reward}.{len(entries)}.{key}."
        )
    return found[0] if found else 0


def _lost_items(old: Any, new: Any) -> Iterator[str]:
    """Yield each `key: value` of a reward's `old` goal whose key the `new` one lacks."""
    left = Counter(key for entry in _entries(new) for key in entry)
    for key, value in (item for entry in _entries(old) for item in entry.items()):
        left[key] -= 1
        if left[key] < 0:
            yield f"{key}: {value}"


def _entries(goal: Any) -> list[dict[str, Any]]:
    """A reward's goal as a list of entries, without the removed ones."""
    entries = [entry for entry in (goal if isinstance(goal, list) else [goal]) if entry is not None]
    if not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"Each entry of {GOALS} must be a mapping, such as {{at_most: 400}}; not {excerpt(goal)}.")
    return entries


def _as_goals(given: Any) -> dict[str, Any] | None:
    """Each reward's entry or entries by its name, or None where `given` is not of that form."""
    goals = (parse_yaml(given, GOALS) if isinstance(given, str) else given) or {}
    is_sound = isinstance(goals, dict) and all(isinstance(goal, dict | list) for goal in goals.values())
    return {str(name): goal for name, goal in goals.items()} if is_sound else None
