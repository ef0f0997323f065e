"""The plot of a finished run: each reward over the steps, and what the filter did."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gd2po_trl.reporting.figures import BLUE, label, tidy
from gd2po_trl.reporting.history import is_evaluation, reward_means

_PANELS_A_ROW = 4


def plot_curves(log_history: list[dict[str, Any]], path: Path) -> bool:
    """Returns whether there was anything to plot."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for entry in log_history:
        for (set_name, reward), value in reward_means(entry).items():
            line = f"held out {set_name}".strip() if is_evaluation(entry) else "training"
            curves.setdefault(reward, {}).setdefault(line, []).append((entry["step"], value))
    if not curves:
        return False
    held_out = list(dict.fromkeys(line for lines in curves.values() for line in lines if line != "training"))
    columns = min(len(curves) + 1, _PANELS_A_ROW)
    rows = math.ceil((len(curves) + 1) / columns)
    figure = Figure(figsize=(3.3 * columns, 2.8 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(len(curves) + 1)]
    for axes, (reward, lines) in zip(panels, curves.items(), strict=False):
        for line, points in lines.items():
            style: dict[str, Any] = (
                {"color": BLUE}
                if line == "training"
                else {"color": f"C{held_out.index(line) + 1}", "marker": "o", "linestyle": "none"}
            )
            axes.plot(*zip(*points, strict=True), label=label(line), **style)
        axes.set_title(label(reward))
    for line, key in (("kept", "gd2po/keep_fraction"), ("in conflict", "gd2po/conflict_rate")):
        logged = [entry for entry in log_history if key in entry]
        panels[-1].plot([entry["step"] for entry in logged], [entry[key] for entry in logged], label=line)
    panels[-1].set(title="rollouts", ylim=(-0.03, 1.03))
    panels[-1].yaxis.set_major_formatter(PercentFormatter(1))
    for axes in panels:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        tidy(axes)
    drawn = {line.get_label(): line for axes in panels[:-1] for line in axes.lines}
    panels[0].legend(handles=list(drawn.values()), frameon=False)
    panels[-1].legend(frameon=False)
    figure.savefig(path, dpi=130)
    return True
