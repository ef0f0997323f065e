"""The content of a comparison's `summary.json`."""

from collections.abc import Mapping
from typing import Any

from gd2po_trl.comparison.arms import Arm, arm_estimate
from gd2po_trl.comparison.candidate import LENGTH, Candidate, Column
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.findings import findings
from gd2po_trl.goals.checks import Check
from gd2po_trl.goals.goal import Goal


def summarize(comparison: Comparison) -> dict[str, Any]:
    preferences = comparison.preferences
    return {
        "best": comparison.best and comparison.best.name,
        "pareto": [run.name for run in comparison.pareto],
        "best_arm": comparison.best_arm and comparison.best_arm.name,
        "findings": findings(comparison),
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


def _result(check: Check) -> dict[str, Any]:
    stands = check.standing
    return {"met": stands.is_met, "result": stands.word, "doubt": stands.doubt, "limits": check.limits.interval}


def _of_run(comparison: Comparison, run: Candidate) -> dict[str, Any]:
    rewards: dict[Column, dict[str, Any]] = {
        column: {**measure.estimate._asdict(), "rows": len(measure.by_prompt) or None, "unscored": measure.unscored}
        for column, measure in comparison.shared.measures[run].items()
    }
    further = []
    for column, checks in comparison.checks[run].items():
        if column in rewards:
            rewards[column] |= _result(checks[0])
            continue
        for check in checks:
            place = {"goal": check.name, "reward": check.goal.reward, "set": column.set, "slice": check.slice}
            figures = {"start": check.start, "mean": check.limits.mean, "prompts": check.limits.prompts}
            further.append({**place, "bound": check.describe(), **figures, **_result(check)})
    for column, entry in rewards.items():
        entry |= run.details.get(column, {})
    return {
        "run": run.name,
        "arm": comparison.arm_of(run).name,
        "seed": run.seed,
        "rewards": _by_set(rewards),
        "further_bounds": further,
        "meets_bounds": comparison.meets_its_bounds(run),
        "means_within_bounds": comparison.has_means_within_bounds(run),
        "length": {column.set: details for column, details in run.details.items() if column.reward == LENGTH},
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
