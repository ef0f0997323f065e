"""Tables and sentences as plain text, and their printing in the terminal, which never reads them as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gd2po_trl.common.messages import printable

Cell = str | tuple[str, ...]  # a figure may come with what is said of it, such as its interval

_UNLIMITED_WIDTH = 2000
_PADDING = 3
_LONGEST_FIRST_COLUMN = 28


class Table(NamedTuple):
    """A table for the terminal, a page or the card. Its fields are `print_table`'s arguments after the title."""

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    caption: str = ""
    is_prose: bool = False  # whether its cells are text to wrap, and not figures to align


def join_words(words: Iterable[str], most: int = 12) -> str:
    """Join words as a sentence does: "a, b and c". Of a long list, name the first `most` and count the others."""
    *first, last = words
    if len(first) > most:
        first, last = first[:most], f"{len(first) + 1 - most:,} more"
    return f"{', '.join(first)} and {last}" if first else last


def shortened(text: str, length: int = 20_000) -> str:
    """Cut out the middle of a long text, since a prompt's question and a completion's answer are at the end."""
    return text if len(text) <= length else f"{text[: length // 4]} … {text[length // 4 - length :]}"


def print_lines(lines: Iterable[str]) -> None:
    """Print each sentence on one line, whatever users' names in it hold."""
    for line in lines:
        print(printable(line.replace("\n", " ")))


def print_table(
    title: str, header: Sequence[object], rows: Iterable[Sequence[object]], caption: str = "", is_prose: bool = False
) -> None:
    """Print a table. One that is too wide is broken between the parts of its tuple cells, and then into pieces."""
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    console.print(Text.assemble((printable(f"\n{title}"), "bold"), printable(caption and f". {caption}")))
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


def _table(columns: Sequence[Sequence[str]], is_prose: bool) -> rich.table.Table:
    table = rich.table.Table(box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(Text(column[0]), justify="right" if index and not is_prose else "left", overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*map(Text, row))
    return table
