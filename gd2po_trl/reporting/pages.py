"""Writes a report as one HTML page with no script and nothing to fetch, and gives all figures one look.

Figures are drawn without pyplot, so no window opens and no global state changes.
"""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gd2po_trl.common.files import write_json, write_text
from gd2po_trl.goals.goal import Bound

BLUE, ORANGE, GREY = "#2563a8", "#d9722e", "#6b7280"


class Chart(NamedTuple):
    """A chart of a report. `draw` is called when the page is rendered, and what it labels gets a legend."""

    title: str
    draw: Callable[[Axes], None]
    caption: str = ""
    height: float = 3.6  # inches


def write_report(folder: Path, template: str, summary: dict[str, Any], **values: Any) -> str:
    """Write summary.json and report.html, and return a line that says so. `template` is a path within the package."""
    write_json(folder / "summary.json", summary)
    write_page(path := folder / "report.html", template, summary=summary, **values)
    return f"Wrote {path} and summary.json"


def write_page(path: Path, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gd2po_trl", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(image=_data_uri, percent="{:.0%}".format, thousands="{:,}".format)
    write_text(path, templates.get_template(template).render(**values))


def _data_uri(chart: Chart) -> str:
    figure = Figure(figsize=(5, chart.height), layout="constrained")
    axes = figure.add_subplot()
    tidy(axes)
    chart.draw(axes)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(frameon=False, loc="outside upper center", ncols=3)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def label(text: str, width: int = 28) -> str:
    """Make a user's name safe for matplotlib to draw: not read as mathematics, and at most `width` long."""
    text = "".join(char if char.isprintable() else " " for char in text)
    return (text if len(text) <= width else f"{text[: width - 1]}…").replace("$", r"\$")


def tidy(axes: Axes) -> None:
    """Give `axes` our look: a light grid, and no frame at the top and right."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def step_axis(axes: Axes, ticks: int = 6) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True))


def share_axis(axes: Axes) -> None:
    """Make the y axis run from 0% to 100%."""
    axes.set(ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def shade_misses(axes: Axes, axis: str, bounds: Sequence[Bound]) -> None:
    """Draw each bound's level across the "x" or the "y" axis, and shade the side on which it is missed."""
    line, span = (axes.axvline, axes.axvspan) if axis == "x" else (axes.axhline, axes.axhspan)
    for bound in bounds:
        line(bound.level, color=GREY, linestyle="--", linewidth=1)
    low, high = axes.get_xlim() if axis == "x" else axes.get_ylim()
    for bound in bounds:
        span(low if bound.direction > 0 else high, bound.level, color=ORANGE, alpha=0.1, linewidth=0)
    axes.set(**{f"{axis}lim": (low, high)})  # or the shade would widen them


def smoothed(points: Sequence[tuple[float, float]], most: int) -> np.ndarray:
    """The x and y rows of a curve, with neighbouring points averaged so that at most `most` are left."""
    parts = np.array_split(np.reshape(points, (-1, 2)), most)
    return np.reshape([part.mean(0) for part in parts if len(part)], (-1, 2)).T
