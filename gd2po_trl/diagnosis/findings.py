"""Puts a conflict report into sentences, and proposes `reward_goals` to start from. The cut-offs are rules of thumb."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from itertools import combinations
from typing import Any

from scipy import stats
from torch import Tensor

from gd2po_trl.diagnosis.rollout_table import RolloutTable
from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.diagnosis.summary import Summary
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.runs.stored_run import LoggedRollouts

_SNR_NEEDS = {"conflict_filter": "snr", "multi_objective_aggregation": "normalize_then_sum"}
_RARE_CONFLICT = 0.05
_BEYOND_CHANCE = 0.03
_FALSE_ALARMS = 0.01  # how often unrelated rewards are said to fight
_LOW_KEEP = 0.4
_TARGETS = (0.5, 0.7, 0.9)
_STARVED = 0.4
_MANY_FLAT = 0.3
_RARE = 0.25  # of the groups in which the reward that varies most often does
_NAMES_A_MAIN_REWARD = re.compile(r"correct|acc(uracy)?(\b|_)|success|solved|right|helpful|useful", re.IGNORECASE)
_NAMES_A_LENGTH = re.compile(r"tokens|length", re.IGNORECASE)
_NAMES_A_COST = re.compile(
    r"(?<![a-z])(?<!non_)(?<!no_)(cost|latency|seconds|toxic|error|unsafe|harm(?!less)|violation)", re.I
)
_HIGH_FLOOR = 0.95


def findings(summary: Summary, simulation: Simulation, source: LoggedRollouts) -> list[str]:
    """Sentences on how often and which rewards conflict, and advice on the conflict filter."""
    names = list(simulation.active_weights)
    if len(names) < 2:
        return [f"There is only one reward, {names[0]}, so nothing can conflict and the filter would drop nothing."]
    sentences = _about_conflicts(summary, simulation) if summary["conflict_rate"] else ["The rewards never conflict."]
    if silent := [name for name in names if not summary["varies_in_groups"][name]]:
        sentences.append(f"No group varies in {' or '.join(silent)}, so no method would learn from it here.")
    if summary["flat_group_fraction"] >= _MANY_FLAT:
        sentences.append(
            f"{summary['flat_group_fraction']:.0%} of the groups are flat: no reward tells their rollouts apart, so "
            "those prompts are too easy or too hard, or the model has settled on one reply."
        )
    return [*sentences, *_filter_warnings(summary, simulation), _filter_advice(simulation, source)]


def describe_input(summary: Summary, table: RolloutTable, source: LoggedRollouts) -> list[str]:
    """Sentences on which rollouts and rewards were read, and which were left out."""
    sizes = summary["group_size"]
    size = str(sizes["min"]) if sizes["min"] == sizes["max"] else f"{sizes['min']} to {sizes['max']}"
    grouping = " and ".join(table.group_columns)
    weighted = zip(summary["rewards"], summary["reward_weights"], strict=True)
    counted = {
        "rollouts are alone in their group, and are left out": summary["rollouts_alone_in_their_group"],
        "rollouts have no reward, and count in no share": summary["rollouts_without_a_reward"],
        "files repeat the step before them, and are left out": source.repeated_files,
        "files hold an evaluation's rollouts, and are left out": source.held_out_files,
    }
    partial = [name for name, count in summary["reward_rollouts"].items() if count < summary["rollouts"]]
    return [
        f"{summary['rollouts']:,} rollouts in {summary['groups']:,} groups of {size}, by {grouping}.",
        f"Rewards: {', '.join(f'{name} (weight {weight:.3g})' for name, weight in weighted)}.",
        *([f"Not taken as rewards: {', '.join(table.left_out)}. --rewards chooses."] if table.left_out else []),
        *(f"{name} holds words, so it is no reward. As 1 and 0, or yes and no, it would be." for name in table.labels),
        *(f"{count:,} {text}." for text, count in counted.items() if count),
        *(_describe_missing(summary, name) for name in partial),
    ]


def _describe_missing(summary: Summary, name: str) -> str:
    failed = summary["unscored"][name]
    reason = f"{100 * failed:.3g}% of its calls failed" if failed else "It does not apply to the others"
    if failed is None:
        reason = "Whether its calls failed on the others is not recorded"
    return f"{name} has a value for {summary['reward_rollouts'][name]:,} of the rollouts. {reason}."


def conflicting_pairs(summary: Summary) -> list[tuple[str, str]]:
    """The pairs of rewards that conflict clearly more often than unrelated ones would, the worst first."""
    rates = summary["pair_conflict_rate"]
    chance = summary["by_chance"]
    excess = {(a, b): rates[a][b] - chance["pair_conflict_rate"][a][b] for a, b in combinations(summary["rewards"], 2)}
    errors = stats.norm.isf(_FALSE_ALARMS / max(len(excess), 1))
    clear = [(a, b) for (a, b), by in excess.items() if by > max(_BEYOND_CHANCE, errors * chance["pair_error"][a][b])]
    return sorted(clear, key=lambda pair: -excess[pair])


def _about_conflicts(summary: Summary, simulation: Simulation) -> list[str]:
    chance = summary["by_chance"]
    kept = summary["keep_fraction"]
    verdict = "No two rewards pull opposite ways clearly more often than by chance."
    for a, b in conflicting_pairs(summary)[:1]:
        verdict = (
            f"{a} and {b} fight most: they pull opposite ways on {summary['pair_conflict_rate'][a][b]:.0%}, against "
            f"{chance['pair_conflict_rate'][a][b]:.0%} by chance."
        )
    weakest, share = _least_signal_kept(simulation)
    loss = f"{weakest}, which keeps {share:.0%} of its signal"
    return [
        f"The rewards conflict on {summary['conflict_rate']:.0%} of the rollouts, where unrelated ones would on "
        f"{chance['conflict_rate']:.0%}. {verdict}",
        f"The SNR filter at τ = {summary['snr_threshold']:.2g} would keep {kept['snr']:.0%} of the rollouts, and the "
        f"Hard filter {kept['hard']:.0%}.",
        f"The SNR filter would starve {loss}."
        if share < _STARVED
        else f"It would starve no reward; the one that loses most is {loss}.",
    ]


def _least_signal_kept(simulation: Simulation) -> tuple[str, float]:
    shares = zip(simulation.names, simulation.stats.signal_kept.tolist(), strict=True)
    return min(((name, share) for name, share in shares if not math.isnan(share)), key=lambda item: item[1])


def _filter_warnings(summary: Summary, simulation: Simulation) -> list[str]:
    """Warn of the case in which the filter did harm in the project's study: a rare reward, and no bounds."""
    has_bounds = any(goal.bounds for goal in parse_goals(simulation.goals).values())
    varies = {name: share for name in simulation.active_weights if (share := summary["varies_in_groups"][name])}
    rare = [name for name, share in varies.items() if share < _RARE * max(varies.values())]
    if rare and not has_bounds and simulation.stats.conflict_rate >= _RARE_CONFLICT:
        return [
            f"{rare[0]} varies in only {varies[rare[0]]:.0%} of the groups. If it is rarely earned, give it a floor or "
            "try --conflict_filter none: a filter can keep such a reward from being learnt."
        ]
    return []


