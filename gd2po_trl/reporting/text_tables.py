"""Tables in the terminal, in which text stays text."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from gd2po_trl.messages import printable

_UNLIMITED_WIDTH = 2000


def print_table(
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    caption: str = "",
    align: JustifyMethod = "right",
) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(Text(printable(name)), justify=align if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    console.print(Text.assemble((printable(f"\n{title}"), "bold"), f". {caption}" * bool(caption)), table)
