"""Takes training prompts outside the data loader: for refill, for measuring `start`, and for landing."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset

from gd2po_trl.common.messages import UserError
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.preprocessing import Data, read_slices
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import SliceReader, rows_by_slice
from gd2po_trl.goals.start import FEWEST_PROMPTS

Row = dict[str, Any]
_STREAMED = 40  # rows that are read of a stream, for each that is wanted
_FOR_SLICES = 4  # prompts for all slices of a column together, for each that is wanted


class PromptSource(NamedTuple):
    """The training data, and a function that makes TRL's sampler of its indices."""

    dataset: Dataset | IterableDataset
    make_sampler: Callable[[], Iterable[int]]


class PromptCursor:
    """Reads prompts in the order of TRL's sampler, epoch after epoch, so none returns before the others have come."""

    def __init__(self, args: GD2POConfig, drawn: int | None = None) -> None:
        self._args = args
        self.drawn = drawn  # the prompts that the run has used so far
        self._sequence: Iterator[int | Row] | None = None

    def draw(self, number: int, source: PromptSource, step: int) -> list[Row]:
        """The next `number` prompts, which are the same on every process. `step` optimizer steps are done."""
        args = self._args
        if self.drawn is None:  # the run begins, or has had no refill so far
            micro_steps = step * args.gradient_accumulation_steps
            batches_done = -(-micro_steps // (args.steps_per_generation * args.num_iterations))
            self.drawn = batches_done * args.generation_batch_size // args.num_generations
        self._sequence = self._sequence or islice(self._all_epochs(source), self.drawn, None)
        self.drawn += number
        return [source.dataset[item] if isinstance(item, int) else item for item in islice(self._sequence, number)]

    def _all_epochs(self, source: PromptSource) -> Iterator[int | Row]:
        """Yield the rows of a stream, and indices for other data, so that skipping ahead reads no row."""
        args = self._args
        sampler = None if isinstance(source.dataset, IterableDataset) else source.make_sampler()
        for epoch in count():
            if sampler is None:
                items = iter(source.dataset.shuffle(seed=args.seed + epoch) if args.shuffle_dataset else source.dataset)
            else:
                items = self._without_repeats(iter(sampler))
            if (first := next(items, None)) is None:
                raise UserError("The training data has run out, and reading it again gives no rows.")
            yield first
            yield from items

    def _without_repeats(self, indices: Iterator[int]) -> Iterator[int]:
        """Yield each prompt once. The sampler repeats it for its group, and for each step that uses its batch."""
        args = self._args
        size = args.generation_batch_size
        while block := list(islice(indices, size * args.steps_per_generation * args.num_iterations)):
            yield from map(int, block[: size : args.num_generations])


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
