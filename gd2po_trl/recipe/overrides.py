"""Flags that change one goal of a recipe, and the warning when a flag drops entries of one of its mappings."""

from collections.abc import Collection, Mapping
from typing import Any

from gd2po_trl.goals.language import GOAL_KEYS
from gd2po_trl.messages import UserError, excerpt, logger, suggest
from gd2po_trl.recipe.dialect import parse_yaml

_GOALS = "reward_goals"

# The new value, or None to remove it, by (reward,) or (reward, key).
GoalEdits = dict[tuple[str, ...], Any]


def split_goal_flags(flags: dict[str, list[str]]) -> tuple[dict[str, list[str]], GoalEdits]:
    """Take `--reward_goals.REWARD` and `--reward_goals.REWARD.KEY` out of `flags`, and parse their values."""
    others = {flag: words for flag, words in flags.items() if not flag.startswith(f"{_GOALS}.")}
    edits: GoalEdits = {}
    for flag in (flag for flag in flags if flag not in others):
        if len(flags[flag]) != 1 or not flags[flag][0].strip():
            raise UserError(f"--{flag} takes one value, such as '{{at_most: 400}}', a number or null.")
        name = flag.removeprefix(f"{_GOALS}.")
        reward, _, key = name.rpartition(".")  # a reward's name may have dots too
        key = key.replace("-", "_")
        path = (reward, key) if reward and key in GOAL_KEYS else (name,)
        (word,) = flags[flag]
        edits[path] = None if word in ("None", "none") else parse_yaml(word, f"--{flag}")
        if len(path) == 1 and not isinstance(edits[path], dict | None):
            raise UserError(
                f"--{flag} takes a goal such as '{{at_most: 400}}', or null; not {excerpt(word)}. For one of its keys, "
                f"write --{_GOALS}.REWARD.KEY, with one of {GOAL_KEYS}."
            )
    return others, edits


def edit_goals(given: Any, edits: GoalEdits) -> dict[str, Any] | None:
    """A copy of the `given` goals with the `edits` made."""
    goals = _as_goals(given)
    if goals is None:
        return given  # which gets its own error
    for path, value in edits.items():
        holder = goals if len(path) == 1 else goals.setdefault(path[0], {})
        if value is not None:
            holder[path[-1]] = value
        elif holder.pop(path[-1], None) is None:
            raise UserError(f"There is no {_GOALS}.{'.'.join(path)} to remove.{suggest(path[-1], holder)}")
    return {reward: goal for reward, goal in goals.items() if goal} or None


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
    dropped = [
        f"{reward}.{key}: {value}"
        for reward, goal in (_as_goals(from_file.get(_GOALS)) or {}).items()
        for key, value in goal.items()
        if key not in after.get(reward, {}) and (reward,) not in removed and (reward, key) not in removed
    ]
    if dropped:
        logger.warning(
            f"The command line drops these of the recipe's {_GOALS}: {'; '.join(dropped)}. A reward without a bound is "
            f"maximized. To change one value and keep the others, write --{_GOALS}.REWARD.KEY VALUE."
        )


def _as_goals(given: Any) -> dict[str, Any] | None:
    """A copy of each reward's goal, or None where `given` is not of that form."""
    goals = (parse_yaml(given, _GOALS) if isinstance(given, str) else given) or {}
    if not isinstance(goals, dict) or not all(isinstance(goal, dict) for goal in goals.values()):
        return None
    return {str(reward): dict(goal) for reward, goal in goals.items()}
