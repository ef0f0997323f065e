"""The keys with which open-r1's script sets its rewards up. Here they are `args` of those rewards."""

from typing import Any, NamedTuple

import pydantic

from gd2po_trl.credentials import redact
from gd2po_trl.messages import UserError, excerpt, logger
from gd2po_trl.rewards.from_open_r1 import EQUIVALENTS


class _RewardKey(NamedTuple):
    kind: type
    rewards: tuple[str, ...]  # by open-r1's names. Those take the key as it is
    factory: str | None = None  # a function of TRL's, and of open-r1's, that builds such a reward
    parameter: str | None = None  # the factory's name for the key


_CODE = ("code", "binary_code")
REWARD_KEYS = {
    **{
        key: _RewardKey(type(default), (name,), built_in, parameter)
        for name, (built_in, arguments) in EQUIVALENTS.items()
        for key, (parameter, default) in arguments.items()
    },
    "code_language": _RewardKey(str, ("code_format",)),
    "code_provider": _RewardKey(str, _CODE),
    "parallel_code_exec_per_proc": _RewardKey(int, _CODE),
    "e2b_router_url": _RewardKey(str, _CODE),
    "morph_router_url": _RewardKey(str, _CODE),
    "ioi_provider": _RewardKey(str, ("ioi_code",)),
    "code_eval_test_batch_size": _RewardKey(int, ("ioi_code", "cf_code")),
    "code_eval_scoring_mode": _RewardKey(str, ("cf_code",)),
}
_DESCRIPTIONS: dict[type, str] = {int: "a whole number", float: "a number", str: "text"}


def with_reward_args(values: dict[str, Any]) -> dict[str, Any]:
    """Move each of the `REWARD_KEYS` in `values` into the `args` of its rewards, and log one notice."""
    result = {key: value for key, value in values.items() if key not in REWARD_KEYS}
    given = result.get("reward_funcs")
    entries: list[Any] = list(given) if isinstance(given, list) else [given]
    notes = []
    for key in (key for key in values if key in REWARD_KEYS and values[key] is not None):
        value = _typed(key, values[key])
        arguments = {place: name for place, entry in enumerate(entries) if (name := _argument_for(key, entry))}
        for place, argument in arguments.items():
            entries[place] = _with_argument(entries[place], argument, value, key)
            result["reward_funcs"] = entries
            notes.append(f"{key} as {argument} of {entries[place]['func']}")
        if not arguments:
            reward = REWARD_KEYS[key].rewards[0]
            if key == "max_completion_len" and "max_completion_length" not in values:
                raise UserError(f"{key} is for the reward {reward!r}. Did you mean 'max_completion_length'?")
            notes.append(f"{key} as nothing, since there is no reward {reward!r}")
    if notes:
        logger.info(f"open-r1's keys are read as rewards' args: {'; '.join(notes)}.")
    return result


def _typed(key: str, value: Any) -> Any:
    kind = REWARD_KEYS[key].kind
    try:
        return pydantic.TypeAdapter(kind).validate_python(getattr(value, "number", value))
    except pydantic.ValidationError:
        raise UserError(f"{key} must be {_DESCRIPTIONS[kind]}, not {excerpt(redact(value, key))}.") from None


def _argument_for(key: str, entry: Any) -> str | None:
    """The name under which the reward of `entry` takes `key`. None where the key is not for that reward."""
    func = str(entry.get("func") if isinstance(entry, dict) else entry)
    _, rewards, factory, parameter = REWARD_KEYS[key]
    if func in rewards:
        return key
    return parameter if func.replace(":", ".").rpartition(".")[2] == factory else None


def _with_argument(entry: Any, argument: str, value: Any, key: str) -> dict[str, Any]:
    entry = entry if isinstance(entry, dict) else {"func": entry}
    if not isinstance(args := entry.get("args") or {}, dict):
        return entry  # which gets its own error
    if args.get(argument, value) != value:
        raise UserError(
            f"{key} stands for {argument} in the args of {entry['func']!r}, which is {excerpt(args[argument])} there. "
            "Remove one of them."
        )
    return {**entry, "args": {**args, argument: value}}
