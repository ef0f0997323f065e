"""The training prompts as one endless sequence, from which refill takes as many as it needs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset

from gd2po_trl.config import GD2POConfig
from gd2po_trl.messages import UserError

Row = dict[str, Any]


class PromptSource(NamedTuple):
    """The training data, and a function that makes TRL's sampler of its indices."""

    dataset: Dataset | IterableDataset
    make_sampler: Callable[[], Iterable[int]]


class PromptCursor:
    """Reads prompts in the order of TRL's sampler, epoch after epoch, so none returns before the others have come."""

    def __init__(self, args: GD2POConfig) -> None:
        self._args = args
        self._drawn: int | None = None
        self._sequence: Iterator[int | Row] | None = None

    def draw(self, number: int, source: PromptSource, step: int) -> list[Row]:
        """The next `number` prompts, which are the same on every process. `step` optimizer steps are done."""
        args = self._args
        if self._drawn is None:  # the run begins, or has had no refill so far
            micro_steps = step * args.gradient_accumulation_steps
            batches_done = -(-micro_steps // (args.steps_per_generation * args.num_iterations))
            self._drawn = batches_done * args.generation_batch_size // args.num_generations
        self._sequence = self._sequence or islice(self._all_epochs(source), self._drawn, None)
        self._drawn += number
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
        """The sampler repeats each prompt for its group, and each generation batch for the steps that use it."""
        args = self._args
        size = args.generation_batch_size
        while block := list(islice(indices, size * args.steps_per_generation * args.num_iterations)):
            yield from map(int, block[: size : args.num_generations])

    def state_dict(self) -> int | None:
        return self._drawn

    def load_state_dict(self, state: int | None) -> None:
        self._drawn = state
        self._sequence = None
