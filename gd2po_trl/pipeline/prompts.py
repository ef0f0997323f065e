"""Takes training prompts outside the data loader: for measuring `start`, and for landing."""

import math
import random
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from datasets import Dataset

from gd2po_trl.data.preprocessing import Data, Row, read_slices
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import SliceReader, rows_by_slice
from gd2po_trl.goals.start import FEWEST_PROMPTS

_STREAMED = 40  # rows that are read of a stream, for each that is wanted
_FOR_SLICES = 4  # prompts for all slices of a column together, for each that is wanted


class DrawnRow(NamedTuple):
    """A training row that is sampled for a measurement."""

    row: Row
    drawn_for: str | None  # the column whose slice it fills up, or None for one of the random sample


def choose_start_rows(dataset: Data, goals: Mapping[str, Goal], count: int, seed: int) -> list[DrawnRow]:
    relative = {name: goal for name, goal in goals.items() if goal.needs_start}
    return draw_rows(dataset, relative, count, seed, _FOR_SLICES * count)


def draw_rows(dataset: Data, goals: Mapping[str, Goal], count: int, seed: int, for_slices: int) -> list[DrawnRow]:
    """A random sample of `count` rows, and more of each slice of `goals` that has few. All processes get the same.

    The slices of one column are filled up to `for_slices` rows together.
    """
    rows = dataset if isinstance(dataset, Dataset) else list(islice(dataset, _STREAMED * count))
    is_whole = isinstance(dataset, Dataset) or len(rows) < _STREAMED * count
    order = random.Random(seed).sample(range(len(rows)), len(rows))
    sample = order[:count] * math.ceil(FEWEST_PROMPTS / len(order))
    chosen: list[tuple[int, str | None]] = [(index, None) for index in sample]
    for column, names in read_slices(SliceReader(goals), rows, "training data").items():
        slices = rows_by_slice(names[index] for index in order)
        quota = max(min(count // 2, for_slices // len(slices)), FEWEST_PROMPTS)
        for places in slices.values():
            further = [place for place in places[:quota] if place >= count]
            # The few rows of a slice are all there is to know of it, unless a stream has more to come.
            further += places * (math.ceil(FEWEST_PROMPTS / len(places)) - 1) * is_whole
            chosen += [(order[place], column) for place in further]
    return [DrawnRow(rows[index], column) for index, column in chosen]
