"""A comparison's `summary.json`, with its sentences: which run is the best and why, and which differences are noise."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from gd2po_trl.comparison.arms import Arm, arm_estimate, difference
from gd2po_trl.comparison.candidates import Candidate, join_some, join_words
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.shared_measures import Column
from gd2po_trl.evaluation.metrics import result_entry
from gd2po_trl.evaluation.verdict import by_bound
from gd2po_trl.goals.goal import Goal


def summarize(comparison: Comparison) -> dict[str, Any]:
    preferences = comparison.preferences
    return {
        "best": comparison.best and comparison.best.name,
        "pareto": [run.name for run in comparison.pareto],
        "best_arm": comparison.best_arm and comparison.best_arm.name,
        "findings": _findings(comparison),
        "notes": comparison.notes,
        "held_out": comparison.shared.is_held_out,
        "bounds": {name: _as_stated(goal) for name, goal in preferences.bounds.items()},
        "weights": preferences.weights,
        "tolerance": preferences.tolerance,
        "runs": [_of_run(comparison, run) for run in comparison.candidates],
        "arms": [_of_arm(comparison, arm) for arm in comparison.arms],
        "differences": [_of_difference(comparison, arm) for arm in comparison.differences],
    }


def _as_stated(goal: Goal) -> dict[str, Any]:
    levels = {each.key: each.describe_level() if each.factor else each.level for each in goal.bounds}
    return levels | {key: value for key, value in (("share", goal.share), ("per", goal.per)) if value}


def _of_run(comparison: Comparison, run: Candidate) -> dict[str, Any]:
    rewards: dict[Column, dict[str, Any]] = {
        column: {**measure.estimate._asdict(), "rows": len(measure.by_prompt) or None, "unscored": measure.unscored}
        | run.held_out.get(column.set, run.training).details.get(column.reward, {})
        for column, measure in comparison.shared.measures[run].items()
    }
    further = []
    for column, results in comparison.by_set_and_goal(run).items():
        for result in results:
            entry = result_entry(result, comparison.preferences.bounds[result.goal])
            entry["limits"] = entry.pop("interval")
            if column in rewards:
                rewards[column] |= {key: entry[key] for key in ("met", "result", "doubt", "limits")}
            else:
                further.append({"reward": result.reward, "set": result.set, **entry})
    return {
        "run": run.name,
        "arm": comparison.arm_of(run).name,
        "seed": run.seed,
        "rewards": _by_set(rewards),
        "further_bounds": further,
        "meets_bounds": comparison.meets_its_bounds(run),
        "means_within_bounds": comparison.has_means_within_bounds(run),
        "length": {name: each.length for name, each in run.held_out.items() if each.length},
        "cost": run.cost._asdict(),
    }


def _of_arm(comparison: Comparison, arm: Arm) -> dict[str, Any]:
    return {
        "arm": arm.name,
        "runs": [run.name for run in arm.runs],
        "settings": {name: values[arm] for name, values in comparison.settings.items() if arm in values},
        "rewards": _by_set({c: arm_estimate(comparison.by_seed(arm, c))._asdict() for c in comparison.shared.columns}),
        "runs_that_meet_bounds": sum(map(comparison.meets_its_bounds, arm.runs)),
        "cost": arm.cost._asdict(),
    }


def _of_difference(comparison: Comparison, arm: Arm) -> dict[str, Any]:
    rewards = {
        column: {**gap.estimate._asdict(), "paired_by": gap.paired_by, "within_noise": gap.is_within_noise}
        for column, gap in comparison.differences[arm].items()
    }
    return {"arm": arm.name, "from": comparison.arms[0].name, "rewards": _by_set(rewards)}


def _by_set(entries: Mapping[Column, Any]) -> dict[str, Any]:
    sets: dict[str, Any] = {}
    for column, entry in entries.items():
        sets.setdefault(column.set, {})[column.reward] = entry
    return sets


def _findings(comparison: Comparison) -> list[str]:
    """Sentences on the best run, the Pareto front, and the differences that are within the noise."""
    sentences = _about_the_best(comparison, comparison.best) if comparison.best else [_why_none_is_best(comparison)]
    undecided: dict[str, list[str]] = {}
    for run in filter(comparison.is_undecided, comparison.candidates):
        for doubt in dict.fromkeys(each.doubt for each in comparison.results[run] if each.doubt):
            undecided.setdefault(doubt, []).append(run.name)
    sentences += [f"Undecided ({doubt}): {join_some(names)}." for doubt, names in undecided.items()]
    if len(comparison.candidates) > 1:
        on_front = ([run for run in arm.runs if run in comparison.pareto] for arm in comparison.arms)
        names = [Arm(runs).name for runs in on_front if runs]
        sentences.append(f"On the Pareto front: {join_some(names)}.")
    first, *others = comparison.arms
    gaps = comparison.differences
    if alike := [arm.name for arm in others if all(gap.is_within_noise for gap in gaps[arm].values())]:
        sentences.append(f"Every difference of {join_words(alike)} from {first.name} is within the noise.")
    if others and all(len(arm.runs) == 1 for arm in comparison.arms):
        sentences.append(
            "With one seed each, the intervals tell how these models differ, not whether their settings would again."
        )
    return sentences


def _about_the_best(comparison: Comparison, best: Candidate) -> list[str]:
    shared = comparison.shared
    arm = comparison.arm_of(best)
    sentences = [
        f"The best run{' by its training rewards' * (not shared.is_held_out)} is {best.name}: {_why_best(comparison)}."
    ]
    if len(arm.runs) > 1:  # its row has the arm's means
        means = comparison.run_means[best].items()
        own = (f"{shared.title(column)} {mean:{comparison.number_format(column)}}" for column, mean in means)
        sentences.append(f"It has {join_words(own)}.")
    if not comparison.meets_its_bounds(best):
        sentences.append("It is not shown to meet every bound, and no other run is. gd2po verify gives a verdict.")
    compared = comparison.ranking(comparison.run_means)
    if partial := [c for c in comparison.maximized if any(comparison.failed_share(run, c) for run in compared)]:
        sentences.append(f"This choice is in doubt, since calls of {join_words(map(shared.title, partial))} failed.")
    if comparison.best_arm and comparison.best_arm is not arm:
        sentences.append(f"On average over its seeds, {comparison.best_arm.name} is the best arm.")
    rivals = (comparison.arm_of(run) for run in comparison.ranking(comparison.run_means))
    if comparison.maximized and (rival := next((each for each in rivals if each is not arm), None)):
        sentences.append(_about_the_lead(comparison, arm, rival))
    return sentences


def _why_best(comparison: Comparison) -> str:
    preferences = comparison.preferences
    ranking = comparison.ranking(comparison.run_means)
    within = len(ranking)
    is_shown = comparison.meets_its_bounds(ranking[0])
    weights = {name: weight for name, weight in preferences.weights.items() if weight}
    if within == 1 and not is_shown:
        return "it alone has every mean within its bound"
    if within == 1:
        return "it alone is shown to meet every bound" if preferences.bounds else "it is the only one"
    if not (preferences.can_rank and weights):
        return f"no other{' within the bounds' * bool(preferences.bounds)} is ahead of it on any reward"
    if len(weights) == 1:
        measure = f"{'highest' if max(weights.values()) > 0 else 'lowest'} {next(iter(weights))}"
    else:
        terms = (f"{'+' if w > 0 else '−'} {f'{abs(w):g} × ' * (abs(w) != 1)}{name}" for name, w in weights.items())
        measure = f"highest {' '.join(terms).removeprefix('+ ')}"
    measure += ", averaged over the sets," * (len(comparison.maximized) > len(weights))
    return f"it has the {measure} of the {within}{_which(is_shown) * bool(preferences.bounds)}"


def _which(is_shown: bool) -> str:
    return " that meet every bound" if is_shown else " whose means are within every bound"


def _about_the_lead(comparison: Comparison, arm: Arm, rival: Arm) -> str:
    parts = []
    for column in comparison.maximized:
        gap = difference(comparison.by_seed(arm, column), comparison.by_seed(rival, column))
        size = gap.estimate.show(f"+z{comparison.number_format(column)}")
        parts.append(f"{comparison.shared.title(column)} {size}, {gap.verdict}")
    return f"{arm.name} against the next, {rival.name}: {'; '.join(parts)}."


def _why_none_is_best(comparison: Comparison) -> str:
    preferences = comparison.preferences
    if (within := comparison.ranking(comparison.run_means)) and preferences.can_rank:
        which = _which(comparison.meets_its_bounds(within[0]))
        return f"Of the {len(within)} runs{which}, none is ahead on every reward. Leave one reward to maximize."
    if within:
        last = comparison.shared.columns[-1]
        side = "at_most" if preferences.weights.get(last.reward, 0) < 0 else "at_least"
        example = json.dumps({last.reward: {side: float(f"{comparison.run_means[within[0]][last]:.2g}")}})
        return (
            "No run is ahead on every reward, and there are no goals to choose by. A bound or a weight names the best, "
            f"as in --reward_goals {shlex.quote(example)}."
        )
    nearest = min(comparison.candidates, key=comparison.shortfall)
    misses = [
        f"{comparison.shared.title(Column(worst.set, worst.reward))} at {worst.target.show(worst.mean)} ({worst.bound})"
        for worst, *_ in by_bound(comparison.results[nearest])
        if (worst.gap or 0) > 0
    ]
    is_open = any(map(comparison.is_undecided, comparison.candidates))
    none = f"No run {'is shown to meet' if is_open else 'meets'} every bound, so none is the best."
    return none + (f" The nearest is {nearest.name}, with {join_words(misses)}." if misses else "")
