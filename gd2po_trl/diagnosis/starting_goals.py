"""Proposes `reward_goals` from logged rollouts, and says what they would do on those rollouts."""

import re
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

from torch import Tensor

from gd2po_trl.diagnosis.findings import conflicting_pairs
from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.diagnosis.summary import Summary
from gd2po_trl.goals.language import parse_goals

_NAMES_A_MAIN_REWARD = re.compile(r"correct|acc(uracy)?(\b|_)|success|solved|right|helpful|useful", re.IGNORECASE)
_NAMES_A_LENGTH = re.compile(r"tokens|length", re.IGNORECASE)
_NAMES_A_COST = re.compile(
    r"(?<![a-z])(?<!non_)(?<!no_)(cost|latency|seconds|toxic|error|unsafe|harm(?!less)|violation)", re.I
)
_HIGH_FLOOR = 0.95


def starting_goals(
    summary: Summary, simulation: Simulation, failed: Mapping[str, float | None]
) -> tuple[dict[str, Any], list[str]]:
    """Propose goals, or repeat those that were applied, and return them with sentences about them.

    `failed` is each reward's share of failed calls among the latest rollouts, or None where that is not known.
    """
    latest = _by_name(simulation, simulation.latest)
    if simulation.goals:
        sentences = [
            *_describe_standings(simulation.goals, simulation, failed),
            "These are the goals that were applied:",
        ]
        return dict(simulation.goals), sentences
    weights = {name: weight for name, weight in simulation.active_weights.items() if len(latest[name])}
    if len(weights) < 2:
        return {}, []
    main = max(
        weights,
        key=lambda n: (bool(_NAMES_A_MAIN_REWARD.search(n)), not _is_cost(n, weights[n], latest[n]), abs(weights[n])),
    )
    rivals = {name for pair in conflicting_pairs(summary) if main in pair for name in pair}
    notes = []
    levels = latest
    if (peak := simulation.peak_before_a_fall(main)) is not None:
        levels = _by_name(simulation, peak)
        notes.append(
            f"{main} went from {float(levels[main].mean()):.3g} at its best to {float(latest[main].mean()):.3g}. "
            "The levels below are those of that time."
        )
    goals: dict[str, Any] = {}
    for name, weight in weights.items():
        values = levels[name] if len(levels[name]) else latest[name]
        if name == main:
            continue
        if _is_cost(name, weight, values):
            goals[name] = {"at_most": _rounded(float(values.mean()), ROUND_CEILING)}
        elif _is_binary(values) and peak is None:
            goals[name] = {"at_least": _HIGH_FLOOR if values.mean() >= 0.5 else 0.5}
        elif name in rivals and _is_binary(latest[main]) and weights[main] > 0:
            goals[name] = {"only_if": main}
        else:
            goals[name] = {"at_least": _rounded(float(values.mean()), ROUND_FLOOR)}
    before = simulation.stats
    after = simulation.with_goals(goals).stats
    return goals, [
        *notes,
        f"Goals to start from, which maximize {main}; set the levels to what you need. Under them "
        f"{after.conflict_rate:.0%} of these rollouts would conflict (now {before.conflict_rate:.0%}), and the SNR "
        f"filter would keep {after.keep_fraction:.0%} (now {before.keep_fraction:.0%}).",
        "A floor takes more to be better, and a ceiling less. A negative --reward_weights entry marks a cost.",
        *_describe_standings(goals, simulation, failed),
    ]


def _describe_standings(goals: Any, simulation: Simulation, failed: Mapping[str, float | None]) -> list[str]:
    latest = _by_name(simulation, simulation.latest)
    sentences = []
    for name, goal in parse_goals(goals).items():
        if not goal.bounds:
            continue
        if name != goal.reward:  # the outlook has its figures
            if failed[goal.reward] != 0:
                reason = "may have failed" if failed[goal.reward] is None else "have failed"
                sentences.append(f"Calls of {goal.reward} {reason}, so {goal.describe()} is undecided.")
            continue
        if not len(latest[name]):
            sentences.append(f"No recent rollout has a value for {name}, so {goal.describe_bounds()} is not shown.")
            continue
        mean = float(latest[name].mean())
        share = failed[name]
        value = f"{name} is at {goal.show(mean, 4)} over {len(latest[name]):,} of {len(simulation.latest):,} rollouts"
        if share is None or share:
            reason = "may have failed on the others" if share is None else "have failed on some"
            sentences.append(f"{value}. Its calls {reason}, so {goal.describe_bounds()} is undecided.")
        else:
            sentences.append(
                f"{value}, which is {'outside' if goal.gap(mean) > 0 else 'within'} {goal.describe_bounds()}."
            )
    return sentences


def _is_cost(name: str, weight: float, values: Tensor) -> bool:
    is_count = bool((values == values.round()).all() and values.min() >= 0 and values.max() > 1)
    return (
        weight < 0
        or (bool(_NAMES_A_COST.search(name)) and bool(values.min() >= 0))
        or (is_count and bool(_NAMES_A_LENGTH.search(name)))
    )


def _is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _rounded(value: float, towards_met: str) -> float:
    rounded = float(Context(prec=3, rounding=towards_met).create_decimal(f"{value:.7g}"))
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def _by_name(simulation: Simulation, rewards: Tensor) -> dict[str, Tensor]:
    return {name: column[~column.isnan()] for name, column in zip(simulation.names, rewards.T, strict=True)}
