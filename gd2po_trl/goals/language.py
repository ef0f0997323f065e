"""Reads and checks `reward_goals`. Imports no torch, so that a command can refuse a bad goal at once."""

import graphlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from numbers import Real

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.goals.goal import Bound, Goal

GOAL_KEYS = ("at_least", "at_most", "share", "per", "only_if", "weight", "train")
MOST_ENTRIES = 32  # of one reward
_EXAMPLE = "{format: {at_least: 0.95}}"
_OTHER_WORDS = {"min": "at_least", "max": "at_most", "floor": "at_least", "ceiling": "at_most", "by": "per"}
_RELATIVE_LEVEL = re.compile(r"start(?: ?([-+*]) ?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))?", re.ASCII)
_TYPESET_SIGNS = str.maketrans("−–×", "--*")
_LONGEST_LEVEL = 100  # characters


def parse_goals(given: object) -> dict[str, Goal]:
    """Read `reward_goals` into goals by name. A goal comes after the rewards that its `only_if` names."""
    if not isinstance(given, Mapping | None):
        raise UserError(f"reward_goals must be a mapping such as {_EXAMPLE}, not {excerpt(given)}.")
    goals: dict[str, Goal] = {}
    for reward, entries in (given or {}).items():
        goals |= _named(str(reward), _parse_entries(str(reward), entries), taken={*map(str, given or {})})
    try:
        order = graphlib.TopologicalSorter({name: goal.only_if for name, goal in goals.items()}).static_order()
        ranks = {name: rank for rank, name in enumerate(order)}
    except graphlib.CycleError as error:
        circle = " only if ".join(reversed(error.args[1]))
        raise UserError(f"reward_goals: a condition depends on itself, in a circle: {circle}.") from None
    return dict(sorted(goals.items(), key=lambda item: ranks[item[0]] if item[1].only_if else -1))


def check_reward_names(goals: Mapping[str, Goal], names: Sequence[str]) -> None:
    """Refuse goals that name a reward which is not among `names`."""
    for name in (name for goal in goals.values() for name in (goal.reward, *goal.only_if)):
        if name not in names:
            raise UserError(
                f"reward_goals names {name!r}, which is no reward.{suggest(name, names)} The rewards: {list(names)}."
            )
    for name in further_goals(goals).keys() & names:
        raise UserError(f"A goal of {goals[name].reward!r} is logged as {name!r}, like a reward. Rename that reward.")


def further_goals(goals: Mapping[str, Goal]) -> dict[str, Goal]:
    """The goals with a name of their own: those with `per`, `share` or `start`, and a list's other bounds."""
    return {name: goal for name, goal in goals.items() if name != goal.reward}


def steering_goals(goals: Mapping[str, Goal]) -> dict[str, Goal]:
    """The goals as training sees them. A reward that has only bounds with `train: false` is left with no weight."""
    return {
        name: goal if goal.train else Goal(reward=name, is_placeholder=True)
        for name, goal in goals.items()
        if goal.train or name == goal.reward
    }


def has_a_floor(goals: Mapping[str, Goal], reward: str, direction: int) -> bool:
    """Whether a bound limits how much worse `reward` may get. It is better upwards for `direction` +1."""
    return any(
        bound.direction == direction for goal in goals.values() if goal.reward == reward for bound in goal.bounds
    )


def rewards_outside_training(goals: Mapping[str, Goal], also_needed: Collection[str] = ()) -> set[str]:
    """The rewards that training never calls: they have only bounds with `train: false`, and decide no `only_if`."""
    steering = (goal for goal in goals.values() if goal.train and not goal.is_placeholder)
    needed = {name for goal in steering for name in (goal.reward, *goal.only_if)}
    return {goal.reward for goal in goals.values()} - needed - {*also_needed}


def keep_fraction_under(goals: Mapping[str, Goal], conflict_filter: str, given: float | None) -> float | None:
    """The `target_keep_fraction` to use: the `given` one, or all rollouts where there is a bound.

    A bound is a trade-off that the user has asked for, and the filter drops exactly the rollouts that make it.
    """
    has_bound = any(goal.bounds and goal.train for goal in goals.values())
    return 1.0 if has_bound and conflict_filter == "snr" and given is None else given


