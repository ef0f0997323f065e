"""Prints tables in the terminal, and never reads a cell as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gd2po_trl.common.messages import printable

_UNLIMITED_WIDTH = 2000
_PADDING = 3
_LONGEST_FIRST_COLUMN = 28


def print_table(
    title: str, header: Sequence[object], rows: Iterable[Sequence[object]], caption: str = "", is_prose: bool = False
) -> None:
    """Print a table. One that is too wide is broken between the parts of its tuple cells, and then into pieces."""
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    console.print(Text.assemble((printable(f"\n{title}"), "bold"), f". {caption}" * bool(caption)))
    given = list(zip(header, *rows, strict=True))
    columns = [[_text(cell, " ") for cell in column] for column in given]
    if is_prose or sum(_width(column) + _PADDING for column in columns) < console.width:
        console.print(_table(columns, is_prose))
        return
    first, *others = ([_text(cell, "\n") for cell in column] for column in given)
    pieces = []
    room = 0
    for column in others:
        needed = _wrapped_width(column) + _PADDING
        if needed > room:
            pieces.append([first])
            room = console.width - min(_width(first), _LONGEST_FIRST_COLUMN) - _PADDING - 1
        pieces[-1].append(column)
        room -= needed
    for piece in pieces:
        table = _table(piece, is_prose)
        for settings, column in zip(table.columns[1:], piece[1:], strict=True):
            settings.width = _wrapped_width(column)
        console.print(table)


def _text(cell: object, separator: str) -> str:
    return printable(separator.join(cell) if isinstance(cell, tuple) else str(cell))


def _width(cells: Iterable[str]) -> int:
    return max((cell_len(line) for cell in cells for line in cell.split("\n")), default=0)


def _wrapped_width(column: Sequence[str]) -> int:
    return _width([*column[0].split(), *column[1:]])


def _table(columns: Sequence[Sequence[str]], is_prose: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(Text(column[0]), justify="right" if index and not is_prose else "left", overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    return table
