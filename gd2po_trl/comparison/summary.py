"""The content of a comparison's `summary.json`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gd2po_trl.comparison.arms import Arm, difference
from gd2po_trl.comparison.candidate import Candidate, Column
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.findings import findings
from gd2po_trl.formats import stamped


def summarize(comparison: Comparison) -> dict[str, Any]:
    wanted, (first, *others) = comparison.preferences, comparison.arms
    return stamped(
        {
            "best": comparison.best and comparison.best.name,
            "pareto": [run.name for run in comparison.pareto],
            "best_arm": comparison.best_arm and comparison.best_arm.name,
            "findings": findings(comparison),
            "notes": comparison.notes,
            "held_out": comparison.ground.is_held_out,
            "bounds": {name: {each.key: each.level for each in goal.bounds} for name, goal in wanted.bounds.items()},
            "weights": wanted.weights,
            "tolerance": wanted.tolerance,
            "runs": [_of_run(comparison, run) for run in comparison.candidates],
            "arms": [_of_arm(comparison, arm) for arm in comparison.arms],
            "differences": [
                {"arm": arm.name, "from": first.name, "rewards": _by_set(comparison, partial(_gap, comparison, arm))}
                for arm in others
            ],
        }
    )


def _of_run(comparison: Comparison, run: Candidate) -> dict[str, Any]:
    met, measures = comparison.preferences.bounds_met(comparison.of_runs[run]), comparison.ground.measures[run]

    def entry(column: Column) -> dict[str, Any]:
        return {**measures[column].estimate._asdict(), **({"met": met[column]} if column in met else {})}

    return {
        "run": run.name,
        "arm": comparison.arm_of(run).name,
        "seed": run.seed,
        "rewards": _by_set(comparison, entry),
        "meets_bounds": all(met.values()),
        "cost": run.cost._asdict(),
    }


def _of_arm(comparison: Comparison, arm: Arm) -> dict[str, Any]:
    return {
        "arm": arm.name,
        "runs": [run.name for run in arm.runs],
        "settings": {name: values[arm] for name, values in comparison.settings.items() if arm in values},
        "rewards": _by_set(comparison, lambda column: arm.estimate(comparison.ground, column)._asdict()),
        "runs_that_meet_bounds": sum(map(comparison.meets_its_bounds, arm.runs)),
        "cost": arm.cost._asdict(),
    }


def _gap(comparison: Comparison, arm: Arm, column: Column) -> dict[str, Any]:
    gap = difference(comparison.ground, arm, comparison.arms[0], column)
    within_noise = None if gap.estimate.interval is None else not gap.is_clear
    return {**gap.estimate._asdict(), "paired_by": gap.paired_by, "within_noise": within_noise}


def _by_set(comparison: Comparison, entry: Callable[[Column], dict[str, Any]]) -> dict[str, Any]:
    sets: dict[str, Any] = {}
    for column in comparison.ground.columns:
        sets.setdefault(column.set, {})[column.reward] = entry(column)
    return sets
