"""Reads the rows of a parquet, JSON, JSON Lines, CSV or TSV file, as people really save them."""

import codecs
import csv
import gzip
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from gd2po_trl.common.messages import UserError, excerpt, first_line, logger
from gd2po_trl.common.rows import column_key

Rows = Iterator[tuple[str, dict[str, Any]]]

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_PARQUET_BATCH_ROWS = 8192
MAX_CELL_CHARACTERS = 50_000_000
_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the text
_TOTALS_LABEL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt):?", re.IGNORECASE)
# What charset-normalizer may answer, in our order of preference, and the codec that drops a byte-order mark.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}
_BLOCK_BYTES = 1024
_BINARY_STARTS = (b"PK\x03\x04", b"PAR1", b"\xd0\xcf")


def file_format(name: str) -> str | None:
    """The one of `SUFFIXES` that `name` ends in, before any ".gz", or None."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in SUFFIXES else None


def read_rows(
    path: Path, expected: Collection[str] = (), suffix: str | None = None, only: Set[int] | None = None
) -> Rows:
    """Yield each row with its place in the file, such as "line 7". The `expected` columns identify a CSV's header.

    `only` picks rows by their index, on a second reading.
    """
    suffix = suffix or file_format(path.name)
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    if suffix is None:
        raise UserError(f"The format of {path} is not known. Its name must end in one of {', '.join(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path, only)
    if suffix in (".csv", ".tsv"):
        rows: Rows = ((f"line {line}", row) for line, row in read_delimited(path, expected, quiet=only is not None))
    else:
        rows = _read_json(path)
    return rows if only is None else (row for index, row in enumerate(islice(rows, max(only) + 1)) if index in only)


def _read_parquet(path: Path, only: Set[int] | None) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        if not file.metadata.num_rows:
            raise UserError(f"{path} has no rows. Its columns: {file.schema_arrow.names}.")
        start = 0
        for batch in file.iter_batches(_PARQUET_BATCH_ROWS):
            indices = range(start, start + len(batch))
            if only is None:
                yield from zip((f"row {index + 1}" for index in indices), batch.to_pylist(), strict=True)
            else:
                for index in sorted(index for index in only if index in indices):
                    yield f"row {index + 1}", batch.slice(index - start, 1).to_pylist()[0]
            start += len(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as parquet: {first_line(error)}") from None


def _read_json(path: Path) -> Rows:
    """Read JSON Lines or one JSON document, whichever the file holds, whatever its suffix says."""
    count = 0
    for place, value in _json_values(path):
        if not isinstance(value, dict):
            raise UserError(f"{path}, {place}: a row must be a JSON object, not {excerpt(value)}.")
        count += 1
        yield place, value
    if not count:
        raise UserError(f"{path} has no rows and no columns.")


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
        first, second = next(lines, None), next(lines, None)
        if first is None:
            return
        if second is None or first[1].lstrip().startswith("[") or first[1].rstrip().endswith(("{", "[", ",")):
            file.seek(0)
            rows = _document_rows(_parse(path, file.read(), first_line_number=1))
            yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
            return
        for number, line in chain((first, second), lines):
            yield f"line {number}", _parse(path, line.strip().lstrip("\ufeff"), number)


def _parse(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line_number}: JSON nested too deeply, or an overlong number.") from None


def _document_rows(document: Any) -> list[Any]:
    if isinstance(document, dict):
        for wrapper in ("data", "rows", "records", "items"):
            if isinstance(document.get(wrapper), list) and "prompt" not in document:
                return document[wrapper]
    return document if isinstance(document, list) else [document]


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


def open_text(path: Path) -> IO[str]:
    """Open `path`, gzipped or not, in its detected encoding, with "\\n" for every kind of line end."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            # Blocks of plain ASCII read alike in all of these, so of a large file few have to be held.
            blocks = enumerate(iter(partial(file.read, _BLOCK_BYTES), b""))
            encoding = _encoding(path, b"".join(_encoding_evidence(*block) for block in blocks))
        return io.TextIOWrapper(opener(path, "rb"), encoding=_CODECS[encoding])
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _encoding_evidence(number: int, block: bytes) -> bytes:
    """The bytes of a block that encoding detection needs.

    A later ASCII block shrinks to its line breaks, for line numbers in messages, and keeps its length's parity, for
    UTF-16.
    """
    if number == 0 or not block.isascii():
        return block
    return b"\n" * (lines := block.count(b"\n")) + b" " * (2 - (len(block) - lines) % 2)


def _encoding(path: Path, content: bytes) -> str:
    # The bytes alone decide: a prompt may look like noise, or speak of another encoding, and still be UTF-8.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=[*_CODECS], threshold=math.inf, preemptive_behaviour=False, enable_fallback=False
    )
    possible = {name for match in matches for name in match.could_be_from_charset}
    encoding = next((name for name in _CODECS if name in possible), None)
    if encoding != "utf_16" and (content.startswith(_BINARY_STARTS) or b"\0" in content[:4]):
        raise UserError(f"{path} is not text. Save it as UTF-8 text, or give it the suffix of its real format.")
    if encoding in ("utf_8", "utf_16"):
        return encoding
    valid_prefix = re.split(r"[\udc80-\udcff]", content.decode("utf-8", "surrogateescape"), maxsplit=1)[0]
    line = valid_prefix.count("\n") + 1
    # With real UTF-8 in it, or the mark of UTF-16, a file is damaged and not in another encoding.
    if encoding is None or not valid_prefix.isascii() or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path}, line {line}: this is not valid text. Save the file as UTF-8.")
    logger.warning(f"{path} is not UTF-8 (see line {line}), so it is read as Windows-1252.")
    return encoding
