"""A verdict in words and tables, for the terminal, the page and the model card alike."""

from collections.abc import Mapping
from typing import NamedTuple

from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.standing import CALLS_FAILED, NO_VALUES
from gd2po_trl.goals.verdict import BoundVerdict, Verdict, goal_of

Before = Mapping[tuple[str, str], float]  # the means before training, by set and reward

_MOST_NAMED = 5


class VerdictTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    caption: str


def verdict_table(verdict: Verdict, before: Before | None = None) -> VerdictTable:
    """A row for each bound, and then one for each other reward."""

    def start(set_name: str, reward: str, goal: Goal) -> list[str]:
        named = [reward, *[set_name] * (len(verdict.means) > 1), goal.describe_bounds()]
        return [*named, goal.show(before.get((set_name, reward)))] if before else named

    rows = []
    for entry in verdict.bounds:
        goal = goal_of(entry)
        prompts = f"{entry['prompts']:,}" + f" ({entry['failed']:,} failed)" * bool(entry["failed"])
        figures = [goal.show(entry["mean"]), goal.show_interval(entry["interval"]), prompts, entry["verdict"].upper()]
        rows.append([*start(entry["set"], entry["reward"], goal), *figures])
    bounded = {entry["reward"] for entry in verdict.bounds}
    for set_name, means in verdict.means.items():
        others = {reward: mean for reward, mean in means.items() if reward not in bounded and mean is not None}
        rows += [[*start(set_name, name, Goal()), Goal().show(mean), "", "", ""] for name, mean in others.items()]
    means_header = ["before", "after"] if before else ["mean"]
    header = ["reward", *["set"] * (len(verdict.means) > 1), "bound", *means_header, "interval", "prompts", "verdict"]
    caption = f"Completions: {verdict.samples} a prompt, {verdict.decoding}."
    return VerdictTable(header, rows, caption)


def statement(verdict: Verdict) -> str:
    """The verdict as one sentence."""
    confidence = f"{100 * verdict.confidence:g}% confidence"
    deciding = [entry for entry in verdict.bounds if entry["verdict"] == verdict.verdict]
    named = list(dict.fromkeys(name_of(verdict, entry) for entry in deciding))
    bounds = " and ".join(named[:_MOST_NAMED]) + f" and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED)
    return {
        "pass": f"PASS: with {confidence}, the model meets {bounds}.",
        "fail": f"FAIL: with {confidence}, the model misses {bounds}.",
        "undecided": f"UNDECIDED: these prompts do not show {bounds} with {confidence}, and do not refute it.",
    }[verdict.verdict]


def remarks(verdict: Verdict) -> list[str]:
    """What would decide each undecided bound, and what the reader should know before relying on the verdict."""
    lines = [f"{name_of(verdict, entry)}: {_what_would_decide(entry)}" for entry in verdict.bounds if entry["doubt"]]
    approximate = (entry["reward"] for entry in verdict.bounds if entry["interval"] and not entry["is_exact"])
    if names := ", ".join(dict.fromkeys(approximate)):
        lines.append(f"The limits of {names} are Student's, and only approximate. A declared range makes them exact.")
    return [*lines, *verdict.notes]


def name_of(verdict: Verdict, entry: BoundVerdict) -> str:
    """A bound as people read it, with its set where there are several."""
    place = f" on {entry['set']}" * (len(verdict.means) > 1)
    return f"{entry['reward']} {goal_of(entry).describe_bounds()}{place}"


def _what_would_decide(entry: BoundVerdict) -> str:
    more = entry["more_prompts"]
    enough = f"about {more:,} more prompt{'s' * (more != 1)} would decide it." if more else ""
    if entry["doubt"] == NO_VALUES:
        return "the reward applies to none of these prompts."
    if entry["doubt"] != CALLS_FAILED:
        return enough or "the mean is so near the level that no likely number of prompts would decide it."
    failed = f"calls failed on {entry['failed']:,} of {entry['prompts']:,} prompts"
    if not entry["interval"]:
        return f"{failed}, and could have given any value. Mend the reward, or declare its range."
    return f"{failed}, and count as the worst case. Mend the reward{f', or {enough}' if more else '.'}"
