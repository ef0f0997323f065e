"""The numbers of a conflict report, which are those that the trainer logs, and their charts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import conflicts_by_chance, keep_fraction_by_threshold
from gd2po_trl.advantages.estimator import AdvantageResult
from gd2po_trl.common.files import without_nan
from gd2po_trl.common.messages import UserError
from gd2po_trl.diagnosis.rollout_table import RolloutTable, find_column
from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, Chart, label, share_axis, step_axis, tidy
from gd2po_trl.rewards.text import completion_text, content_text

Summary = dict[str, Any]  # the content of summary.json
_THRESHOLDS = [step / 20 for step in range(21)]
_TREND_POINTS = 200
_WORST_SHOWN = 12
_TEXT_CHARACTERS = 4000
_MOST_LABELLED_CELLS = 10


@dataclass(frozen=True)
class Conflict:
    """One rollout whose rewards conflict, as the report shows it."""

    place: str
    snr: float
    rewards: list[float | None]
    signals: list[float]
    prompt: str | None
    completion: str | None


def summarize(table: RolloutTable, simulation: Simulation) -> Summary:
    """Compute the conflict statistics of `summary.json`, under the SNR filter and the hard one."""
    result = simulation.result
    if not result.scored.any():
        raise UserError(f"No row has a value for any of the rewards {table.reward_names} whose weight is not 0.")
    stats = {"hard": replace(simulation, conflict_filter="hard").stats, "snr": simulation.stats}
    chance = conflicts_by_chance(result, simulation.groups)
    sizes = torch.bincount(simulation.groups)
    kept = keep_fraction_by_threshold(result, torch.tensor(_THRESHOLDS, dtype=torch.float64))

    def by_reward(values: Tensor) -> dict[str, Any]:
        entries = without_nan(values.tolist()) if values.dim() == 1 else map(by_reward, values)
        return dict(zip(table.reward_names, entries, strict=True))

    def varying_share(column: Tensor) -> Tensor:
        return (torch.bincount(simulation.groups, weights=column.abs()) > 0).double().mean()

    return {
        "rewards": table.reward_names,
        "reward_weights": simulation.weights,
        "reward_goals": simulation.goals,
        "reward_means": by_reward(simulation.rewards.nanmean(0)),
        "reward_rollouts": dict(zip(table.reward_names, (~simulation.rewards.isnan()).sum(0).tolist(), strict=True)),
        "group_by": table.group_columns,
        "rollouts": len(simulation.rows),
        "groups": len(sizes),
        "group_size": {"min": int(sizes.min()), "max": int(sizes.max())},
        "rollouts_alone_in_their_group": len(table.groups) - len(simulation.rows),
        "rollouts_without_a_reward": int((~result.scored).sum()),
        "snr_threshold": result.snr_threshold,
        "conflict_rate": stats["snr"].conflict_rate,
        "conflict_snr": without_nan([stats["snr"].conflict_snr])[0],
        "keep_fraction": {name: each.keep_fraction for name, each in stats.items()},
        "flat_group_fraction": stats["snr"].flat_group_fraction,
        "pair_conflict_rate": by_reward(stats["snr"].pair_conflict_rate),
        "by_chance": {
            "conflict_rate": chance.conflict_rate,
            "pair_conflict_rate": by_reward(chance.pair_conflict_rate),
            "pair_error": by_reward(chance.pair_error),
        },
        "signal_kept": {name: by_reward(each.signal_kept) for name, each in stats.items()},
        "varies_in_groups": by_reward(torch.stack([varying_share(column) for column in result.reward_advantages.T])),
        "snr_histogram": [int(count) for count in stats["snr"].snr_histogram],
        "keep_by_threshold": {"threshold": _THRESHOLDS, "keep_fraction": kept.tolist()},
        "trend": None if simulation.steps is None else _trend(simulation.steps, result),
    }


def _trend(steps: Tensor, result: AdvantageResult) -> dict[str, list[float]] | None:
    counted = result.scored & ~steps.isnan()
    distinct, place = steps[counted].unique(return_inverse=True)
    if len(distinct) < 2:
        return None
    bins = place * min(len(distinct), _TREND_POINTS) // len(distinct)
    series = {"step": steps, "conflict_rate": result.conflict, "keep_fraction": result.keep, "flat": result.flat}
    return {
        name: (torch.bincount(bins, weights=values[counted].double()) / torch.bincount(bins)).tolist()
        for name, values in series.items()
    }


def worst_conflicts(table: RolloutTable, simulation: Simulation) -> list[Conflict]:
    """The rollouts in which the most signal cancels, with their texts."""
    result = simulation.result
    cancelled = result.signals.abs().sum(1) - result.signals.sum(1).abs()
    worst = cancelled.topk(min(_WORST_SHOWN, int(result.conflict.sum()))).indices.tolist()
    fetched = table.fetch(simulation.rows[worst].tolist())
    conflicts = []
    for index in worst:
        place, row = fetched[int(simulation.rows[index])]
        prompt, completion = (
            row.get(next(filter(None, (find_column(list(row), name) for name in names)), ""))
            for names in (("prompt", "input"), ("completion", "response", "output"))
        )
        conflicts.append(
            Conflict(
                place=place.rpartition("/")[2],
                snr=float(result.snr[index]),
                rewards=without_nan(simulation.rewards[index].tolist()),
                signals=result.signals[index].tolist(),
                prompt=None if prompt is None else _shortened(_dialogue(prompt)),
                completion=None if completion is None else _shortened(completion_text(completion) or str(completion)),
            )
        )
    return conflicts


def _dialogue(prompt: Any) -> str:
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        return "\n".join(f"{turn.get('role')}: {content_text(turn.get('content'))}" for turn in prompt)
    return str(prompt)


def _shortened(text: str) -> str:
    if len(text) <= _TEXT_CHARACTERS:
        return text
    half = _TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def conflict_charts(summary: Summary) -> list[Chart]:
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
    """The main reward against each level."""
    caption = "The most that a choice among each prompt's samples gives at each level"
    return [
        Chart(
            curve["title"],
            partial(_reach, curve),
            f"{caption}{', within the other bounds' * curve['others_hold']}.",
            3.0,
        )
        for curve in summary["outlook"].get("curves", ())
    ]


def _reach(curve: dict[str, Any], axes: Axes) -> None:
    axes.plot(curve["levels"], curve["best"], ".-", color=BLUE, label="the best choice")
    axes.axhline(curve["now"], color=GREY, linestyle=":", label="now")
    axes.axvline(curve["stated"], color=ORANGE, linestyle="--", label="your level")
    axes.set(xlabel=label(curve["quantity"], 50), ylabel=label(curve["main"]))
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
    tidy(axes)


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
    tidy(axes)


def _keep_curve(axes: Axes, summary: Summary) -> None:
    curve = summary["keep_by_threshold"]
    kept = summary["keep_fraction"]
    axes.plot(curve["threshold"], curve["keep_fraction"], color=BLUE, label="SNR filter")
    axes.axhline(kept["hard"], color=GREY, linestyle=":", label="Hard filter")
    axes.plot(summary["snr_threshold"], kept["snr"], "o", color=ORANGE, label=f"τ = {summary['snr_threshold']:.2g}")
    axes.set_xlabel("τ")
    _as_shares(axes)


def _draw_trend(axes: Axes, summary: Summary) -> None:
    trend = summary["trend"]
    axes.plot(trend["step"], trend["keep_fraction"], color=BLUE, label="kept")
    axes.plot(trend["step"], trend["conflict_rate"], color=ORANGE, label="in conflict")
    axes.plot(trend["step"], trend["flat"], color=GREY, label="flat")
    step_axis(axes)
    _as_shares(axes)


def _as_shares(axes: Axes) -> None:
    share_axis(axes)
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
    tidy(axes)


def _signal(axes: Axes, summary: Summary) -> None:
    places = np.arange(len(summary["rewards"]))
    for offset, key, name, color in ((-0.2, "snr", "SNR filter", BLUE), (0.2, "hard", "Hard filter", GREY)):
        shares = list(summary["signal_kept"][key].values())
        bars = axes.barh(places + offset, [share or 0 for share in shares], 0.38, color=color, label=name)
        axes.bar_label(bars, ["no signal" if share is None else f"{share:.0%}" for share in shares], padding=3)
    axes.figure.legend(frameon=False, loc="outside upper center", ncols=2)
    _as_bars(axes, summary["rewards"])


def _flat(axes: Axes, summary: Summary) -> None:
    shares = [*(1 - share for share in summary["varies_in_groups"].values()), summary["flat_group_fraction"]]
    bars = axes.barh(range(len(shares)), shares, 0.6, color=[GREY] * (len(shares) - 1) + [ORANGE])
    axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    _as_bars(axes, [*summary["rewards"], "every reward"])


def _as_bars(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [label(name, 24) for name in names])
    axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    tidy(axes)