def check_no_contradiction(where: str, goals: Sequence[Goal]) -> None:
    """Refuse goals of one reward among which a floor is above a ceiling, so that no model could meet both."""
    for low, high in product(goals, goals):
        # A mean can be on one side and most rollouts on the other, and two small shares need not overlap.
        shares = [goal.share for goal in (low, high) if goal.share]
        if low is high or not shares or sum(shares) > 1:
            for floor, ceiling in product(low.bounds, high.bounds):
                if (floor.direction, ceiling.direction) == (1, -1):
                    _check_band(floor, ceiling, where)


def _named(reward: str, entries: list[Goal], taken: set[str]) -> dict[str, Goal]:
    """Name each entry of a reward. A name leaves the levels out, so that a resumed run may change those."""
    steering = [goal for goal in entries if goal.train] or entries
    candidates = [goal for goal in steering if not goal.bounds] or [goal for goal in steering if goal.is_plain]
    if candidates:
        own = candidates[0]
    else:
        has_one_condition = all(goal.only_if == steering[0].only_if for goal in steering)
        own = Goal(only_if=steering[0].only_if if has_one_condition else {}, reward=reward, is_placeholder=True)
    named = {reward: own}
    for goal in (goal for goal in entries if goal is not own):
        traits = {"start": goal.needs_start, "share": goal.share, f"per_{goal.per}": goal.per}
        stem = f"{reward}.{'_'.join(trait for trait, has_it in traits.items() if has_it) or 'mean'}"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        named[next(name for name in names if name not in named and name not in taken)] = goal
    return named


def _parse_entries(reward: str, given: object) -> list[Goal]:
    where = f"reward_goals of {reward!r}"
    if not isinstance(given, list | tuple):
        entries = [_parse_entry(where, given)]
    elif 1 <= len(given) <= MOST_ENTRIES:
        entries = [_parse_entry(f"{where}, entry {number}", entry) for number, entry in enumerate(given, 1)]
    else:
        raise UserError(f"{where} is a list of {len(given):,} entries, and must have 1 to {MOST_ENTRIES}.")
    if len(maximizing := [number for number, goal in enumerate(entries, 1) if not goal.bounds]) > 1:
        raise UserError(f"{where}: entries {maximizing[0]} and {maximizing[1]} have no bound. Join them into one.")
    check_no_contradiction(f"{where}: its entries contradict each other", entries)
    # A verdict compares reward − factor * start, so the sides of a band with two factors are goals of their own.
    return [
        replace(goal, bounds=bounds, reward=reward)
        for goal in entries
        for is_split in [not goal.share and len({bound.factor for bound in goal.bounds}) > 1]
        for bounds in ([(bound,) for bound in goal.bounds] if is_split else [goal.bounds])
    ]


def _parse_entry(where: str, entry: object) -> Goal:
    if not isinstance(entry, Mapping):
        advice = " To maximize the reward, write {}." * (entry is None)
        raise UserError(
            f"{where} must be a mapping with some of {GOAL_KEYS}, as in {_EXAMPLE}; not {excerpt(entry)}.{advice}"
        )
    for key in entry:
        if key not in GOAL_KEYS:
            nearest = suggest(_OTHER_WORDS.get(key, key), GOAL_KEYS)
            raise UserError(f"{where}: unknown key {excerpt(key)}.{nearest} The keys: {GOAL_KEYS}.")
    sides = (("at_least", 1), ("at_most", -1))
    bounds = tuple(_parse_bound(direction, entry[key], f"{where}: {key}") for key, direction in sides if key in entry)
    for key in (key for key in ("share", "per", "train") if key in entry and not bounds):
        raise UserError(f"{where}: {key} needs a bound beside it, at_least or at_most.")
    if not isinstance(train := entry.get("train", True), bool):
        raise UserError(f"{where}: train must be true or false, not {excerpt(train)}.")
    if not train and (entry.keys() & {"weight", "only_if"} or any(bound.schedule for bound in bounds)):
        raise UserError(f"{where}: weight, only_if and schedules act only in training, and it has train: false.")
    goal = Goal(
        bounds,
        train=train,
        only_if=_parse_condition(entry["only_if"], where) if "only_if" in entry else {},
        share=_parse_share(entry["share"], where) if "share" in entry else None,
        per=_parse_column(entry["per"], where) if "per" in entry else None,
    )
    check_no_contradiction(where, [goal])
    if not isinstance(entry.get("weight"), Mapping):
        return replace(goal, weight=_number(entry["weight"], f"{where}: weight") if "weight" in entry else None)
    if bounds:
        raise UserError(
            f"{where}: as a weight, a schedule cannot go with a bound, under which the trainer sets the weight. "
            "The bound's level can be a schedule."
        )
    points = _parse_steps(entry["weight"], f"{where}: weight").items()
    return replace(goal, schedule={step: _number(value, f"{where}: weight at step {step}") for step, value in points})


