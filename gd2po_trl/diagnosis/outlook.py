"""What the goals can expect: where each bound stands, its signal, its reach, and whether a verdict could decide it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from gd2po_trl.diagnosis.reach import BoundColumn, Reweighting, bound_columns
from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.evaluation.limits import CONFIDENCE, fewest_prompts
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range, needs_a_range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import describe_slice
from gd2po_trl.reporting.bounds import MOST_SHOWN, more_slices

WITHIN_REACH = "within reach"
NEVER_SHOWN = "needs behaviour that these samples never show"
_LITTLE_SIGNAL = 0.1  # of the shortfall
_MOST_NAMED = 3
_MOST_CURVES = 12
_UNSEEN_WORST_VALUES = -math.log(1 - CONFIDENCE)
_HEADER = ("reward", "bound", "now", "prompts", "signal", "best", "by itself")


class HeldOut(NamedTuple):
    """What a recipe tells beyond its samples."""

    prompts: Mapping[
        str, Mapping[str, Mapping[str | None, int]]
    ]  # that a reward's `when` selects, by set, goal and slice
    answered: Mapping[str, float]  # by reward, the share of the sampled prompts that its `when` selects and it scores
    ranges: Mapping[str, Range | None]
    training_slices: Mapping[str, Sequence[str]]  # by column


@dataclass
class Outlook:
    """The outlook of all bounds. `content` goes into summary.json."""

    content: dict[str, Any] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    header: Sequence[str] = ()
    rows: list[list[str]] = field(default_factory=list)
    caption: str = (
        "Signal is the share of the shortfall that is in groups which vary. Best is the mean of each prompt's best "
        "sample. These rollouts are not held out, so this is no verdict."
    )


def outlook(simulation: Simulation, held_out: HeldOut | None) -> Outlook:
    goals = parse_goals(simulation.goals)
    columns = bound_columns(simulation, goals)
    unseen = list(_about_unseen_slices(columns, goals, simulation, held_out))
    if not columns:
        return Outlook()
    pairs = [(column, _describe(column, held_out)) for column in columns]
    order = {name: place for place, name in enumerate(goals)}
    pairs.sort(key=lambda pair: (order[pair[1]["goal"]], pair[1]["reach"] == WITHIN_REACH, -pair[1]["gap"]))
    entries = [entry for _, entry in pairs]
    reachable = [column for column, entry in pairs if entry["reach"] == WITHIN_REACH]
    reweighting = Reweighting(simulation.groups[simulation.is_latest].numpy())
    rivals = reweighting.rivals(reachable)
    content = {
        "bounds": entries,
        "together": WITHIN_REACH if len(reachable) == len(columns) and not rivals else NEVER_SHOWN,
        "rivals": [_name(column) for column in rivals],
        "curves": list(_curves(simulation, goals, reweighting, columns, [] if rivals else reachable)),
    }
    findings = [*unseen, *_about_reach(pairs, rivals, bool(unseen)), *_about_signal(pairs)]
    findings += _about_held_out(pairs, held_out) if held_out else []
    header = [*_HEADER, *["held out", "passes from"] * bool(held_out and held_out.prompts)]
    return Outlook(content, findings, header, [row[: len(header)] for row in _rows(pairs)])


def _describe(column: BoundColumn, held_out: HeldOut | None) -> dict[str, Any]:
    result, bound = column.result, column.bound
    best = column.group_extremes(bound.direction)
    varies = best != column.group_extremes(-bound.direction)
    shortfalls = (bound.direction * (bound.level - column.group_means)).clip(min=0)
    is_beyond = shortfalls > bound.rounding
    entry = {
        "goal": result.goal,
        "reward": result.reward,
        "slice": result.slice,
        "bound": result.bound,
        "side": bound.key,
        "level": bound.level,
        "mean": result.mean,
        "gap": result.gap,
        "prompts": result.prompts,
        "signal": float(shortfalls[is_beyond & varies].sum() / shortfalls[is_beyond].sum())
        if is_beyond.any()
        else None,
        "best": float(best.mean()),
        "reach": WITHIN_REACH if bound.gap(float(best.mean())) <= 0 else NEVER_SHOWN,
    }
    return entry | (_what_a_pass_takes(column, held_out) if held_out and held_out.prompts else {})


def _what_a_pass_takes(column: BoundColumn, held_out: HeldOut) -> dict[str, Any]:
    """The smallest set's prompts, the fewest that could do, and about the mean from which those would give a PASS."""
    goal, bound = column.goal, column.bound
    counts = (each[column.result.goal].get(column.result.slice, 0) for each in held_out.prompts.values())
    # A reward may also leave a prompt out by returning None, which only the samples show.
    prompts = round(min(filter(None, counts), default=0) * held_out.answered[goal.reward])
    is_binary = bool(np.isin(column.values, (0, 1)).all())
    ends = held_out.ranges.get(goal.reward)
    if ends is None and needs_a_range(goal):
        return {"held_out": prompts, "fewest_prompts": None, "passes_from": None, "needs_a_range": True}
    ends = ends if ends and not goal.share else ZERO_TO_ONE
    fewest = fewest_prompts(goal, ends)
    mean = None
    if prompts >= fewest and is_binary and ends == (0, 1) and (goal.share or not goal.is_relative):
        level = bound.level if bound.direction > 0 else 1 - bound.level
        share = (stats.binom.ppf(CONFIDENCE, prompts, min(max(level, 0), 1)) + 1) / prompts  # Clopper and Pearson's
        mean = float(share if bound.direction > 0 else 1 - share)
    elif prompts >= fewest:
        factor = goal.bounds[0].factor
        degrees_of_freedom = max(len(column.values) - len(column.group_means), 1)
        within = ((column.values - column.group_means[column.groups]) ** 2).sum() / degrees_of_freedom
        variance = (1 + factor**2) * within + (1 - factor) ** 2 * max(column.values.var() - within, 0)
        room = NormalDist().inv_cdf(CONFIDENCE) * math.sqrt(variance / prompts)
        worst, best = ends[:: bound.direction]
        stated = goal.bounds[0].level
        room += _UNSEEN_WORST_VALUES * max(bound.direction * (stated - worst + factor * best), 0) / prompts / 2
        mean = bound.level + bound.direction * room
    return {"held_out": prompts, "fewest_prompts": None if fewest == math.inf else fewest, "passes_from": mean}


