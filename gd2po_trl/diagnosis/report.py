"""The conflict report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from gd2po_trl.diagnosis.charts import conflict_charts
from gd2po_trl.diagnosis.summary import Conflict


def write_report(path: Path, summary: dict[str, Any], conflicts: list[Conflict], goals_block: str) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gd2po_trl.diagnosis", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(image=_data_uri, percent="{:.0%}".format, thousands="{:,}".format)
    page = templates.get_template("report.html").render(
        summary=summary, charts=conflict_charts(summary), conflicts=conflicts, goals_block=goals_block
    )
    path.write_text(page, encoding="utf-8", errors="replace")  # a completion may end in half a character


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
