"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from gd2po_trl.column_names import column_key
from gd2po_trl.data.text_files import open_text
from gd2po_trl.messages import UserError, excerpt, logger

MAX_CELL_CHARACTERS = 50_000_000
_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text
_TOTALS_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt):?", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    padded: bool  # a space follows each delimiter
    names: list[str]


def read_delimited(path: Path, expected: Collection[str], quiet: bool = False) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with its line number. The header is the first line that names one of the `expected` columns."""
    warn: Callable[[str], None] = (lambda _: None) if quiet else logger.warning
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with open_text(path) as file:
        header = _find_header(path, list(islice(file, _HEADER_SEARCH_LINES)), expected)
        file.seek(0)
        if titles := [line for line in islice(file, header.line - 1) if _has_content(line)]:
            warn(f"{path}: the header is on line {header.line}; {excerpt(titles)} above it is not read.")
        names = _column_names(path, header)
        reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
        records = _records(path, reader, header)
        _, header_cells = next(records)
        count = 0
        for (line, cells), following in pairwise(chain(records, [None])):  # type: ignore[misc]
            if cells == header_cells:
                warn(f"{path}, line {line}: the header is repeated, and is not read as a row.")
            elif following is None and count and (label := _totals_label(cells)):
                warn(f"{path}, line {line}: the last row, {label!r}, sums the others up, and is not read.")
            else:
                if _holds_whole_rows(cells, header.delimiter):
                    warn(
                        f"{path}, line {line}: a quote opens a cell that takes in the next lines, which look like "
                        "rows. If the quote is part of the text, quote that cell and double the quotes in it."
                    )
                count += 1
                yield line, _row(path, line, names, cells)
    if not count:
        raise UserError(f"{path} has no rows. Its columns: {names}.")


def _records(path: Path, reader: Any, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The header and each row that is not blank, with the line on which it begins."""
    line = header.line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell with a quote in it must be quoted, with that quote doubled."
        ) from None


def _totals_label(cells: list[str]) -> str | None:
    """The row's first non-blank cell, if it is a word such as "Total"."""
    label = next(filter(str.strip, cells)).strip()
    return label if _TOTALS_LABEL.fullmatch(label) else None


def _holds_whole_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the record has several lines, each of which would be a full row if its quotes were text."""
    if len(cells) < 2 or "\n" not in (text := delimiter.join(cells)):
        return False
    # In prose, a space follows a comma or a semicolon.
    return all(len(re.findall(f"{re.escape(delimiter)}(?! )", line)) == len(cells) - 1 for line in text.split("\n"))


def _row(path: Path, line: int, names: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) < len(names) or (len(cells) > len(names) and any(cell.strip() for cell in cells[len(names) :])):
        hint = " A cell that holds the separator must be quoted." if len(cells) > len(names) else ""
        raise UserError(f"{path}, line {line}: {len(cells)} cells for the {len(names)} columns {names}.{hint}")
    return dict(zip(names, cells, strict=False))


def _has_content(line: str) -> bool:
    return bool(line.strip(f"{_DELIMITERS} \n")) and not line.lower().strip('"').startswith("sep=")


def _find_header(path: Path, lines: list[str], expected: Collection[str]) -> _Header:
    candidates = [_split_header(number, line) for number, line in enumerate(lines, start=1) if _has_content(line)]
    if not candidates:
        raise UserError(f"{path} has no rows and no columns.")
    named = (header for header in candidates if any(column_key(name) in expected for name in header.names))
    return next(named, None) or next((header for header in candidates if len(header.names) > 1), candidates[0])


def _split_header(number: int, line: str) -> _Header:
    def split(delimiter: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return [line]

    delimiter = max(_DELIMITERS, key=lambda candidate: len(split(candidate)))
    names = [name.strip() for name in split(delimiter)]
    return _Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, f"{delimiter} " in line, names)


def _column_names(path: Path, header: _Header) -> list[str]:
    names = list(header.names)
    while names and not names[-1]:
        names.pop()
    names = [name or f"unnamed_{place}" for place, name in enumerate(names, start=1)]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise UserError(f"{path}, line {header.line}: more than one column is named {repeated[0]!r}.")
    return names
