"""Shows a verdict with its evidence, the worst completions of each bound: in the terminal, and as a page."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes

from gd2po_trl.common.messages import printable
from gd2po_trl.goals.slices import MOST_SLICES
from gd2po_trl.goals.standing import NO_START
from gd2po_trl.goals.verdict import BoundVerdict, Verdict, goal_of, goal_with
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, Chart, label, tidy, write_page
from gd2po_trl.reporting.text_tables import print_table
from gd2po_trl.reporting.verdict_text import Before, by_bound, name_of, remarks, statement, verdict_table
from gd2po_trl.rewards.scored_set import ScoredSet
from gd2po_trl.runs.layout import VERDICT_PAGE

_ON_THE_PAGE = 10  # completions for each bound
_SLICES_ON_THE_PAGE = 6  # of each bound, with a chart and completions. The table has all
_IN_THE_TERMINAL = {"pass": 1, "undecided": 3, "fail": 3}
_PAGE_CHARACTERS, _TERMINAL_CHARACTERS = 20_000, 100
_COLOURS = {"pass": BLUE, "fail": ORANGE, "undecided": GREY}


class Example(NamedTuple):
    """A completion that speaks against a bound."""

    value: str
    row: int  # of its set, from 1
    prompt: str
    completion: str


def print_verdict(verdict: Verdict, sets: Mapping[str, ScoredSet], before: Before) -> None:
    """Print the worst completions, the table, and last the verdict itself."""
    for entry in (worst[0] for worst, _ in by_bound(verdict, 1)):
        if examples := _worst(entry, sets[entry["set"]])[: _IN_THE_TERMINAL[entry["verdict"]]]:
            print(f"\nThe worst for {_on_one_line(name_of(verdict, entry))}:")
        for example in examples:
            print(f"  {example.value}, in row {example.row}")
            print(f"    prompt:     {_on_one_line(example.prompt, _TERMINAL_CHARACTERS)}")
            print(f"    completion: {_on_one_line(example.completion, 2 * _TERMINAL_CHARACTERS)}")
    table = verdict_table(verdict, before)
    print_table("Verdict", table.header, table.rows, table.caption)
    for line in (*remarks(verdict), statement(verdict)):
        print(_on_one_line(line), flush=True)


def write_verdict_page(folder: Path, verdict: Verdict, sets: Mapping[str, ScoredSet], before: Before) -> None:
    bounds = [
        (name_of(verdict, entry), entry) for worst, _ in by_bound(verdict, _SLICES_ON_THE_PAGE) for entry in worst
    ]
    write_page(
        folder / VERDICT_PAGE,
        "reporting/verdict.html",
        verdict=verdict,
        statement=statement(verdict),
        remarks=remarks(verdict),
        table=verdict_table(verdict, before, MOST_SLICES),
        charts=[Chart(name, partial(_draw_interval, entry), entry["verdict"].upper(), 1.3) for name, entry in bounds],
        evidence=[(name, entry, _worst(entry, sets[entry["set"]])) for name, entry in bounds],
    )


def _worst(entry: BoundVerdict, scored: ScoredSet) -> list[Example]:
    """The completions beyond the level, then those whose call has failed, then the others; each the worst first."""
    goal = goal_with(within) if (within := entry.get("within")) else goal_of(entry)
    if entry["level"] is None or entry["doubt"] == NO_START:
        return []
    ranked = []
    for row, samples in enumerate(scored.samples, 1):
        is_in_slice = entry["slice"] is None or scored.slices[entry["per"] or ""][row - 1] == entry["slice"]
        for each in samples if is_in_slice else ():
            if entry["reward"] in each.failed:
                ranked.append(((1, 0.0), "the call failed", row, each))
            elif (value := each.rewards[entry["reward"]]) is not None:
                ranked.append(((2 * (goal.gap(value) > 0), goal.gap(value)), goal.show(value), row, each))
    ranked.sort(key=lambda item: item[0], reverse=True)
    if ranked and ranked[0][0] == ranked[-1][0] <= (0, 0):  # all have one value, which is within the bound
        return []
    return [
        Example(value, row, _shortened(each.prompt, _PAGE_CHARACTERS), _shortened(each.completion, _PAGE_CHARACTERS))
        for _, value, row, each in ranked[:_ON_THE_PAGE]
    ]


def _shortened(text: str, length: int) -> str:
    """Cut out the middle, since a prompt's question and a completion's answer are at the end."""
    return text if len(text) <= length else f"{text[: length // 4]} … {text[length // 4 - length :]}"


def _on_one_line(text: str, length: int = _PAGE_CHARACTERS) -> str:
    return printable(_shortened(text, length)).replace("\n", r"\n")


def _draw_interval(entry: BoundVerdict, axes: Axes) -> None:
    colour = _COLOURS[entry["verdict"]]
    interval = entry["interval"] or ()
    axes.plot(interval, [0] * len(interval), "|-", color=colour, linewidth=2.5, markersize=14)
    if entry["mean"] is not None:
        axes.plot(entry["mean"], 0, "o", color=colour, markersize=8)
    axes.margins(x=0.15)
    if (level := entry["level"]) is not None:
        axes.axvline(level, color="black", linestyle="--", linewidth=1)
        ends = axes.get_xlim()
        axes.axvspan(ends[entry["side"] == "at_most"], level, color=ORANGE, alpha=0.12, linewidth=0)
        axes.set_xlim(ends)
    axes.set(yticks=[], xlabel="share of the completions" if entry.get("within") else label(entry["reward"]))
    tidy(axes)
    axes.spines["left"].set_visible(False)
