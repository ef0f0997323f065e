"""Reads the rows of a parquet, JSON, JSON Lines, CSV or TSV file, as people really save them."""

import csv
import gzip
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from gd2po_trl.common.messages import UserError, excerpt, first_line, logger
from gd2po_trl.common.rows import column_key

Rows = Iterator[tuple[str, dict[str, Any]]]
Warn = Callable[[str], None]

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_CELL_CHARACTERS = 50_000_000
_PARQUET_BATCH_ROWS = 8192
_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text
_TOTALS_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt):?", re.IGNORECASE)
# The encodings that we read, in order of preference, each with the codec that drops its byte-order mark.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}
_BLOCK_BYTES = 1024


def read_rows(
    path: Path, expected: Collection[str] = (), suffix: str | None = None, warn: Warn = logger.warning
) -> Rows:
    """Yield each row with its place in the file, such as "line 7". The `expected` columns identify a CSV's header."""
    suffix = suffix or file_format(path.name)
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if suffix is None:
        raise UserError(f"The format of {path} is not known. Its name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    return _read_delimited(path, expected, warn) if suffix in (".csv", ".tsv") else _read_json(path, warn)


def file_format(name: str) -> str | None:
    """The suffix of a file name's format, before any ".gz", or None if it is not one of `SUFFIXES`."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def open_text(path: Path, warn: Warn = logger.warning) -> IO[str]:
    """Open a text file, gzipped or not, in its own encoding, with "\\n" for every kind of line end."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:  # ASCII tells no encodings apart, so little of a large file is held
            content = b"".join(block for block in iter(partial(file.read, _BLOCK_BYTES), b"") if not block.isascii())
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    # Not the library's `best()`, which goes by how the text looks, and takes "∑∫√∞" in UTF-8 for Windows-1252.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=[*_CODECS], threshold=math.inf, preemptive_behaviour=False, enable_fallback=False
    )
    encoding = next((name for name in _CODECS for match in matches if name in match.could_be_from_charset), None)
    if encoding is None:
        raise UserError(f"{path} is not text. Save it as UTF-8 text, or give it the suffix of its real format.")
    if encoding == "cp1252":
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. If it is not that, save it as UTF-8.")
    return io.TextIOWrapper(opener(path, "rb"), encoding=_CODECS[encoding])


def _read_parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        if not file.metadata.num_rows:
            raise UserError(f"{path} has no rows. Its columns: {file.schema_arrow.names}.")
        rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(_PARQUET_BATCH_ROWS))
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as parquet: {first_line(error)}") from None


def _read_json(path: Path, warn: Warn) -> Rows:
    """Read JSON Lines or one JSON document, whichever the file holds, whatever its suffix says."""
    place = None
    with open_text(path, warn) as file:
        filled = filter(None, map(str.strip, file))
        first, second = next(filled, ""), next(filled, "")
        file.seek(0)
        if first and (not second or first.startswith("[") or first.endswith(("{", "[", ","))):
            rows = _document_rows(_parse_json(path, file.read(), first_line_number=1))
            values = ((f"row {number}", row) for number, row in enumerate(rows, start=1))
        else:
            lines = ((number, line.strip().lstrip("\ufeff")) for number, line in enumerate(file, start=1))
            values = ((f"line {number}", _parse_json(path, line, number)) for number, line in lines if line)
        for place, value in values:
            if not isinstance(value, dict):
                raise UserError(f"{path}, {place}: a row must be a JSON object, not {excerpt(value)}.")
            yield place, value
    if place is None:
        raise UserError(f"{path} has no rows and no columns.")


def _parse_json(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line_number}: JSON nested too deeply, or an overlong number.") from None


def _document_rows(document: Any) -> list[Any]:
    """The rows of a JSON document: a list of them, a list under a key such as "data", or a single one."""
    if isinstance(document, dict):
        for wrapper in ("data", "rows", "records", "items"):
            if isinstance(document.get(wrapper), list) and "prompt" not in document:
                return document[wrapper]
    return document if isinstance(document, list) else [document]


