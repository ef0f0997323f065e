"""Slices: the rows that share a value of a column that a goal's `per` names."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.common.rows import other_spellings
from gd2po_trl.goals.goal import Goal

FURTHER = "bounds/"  # the prefix of the metrics of a goal that is not under its reward's name
MOST_SLICES = 1000  # of one column
_NO_SLICE = "(none)"  # of a row without a column that only bounds with `train: false` name
_LONGEST_NAME = 200  # characters

Slices = Mapping[str, Sequence[str | None]]  # by column, the slice of each rollout


class SliceReader:
    """Names the slices that rows are in, and refuses a row that is in none, or a column with too many."""

    def __init__(self, goals: Mapping[str, Goal]) -> None:
        self._rewards = {goal.per: goal.reward for goal in goals.values() if goal.per}
        self.columns = list(self._rewards)
        self._required = {goal.per for goal in goals.values() if goal.train}
        self._seen: dict[str, set[str]] = {column: set() for column in self.columns}

    def spellings(self, columns: Collection[str]) -> dict[str, str]:
        """Map each `per` column that is among `columns` to its spelling there, such as "Source" for "source"."""
        return {name: name for name in self.columns if name in columns} | other_spellings(self.columns, columns)

    def cells(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a row that `read` needs."""
        return {name: row[spelt] for name, spelt in self.spellings(row).items()}

    def check_columns(self, columns: Collection[str], label: str) -> None:
        for name in self.columns:
            if name in self._required and name not in self.spellings(columns):
                raise UserError(
                    f"reward_goals of {self._rewards[name]!r} has per: {name!r}, which is no column of the {label}."
                    f"{suggest(name, columns)} Its columns: {list(columns)}."
                )

    def read(self, rows: Iterable[Mapping[str, Any]], label: str, is_whole: bool = True) -> dict[str, list[str]]:
        """By column, each row's slice. `label` names the data, and where it `is_whole`, an error numbers the row."""
        slices: dict[str, list[str]] = {column: [] for column in self.columns}
        for number, row in enumerate(rows if self.columns else (), 1):
            cells = self.cells(row)
            for column, seen in self._seen.items():
                is_spared = column not in self._required and cells.get(column) in (None, "")
                if (name := _NO_SLICE if is_spared else slice_name(cells.get(column))) is None:
                    raise UserError(
                        f"{f'Row {number:,}' if is_whole else 'A row'} of the {label} has "
                        f"{excerpt(cells[column]) if cells.get(column) is not None else 'no value'} in the column "
                        f"{column!r}. reward_goals of {self._rewards[column]!r} has per: {column!r}, so every row "
                        f"needs a number there, or a name of up to {_LONGEST_NAME} characters."
                    )
                if name not in seen and len(seen) == MOST_SLICES:
                    raise UserError(
                        f"The column {column!r} of the {label} has over {MOST_SLICES:,} different values, which is the "
                        f"most that per takes (reward_goals of {self._rewards[column]!r}). Group them in a new column."
                    )
                seen.add(name)
                slices[column].append(name)
        return slices


def slice_name(cell: object) -> str | None:
    """Turn a cell into a slice's name, so that 1, 1.0 and "1" are one slice. None if it cannot be a name."""
    if hasattr(cell, "tolist"):  # of a data set with a format
        cell = cell.tolist()
    if cell is None or isinstance(cell, Mapping | list | tuple | bytes):
        return None
    if isinstance(cell, Real) and not isinstance(cell, int):
        if math.isnan(cell):
            return None
        cell = int(float(cell)) if float(cell).is_integer() else cell
    name = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    name = name.lower() if name.lower() in ("true", "false") else name
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # a table's cell is text
    return name if 0 < len(name) <= _LONGEST_NAME else None


def rows_by_slice(names: Iterable[str | None]) -> dict[str, list[int]]:
    """The indices of each slice's rows, with the slices in order of their names."""
    rows: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if name is not None:
            rows.setdefault(name, []).append(index)
    return dict(sorted(rows.items()))


def split_rows(slices: Slices, column: str | None, count: int) -> Mapping[Any, Sequence[int]]:
    """Split `count` rows into the slices of `column`. Without a column, all are in the one slice None."""
    return rows_by_slice(slices[column]) if column else {None: list(range(count))}


def label_of(goal_name: str, slice_: str | None) -> str:
    """The name of one goal on one slice, in stored states and in metrics."""
    return goal_name if slice_ is None else f"{goal_name}/{slice_}"


def describe_slice(goal: Goal, slice_: str | None) -> str:
    """The words that follow a bound to name its slice."""
    return "" if not goal.per else f" per {goal.per}" if slice_ is None else f" for {goal.per} {slice_!r}"
