"""Matches the name of a column to a header that spells it in another letter case or spacing."""

import re
from collections.abc import Collection, Iterable


def column_key(name: object) -> str:
    """Normalize a column name for comparison, so that `Ground Truth` and `ground_truth` are the same."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """The column called `name`, or else all those that only spell it differently."""
    return [name] if name in columns else [column for column in columns if column_key(column) == column_key(name)]


def other_spellings(names: Iterable[str], columns: Collection[str]) -> dict[str, str]:
    """For each of `names` that `columns` has in just one spelling, and another than its own, that spelling."""
    matches = {name: matching_columns(name, columns) for name in names if name not in columns}
    return {name: found[0] for name, found in matches.items() if len(found) == 1}
