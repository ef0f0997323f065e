"""A comparison's tables, as text for the terminal and the page alike."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from gd2po_trl.comparison.arms import Arm, Difference, arm_estimate
from gd2po_trl.comparison.candidates import join_words
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.shared_measures import Column
from gd2po_trl.evaluation.intervals import Estimate
from gd2po_trl.evaluation.verdict import BoundResult
from gd2po_trl.goals.goal import Goal
from gd2po_trl.runs.stored_run import Cost

_LONGEST_SETTING = 200
_UNKNOWN = "–"
Cell = str | tuple[str, ...]  # a figure may come with what is said of it, such as its interval


class Table(NamedTuple):
    """A table of text cells, with one row for each of its arms."""

    title: str
    caption: str
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    arms: list[Arm]  # of the rows
    is_prose: bool = False


def tables(comparison: Comparison) -> list[Table]:
    """The tables of results, bounds, further figures, differences and differing settings, unless they are empty."""
    return [
        table for make in (_results, _bounds, _details, _differences, _settings) if (table := make(comparison)).rows
    ]


def _results(comparison: Comparison) -> Table:
    shared = comparison.shared
    bounds = comparison.preferences.bounds
    rewards = [
        (shared.title(column), *([bounds[column.reward].describe_bounds()] if column.reward in bounds else []))
        for column in shared.columns
    ]
    costs = [name.replace("_", " ") for name in Cost._fields]
    header: list[Cell] = ["run", "", *rewards, *["bounds met"] * bool(bounds), *costs]
    formats = {column: f"z{comparison.number_format(column)}" for column in shared.columns}
    rows: list[list[Cell]] = [
        [
            arm.name,
            _rank(comparison, arm),
            *(_result(comparison, arm, column, spec) for column, spec in formats.items()),
            *([_bounds_met(comparison, arm)] if bounds else []),
            *(_UNKNOWN if value is None else f"{value:,.{int(value < 10)}f}" for value in arm.cost),
        ]
        for arm in comparison.arms
    ]
    tolerance = comparison.preferences.tolerance
    sizes = [f"{count:,} prompts of {name}" for name, count in shared.prompts.items() if count]
    caption = f"A mean is over the {join_words(sizes)}, unless it says otherwise. " if sizes else ""
    caption += "Costs are of training, for one run."
    caption += " A row of several runs is their mean." * any(len(arm.runs) > 1 for arm in comparison.arms)
    caption += f" A bound counts as met within {tolerance * 100:g}% of its level." * bool(bounds and tolerance)
    title = f"{'Held-out' if shared.is_held_out else 'Training'} rewards, with 95% intervals"
    return Table(title, caption, header, rows, comparison.arms)


def _result(comparison: Comparison, arm: Arm, column: Column, spec: str) -> Cell:
    """An arm's mean on a column, with its rows where they are not all of the set's prompts, and its failed calls."""
    by_seed = comparison.by_seed(arm, column)
    cell = _figure(arm_estimate(by_seed), spec)
    counts = sorted({len(measure.by_prompt) for measure in by_seed.values()} - {0})
    if counts and counts != [comparison.shared.prompts.get(column.set)]:
        cell += (f"over {counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1),)
    if failed := comparison.failed_share(arm, column):
        cell += (f"({100 * failed:.3g}% failed)",)
    return cell


def _rank(comparison: Comparison, arm: Arm) -> str:
    if comparison.best in arm.runs:
        return "best"
    return "Pareto" if len(comparison.candidates) > 1 and any(run in comparison.pareto for run in arm.runs) else ""


def _bounds_met(comparison: Comparison, arm: Arm) -> Cell:
    if len(arm.runs) > 1:
        met = f"all in {sum(map(comparison.meets_its_bounds, arm.runs))} of {len(arm.runs)} runs"
        undecided = sum(map(comparison.is_undecided, arm.runs))
    else:
        worst = [results[0].verdict for results in comparison.by_set_and_goal(arm.runs[0]).values()]
        met, undecided = f"{worst.count('pass')} of {len(worst)}", worst.count("undecided")
    return (met, f"({undecided} undecided)") if undecided else met


def _bounds(comparison: Comparison) -> Table:
    goals = comparison.preferences.bounds
    runs = [(arm, run) for arm in comparison.arms for run in arm.runs if goals]
    results = {run: comparison.by_set_and_goal(run) for _, run in runs}
    order = list(goals)
    columns = sorted(
        {column for each in results.values() for column in each}, key=lambda c: (c.set, order.index(c.reward))
    )
    rows = [
        [run.name, *(_worst_slice(each[c]) if c in each else _UNKNOWN for c in columns)]
        for run, each in results.items()
    ]
    titles = (
        (comparison.shared.title(Column(name, goals[goal].reward)), goals[goal].describe()) for name, goal in columns
    )
    header: list[Cell] = ["run", *titles]
    caption = "A bound is met when its whole interval is within it, as in gd2po verify."
    caption += " Of several slices, the worst is shown, and summary.json has all." * any(g.per for g in goals.values())
    return Table("Bounds", caption, header, rows, [arm for arm, _ in runs])


def _worst_slice(slices: Sequence[BoundResult]) -> Cell:
    worst = slices[0]
    cell = [] if worst.slice is None else [f"{worst.slice!r}:"]
    cell.append(worst.target.show(worst.mean))
    cell += [worst.target.show_interval(worst.interval)] if worst.interval else []
    cell += [] if worst.start is None else [f"(start {Goal().show(worst.start)})"]
    cell.append(", ".join(filter(None, [worst.word, worst.doubt])))
    counts = ", ".join(f"{count:,} {word}" for word, count in Counter(each.word for each in slices).items())
    return (*cell, f"({counts})") if slices[1:] else tuple(cell)


def _details(comparison: Comparison) -> Table:
    """The completions' length, each reward's pass@k, and how often it was missing, where any run records them."""
    shared = comparison.shared
    sets = shared.sets if shared.is_held_out else []
    figures: dict[tuple[str, str], dict[Arm, list[float]]] = {}  # by title and format
    for run in comparison.candidates:
        found = []
        for name in sets:
            length = run.held_out[name].length
            place = f" on {name}" * (len(sets) > 1)
            found += [(f"length{place}", ",.1f", length.get("mean")), (f"cut off{place}", ".0%", length.get("cut_off"))]
        for column in shared.columns if sets else ():
            details = run.held_out[column.set].details.get(column.reward, {})
            title = shared.title(column)
            found += [(f"{title} pass@{k}", ".3f", mean) for k, mean in details.get("pass_at", {}).items()]
            found += [(f"{title} {kind}", ",.0f", details.get(kind)) for kind in ("missing", "failed")]
        for title, spec, value in found:
            if value is not None:
                figures.setdefault((title, spec), {}).setdefault(comparison.arm_of(run), []).append(value)
    # A count that is 0 everywhere says nothing.
    shown = {key: by_arm for key, by_arm in figures.items() if key[1] != ",.0f" or any(map(any, by_arm.values()))}
    rows = [
        [
            arm.name,
            *(f"{fmean(by_arm[arm]):{spec}}" if arm in by_arm else _UNKNOWN for (_, spec), by_arm in shown.items()),
        ]
        for arm in (comparison.arms if shown else ())
    ]
    caption = "Lengths are in tokens, and counts are of completions. Each is over all of a run's own prompts."
    return Table("Completions", caption, ["run", *(title for title, _ in shown)], rows, comparison.arms)


def _differences(comparison: Comparison) -> Table:
    first, *others = comparison.arms
    rows: list[list[Cell]] = []
    for arm, gaps in comparison.differences.items():
        pairing = " or ".join(dict.fromkeys(gap.paired_by or "nothing" for gap in gaps.values()))
        rows.append([arm.name, pairing, *(_show(gap, comparison.number_format(each)) for each, gap in gaps.items())])
    header = ["run", "paired by", *map(comparison.shared.title, comparison.shared.columns)]
    caption = "None is corrected for the number of comparisons."
    return Table(f"Differences from {first.name}", caption, header, rows, others)


def _figure(estimate: Estimate, spec: str) -> tuple[str, ...]:
    return tuple(estimate.show(spec).split(" ", 1))


def _show(gap: Difference, spec: str) -> Cell:
    return (*_figure(gap.estimate, f"+z{spec}"), *([] if gap.is_within_noise is False else [gap.verdict]))


def _settings(comparison: Comparison) -> Table:
    first = comparison.arms[0]
    rows = []
    for arm in comparison.arms if comparison.settings else ():
        lines = [
            f"{name}: {_as_text(values[arm])}" if arm in values else f"{name} is not recorded"
            for name, values in comparison.settings.items()
            if arm is first or (arm in values, values.get(arm)) != (first in values, values.get(first))
        ]
        rows.append([arm.name, "\n".join(lines) or "the same"])
    caption = "After the first row, only those that are not as in it."
    return Table("Settings that differ", caption, ["run", "settings"], rows, comparison.arms, is_prose=True)


def _as_text(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= _LONGEST_SETTING else f"{text[: _LONGEST_SETTING - 1]}…"
