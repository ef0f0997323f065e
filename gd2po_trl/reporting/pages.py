"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure


class Chart(NamedTuple):
    title: str
    caption: str
    figure: Figure


def write_page(path: Path, template: str, **values: Any) -> None:
    """`template` is a path within the package, of a page that extends `page.html`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("gd2po_trl", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(image=_data_uri, percent="{:.0%}".format, thousands="{:,}".format)
    page = templates.get_template(template).render(**values)
    path.write_text(page, encoding="utf-8", errors="replace")  # a completion may end in half a character


def _data_uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
