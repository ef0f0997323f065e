"""The charts of a comparison. Each arm has one colour and one marker throughout."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from gd2po_trl.comparison.arms import Arm
from gd2po_trl.comparison.candidates import Candidate, Curve, Measure, MeasuredSet
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.comparison.shared_measures import Column
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, Chart, label, step_axis, tidy

_COLOURS = (BLUE, ORANGE, "#2e9e6b", "#c23b55", "#8559c4", "#8c6d46", "#d668b5", "#555e6b", "#1aa3b8", "#a3a018")
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("<", "◀"), (">", "▶"))
_MOST_CHARTS = 24  # of each kind
_MOST_POINTS = 150  # of a curve


class Style(NamedTuple):
    """How an arm is drawn."""

    colour: str
    marker: str  # for matplotlib
    glyph: str  # the same, as text


def styles(arms: Sequence[Arm]) -> dict[Arm, Style]:
    return {arm: Style(_COLOURS[i % len(_COLOURS)], *_MARKERS[i % len(_MARKERS)]) for i, arm in enumerate(arms)}


def trade_off_charts(comparison: Comparison) -> list[Chart]:
    """Charts of the main reward against each other one, on each set."""
    shared = comparison.shared
    charts = []
    for name in shared.sets:
        main, *others = dict.fromkeys(each for each in (*comparison.maximized, *shared.columns) if each.set == name)
        for other in others:
            title = f"{main.reward} against {shared.title(other)}"
            charts.append(Chart(title, partial(_trade_off, comparison, other, main)))
    return charts[:_MOST_CHARTS]


def curve_charts(comparison: Comparison) -> list[Chart]:
    """Charts of each reward over the steps: held out first, and then in training."""
    held_out = [
        Chart(f"{comparison.shared.title(column)}, held out", partial(_curves, comparison, column.reward, column))
        for column in comparison.shared.columns
        if any(len(_curve(run, column.reward, column)) > 1 for run in comparison.candidates)
    ]
    training = [
        Chart(f"{reward}, in training", partial(_curves, comparison, reward, None))
        for reward in comparison.shared.rewards
        if any(reward in run.training.curves for run in comparison.candidates)
    ]
    return held_out[:_MOST_CHARTS] + training[:_MOST_CHARTS]


def _curve(run: Candidate, reward: str, held_out: Column | None) -> Curve:
    """A reward's curve on the set of a held-out column, or else in training. It is empty where the run has none."""
    return (run.held_out.get(held_out.set, MeasuredSet()) if held_out else run.training).curves.get(reward, {})


def _trade_off(comparison: Comparison, x: Column, y: Column, axes: Axes) -> None:
    for arm, style in styles(comparison.arms).items():
        for run in arm.runs:
            across, up = (_curve(run, each.reward, each) for each in (x, y))
            if path := [(across[step], up[step]) for step in across if step in up]:
                axes.plot(*zip(*path, strict=True), ".-", color=style.colour, alpha=0.35, linewidth=0.8, markersize=5)
            measures = comparison.shared.measures[run]
            _mark_run(axes, comparison, run, measures[x], measures[y], style)
    axes.set(xlabel=label(x.reward), ylabel=label(y.reward))
    _shade_misses(axes, comparison, {"x": x.reward, "y": y.reward})
    tidy(axes)


def _mark_run(axes: Axes, comparison: Comparison, run: Candidate, x: Measure, y: Measure, style: Style) -> None:
    if len(comparison.arm_of(run).runs) == 1:  # otherwise the seeds show the spread
        axes.plot(x.interval or (), [y.mean] * len(x.interval or ()), color=style.colour, linewidth=1)
        axes.plot([x.mean] * len(y.interval or ()), y.interval or (), color=style.colour, linewidth=1)
    face = style.colour if run in comparison.pareto else "white"
    axes.plot(x.mean, y.mean, style.marker, color=style.colour, markerfacecolor=face, markersize=7, zorder=3)
    if run is comparison.best:
        axes.plot(x.mean, y.mean, "o", color="black", markerfacecolor="none", markersize=16, zorder=4)


def _curves(comparison: Comparison, reward: str, held_out: Column | None, axes: Axes) -> None:
    for arm, style in styles(comparison.arms).items():
        if not (curves := [curve for run in arm.runs if (curve := _curve(run, reward, held_out))]):
            continue
        shared = {step: [each[step] for each in curves] for step in curves[0] if all(step in each for each in curves)}
        steps, means = _downsampled({step: fmean(values) for step, values in shared.items()} or curves[0])
        every = max(len(steps) // 6, 1)
        axes.plot(steps, means, color=style.colour, marker=style.marker, markevery=every, markersize=4, linewidth=1.3)
        if len(curves) > 1 and shared:
            lowest, highest = (
                _downsampled({s: pick(values) for s, values in shared.items()})[1] for pick in (min, max)
            )
            axes.fill_between(steps, lowest, highest, color=style.colour, alpha=0.13, linewidth=0)
    axes.set_ylabel(label(reward))
    step_axis(axes)
    _shade_misses(axes, comparison, {"y": reward})
    tidy(axes)


def _downsampled(curve: Curve) -> tuple[list[float], list[float]]:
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
