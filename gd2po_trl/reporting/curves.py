"""The plot of a finished run: each reward over the steps with its bounds, the weights, and what the filter did."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.standing import worst_of
from gd2po_trl.reporting.figures import BLUE, GREY, label, share_axis, step_axis, tidy
from gd2po_trl.reporting.history import reward_curves, set_label

_PANELS_A_ROW = 4
_LEGEND: dict[str, Any] = {"fontsize": "small", "edgecolor": "none"}


def plot_curves(
    log_history: list[dict[str, Any]],
    path: Path,
    goals: Mapping[str, Goal] | None = None,
    standings: Sequence[tuple[str, str]] = (),
    saved_step: int | None = None,
) -> None:
    """Save the plot of a run's log at `path`, if it has rewards. `standings` has each bound's reward and state."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for (set_name, reward), points in reward_curves(log_history).items():
        curves.setdefault(reward, {})[set_label(set_name)] = points
    if not curves:
        return
    count = len(curves) + 1 + bool(goals)
    rows = math.ceil(count / _PANELS_A_ROW)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(3.3 * columns, 2.8 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]

    held_out = list(dict.fromkeys(line for lines in curves.values() for line in lines if line != "training"))
    styles: dict[str, dict[str, Any]] = {"training": {"color": BLUE}}
    styles |= {
        line: {"color": f"C{index}", "marker": "o", "linestyle": "none"} for index, line in enumerate(held_out, 1)
    }
    for axes, (reward, lines) in zip(panels, curves.items(), strict=False):
        for line, points in lines.items():
            axes.plot(*zip(*points, strict=True), label=label(line), **styles[line])
        axes.set_title(label(reward))
        if saved_step is not None and saved_step < log_history[-1]["step"]:
            axes.axvline(saved_step, color=GREY, linestyle=":", label="saved model")
        if goals and reward in goals and goals[reward].bounds:
            _draw_bounds(axes, reward, goals[reward], [word for name, word in standings if name == reward])
    drawn = {line.get_label(): line for axes in panels[: len(curves)] for line in axes.lines}
    panels[0].legend(handles=list(drawn.values()), **_LEGEND)

    if goals:
        _draw_metrics(panels[-2], "weights", {reward: f"gd2po/weight/{reward}" for reward in curves}, log_history)
    _draw_metrics(
        panels[-1], "rollouts", {"kept": "gd2po/keep_fraction", "in conflict": "gd2po/conflict_rate"}, log_history
    )
    share_axis(panels[-1])
    for axes in panels:
        step_axis(axes, ticks=5)
        tidy(axes)
    figure.savefig(path, dpi=130)


def _draw_bounds(axes: Axes, reward: str, goal: Goal, words: list[str]) -> None:
    for bound in goal.bounds:
        axes.axhline(bound.level, color=GREY, linestyle="--", label="bound")
        if bound.schedule:
            points = [(0, bound.at(0).level), *bound.schedule]
            axes.plot(*zip(*points, strict=True), color=GREY, linestyle="-.", label="its schedule", scalex=False)
    axes.set_title(f"{label(reward)}\n{goal.describe_bounds()}: {worst_of(words)}")


def _draw_metrics(axes: Axes, title: str, keys: Mapping[str, str], log_history: list[dict[str, Any]]) -> None:
    for key in keys.values():
        logged = [entry for entry in log_history if key in entry]
        axes.plot([entry["step"] for entry in logged], [entry[key] for entry in logged])
    axes.set_title(title)
    axes.legend(axes.lines, [label(name) for name in keys], **_LEGEND)