def _read_delimited(path: Path, expected: Collection[str], warn: Warn) -> Rows:
    """Read a CSV or TSV file, without its title lines, repeated headers and a last row of totals."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    has_rows = False
    with open_text(path, warn) as file:
        header_line, delimiter, names = _find_header(path, file, expected, warn)
        records = _records(path, file, header_line, delimiter)
        _, header_cells = next(records)
        for (line, cells), following in pairwise(chain(records, [None])):  # type: ignore[misc]
            if cells == header_cells:
                warn(f"{path}, line {line}: the header is repeated, and is not read as a row.")
                continue
            if not following and has_rows and _TOTALS_LABEL.fullmatch(label := next(filter(str.strip, cells)).strip()):
                warn(f"{path}, line {line}: the last row, {label!r}, sums the others up, and is not read.")
                continue
            if _holds_whole_rows(cells, delimiter):
                warn(
                    f"{path}, line {line}: a quote opens a cell that takes in the next lines, which look like "
                    "rows. If the quote is part of the text, quote that cell and double the quotes in it."
                )
            if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                hint = " A cell that holds the separator must be quoted." if len(cells) > len(names) else ""
                raise UserError(f"{path}, line {line}: {len(cells)} cells for the {len(names)} columns {names}.{hint}")
            has_rows = True
            yield f"line {line}", dict(zip(names, cells, strict=False))
    if not has_rows:
        raise UserError(f"{path} has no rows. Its columns: {names}.")


def _find_header(path: Path, file: IO[str], expected: Collection[str], warn: Warn) -> tuple[int, str, list[str]]:
    """Find the header's line number, delimiter and column names.

    The header is the first line that names an `expected` column, or else the first with several cells.
    """
    lines = {
        number: line
        for number, line in enumerate(islice(file, _HEADER_SEARCH_LINES), start=1)
        if line.strip(f"{_DELIMITERS} \n") and not line.lower().strip('"').startswith("sep=")
    }
    if not lines:
        raise UserError(f"{path} has no rows and no columns.")
    headers = [(number, *_split_header(line)) for number, line in lines.items()]
    named = [header for header in headers if any(column_key(name) in expected for name in header[2])]
    number, delimiter, names = (named or [header for header in headers if len(header[2]) > 1] or headers)[0]
    if titles := [line for above, line in lines.items() if above < number]:
        warn(f"{path}: the header is on line {number}; {excerpt(titles)} above it is not read.")
    while names and not names[-1]:
        names.pop()
    names = [name or f"unnamed_{place}" for place, name in enumerate(names, start=1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}, line {number}: more than one column is named {repeated[0]!r}.")
    return number, delimiter, names


def _split_header(line: str) -> tuple[str, list[str]]:
    """The delimiter that splits `line` into the most cells, and those cells."""
    start = line[:MAX_CELL_CHARACTERS]  # a longer cell gets its error when the rows are read
    splits = {mark: next(csv.reader([start], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS}
    delimiter = max(splits, key=lambda mark: len(splits[mark]))
    names = [name.strip() for name in splits[delimiter]]
    return delimiter if len(names) > 1 else _NO_DELIMITER, names


def _records(path: Path, file: IO[str], header_line: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of the header and of each row that is not blank, with the line on which it begins."""
    file.seek(0)
    header = next(islice(file, header_line - 1, None))
    reader = csv.reader(
        chain([header], file), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True
    )
    line = header_line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = header_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell with a quote in it must be quoted, with that quote doubled."
        ) from None


def _holds_whole_rows(cells: list[str], delimiter: str) -> bool:
    """Whether the record has several lines, each of which would be a full row if its quotes were text."""
    if len(cells) < 2 or "\n" not in (text := delimiter.join(cells)):
        return False
    # In prose, a space follows a comma or a semicolon.
    return all(len(re.findall(f"{re.escape(delimiter)}(?! )", line)) == len(cells) - 1 for line in text.split("\n"))
