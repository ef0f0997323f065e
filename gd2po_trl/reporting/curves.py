"""The plot of a finished run: each reward over the steps with its bounds, the weights, and what the filter did."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gd2po_trl.evaluation.verdict import WORDS, BoundResult, by_goal, overall
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import further_goals
from gd2po_trl.reporting.history import logged_bounds, reward_curves, set_label
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, label, share_axis, smoothed, step_axis, tidy
from gd2po_trl.runs.stored_run import evaluation_prefix, is_evaluation

_PANELS_A_ROW = 4
_MOST_SLICES = 5
_MOST_POINTS = 30  # of a slice's line, since one batch has few of its prompts
_LEGEND: dict[str, Any] = {"fontsize": "small", "title_fontsize": "small", "edgecolor": "none"}


def plot_curves(
    log_history: list[dict[str, Any]],
    path: Path,
    goals: Mapping[str, Goal] | None = None,
    results: Sequence[BoundResult] = (),
    saved_step: int | None = None,
) -> None:
    """Save the plot of a run's log at `path`, if it has rewards. `results` say how each bound stands."""
    if not (curves := reward_curves(log_history)):
        return
    rewards = list(dict.fromkeys(reward for _, reward in curves))
    further = further_goals(goals or {})
    count = len(rewards) + len(further) + 1 + bool(goals)
    rows = math.ceil(count / _PANELS_A_ROW)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(3.3 * columns, 2.8 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]

    sets = list(dict.fromkeys(set_name for set_name, _ in curves if set_name is not None))
    for (set_name, reward), points in curves.items():
        axes = panels[rewards.index(reward)]
        style, colour = ("-", BLUE) if set_name is None else ("o", f"C{sets.index(set_name) + 1}")
        axes.plot(*zip(*points, strict=True), style, color=colour, label=label(set_label(set_name)))
    for axes, reward in zip(panels, rewards, strict=False):
        axes.set_title(label(reward))
        if saved_step is not None and saved_step < log_history[-1]["step"]:
            axes.axvline(saved_step, color=GREY, linestyle=":", label="saved model")
        if landing := [entry["step"] for entry in log_history if "gd2po/landing_round" in entry]:
            began = max((entry["step"] for entry in log_history if entry["step"] < landing[0]), default=0)
            axes.axvline(began, color=ORANGE, linestyle=":", label="landing")
        if goals and reward in goals and goals[reward].bounds:
            _draw_bounds(axes, reward, goals[reward], _word(results, reward))
    drawn = {line.get_label(): line for axes in panels[: len(rewards)] for line in axes.lines}
    panels[0].legend(handles=list(drawn.values()), **_LEGEND)
    for axes, (name, goal) in zip(panels[len(rewards) :], further.items(), strict=False):
        _draw_further_goal(axes, name, goal, log_history, results)

    if goals:
        _draw_metrics(panels[-2], "weights", {reward: f"gd2po/weight/{reward}" for reward in rewards}, log_history)
    shares = {"kept": "gd2po/keep_fraction", "in conflict": "gd2po/conflict_rate"}
    _draw_metrics(panels[-1], "rollouts", shares, log_history)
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


def _draw_further_goal(
    axes: Axes, name: str, goal: Goal, log_history: list[dict[str, Any]], results: Sequence[BoundResult]
) -> None:
    """How far the worst slices of one goal are inside their levels: a line in training, and dots held out."""
    points = defaultdict(list)  # by slice, and whether held out
    for entry in log_history:
        prefix = f"{evaluation_prefix(entry)}_" if is_evaluation(entry) else ""
        for result in by_goal(logged_bounds({name: goal}, entry, prefix)):
            if result.gap is not None:
                points[result.slice, is_evaluation(entry)].append((entry["step"], -result.gap))
    worst_first = sorted((result for result in results if result.goal == name), key=lambda result: result.severity)
    logged = {slice_ for slice_, _ in points}
    slices = list(dict.fromkeys(result.slice for result in worst_first if result.slice in logged))
    lines = {}
    for index, slice_ in enumerate(slices[:_MOST_SLICES]):
        (lines[slice_],) = axes.plot(*smoothed(points[slice_, False], _MOST_POINTS), f"C{index}.-", markersize=2)
        axes.plot(*smoothed(points[slice_, True], _MOST_POINTS), f"C{index}o")
    axes.axhline(0, color=GREY, linestyle="--")
    title = f"{label(goal.reward)}: {_word(results, name)}\n{label(goal.describe(), 36)}"
    axes.set(title=title, ylabel="inside the bound by")
    if goal.per and lines:
        title = f"the worst {len(lines)} of {len(slices):,}"
        axes.legend(lines.values(), [label(str(each), 20) for each in lines], title=title, **_LEGEND)


def _draw_metrics(axes: Axes, title: str, keys: Mapping[str, str], log_history: list[dict[str, Any]]) -> None:
    for key in keys.values():
        logged = [entry for entry in log_history if key in entry]
        axes.plot([entry["step"] for entry in logged], [entry[key] for entry in logged])
    axes.set_title(title)
    axes.legend(axes.lines, [label(name) for name in keys], **_LEGEND)
