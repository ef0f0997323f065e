"""Reads the rows of a parquet, JSON, JSON Lines, CSV or TSV file, one at a time."""

import json
from collections.abc import Collection, Iterator, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gd2po_trl.data.delimited import read_delimited
from gd2po_trl.data.text_files import open_text
from gd2po_trl.messages import UserError, excerpt, first_line

Rows = Iterator[tuple[str, dict[str, Any]]]

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_PARQUET_BATCH_ROWS = 8192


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
