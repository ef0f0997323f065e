"""The charts of the conflict report, from the content of `summary.json`."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gd2po_trl.diagnosis.summary import Summary
from gd2po_trl.reporting.figures import BLUE, GREY, ORANGE, label, share_axis, step_axis, tidy
from gd2po_trl.reporting.pages import Chart

_MOST_LABELLED_CELLS = 10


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
        charts.append(("Over the run", _trend, "Shares of the rollouts at each step, under the SNR filter."))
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


def _trend(axes: Axes, summary: Summary) -> None:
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
