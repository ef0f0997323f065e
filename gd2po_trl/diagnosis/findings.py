"""What a conflict report shows: sentences, `reward_goals` to start from, the worst conflicts, and charts.

The cut-offs for its advice are rules of thumb.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import stats
from torch import Tensor

from gd2po_trl.common.files import without_nan
from gd2po_trl.diagnosis.rollout_table import RolloutTable, find_column
from gd2po_trl.diagnosis.simulation import Simulation, Summary
from gd2po_trl.goals.language import parse_goals, rewards_outside_training
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, Chart, label, share_axis, step_axis
from gd2po_trl.reporting.text_tables import shortened
from gd2po_trl.rewards.text import transcript
from gd2po_trl.runs.stored_run import LoggedRollouts

_SNR_NEEDS = {"conflict_filter": "snr", "multi_objective_aggregation": "normalize_then_sum"}
_RARE_CONFLICT = 0.05
_BEYOND_CHANCE = 0.03
_FALSE_ALARMS = 0.01  # how often unrelated rewards are said to fight
_LOW_KEEP = 0.4
_TARGETS = (0.5, 0.7, 0.9)
_STARVED = 0.4
_MANY_FLAT = 0.3
_RARE = 0.25  # a rare reward varies in fewer groups than this share of those of the most varied one
_NAMES_A_MAIN_REWARD = re.compile(r"correct|acc(uracy)?(\b|_)|success|solved|right|helpful|useful", re.IGNORECASE)
_NAMES_A_LENGTH = re.compile(r"tokens|length", re.IGNORECASE)
_NAMES_A_COST = re.compile(
    r"(?<![a-z])(?<!non_)(?<!no_)(cost|latency|seconds|toxic|error|unsafe|harm(?!less)|violation)", re.I
)
_HIGH_FLOOR = 0.95
_WORST_SHOWN = 12
_MOST_LABELLED_CELLS = 10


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
    # The filter did harm in the project's study where a reward was rare, and there were no bounds.
    has_bounds = any(goal.bounds for goal in simulation.steering.values())
    varies = {name: summary["varies_in_groups"][name] for name in names}
    rare = [name for name, share in varies.items() if 0 < share < _RARE * max(varies.values())]
    if rare and not has_bounds and summary["conflict_rate"] >= _RARE_CONFLICT:
        sentences.append(
            f"{rare[0]} varies in only {varies[rare[0]]:.0%} of the groups. If it is rarely earned, give it a floor or "
            "try --conflict_filter none: a filter can keep such a reward from being learnt."
        )
    return [*sentences, _filter_advice(simulation, source)]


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
    incomplete = [name for name, count in summary["reward_rollouts"].items() if count < summary["rollouts"]]
    return [
        f"{summary['rollouts']:,} rollouts in {summary['groups']:,} groups of {size}, by {grouping}.",
        f"Rewards: {', '.join(f'{name} (weight {weight:.3g})' for name, weight in weighted)}.",
        *([f"Not taken as rewards: {', '.join(table.left_out)}. --rewards chooses."] if table.left_out else []),
        *(f"{count:,} {text}." for text, count in counted.items() if count),
        *(_describe_missing(summary, name) for name in incomplete),
    ]


def _describe_missing(summary: Summary, name: str) -> str:
    failed = summary["unscored"][name]
    reason = f"{100 * failed:.3g}% of its calls failed" if failed else "It does not apply to the others"
    if name in rewards_outside_training(parse_goals(summary["reward_goals"])):
        reason = "It has train: false, so it is not called on training prompts, and its bounds are left out here"
    elif failed is None:
        reason = "Whether its calls failed on the others is not recorded"
    return f"{name} has a value for {summary['reward_rollouts'][name]:,} of the rollouts. {reason}."


def _conflicting_pairs(summary: Summary) -> list[tuple[str, str]]:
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
    rivals = "No two rewards pull opposite ways clearly more often than by chance."
    for a, b in _conflicting_pairs(summary)[:1]:
        rivals = (
            f"{a} and {b} fight most: they pull opposite ways on {summary['pair_conflict_rate'][a][b]:.0%}, against "
            f"{chance['pair_conflict_rate'][a][b]:.0%} by chance."
        )
    weakest, share = _least_signal_kept(simulation)
    starves = "The SNR filter would starve" if share < _STARVED else "It would starve no reward; the worst off is"
    return [
        f"The rewards conflict on {summary['conflict_rate']:.0%} of the rollouts, where unrelated ones would on "
        f"{chance['conflict_rate']:.0%}. {rivals}",
        f"The SNR filter at τ = {summary['snr_threshold']:.2g} would keep {kept['snr']:.0%} of the rollouts, and the "
        f"Hard filter {kept['hard']:.0%}.",
        f"{starves} {weakest}, which keeps {share:.0%} of its signal.",
    ]


def _least_signal_kept(simulation: Simulation) -> tuple[str, float]:
    shares = zip(simulation.names, simulation.stats.signal_kept.tolist(), strict=True)
    return min(((name, share) for name, share in shares if not math.isnan(share)), key=lambda item: item[1])


def _filter_advice(simulation: Simulation, source: LoggedRollouts) -> str:
    def is_sound(candidate: Simulation) -> bool:
        return candidate.stats.keep_fraction >= _LOW_KEEP and _least_signal_kept(candidate)[1] >= _STARVED

    if simulation.stats.conflict_rate < _RARE_CONFLICT:
        return "With so few conflicts, expect GD²PO to train like GDPO (--conflict_filter none)."
    if simulation.stats.keep_fraction == 1:
        why = ", which is its default under a bound" * any(goal.bounds for goal in simulation.steering.values())
        return f"The filter drops nothing{why}, so expect GD²PO to train like GDPO."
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
        standings = _describe_bounds(simulation.goals, simulation, failed)
        return dict(simulation.goals), [*standings, "These are the goals that were applied:"]
    weights = {name: weight for name, weight in simulation.active_weights.items() if len(latest[name])}
    if len(weights) < 2:
        return {}, []
    main = max(
        weights,
        key=lambda n: (bool(_NAMES_A_MAIN_REWARD.search(n)), not _is_cost(n, weights[n], latest[n]), abs(weights[n])),
    )
    rivals = {name for pair in _conflicting_pairs(summary) if main in pair for name in pair}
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
        *_describe_bounds(goals, simulation, failed),
    ]


def _describe_bounds(goals: Any, simulation: Simulation, failed: Mapping[str, float | None]) -> Iterator[str]:
    """Say whether the latest rollouts meet each bound, or that failed calls leave it undecided."""
    latest = _by_name(simulation, simulation.latest)
    for name, goal in ((name, goal) for name, goal in parse_goals(goals).items() if goal.bounds):
        values, share = latest[goal.reward], failed[goal.reward]
        if name != goal.reward:  # a further entry of a reward's goal, whose figures are in the table of bounds
            if share != 0:
                reason = "may have failed" if share is None else "have failed"
                yield f"Calls of {goal.reward} {reason}, so {goal.describe()} is undecided."
        elif not len(values):
            yield f"No recent rollout has a value for {name}, so {goal.describe_bounds()} is not shown."
        else:
            mean = float(values.mean())
            now = f"{name} is at {goal.show(mean, 4)} over {len(values):,} of {len(simulation.latest):,} rollouts"
            if share == 0:
                yield f"{now}, which is {'outside' if goal.gap(mean) > 0 else 'within'} {goal.describe_bounds()}."
            else:
                reason = "may have failed on the others" if share is None else "have failed on some"
                yield f"{now}. Its calls {reason}, so {goal.describe_bounds()} is undecided."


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
    """Round to three digits, in the direction in which `value` still meets a bound at the result."""
    rounded = float(Context(prec=3, rounding=towards_met).create_decimal(f"{value:.7g}"))
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def _by_name(simulation: Simulation, rewards: Tensor) -> dict[str, Tensor]:
    return {name: column[~column.isnan()] for name, column in zip(simulation.names, rewards.T, strict=True)}


def worst_conflicts(table: RolloutTable, simulation: Simulation) -> list[dict[str, Any]]:
    """The rollouts in which the most signal cancels, with their texts, as the page shows them."""
    result = simulation.result
    cancelled = result.signals.abs().sum(1) - result.signals.sum(1).abs()
    worst = cancelled.topk(min(_WORST_SHOWN, int(result.conflict.sum()))).indices.tolist()
    fetched = table.fetch(simulation.rows[worst].tolist())
    return [
        {
            "place": place.rpartition("/")[2],
            "snr": float(result.snr[index]),
            "rewards": without_nan(simulation.rewards[index].tolist()),
            "signals": result.signals[index].tolist(),
            "prompt": _text_in(row, ("prompt", "input")),
            "completion": _text_in(row, ("completion", "response", "output")),
        }
        for index in worst
        for place, row in [fetched[int(simulation.rows[index])]]
    ]


def _text_in(row: dict[str, Any], names: Sequence[str]) -> str | None:
    """The text in the first of the columns `names` that `row` has."""
    cell = next((row[column] for name in names if (column := find_column(list(row), name))), None)
    return None if cell is None else shortened(transcript(cell) or str(cell))


def conflict_charts(summary: Summary) -> list[Chart]:
    """The charts of how the rewards conflict, and of what the filter keeps."""
    opposite = "Rollouts on which two rewards pull opposite ways (and would by chance). Orange is above chance."
    charts = [
        ("Which rewards fight", _matrix, opposite),
        ("How sharply", _histogram, "At SNR 0 the rewards cancel; near 1, one outweighs the rest. Orange is dropped."),
        ("What τ keeps", _keep_curve, "The share of rollouts that the SNR filter keeps at each threshold."),
        ("Signal that survives", _signal, "The share of each reward's Σ|s| that is on kept rollouts."),
        ("Flat groups", _flat, "The share of groups in which a reward, or every reward, is the same throughout."),
    ]
    if summary["trend"]:
        charts.append(("Over the run", _draw_trend, "Shares of the rollouts at each step, under the SNR filter."))
    height = max(3.0, 0.22 * len(summary["rewards"]))
    return [Chart(title, partial(draw, summary=summary), caption, height) for title, draw, caption in charts]


def reach_charts(summary: Summary) -> list[Chart]:
    """For each bound, a chart of the highest main reward that is within reach at each of its levels."""
    charts = []
    for curve in summary["outlook"].get("curves", ()):
        within = ", within the other bounds" * curve["others_hold"]
        caption = f"The most that a choice among each prompt's samples gives at each level{within}."
        charts.append(Chart(curve["title"], partial(_reach, curve), caption, 3.0))
    return charts


def _reach(curve: dict[str, Any], axes: Axes) -> None:
    axes.plot(curve["levels"], curve["best"], ".-", color=BLUE, label="the best choice")
    axes.axhline(curve["now"], color=GREY, linestyle=":", label="now")
    axes.axvline(curve["stated"], color=ORANGE, linestyle="--", label="your level")
    axes.set(xlabel=label(curve["quantity"], 50), ylabel=label(curve["main"]))


def _matrix(axes: Axes, summary: Summary) -> None:
    names = summary["rewards"]
    rates, chance = (
        np.array([[source["pair_conflict_rate"][a][b] for b in names] for a in names])
        for source in (summary, summary["by_chance"])
    )
    np.fill_diagonal(rates, np.nan)
    image = axes.imshow(rates - chance, cmap="PuOr_r", vmin=-0.5, vmax=0.5, aspect="auto")
    axes.set_xticks(range(len(names)), [label(name, 24) for name in names], rotation=20, ha="right")
    axes.set_yticks(range(len(names)), [label(name, 24) for name in names])
    axes.spines[:].set_visible(False)
    axes.grid(False)
    if len(names) > _MOST_LABELLED_CELLS:
        axes.figure.colorbar(image, format=PercentFormatter(1))
        return
    for row, column in np.argwhere(~np.isnan(rates)):
        color = "white" if abs(rates[row, column] - chance[row, column]) > 0.3 else "black"
        text = f"{rates[row, column]:.0%}\n({chance[row, column]:.0%})"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=10 if len(names) < 5 else 7)


def _histogram(axes: Axes, summary: Summary) -> None:
    counts = summary["snr_histogram"]
    threshold = summary["snr_threshold"]
    centers = (np.arange(len(counts)) + 0.5) / len(counts)
    axes.bar(centers, counts, 0.9 / len(counts), color=[ORANGE if x < threshold else BLUE for x in centers])
    axes.axvline(threshold, color=GREY, linestyle="--")
    axes.set(xlabel="SNR", ylabel="conflicting rollouts", xlim=(0, 1), ylim=(0, max(1, *counts) * 1.05))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _keep_curve(axes: Axes, summary: Summary) -> None:
    curve = summary["keep_by_threshold"]
    kept = summary["keep_fraction"]
    axes.plot(curve["threshold"], curve["keep_fraction"], color=BLUE, label="SNR filter")
    axes.axhline(kept["hard"], color=GREY, linestyle=":", label="Hard filter")
    axes.plot(summary["snr_threshold"], kept["snr"], "o", color=ORANGE, label=f"τ = {summary['snr_threshold']:.2g}")
    axes.set_xlabel("τ")
    share_axis(axes)


def _draw_trend(axes: Axes, summary: Summary) -> None:
    trend = summary["trend"]
    axes.plot(trend["step"], trend["keep_fraction"], color=BLUE, label="kept")
    axes.plot(trend["step"], trend["conflict_rate"], color=ORANGE, label="in conflict")
    axes.plot(trend["step"], trend["flat"], color=GREY, label="flat")
    step_axis(axes)
    share_axis(axes)


def _signal(axes: Axes, summary: Summary) -> None:
    places = np.arange(len(summary["rewards"]))
    for offset, key, name, color in ((-0.2, "snr", "SNR filter", BLUE), (0.2, "hard", "Hard filter", GREY)):
        shares = list(summary["signal_kept"][key].values())
        _draw_bars(axes, summary["rewards"], places + offset, shares, height=0.38, color=color, label=name)


def _flat(axes: Axes, summary: Summary) -> None:
    shares = [*(1 - share for share in summary["varies_in_groups"].values()), summary["flat_group_fraction"]]
    colors = [GREY] * (len(shares) - 1) + [ORANGE]
    _draw_bars(axes, [*summary["rewards"], "every reward"], np.arange(len(shares)), shares, height=0.6, color=colors)


def _draw_bars(axes: Axes, names: list[str], places: np.ndarray, shares: list[float | None], **look: Any) -> None:
    bars = axes.barh(places, [share or 0 for share in shares], **look)
    axes.bar_label(bars, ["no signal" if share is None else f"{share:.0%}" for share in shares], padding=3)
    axes.set_yticks(range(len(names)), [label(name, 24) for name in names])
    axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 5), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