def _curves(
    simulation: Simulation,
    goals: Mapping[str, Goal],
    reweighting: Reweighting,
    columns: Sequence[BoundColumn],
    held: Sequence[BoundColumn],
) -> Iterator[dict[str, Any]]:
    """The main reward against each goal's level, while the `held` bounds of the other goals stay at theirs."""
    weights = {n: w for n, w in simulation.active_weights.items() if goals.get(n, Goal()).is_maximized}
    if not weights:
        return
    main = max(weights, key=lambda name: abs(weights[name]))
    sign = math.copysign(1, weights[main])
    values = sign * simulation.latest[:, simulation.names.index(main)].numpy()
    for side in list(dict.fromkeys(map(_side_of, columns)))[:_MOST_CURVES]:
        moved = [column for column in columns if _side_of(column) == side]
        first = moved[0]
        others = [column for column in held if _side_of(column) != _side_of(first)]
        if first.goal.reward == main or not (curve := reweighting.curve(values, moved, others)):
            continue
        has_one_level = len({column.bound.level for column in moved}) == 1
        level = first.bound.level if has_one_level else 0.0
        quantity = "the share" if first.goal.share else f"the level of {first.goal.reward}"
        yield {
            "goal": first.result.goal,
            "title": f"{main} against {first.goal.reward} {first.goal.describe()}",
            "main": main,
            "quantity": quantity if has_one_level else "the change of each slice's level",
            "stated": level,
            "levels": [level + first.bound.direction * shift for shift in curve.shifts],
            "best": [sign * each for each in curve.main],
            "now": float(sign * np.nanmean(values)),
            "others_hold": bool(others),
        }


def _side_of(column: BoundColumn) -> tuple[str, str]:
    return column.result.goal, column.bound.key


def _name(column: BoundColumn) -> str:
    return f"{column.goal.reward} {column.result.bound}"


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_MOST_NAMED]) + f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)


def _about_reach(
    pairs: Sequence[tuple[BoundColumn, dict[str, Any]]], rivals: Sequence[BoundColumn], has_unseen: bool
) -> Iterator[str]:
    beyond = [
        f"{_name(column)}, where the best sample of each prompt gives {column.result.target.show(entry['best'])}"
        for column, entry in pairs
        if entry["reach"] != WITHIN_REACH
    ]
    further = "Training may find it, and more samples of each prompt may show it."
    if beyond:
        yield f"This {NEVER_SHOWN}: {_some(beyond)}. {further}"
    if rivals:
        names = _some([_name(column) for column in rivals])
        yield f"Each of these is within reach by itself, but meeting them together {NEVER_SHOWN}: {names}. {further}"
    elif len(pairs) > len(beyond):
        yield (
            f"{'The other levels' if beyond or has_unseen else 'All levels'} are within reach together: some choice "
            "among each prompt's own samples is within them all. A noisy grader makes that look easier than it is."
        )


