"""Reads the cells of reward columns as numbers, however a spreadsheet has written them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

_MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_TRUTH_VALUES = {
    **dict.fromkeys(["true", "yes", "pass", "passed", "correct", "wahr", "ja", "vrai", "oui"], 1.0),
    **dict.fromkeys(["false", "no", "fail", "failed", "incorrect", "wrong", "falsch", "nein", "faux", "non"], 0.0),
}
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?%?|[-+]?inf(?:inity)?")
_SPELLING = str.maketrans({"−": "-", " ": None, "\u00a0": None, "\u202f": None, "'": None, "’": None})
_THOUSANDS = {".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+"), ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")}
_OTHER_MARK = {".": ",", ",": "."}
_LONGEST_NUMBER = 400


class BadCell(Exception):
    """A cell cannot be read as a number. `problem` completes a sentence about the cell."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


def _normalized(cell: str) -> str:
    text = cell.lower().strip().translate(_SPELLING)
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text  # the accountants' minus


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and _normalized(cell) in _MISSING)


def looks_numeric(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return len(cell) < _LONGEST_NUMBER and (
        _normalized(cell) in _TRUTH_VALUES or bool(_NUMBER.fullmatch(_normalized(cell)))
    )


def decimal_mark(columns: Iterable[list[Any]]) -> str | None:
    """The cells' decimal mark, or None when they have commas and none of them shows what a comma means."""
    has_comma = shows_point = False
    for cells in columns:
        texts = [cell for cell in cells if isinstance(cell, str)]
        with_comma = [cell for cell in texts if "," in cell]
        has_comma = has_comma or bool(with_comma)
        if any(_shows_decimal(cell, ",") for cell in with_comma):
            return ","
        shows_point = shows_point or any(_shows_decimal(cell, ".") for cell in texts if "." in cell)
    return "." if shows_point or not has_comma else None


def _shows_decimal(cell: str, mark: str) -> bool:
    if mark not in cell or not looks_numeric(cell):
        return False
    text = _normalized(cell).rstrip("%")
    return text.rfind(mark) > text.rfind(_OTHER_MARK[mark]) and not _THOUSANDS[mark].fullmatch(text)


def to_numbers(cells: list[Any], mark: str | None) -> np.ndarray:
    """Parse a column's cells, with NaN for a missing one. Raises `BadCell` for the first that is no finite number."""
    with suppress(TypeError, ValueError, OverflowError):  # a column of plain numbers, at once
        if mark != "," and not np.isinf(values := np.fromiter(map(float, cells), float, len(cells))).any():
            return values
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            try:
                values[row] = float(cell) if mark != "," or not isinstance(cell, str) else _parse(row, cell, mark)
            except (TypeError, ValueError):
                values[row] = _parse(row, cell, mark)
        except (ValueError, OverflowError):
            raise BadCell(row, "is not a number") from None
    if np.isinf(values).any():
        raise BadCell(int(np.isinf(values).argmax()), "is infinite")
    return values


def _parse(row: int, cell: Any, mark: str | None) -> float:
    if cell is None:
        return np.nan
    if not isinstance(cell, str):
        raise ValueError
    text = _normalized(cell)
    if text in _MISSING or text in _TRUTH_VALUES:
        return _TRUTH_VALUES.get(text, np.nan)
    if not _NUMBER.fullmatch(text):
        raise ValueError
    if mark is None and "," in text:
        raise BadCell(row, "may have a decimal comma or a thousands separator. Say which with --decimal")
    mark = mark or "."
    whole, point, fraction = text.removesuffix("%").partition(mark)
    if _OTHER_MARK[mark] in whole and not _THOUSANDS[_OTHER_MARK[mark]].fullmatch(whole):
        raise BadCell(row, f"does not have the decimal mark {mark!r} of the other cells")
    value = float(whole.replace(_OTHER_MARK[mark], "") + ("." if point else "") + fraction)
    return value / 100 if text.endswith("%") else value
