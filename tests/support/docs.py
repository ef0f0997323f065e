"""Runs the examples of the docs, so that they stay true."""

import re

from tests.support.processes import ROOT


def run_example(page, holding):
    """The names that the page's one Python block with the given text defines."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    (code,) = (block for block in blocks if holding in block)
    names = {}
    exec(code, names)
    return names
