"""Writes a report: its numbers as JSON, and one HTML page with no script and nothing to fetch."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gd2po_trl.formats import write_json


class Chart(NamedTuple):
    """A chart of a report. `draw` is called when the page is rendered."""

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
    page = templates.get_template(template).render(**values)
    path.write_text(page, encoding="utf-8", errors="replace")  # a completion may end in half a character


def _data_uri(chart: Chart) -> str:
    figure = Figure(figsize=(5, chart.height), layout="constrained")
    chart.draw(figure.add_subplot())
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
