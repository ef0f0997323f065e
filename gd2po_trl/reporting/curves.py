"""The plot of a finished run: each reward over the steps with its bounds, the weights, and what the filter did."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gd2po_trl.evaluation.verdict import WORDS, BoundResult, by_goal, overall
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import further_goals
from gd2po_trl.reporting.history import end_of_training, logged_bounds, reward_curves, set_label
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, label, share_axis, step_axis, tidy
from gd2po_trl.runs.stored_run import evaluation_prefix, is_evaluation

_PANELS_A_ROW = 4
_MOST_SLICES = 5
_MOST_POINTS = 30
_COLOURS = 10
_LEGEND: dict[str, Any] = {"fontsize": "small", "edgecolor": "none"}


def plot_curves(
    log_history: list[dict[str, Any]],
    path: Path,
    goals: Mapping[str, Goal] | None = None,
    results: Sequence[BoundResult] = (),
    saved_step: int | None = None,
) -> None:
    """Save the plot of a run's log at `path`, if it has rewards. `results` say how each bound stands."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for (set_name, reward), points in reward_curves(log_history).items():
        curves.setdefault(reward, {})[set_label(set_name)] = points
    if not curves:
        return
    further = further_goals(goals or {})
    count = len(curves) + len(further) + 1 + bool(goals)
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
        if landing := [entry["step"] for entry in log_history if "gd2po/landing_round" in entry]:
            began = max((entry["step"] for entry in log_history if entry["step"] < landing[0]), default=0)
            axes.axvline(began, color=ORANGE, linestyle=":", label="landing")
        if goals and reward in goals and goals[reward].bounds:
            _draw_bounds(axes, reward, goals[reward], _word(results, reward))
    drawn = {line.get_label(): line for axes in panels[: len(curves)] for line in axes.lines}
    panels[0].legend(handles=list(drawn.values()), **_LEGEND)
    for axes, (name, goal) in zip(panels[len(curves) :], further.items(), strict=False):
        _draw_further_goal(axes, name, goal, log_history, _word(results, name))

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


def _word(results: Sequence[BoundResult], goal: str) -> str:
    return WORDS[overall(result for result in results if result.goal == goal)]


def _draw_bounds(axes: Axes, reward: str, goal: Goal, word: str) -> None:
    for bound in goal.bounds:
        axes.axhline(bound.level, color=GREY, linestyle="--", label="bound")
        if bound.schedule:
            points = [(0, bound.at(0).level), *bound.schedule]
            axes.plot(*zip(*points, strict=True), color=GREY, linestyle="-.", label="its schedule", scalex=False)
    axes.set_title(f"{label(reward)}\n{goal.describe_bounds()}: {word}")


def _draw_further_goal(axes: Axes, name: str, goal: Goal, log_history: list[dict[str, Any]], word: str) -> None:
    """How far the worst slices of one goal are inside their levels: a line in training, and dots held out."""
    points: dict[str | None, dict[bool, list[tuple[int, float]]]] = {}  # by slice, and whether held out
    for entry in log_history:
        is_held_out = is_evaluation(entry)
        for result in by_goal(logged_bounds({name: goal}, entry, f"{evaluation_prefix(entry)}_" * is_held_out)):
            if result.gap is not None:
                points.setdefault(result.slice, {}).setdefault(is_held_out, []).append((entry["step"], -result.gap))
    at_the_end = {
        slice_: lines[True][-1][1] if True in lines else fmean(end_of_training(lines[False], log_history[-1]["step"]))
        for slice_, lines in points.items()
    }
    worst = sorted(at_the_end, key=at_the_end.__getitem__)[:_MOST_SLICES]
    handles = []
    for slice_ in worst:
        colour = f"C{sorted(points if len(points) <= _COLOURS else worst, key=str).index(slice_)}"  # as in other panels
        training, held_out = ([*zip(*points[slice_].get(key, ()), strict=True)] or [(), ()] for key in (False, True))
        handles += axes.plot(*map(_smoothed, training), color=colour, linewidth=1, marker=".", markersize=2)
        axes.plot(*held_out, "o", color=colour)
    axes.axhline(0, color=GREY, linestyle="--")
    axes.set(title=f"{label(goal.reward)}: {word}\n{label(goal.describe(), 36)}", ylabel="inside the bound by")
    if goal.per and worst:
        title = f"the worst {len(worst)} of {len(points):,}" if len(points) > len(worst) else None
        axes.legend(handles, [label(str(each), 20) for each in worst], title=title, title_fontsize="small", **_LEGEND)


def _smoothed(values: Sequence[float]) -> list[float]:
    """The means of consecutive parts, since one batch has few prompts of a slice."""
    return [float(part.mean()) for part in np.array_split(values, min(len(values), _MOST_POINTS))] if values else []


def _draw_metrics(axes: Axes, title: str, keys: Mapping[str, str], log_history: list[dict[str, Any]]) -> None:
    for key in keys.values():
        logged = [entry for entry in log_history if key in entry]
        axes.plot([entry["step"] for entry in logged], [entry[key] for entry in logged])
    axes.set_title(title)
    axes.legend(axes.lines, [label(name) for name in keys], **_LEGEND)