def _filter_advice(simulation: Simulation, source: LoggedRollouts) -> str:
    def is_sound(candidate: Simulation) -> bool:
        return candidate.stats.keep_fraction >= _LOW_KEEP and _least_signal_kept(candidate)[1] >= _STARVED

    if simulation.stats.conflict_rate < _RARE_CONFLICT:
        return "With so few conflicts, expect GD²PO to train like GDPO (--conflict_filter none)."
    if is_sound(simulation):
        return (
            "The filter needs no change. Expect a cheaper update from it, not a higher reward: gd2po compare can set "
            "it against --conflict_filter none."
        )
    flags = "".join(
        f"--{key} {value} " for key, value in _SNR_NEEDS.items() if source.settings.get(key, value) != value
    )
    for target in _TARGETS:
        if is_sound(candidate := replace(simulation, target_keep_fraction=target)):
            share = _least_signal_kept(candidate)[1]
            return (
                f"Try {flags}--target_keep_fraction {target}. On these rollouts that is --snr_threshold "
                f"{math.floor(candidate.result.snr_threshold * 1000) / 1000:g}, which keeps "
                f"{candidate.stats.keep_fraction:.0%} of them, and {share:.0%} or more of every reward's signal."
            )
    return f"Try --conflict_filter none: even with {_TARGETS[-1]:.0%} of these rollouts kept, a reward is starved."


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
