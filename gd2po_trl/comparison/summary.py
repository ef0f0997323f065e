"""A comparison's `summary.json`, with its sentences: which run is the best and why, and which differences are noise."""

from collections.abc import Mapping
from typing import Any

from gd2po_trl.comparison.arms import Arm
from gd2po_trl.comparison.candidates import Candidate, Column
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.evaluation.metrics import result_entry
from gd2po_trl.evaluation.verdict import by_bound
from gd2po_trl.goals.goal import Goal
from gd2po_trl.reporting.text_tables import join_words


def summarize(comparison: Comparison) -> dict[str, Any]:
    return {
        "best": comparison.best and comparison.best.name,
        "pareto": [run.name for run in comparison.pareto],
        "best_arm": comparison.best_arm and comparison.best_arm.name,
        "findings": _findings(comparison),
        "notes": comparison.notes,
        "held_out": comparison.is_held_out,
        "bounds": {name: _as_stated(goal) for name, goal in comparison.bounds.items()},
        "weights": comparison.weights,
        "tolerance": comparison.tolerance,
        "runs": [_of_run(comparison, run) for run in comparison.runs],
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
        for column, measure in run.compared.items()
    }
    further = []
    for column, results in run.results_by_goal().items():
        for result in results:
            entry = result_entry(result, comparison.bounds[result.goal])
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
        "meets_bounds": run.meets_bounds,
        "means_within_bounds": Arm([run]).has_means_within_bounds,
        "length": {name: each.length for name, each in run.held_out.items() if each.length},
        "cost": run.cost._asdict(),
    }


def _of_arm(comparison: Comparison, arm: Arm) -> dict[str, Any]:
    return {
        "arm": arm.name,
        "runs": [run.name for run in arm.runs],
        "settings": {name: values[arm] for name, values in comparison.settings.items() if arm in values},
        "rewards": _by_set({column: arm.estimate(column)._asdict() for column in comparison.columns}),
        "runs_that_meet_bounds": sum(run.meets_bounds for run in arm.runs),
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
    for run in (run for run in comparison.runs if run.is_undecided):
        for doubt in dict.fromkeys(each.doubt for each in run.results if each.doubt):
            undecided.setdefault(doubt, []).append(run.name)
    sentences += [f"Undecided ({doubt}): {join_words(names)}." for doubt, names in undecided.items()]
    if len(comparison.runs) > 1:
        on_front = ([run for run in arm.runs if run in comparison.pareto] for arm in comparison.arms)
        sentences.append(f"On the Pareto front: {join_words(Arm(runs).name for runs in on_front if runs)}.")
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
    title, spec, arm = comparison.title, comparison.number_format, comparison.arm_of(best)
    basis = "" if comparison.is_held_out else " by its training rewards"
    sentences = [f"The best run{basis} is {best.name}: {_why_best(comparison)}."]
    if len(arm.runs) > 1:  # its row has the arm's means
        own = (f"{title(column)} {measure.mean:{spec(column)}}" for column, measure in best.compared.items())
        sentences.append(f"It has {join_words(own)}.")
    if not best.meets_bounds:
        sentences.append("It is not shown to meet every bound, and no other run is. gd2po verify gives a verdict.")
    failed = [title(c) for c in comparison.maximized if any(run.compared[c].failed for run in comparison.ranking)]
    if failed:
        sentences.append(f"This choice is in doubt, since calls of {join_words(failed)} failed.")
    if comparison.best_arm and comparison.best_arm is not arm:
        sentences.append(f"On average over its seeds, {comparison.best_arm.name} is the best arm.")
    rivals = [comparison.arm_of(run) for run in comparison.ranking if run not in arm.runs]
    if comparison.maximized and rivals:
        gaps = {column: arm.difference(rivals[0], column) for column in comparison.maximized}
        leads = (f"{title(each)} {gap.estimate.show('+' + spec(each))}, {gap.verdict}" for each, gap in gaps.items())
        sentences.append(f"{arm.name} against the next, {rivals[0].name}: {'; '.join(leads)}.")
    return sentences


def _ranked_runs(comparison: Comparison) -> str:
    """The words that follow "runs" to say which of them are ranked."""
    if not comparison.bounds:
        return ""
    is_shown = comparison.ranking[0].meets_bounds
    return " that are shown to meet every bound" if is_shown else " whose means are within every bound"


def _why_best(comparison: Comparison) -> str:
    count, which = len(comparison.ranking), _ranked_runs(comparison)
    weights = {name: weight for name, weight in comparison.weights.items() if weight}
    if count == 1:
        return f"there are no other runs{which}"
    if not (comparison.has_goals and weights):
        return f"none of the {count} runs{which} is ahead of it on any reward"
    if len(weights) == 1:
        measure = f"{'highest' if max(weights.values()) > 0 else 'lowest'} {next(iter(weights))}"
    else:
        terms = (f"{'+' if w > 0 else '−'} {f'{abs(w):g} × ' * (abs(w) != 1)}{name}" for name, w in weights.items())
        measure = f"highest {' '.join(terms).removeprefix('+ ')}"
    measure += ", averaged over the sets," * (len(comparison.maximized) > len(weights))
    return f"it has the {measure} of the {count}{which}"


def _why_none_is_best(comparison: Comparison) -> str:
    if comparison.ranking and comparison.has_goals:
        runs = f"{len(comparison.ranking)} runs{_ranked_runs(comparison)}"
        return f"Of the {runs}, none is ahead on every reward. Leave one reward to maximize."
    if comparison.ranking:
        return (
            "No run is ahead on every reward, and there are no goals to choose by. A bound or a weight names the best, "
            "as in --reward_goals '{NAME: {at_least: 0.9}}'."
        )

    def shortfall(run: Candidate) -> float:
        """The sum of the gaps by which a run's means miss their bounds, each as a share of its level."""
        return sum(max(result.gap or 0, 0) / abs(result.level or 1) for result in run.results)

    nearest = min(comparison.runs, key=shortfall)
    misses = [
        f"{comparison.title(Column(worst.set, worst.reward))} at {worst.target.show(worst.mean)} ({worst.bound})"
        for worst, *_ in by_bound(nearest.results)
        if (worst.gap or 0) > 0
    ]
    is_open = any(run.is_undecided for run in comparison.runs)
    none = f"No run {'is shown to meet' if is_open else 'meets'} every bound, so none is the best."
    return none + (f" The nearest is {nearest.name}, with {join_words(misses)}." if misses else "")
