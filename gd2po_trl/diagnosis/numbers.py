"""Reads the cells of reward columns as numbers, however a spreadsheet has written them."""

import re
from collections.abc import Iterable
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
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def _plain(cell: str) -> str:
    text = cell.lower().strip().translate(_SPELLING)
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text  # the accountants' minus


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and _plain(cell) in _MISSING)


def looks_numeric(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return len(cell) < _LONGEST_NUMBER and (_plain(cell) in _TRUTH_VALUES or bool(_NUMBER.fullmatch(_plain(cell))))


def decimal_mark(columns: Iterable[list[Any]]) -> str | None:
    """The mark that the cells use, or None when they have commas and none of them shows what a comma means."""
    has_comma, shows_point = False, False
    for cells in columns:
        with_comma = [cell for cell in cells if isinstance(cell, str) and "," in cell]
        has_comma = has_comma or bool(with_comma)
        if any(_shows_decimal(cell, ",") for cell in with_comma):
            return ","
        shows_point = shows_point or any(isinstance(cell, str) and _shows_decimal(cell, ".") for cell in cells)
    return "." if shows_point or not has_comma else None


def _shows_decimal(cell: str, mark: str) -> bool:
    if mark not in cell or not looks_numeric(cell):
        return False
    text = _plain(cell).rstrip("%")
    return text.rfind(mark) > text.rfind(_OTHER_MARK[mark]) and not _THOUSANDS[mark].fullmatch(text)


def to_numbers(cells: list[Any], mark: str | None) -> np.ndarray:
    """NaN for a missing value. Raises `BadCell` for the first cell that is no finite number."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            try:
                # The common case first: this runs millions of times.
                values[row] = float(cell) if mark != "," or not isinstance(cell, str) else _parse(cell, mark)
            except (TypeError, ValueError):
                values[row] = _parse(cell, mark)
        except (ValueError, OverflowError) as error:
            raise BadCell(row, str(error) if isinstance(error, _Unclear) else "is not a number") from None
    if np.isinf(values).any():
        raise BadCell(int(np.isinf(values).argmax()), "is infinite")
    return values


class _Unclear(ValueError):
    pass


def _parse(cell: Any, mark: str | None) -> float:
    if cell is None:
        return np.nan
    if not isinstance(cell, str):
        raise ValueError
    text = _plain(cell)
    if text in _MISSING or text in _TRUTH_VALUES:
        return _TRUTH_VALUES.get(text, np.nan)
    if not _NUMBER.fullmatch(text):
        raise ValueError
    if mark is None and "," in text:
        raise _Unclear("may have a decimal comma or a thousands separator. Say which with --decimal")
    mark = mark or "."
    whole, point, fraction = text.removesuffix("%").partition(mark)
    if _OTHER_MARK[mark] in whole and not _THOUSANDS[_OTHER_MARK[mark]].fullmatch(whole):
        raise _Unclear(f"does not have the decimal mark {mark!r} of the other cells")
    value = float(whole.replace(_OTHER_MARK[mark], "") + ("." if point else "") + fraction)
    return value / 100 if text.endswith("%") else value