def _about_signal(pairs: Sequence[tuple[BoundColumn, dict[str, Any]]]) -> Iterator[str]:
    flat = [_name(column) for column, entry in pairs if entry["gap"] > 0 and (entry["signal"] or 0) < _LITTLE_SIGNAL]
    if flat:
        yield (
            f"There is little or no signal for {_some(flat)}: the groups that miss the level hardly vary in it, so no "
            "weight can teach it. Raise num_generations or the temperature, grade more finely, or train on examples."
        )


def _about_unseen_slices(
    columns: Sequence[BoundColumn], goals: Mapping[str, Goal], simulation: Simulation, held_out: HeldOut | None
) -> Iterator[str]:
    for name, goal in goals.items():
        if not goal.per:
            continue
        known = held_out.training_slices[goal.per] if held_out else simulation.slices[goal.per]
        if unseen := sorted(set(known) - {column.result.slice for column in columns if column.result.goal == name}):
            slices = _some([describe_slice(goal, each).strip() for each in unseen])
            why = "Raise --num_prompts if it applies there." if held_out else "It needs recent values, and any start."
            yield f"Nothing here is about {goal.reward} {slices}, which the samples do not show. {why}"


def _about_held_out(pairs: Sequence[tuple[BoundColumn, dict[str, Any]]], held_out: HeldOut) -> Iterator[str]:
    if not held_out.prompts:
        yield "The recipe has no evaluation set, so nothing can show that a bound is met. Set eval_datasets."
        return
    small, tight, rangeless = [], [], []
    for column, entry in pairs:
        if entry.get("needs_a_range"):
            rangeless.append(column.goal.reward)
        elif entry["fewest_prompts"] is None:
            small.append(f"{_name(column)}, which no number of prompts can show")
        elif entry["passes_from"] is None:
            needed = f"{entry['held_out']:,} prompts where a flawless model needs {entry['fewest_prompts']:,}"
            small.append(f"{_name(column)}, with {needed}")
        elif entry["reach"] == WITHIN_REACH and column.bound.direction * (entry["passes_from"] - entry["best"]) > 0:
            tight.append(
                f"{_name(column)}, which passes only from about {column.result.target.show(entry['passes_from'])}"
            )
    if rangeless:
        yield (
            f"No bound on {_some([*dict.fromkeys(rangeless)])} can pass without a range. Add range: [LOW, HIGH] to "
            "the reward's entry, or clip: [LOW, HIGH] where its values have no ends."
        )
    if small:
        yield f"The evaluation set is too small to decide {_some(small)}."
    if tight:
        yield f"The evaluation set is small for {_some(tight)}. No choice among these samples gets that far."
    if not (small or tight or rangeless):
        yield "The evaluation set is large enough to decide every bound, for a model as far inside as the table says."


def _rows(pairs: Sequence[tuple[BoundColumn, dict[str, Any]]]) -> Iterator[list[str]]:
    for side in dict.fromkeys(_side_of(column) for column, _ in pairs):
        slices = [pair for pair in pairs if _side_of(pair[0]) == side]
        shown, others = slices[:MOST_SHOWN], slices[MOST_SHOWN:]
        for column, entry in shown:
            show = column.result.target.show
            now = f"{show(entry['mean'])}, {'outside' if entry['gap'] > 0 else 'within'}"
            signal = "not needed" if entry["signal"] is None else f"{entry['signal']:.0%}"
            reach = WITHIN_REACH if entry["reach"] == WITHIN_REACH else "needs new behaviour"
            lack = "no range" if entry.get("needs_a_range") else "too few"
            passes = lack if entry.get("passes_from") is None else show(entry["passes_from"])
            figures = [now, f"{entry['prompts']:,}", signal, show(entry["best"]), reach]
            yield [entry["reward"], entry["bound"], *figures, f"{entry.get('held_out', 0):,}", passes]
        if others:
            goal = others[0][0].goal
            outside = f"{sum(entry['gap'] > 0 for _, entry in others):,} outside"
            yield [goal.reward, more_slices(goal.per, len(others)), outside, *[""] * 6]