def _parse_bound(direction: int, given: object, where: str) -> Bound:
    if not isinstance(given, Mapping):
        level, factor = _parse_level(given, where)
        return Bound(direction, level, factor=factor)
    points = _parse_steps(given, where)
    levels, factors = zip(
        *(_parse_level(each, f"{where} at step {step}") for step, each in points.items()), strict=True
    )
    return Bound(direction, levels[-1], tuple(zip(points, levels, strict=True)), factors[-1], factors)


def _parse_level(given: object, where: str) -> tuple[float, float]:
    """Parse a level into (a, b), where it is a + b * start. Text is matched, and never evaluated."""
    if not isinstance(given, str):
        return _number(given, where), 0.0
    text = " ".join(given[:_LONGEST_LEVEL].lower().translate(_TYPESET_SIGNS).split())
    if len(given) > _LONGEST_LEVEL or not (match := _RELATIVE_LEVEL.fullmatch(text)):
        raise UserError(
            f"{where} must be a finite number, or one of the forms start, start - 0.02, start + 1 and start * 0.7; "
            f"not {excerpt(given)}."
        )
    number = _number(float(match[2] or 0), where)
    if match[1] != "*":
        return -number if match[1] == "-" else number, 1.0
    if not number:
        raise UserError(f"{where} is {excerpt(given)}, which is always 0. Write that number.")
    return 0.0, number


def _check_band(floor: Bound, ceiling: Bound, where: str) -> None:
    for step in sorted(dict(floor.schedule + ceiling.schedule)) or [0]:
        least, most = floor.at(step), ceiling.at(step)
        is_comparable = bool(least.factor) == bool(most.factor)  # otherwise only once `start` is measured
        excess = (least.level - most.level, least.factor - most.factor)
        if is_comparable and min(excess) >= 0 and max(excess) > 0:
            when = f" at step {step}" if floor.schedule or ceiling.schedule else ""
            advice = " For a reward that is negative, add to start or subtract from it." * bool(excess[1])
            raise UserError(
                f"{where}: at_least {least.describe_level()} is above at_most {most.describe_level()}{when}.{advice}"
            )


def _parse_share(share: object, where: str) -> float:
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share < 1:  # type: ignore[operator]
        raise UserError(f"{where}: share must be a number above 0 and below 1, such as 0.99; not {excerpt(share)}.")
    return float(share)


def _parse_column(column: object, where: str) -> str:
    if not isinstance(column, str) or not column.strip():
        advice = " For several, give each an entry of its own." * isinstance(column, list | tuple)
        raise UserError(f"{where}: per must name one column of the data, not {excerpt(column)}.{advice}")
    return column


def _parse_condition(condition: object, where: str) -> dict[str, float | None]:
    if isinstance(condition, Mapping) and condition:
        return {str(name): _number(least, f"{where}: only_if of {name!r}") for name, least in condition.items()}
    names = list(condition) if isinstance(condition, list | tuple) else [condition]
    if not names or not all(isinstance(name, str) for name in names):
        raise UserError(
            f"{where}: only_if must name a reward, or map rewards to their least values; not {excerpt(condition)}."
        )
    return dict.fromkeys(map(str, names))


def _parse_steps(points: Mapping[object, object], where: str) -> dict[int, object]:
    """A schedule's values by step, in order."""
    steps = [str(step) for step in points]  # JSON has only text for keys
    if (
        not steps
        or not all(step.isdecimal() and len(step) < 16 for step in steps)
        or len({*map(int, steps)}) < len(steps)
    ):
        raise UserError(
            f"{where}: a schedule maps distinct optimizer steps, from 0, to numbers; not {excerpt(points)}."
        )
    return dict(sorted(zip(map(int, steps), points.values(), strict=True), key=lambda point: point[0]))


def _number(value: object, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) < 1e38:  # type: ignore[operator]
        raise UserError(f"{what} must be a finite number, not {excerpt(value)}.")
    return float(value)
