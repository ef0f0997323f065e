"""A verdict in words and tables, for the terminal, the page and the model card alike."""

from collections.abc import Mapping
from typing import NamedTuple

from gd2po_trl.goals.checks import MOST_SHOWN, count_words, more_slices, worst_few
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.standing import CALLS_FAILED, CANNOT_MISS, NO_RANGE, NO_START, NO_VALUES
from gd2po_trl.goals.verdict import BoundVerdict, Verdict, describe_bound, goal_name, goal_of

Before = Mapping[tuple[str, str], float]  # the means before training, by set and reward

_MOST_NAMED = 5


class VerdictTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    caption: str


def by_bound(verdict: Verdict, most: int) -> list[tuple[list[BoundVerdict], list[BoundVerdict]]]:
    """For each bound on each set, its `most` worst slices and its others."""
    return worst_few(verdict.bounds, lambda entry: (goal_name(entry), entry["side"], entry["set"]), most)


def verdict_table(verdict: Verdict, before: Before | None = None, most: int = MOST_SHOWN) -> VerdictTable:
    """A row for each bound, or for its `most` worst slices, and then one for each other reward."""

    def start(set_name: str, reward: str, bound: str, earlier: str) -> list[str]:
        return [reward, *[set_name] * (len(verdict.means) > 1), bound, *[earlier] * bool(before)]

    def mean_before(entry: BoundVerdict) -> str:
        if entry.get("within") or (entry["slice"] is not None and entry.get("start") is None):
            return ""
        return goal_of(entry).show(entry.get("start") or (before or {}).get((entry["set"], entry["reward"])))

    rows = []
    for shown, more in by_bound(verdict, most):
        for entry in shown:
            goal = goal_of(entry)
            prompts = f"{entry['prompts']:,}" + f" ({entry['failed']:,} failed)" * bool(entry["failed"])
            figures = [
                goal.show(entry["mean"]),
                goal.show_interval(entry["interval"]),
                prompts,
                entry["verdict"].upper(),
            ]
            rows.append([*start(entry["set"], entry["reward"], describe_bound(entry), mean_before(entry)), *figures])
        for entry in more[:1]:
            named = start(entry["set"], entry["reward"], more_slices(entry.get("per"), len(more)), "")
            rows.append([*named, "", "", "", count_words([each["verdict"].upper() for each in more])])
    bounded = {entry["reward"] for entry in verdict.bounds if not (entry.get("per") or entry.get("within"))}
    for set_name, means in verdict.means.items():
        others = {reward: mean for reward, mean in means.items() if reward not in bounded and mean is not None}
        for name, mean in others.items():
            earlier = Goal().show((before or {}).get((set_name, name)))
            rows.append([*start(set_name, name, "", earlier), Goal().show(mean), "", "", ""])
    means_header = ["before", "after"] if before else ["mean"]
    header = ["reward", *["set"] * (len(verdict.means) > 1), "bound", *means_header, "interval", "prompts", "verdict"]
    caption = f"Completions: {verdict.samples} a prompt, {verdict.decoding}."
    is_one_set = len(verdict.means) == 1
    shares = (f"{100 * share:.3g}%" + f" on {name}" * (not is_one_set) for name, share in verdict.cut_off.items())
    caption += f" Cut off: {', '.join(shares)}." * bool(verdict.cut_off)
    return VerdictTable(header, rows, caption)


def statement(verdict: Verdict) -> str:
    """The verdict as one sentence."""
    confidence = f"{100 * verdict.confidence:g}% confidence"
    deciding = [entry for entry in verdict.bounds if entry["verdict"] == verdict.verdict]
    names = (name_of(verdict, entry, whole=verdict.passed) for entry in deciding)
    named = list(dict.fromkeys(names))
    bounds = " and ".join(named[:_MOST_NAMED]) + f" and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED)
    return {
        "pass": f"PASS: with {confidence}, the model meets {bounds}.",
        "fail": f"FAIL: with {confidence}, the model misses {bounds}.",
        "undecided": f"UNDECIDED: these prompts do not show {bounds} with {confidence}, and do not refute it.",
    }[verdict.verdict]


def remarks(verdict: Verdict) -> list[str]:
    """What would decide each undecided bound, and what the reader should know before relying on the verdict."""
    shown = (entry for worst, _ in by_bound(verdict, MOST_SHOWN) for entry in worst)
    undecided = (entry for entry in shown if entry["doubt"] not in (None, NO_RANGE))  # a note has the range to add
    lines = [f"{name_of(verdict, entry)}: {_what_would_decide(entry)}" for entry in undecided]
    return [*lines, *verdict.notes]


def name_of(verdict: Verdict, entry: BoundVerdict, whole: bool = False) -> str:
    """A bound as people read it, with its set where there are several. The `whole` one is that of all its slices."""
    place = f" on {entry['set']}" * (len(verdict.means) > 1)
    if whole and entry.get("per"):
        alike = [
            each for each in verdict.bounds if (each.get("stated"), each["set"]) == (entry["stated"], entry["set"])
        ]
        count = len({each["slice"] for each in alike if each["reward"] == entry["reward"]})
        return f"{entry['reward']} {entry['stated']} ({count:,} held out){place}"
    return f"{entry['reward']} {describe_bound(entry)}{place}"


def _what_would_decide(entry: BoundVerdict) -> str:
    more = entry["more_prompts"]
    enough = f"about {more:,} more prompt{'s' * (more != 1)} would decide it." if more else ""
    if entry["doubt"] == NO_VALUES:
        return "the reward applies to none of these prompts."
    if entry["doubt"] == NO_START:
        return (
            "the model before training was not sampled on all of these prompts with today's rewards and decoding, or "
            "got no value. gd2po verify samples both models."
        )
    if entry["doubt"] == CANNOT_MISS:
        return "no value could miss this level, so it shows nothing. Tighten it, or raise max_completion_length."
    if entry["doubt"] != CALLS_FAILED:
        return enough or "the mean is so near the level that no likely number of prompts would decide it."
    failed = f"calls failed on {entry['failed']:,} of {entry['prompts']:,} prompts"
    return f"{failed}, and count as the worst case. Mend the reward{f', or {enough}' if more else '.'}"
