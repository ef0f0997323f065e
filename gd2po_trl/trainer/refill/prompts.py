"""The training prompts as one endless sequence, of which a batch takes as many as it needs."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from datasets import IterableDataset
from trl import GRPOTrainer

from gd2po_trl.messages import UserError

Row = dict[str, Any]


class PromptCursor:
    """In the order of TRL's sampler, pass after pass, so no prompt returns before the others have had their turn."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self._drawn: int | None = None
        self._sequence: Iterator[int | Row] | None = None

    def draw(self, number: int) -> list[Row]:
        """The same on every process."""
        trainer, args = self._trainer, self._trainer.args
        if self._drawn is None:  # the run begins, or has had no refill so far
            micro_steps = trainer.state.global_step * args.gradient_accumulation_steps
            batches_done = -(-micro_steps // (args.steps_per_generation * trainer.num_iterations))
            self._drawn = batches_done * args.generation_batch_size // args.num_generations
        self._sequence = self._sequence or islice(self._all_passes(), self._drawn, None)
        self._drawn += number
        return [
            trainer.train_dataset[item] if isinstance(item, int) else item for item in islice(self._sequence, number)
        ]

    def _all_passes(self) -> Iterator[int | Row]:
        is_streamed = isinstance(self._trainer.train_dataset, IterableDataset)
        sampler = None if is_streamed else self._trainer._get_train_sampler()
        for number in count():
            items: Iterator[int | Row] = (
                self._streamed(number) if sampler is None else self._without_repeats(iter(sampler))
            )
            if (first := next(items, None)) is None:
                raise UserError("The training data has run out, and reading it again gives no rows.")
            yield first
            yield from items

    def _streamed(self, number: int) -> Iterator[Row]:
        trainer, stream = self._trainer, self._trainer.train_dataset
        return iter(stream.shuffle(seed=trainer.args.seed + number) if trainer.shuffle_dataset else stream)

    def _without_repeats(self, indices: Iterator[int]) -> Iterator[int]:
        """The sampler repeats each prompt for its group, and each generation batch for the steps that use it."""
        args = self._trainer.args
        size = args.generation_batch_size
        while block := list(islice(indices, size * args.steps_per_generation * self._trainer.num_iterations)):
            yield from map(int, block[: size : args.num_generations])

    def state_dict(self) -> int | None:
        return self._drawn

    def load_state_dict(self, state: int | None) -> None:
        self._drawn, self._sequence = state, None
