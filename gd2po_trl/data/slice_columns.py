"""Reads from a data set the columns that the goals' `per` names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from datasets import Dataset, IterableDataset

from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.multiplier import HeldOutPrompts
from gd2po_trl.goals.slices import MOST_SLICES, SliceReader

_ROWS_AT_ONCE = 10_000
_STREAMED_ROWS = 2 * MOST_SLICES  # enough to find a column of ids


def read_slices(reader: SliceReader, rows: Iterable[Mapping[str, Any]], label: str) -> dict[str, list[str]]:
    """By column, the slice of each row, or of a stream's first ones."""
    if not reader.columns:
        return {}
    columns = list(next(iter(rows)))
    reader.check_columns(columns, label)
    if isinstance(rows, IterableDataset):
        rows = islice(rows, _STREAMED_ROWS)
    elif isinstance(rows, Dataset) and rows.format["type"] != "custom":
        batches = rows.select_columns(list(reader.spellings(columns).values())).with_format(None).iter(_ROWS_AT_ONCE)
        rows = (dict(zip(each, cells, strict=True)) for each in batches for cells in zip(*each.values(), strict=True))
    return reader.read(rows, label)


def count_prompts(goals: Mapping[str, Goal], sets: Iterable[object]) -> HeldOutPrompts:
    """The prompts of the smallest set, and of each slice in the set that has the fewest of it. Streams do not count."""
    smallest: dict[tuple[str | None, str | None], int] = {}
    for dataset in (each for each in sets if isinstance(each, Dataset)):
        slices = read_slices(SliceReader(goals), dataset, "evaluation data")
        counts = Counter((column, name) for column, names in slices.items() for name in names)
        for place, count in [((None, None), len(dataset)), *counts.items()]:
            smallest[place] = min(count, smallest.get(place, count))
    return smallest
