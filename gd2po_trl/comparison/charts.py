"""The charts of a comparison. Each arm has one colour and one marker throughout."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gd2po_trl.comparison.arms import Arm
from gd2po_trl.comparison.candidate import Candidate, Column, Curve, Measure
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.reporting.figures import GREY, label, tidy
from gd2po_trl.reporting.pages import Chart

_COLOURS = (
    "#2563a8",
    "#d9722e",
    "#2e9e6b",
    "#c23b55",
    "#8559c4",
    "#8c6d46",
    "#d668b5",
    "#555e6b",
    "#1aa3b8",
    "#a3a018",
)
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "<": "◀", ">": "▶"}
_MOST_CHARTS = 24  # of each kind
_MOST_POINTS = 150  # of a curve


class Style(NamedTuple):
    colour: str
    marker: str

    @property
    def glyph(self) -> str:
        return _MARKERS[self.marker]


def styles(arms: Sequence[Arm]) -> dict[Arm, Style]:
    markers = list(_MARKERS)
    return {arm: Style(_COLOURS[i % len(_COLOURS)], markers[i % len(markers)]) for i, arm in enumerate(arms)}


def trade_off_charts(comparison: Comparison) -> list[Chart]:
    """The main reward against each other one, on each set."""
    ground, charts = comparison.ground, []
    for name in dict.fromkeys(column.set for column in ground.columns):
        main, *others = dict.fromkeys(each for each in (*comparison.maximized, *ground.columns) if each.set == name)
        charts += [(f"{main.reward} against {ground.title(other)}", other, main) for other in others]
    return [_chart(title, partial(_trade_off, comparison, x, y)) for title, x, y in charts[:_MOST_CHARTS]]


def curve_charts(comparison: Comparison) -> list[Chart]:
    runs = comparison.candidates
    columns = [
        each for each in comparison.ground.columns if any(len(run.held_out_curves.get(each, ())) > 1 for run in runs)
    ]
    rewards = [name for name in comparison.ground.rewards if any(name in run.training_curves for run in runs)]
    charts = [
        _chart(f"{comparison.ground.title(each)}, held out", partial(_curves, comparison, each.reward, each))
        for each in columns[:_MOST_CHARTS]
    ]
    return charts + [_chart(f"{n}, in training", partial(_curves, comparison, n, None)) for n in rewards[:_MOST_CHARTS]]


def _chart(title: str, draw: Callable[[Axes], None]) -> Chart:
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    draw(axes := figure.add_subplot())
    tidy(axes)
    return Chart(title, "", figure)


def _trade_off(comparison: Comparison, x: Column, y: Column, axes: Axes) -> None:
    for arm, style in styles(comparison.arms).items():
        for run in arm.runs:
            across, up = (run.held_out_curves.get(each, {}) if comparison.ground.is_held_out else {} for each in (x, y))
            if path := [(across[step], up[step]) for step in across if step in up]:
                axes.plot(*zip(*path, strict=True), ".-", color=style.colour, alpha=0.35, linewidth=0.8, markersize=5)
            _mark(axes, comparison, run, comparison.ground.measures[run][x], comparison.ground.measures[run][y], style)
    axes.set(xlabel=label(x.reward), ylabel=label(y.reward))
    _shade_misses(axes, comparison, {"x": x.reward, "y": y.reward})


def _mark(axes: Axes, comparison: Comparison, run: Candidate, x: Measure, y: Measure, style: Style) -> None:
    if len(comparison.arm_of(run).runs) == 1:  # otherwise the seeds show the spread
        axes.plot(x.interval or (), [y.mean] * len(x.interval or ()), color=style.colour, linewidth=1)
        axes.plot([x.mean] * len(y.interval or ()), y.interval or (), color=style.colour, linewidth=1)
    face = style.colour if run in comparison.pareto else "white"
    axes.plot(x.mean, y.mean, style.marker, color=style.colour, markerfacecolor=face, markersize=7, zorder=3)
    if run is comparison.best:
        axes.plot(x.mean, y.mean, "o", color="black", markerfacecolor="none", markersize=16, zorder=4)


def _curves(comparison: Comparison, reward: str, held_out: Column | None, axes: Axes) -> None:
    for arm, style in styles(comparison.arms).items():
        found = (run.held_out_curves.get(held_out) if held_out else run.training_curves.get(reward) for run in arm.runs)
        if not (curves := list(filter(None, found))):
            continue
        shared = {step: [each[step] for each in curves] for step in curves[0] if all(step in each for each in curves)}
        steps, means = _thinned({step: fmean(values) for step, values in shared.items()} or curves[0])
        every = max(len(steps) // 6, 1)
        axes.plot(steps, means, color=style.colour, marker=style.marker, markevery=every, markersize=4, linewidth=1.3)
        if len(curves) > 1 and shared:
            lowest, highest = (_thinned({s: pick(values) for s, values in shared.items()})[1] for pick in (min, max))
            axes.fill_between(steps, lowest, highest, color=style.colour, alpha=0.13, linewidth=0)
    axes.set(xlabel="step", ylabel=label(reward))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _shade_misses(axes, comparison, {"y": reward})


def _thinned(curve: Curve) -> tuple[list[float], list[float]]:
    parts = np.array_split(np.array(sorted(curve.items())), min(len(curve), _MOST_POINTS))
    return [float(part[:, 0].mean()) for part in parts], [float(part[:, 1].mean()) for part in parts]


def _shade_misses(axes: Axes, comparison: Comparison, rewards: dict[str, str]) -> None:
    goals = comparison.preferences.bounds
    bounds = [(axis, bound) for axis, name in rewards.items() if name in goals for bound in goals[name].bounds]
    spans = {"x": axes.get_xlim(), "y": axes.get_ylim()}
    # One that is met by far would only flatten the data.
    bounds = [(a, b) for a, b in bounds if max(map(b.gap, spans[a])) > spans[a][0] - spans[a][1]]
    for axis, bound in bounds:
        (axes.axvline if axis == "x" else axes.axhline)(bound.level, color=GREY, linestyle="--", linewidth=1)
    limits = {"x": axes.get_xlim(), "y": axes.get_ylim()}
    for axis, bound in bounds:
        edge = limits[axis][bound.direction < 0]
        (axes.axvspan if axis == "x" else axes.axhspan)(edge, bound.level, color=GREY, alpha=0.1, linewidth=0)
    axes.set(xlim=limits["x"], ylim=limits["y"])
