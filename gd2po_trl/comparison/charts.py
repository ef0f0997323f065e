"""The charts of a comparison. Each arm has one colour and one marker throughout."""

from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes

from gd2po_trl.comparison.candidates import Candidate, Column, Curve
from gd2po_trl.comparison.choice import Comparison
from gd2po_trl.goals.goal import Goal
from gd2po_trl.reporting.pages import BLUE, ORANGE, Chart, label, shade_misses, smoothed, step_axis

_COLOURS = (BLUE, ORANGE, "#2e9e6b", "#c23b55", "#8559c4", "#8c6d46", "#d668b5", "#555e6b", "#1aa3b8", "#a3a018")
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("<", "◀"), (">", "▶"))
_MOST_CHARTS = 24  # of each kind
_MOST_POINTS = 150  # of a curve


class Style(NamedTuple):
    """How an arm is drawn."""

    colour: str
    marker: str  # for matplotlib
    glyph: str  # the same, as text


def styles(comparison: Comparison) -> dict[str, Style]:
    """Each arm's style, under its own name and those of its runs."""
    return {
        name: Style(_COLOURS[index % len(_COLOURS)], *_MARKERS[index % len(_MARKERS)])
        for index, arm in enumerate(comparison.arms)
        for name in (arm.name, *(run.name for run in arm.runs))
    }


def trade_off_charts(comparison: Comparison) -> list[Chart]:
    """Charts of the main reward against each other one, on each set."""
    charts = []
    for name in comparison.sets:
        main, *others = dict.fromkeys(each for each in (*comparison.maximized, *comparison.columns) if each.set == name)
        for other in others:
            title = f"{main.reward} against {comparison.title(other)}"
            charts.append(Chart(title, partial(_trade_off, comparison, other, main)))
    return charts[:_MOST_CHARTS]


def curve_charts(comparison: Comparison) -> list[Chart]:
    """Charts of each reward over the steps: held out first, and then in training."""
    held_out, training = [], []
    for column in comparison.columns if comparison.is_held_out else ():
        curves = {run: run.held_out[column.set].curves.get(column.reward, {}) for run in comparison.runs}
        if any(len(curve) > 1 for curve in curves.values()):
            title = f"{comparison.title(column)}, held out"
            held_out.append(Chart(title, partial(_curves, comparison, column.reward, curves)))
    for reward in comparison.rewards:
        curves = {run: run.training.curves.get(reward, {}) for run in comparison.runs}
        if any(curves.values()):
            training.append(Chart(f"{reward}, in training", partial(_curves, comparison, reward, curves)))
    return held_out[:_MOST_CHARTS] + training[:_MOST_CHARTS]


def _trade_off(comparison: Comparison, across: Column, up: Column, axes: Axes) -> None:
    style_of = styles(comparison)
    for run in comparison.runs:
        x, y = run.compared[across], run.compared[up]
        colour, marker, _ = style_of[run.name]
        if len(comparison.arm_of(run).runs) == 1:  # otherwise the seeds show the spread
            axes.plot(x.interval or (), [y.mean] * len(x.interval or ()), color=colour, linewidth=1)
            axes.plot([x.mean] * len(y.interval or ()), y.interval or (), color=colour, linewidth=1)
        face = colour if run in comparison.pareto else "white"
        axes.plot(x.mean, y.mean, marker, color=colour, markerfacecolor=face, markersize=7, zorder=3)
        if run is comparison.best:
            axes.plot(x.mean, y.mean, "o", color="black", markerfacecolor="none", markersize=16, zorder=4)
    axes.set(xlabel=label(across.reward), ylabel=label(up.reward))
    _shade_near_bounds(axes, "x", comparison.bounds.get(across.reward, Goal()))
    _shade_near_bounds(axes, "y", comparison.bounds.get(up.reward, Goal()))


def _curves(comparison: Comparison, reward: str, curves: dict[Candidate, Curve], axes: Axes) -> None:
    style_of = styles(comparison)
    for run, curve in curves.items():
        colour, marker, _ = style_of[run.name]
        steps, means = smoothed(sorted(curve.items()), _MOST_POINTS)
        axes.plot(steps, means, color=colour, marker=marker, markevery=len(steps) // 6 or 1, markersize=4, linewidth=1)
    axes.set_ylabel(label(reward))
    step_axis(axes)
    _shade_near_bounds(axes, "y", comparison.bounds.get(reward, Goal()))


def _shade_near_bounds(axes: Axes, axis: str, goal: Goal) -> None:
    """Shade where `goal` is missed. A bound that is met by far is left out, since it would only flatten the data."""
    low, high = axes.get_xlim() if axis == "x" else axes.get_ylim()
    shade_misses(axes, axis, [bound for bound in goal.bounds if max(bound.gap(low), bound.gap(high)) > low - high])
