"""Reads lists and mappings that a table holds as text: as JSON, or as pandas prints them."""

import ast
import json
import re
from typing import Any

from gd2po_trl.messages import UserError, excerpt

# A quoted text, which stays as it is, or one of the things that numpy adds to Python's own spelling.
_NUMPY_SPELLING = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<gap>(?<=\})\s+(?=\{))|\b(?:array|np\.\w+)(?=\()|,\s*dtype=\w+"""
)


def parse_cell(text: str, what: str) -> Any:
    """Parse a cell that holds JSON or a printed Python value. `what` names the cell in the error."""
    for parse in (json.loads, _parse_printed):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f"{what} begins like JSON but is not valid JSON: {excerpt(text)}.")


def _parse_printed(text: str) -> Any:
    """Parse a value as pandas prints it. A list that came from parquet is an array, printed without commas."""
    return ast.literal_eval(_NUMPY_SPELLING.sub(lambda match: match["text"] or ("," if match["gap"] else ""), text))
