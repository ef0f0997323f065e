"""A comparison's tables, as text for the terminal and the page alike. Each row begins with an arm's or a run's name."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from gd2po_trl.comparison.arms import Arm
from gd2po_trl.comparison.candidates import Candidate, Column
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.evaluation.verdict import BoundResult
from gd2po_trl.goals.goal import Goal
from gd2po_trl.reporting.text_tables import Cell, Table, join_words
from gd2po_trl.runs.stored_run import Cost

_LONGEST_SETTING = 200
_UNKNOWN = "–"


def tables(comparison: Comparison) -> dict[str, Table]:
    """The tables that have something to show, by title."""
    by_title = {
        f"{'Held-out' if comparison.is_held_out else 'Training'} rewards, with 95% intervals": _results(comparison),
        "Bounds": _bounds(comparison),
        "Completions": _completions(comparison),
        f"Differences from {comparison.arms[0].name}": _differences(comparison),
        "Settings that differ": _settings(comparison),
    }
    return {title: table for title, table in by_title.items() if table.rows and len(table.header) > 1}


def _results(comparison: Comparison) -> Table:
    header = ["run", *map(comparison.title, comparison.columns), *(name.replace("_", " ") for name in Cost._fields)]
    rows = []
    for arm in comparison.arms:
        costs = [_UNKNOWN if value is None else f"{value:,.{int(value < 10)}f}" for value in arm.cost]
        rows.append([arm.name, *(_result(comparison, arm, column) for column in comparison.columns), *costs])
    sizes = [f"{count:,} prompts of {name}" for name, count in comparison.prompts.items() if count]
    caption = f"A mean is over the {join_words(sizes)}, unless it says otherwise. " if sizes else ""
    caption += "Costs are of training, for one run."
    caption += " A row of several runs is their mean." * any(len(arm.runs) > 1 for arm in comparison.arms)
    return Table(header, rows, caption)


def _result(comparison: Comparison, arm: Arm, column: Column) -> Cell:
    """An arm's mean on a column, with its rows where they are not all of the set's prompts, and its failed calls."""
    cell = arm.estimate(column).show(comparison.number_format(column)).split(" ", 1)
    counts = sorted({len(run.compared[column].by_prompt) for run in arm.runs} - {0})
    if counts and counts != [comparison.prompts.get(column.set)]:
        cell.append(f"over {counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1))
    if failed := arm.failed_share(column):
        cell.append(f"({100 * failed:.3g}% failed)")
    return tuple(cell)


def _bounds(comparison: Comparison) -> Table:
    goals = comparison.bounds
    results = {run.name: run.results_by_goal() for arm in comparison.arms for run in arm.runs}
    judged = {column for each in results.values() for column in each}
    columns = sorted(judged, key=lambda column: (column.set, list(goals).index(column.reward)))
    titles = [(comparison.title(Column(name, goals[goal].reward)), goals[goal].describe()) for name, goal in columns]
    rows = [[name, *(_worst_slice(each.get(column, ())) for column in columns)] for name, each in results.items()]
    caption = "A bound is met when its whole interval is within it, as in gd2po verify."
    caption += f" Each level is loosened by {comparison.tolerance * 100:g}%." * bool(comparison.tolerance)
    caption += " Of several slices, the worst is shown, and summary.json has all." * any(g.per for g in goals.values())
    return Table(["run", *titles], rows, caption)


def _worst_slice(slices: Sequence[BoundResult]) -> Cell:
    if not slices:
        return _UNKNOWN
    worst = slices[0]
    cell = [] if worst.slice is None else [f"{worst.slice!r}:"]
    cell.append(worst.target.show(worst.mean))
    cell += [worst.target.show_interval(worst.interval)] if worst.interval else []
    cell += [] if worst.start is None else [f"(start {Goal().show(worst.start)})"]
    cell.append(", ".join(filter(None, [worst.word, worst.doubt])))
    counts = ", ".join(f"{count:,} {word}" for word, count in Counter(each.word for each in slices).items())
    return (*cell, f"({counts})") if slices[1:] else tuple(cell)


def _completions(comparison: Comparison) -> Table:
    """The completions' length, each reward's pass@k, and how often it was missing, where any run records them."""
    figures: dict[tuple[str, str], dict[Arm, list[float]]] = {}  # by title and format
    for run in comparison.runs if comparison.is_held_out else ():
        for title, spec, value in _figures_of_completions(comparison, run):
            if value is not None:
                figures.setdefault((title, spec), {}).setdefault(comparison.arm_of(run), []).append(value)
    columns = {"run": [arm.name for arm in comparison.arms]}
    for (title, spec), by_arm in figures.items():
        if spec != ",.0f" or any(map(any, by_arm.values())):  # a count that is 0 everywhere says nothing
            columns[title] = [f"{fmean(by_arm[arm]):{spec}}" if arm in by_arm else _UNKNOWN for arm in comparison.arms]
    caption = "Lengths are in tokens, and counts are of completions. Each is over all of a run's own prompts."
    return Table(list(columns), list(zip(*columns.values(), strict=True)), caption)


def _figures_of_completions(comparison: Comparison, run: Candidate) -> Iterator[tuple[str, str, float | None]]:
    """Yield the title, the format and the value of each."""
    for name in comparison.sets:
        yield comparison.title(Column(name, "length")), ",.1f", run.held_out[name].length.get("mean")
        yield comparison.title(Column(name, "cut off")), ".0%", run.held_out[name].length.get("cut_off")
    for column in comparison.columns:
        title, details = comparison.title(column), run.held_out[column.set].details.get(column.reward, {})
        yield from ((f"{title} pass@{k}", ".3f", mean) for k, mean in details.get("pass_at", {}).items())
        yield from ((f"{title} {kind}", ",.0f", details.get(kind)) for kind in ("missing", "failed"))


def _differences(comparison: Comparison) -> Table:
    rows = []
    for arm, gaps in comparison.differences.items():
        row: list[Cell] = [arm.name, " or ".join(dict.fromkeys(gap.paired_by or "nothing" for gap in gaps.values()))]
        for column, gap in gaps.items():
            figure = gap.estimate.show(f"+{comparison.number_format(column)}").split(" ", 1)
            row.append(tuple(figure) if gap.is_within_noise is False else (*figure, gap.verdict))
        rows.append(row)
    header = ["run", "paired by", *map(comparison.title, comparison.columns)]
    return Table(header, rows, "None is corrected for the number of comparisons.")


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
    return Table(["run", "settings"], rows, "After the first row, only those that are not as in it.", is_prose=True)


def _as_text(value: object) -> str:
    text = " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")
    return text if len(text) <= _LONGEST_SETTING else f"{text[: _LONGEST_SETTING - 1]}…"
