"""Which rows each micro-step of the update computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer
from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.packing.planning import MemoryModel, Row, count_tokens, describe_rows, end_of_pass
from gd2po_trl.trainer.scoped import replaced
from gd2po_trl.trainer.speed_ups import SpeedUps

_ORDER = "sampled_order"


@dataclass
class _Pass:
    """The micro-batches that one forward and backward pass stands for."""

    start: int
    stop: int
    scale: float | Tensor = 1.0
    live_counts: Sequence[int] = ()  # of each process


class Passes:
    """Gathers the live rows of one or more micro-batches into a pass, which runs in place of the last of them."""

    def __init__(self, trainer: GRPOTrainer, speed_ups: SpeedUps, memory: MemoryModel) -> None:
        self._trainer, self._speed_ups, self._memory = trainer, speed_ups, memory
        self._described: list[Batch] | None = None
        self._rows_by_process: list[list[Row]] = []
        self._pass: _Pass | None = None
        self._tokens_computed = self._tokens_sampled = 0
        self.until_backward_ends: ExitStack | None = None

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        try:
            with ExitStack() as self.until_backward_ends:
                yield
        finally:
            self.until_backward_ends = None

    def note_order(self, batch: Batch) -> None:
        """Call before TRL shuffles a generation batch."""
        batch[_ORDER] = torch.arange(len(batch["advantages"]))

    def rows_for(self, micro_batch: Batch) -> Batch:
        """What to compute in place of TRL's `micro_batch`: nothing, where a later micro-step ends the pass."""
        trainer = self._trainer
        if _ORDER in micro_batch:
            # Rows go back into their groups with the switches off too, so that those change the speed and nothing else.
            shuffled = batches.join(trainer._buffered_inputs)
            grouped = permute_sequence_dict(shuffled, shuffled.pop(_ORDER).argsort())
            trainer._buffered_inputs = split_tensor_dict(grouped, trainer.args.steps_per_generation)
            self._pass = None
        slot = trainer._step % trainer.args.steps_per_generation
        if self.until_backward_ends is None:  # not called by `training_step`, so no later call will end a pass
            return trainer._buffered_inputs[slot]
        if self._pass is None:
            self._pass = _Pass(slot, self._last_slot_of_pass(slot) + 1)
        if slot + 1 < self._pass.stop and not trainer.accelerator.sync_gradients:
            return {}
        self._pass.stop = slot + 1
        return self._rows_of_pass(self._pass)

    def loss(self, rows: Batch, trls_loss: Callable[[], Tensor]) -> Tensor:
        """The sum of TRL's losses on the micro-batches that `rows` stand for."""
        trainer = self._trainer
        if self._pass is None:
            return trls_loss()
        assert self.until_backward_ends is not None
        if not rows:
            # DeepSpeed fails on a backward pass that reaches no weight.
            self.until_backward_ends.enter_context(replaced(trainer.accelerator, backward=lambda *_, **__: None))
            return torch.zeros((), device=trainer.args.device)
        current, self._pass = self._pass, None
        with ExitStack() as stack:
            if not any(current.live_counts):  # a placeholder measures nothing
                stack.enter_context(replaced(trainer, _metrics={"train": defaultdict(list)}))
            if len(set(current.live_counts)) > 1:
                gather = partial(_gather_uneven_rows, trainer.accelerator.gather, max(current.live_counts))
                stack.enter_context(replaced(trainer.accelerator, gather=gather))
            return trls_loss() * current.scale

    def _all_rows(self) -> list[list[Row]]:
        """The rows of the generation batch on each process. All plan alike from these, as collectives require."""
        if self._described is not (buffered := self._trainer._buffered_inputs):
            self._described, batch = buffered, batches.join(buffered)
            has_gradient = (batch["advantages"].view(len(batch["advantages"]), -1) * batches.loss_mask(batch)).any(1)
            live = has_gradient if self._speed_ups.skip else None
            rows = describe_rows(batch["prompt_ids"], batch["prompt_mask"], batch["completion_mask"], live)
            self._rows_by_process = gather_object([rows])
        return self._rows_by_process

    @property
    def _micro_batch_size(self) -> int:
        return len(self._trainer._buffered_inputs[0]["advantages"])

    def _last_slot_of_pass(self, slot: int) -> int:
        if not self._speed_ups.merge:
            return slot
        args, size = self._trainer.args, self._micro_batch_size
        left_in_step = args.gradient_accumulation_steps - self._trainer._step % args.gradient_accumulation_steps
        limit = min(args.steps_per_generation, slot + left_in_step)
        return end_of_pass(self._all_rows(), slot * size, limit * size, size, self._memory) // size - 1

    def _rows_of_pass(self, current: _Pass) -> Batch:
        trainer, size = self._trainer, self._micro_batch_size
        rows_by_process = [rows[current.start * size : current.stop * size] for rows in self._all_rows()]
        self._log_tokens_saved(rows_by_process)
        whole = batches.join(trainer._buffered_inputs[current.start : current.stop])
        live = [index for index, row in enumerate(rows_by_process[trainer.accelerator.process_index]) if row.live]
        computed = batches.take(whole, live, trainer.pad_to_multiple_of) if live else batches.placeholder(whole)
        if self._speed_ups.skip or self._speed_ups.merge:
            current.scale = batches.loss_scale(trainer.loss_type, computed, whole, size)
        current.live_counts = [sum(row.live for row in rows) for rows in rows_by_process]
        return computed

    def _log_tokens_saved(self, rows_by_process: list[list[Row]]) -> None:
        for rows in rows_by_process:
            self._tokens_sampled += count_tokens(rows, shared=False)
            self._tokens_computed += count_tokens([row for row in rows if row.live], self._speed_ups.share)
        if self._trainer.accelerator.sync_gradients:
            saved = 1 - self._tokens_computed / self._tokens_sampled
            self._trainer._metrics["train"]["gd2po/tokens_saved"].append(saved)
            self._tokens_computed = self._tokens_sampled = 0


def _gather_uneven_rows(gather: Callable[[Tensor], Tensor], most_rows: int, values: Tensor) -> Tensor:
    """TRL gathers one clip ratio a row, which takes as many rows on each process. It passes over NaN."""
    if values.dim() == 1:
        values = torch.nn.functional.pad(values, (0, most_rows - len(values)), value=torch.nan)
    return gather(values)
