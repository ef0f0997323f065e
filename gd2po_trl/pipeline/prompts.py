"""Takes training prompts outside the data loader, for measuring `start` and for landing, and reads a probe of them."""

import math
import random
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from datasets import Dataset
from torch import Tensor

from gd2po_trl.data.preprocessing import Data, Row, read_slices
from gd2po_trl.evaluation.scores import Scores
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.landing import Probe, assess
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


def read_probe(
    controller: GoalController, drawn: Sequence[DrawnRow], parts: Sequence[Scores], maximized_weights: Tensor
) -> Probe:
    """What landing learns from the scores of the first rows of `drawn`, which were sampled in these `parts`."""
    rewards = torch.cat([torch.from_numpy(part.values[:, 0]) for part in parts])
    slices = {column: [name for part in parts for name in part.slices[column]] for column in parts[0].slices}
    table = controller.table(rewards, slices, math.inf)
    drawn_for = [each.drawn_for for each in drawn[: len(rewards)]]
    standings = list(assess(table, drawn_for, controller.held_out_prompts, parts[-1].ranges))
    main = controller.main_skill.main_reward(controller.names, table.gated[:, : table.rewards], maximized_weights)
    return Probe(standings, main, controller.allows_a_fall(maximized_weights))
