"""Spreads the planned passes of an optimizer step over transformers' micro-steps, and counts their tokens."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor
from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.trainer.update.speed_ups import SpeedUps
from gd2po_trl.trainer.update.step_plan import Pass, plan_step, tokens_in, width_of

_ORDER = "sampled_order"


class Passes:
    """The schedule of an optimizer step: which forward and backward passes run in which of its micro-steps.

    The passes take the last micro-steps, since the very last one syncs the gradients. The others compute nothing.
    """

    def __init__(self, accelerator: Accelerator, speed_ups: SpeedUps) -> None:
        self._accelerator = accelerator
        self._speed_ups = speed_ups
        self._by_micro_step: deque[list[Pass]] = deque()
        self._due: list[Pass] | None = None
        self._micro_steps_done = 0  # of this optimizer step
        self._tokens_sampled = self._tokens_computed = 0  # by this process
        self._tokens_generated = 0  # by all
        self._is_placeholder = True
        self.until_backward_ends: ExitStack | None = None  # while a micro-step runs
        self.micro_batch_size: int | None = None  # while a pass runs

    def note_generation_batch(self, batch: Batch, tokens_generated: int) -> None:
        """Call before TRL shuffles `batch`, which gets a column of its rows' order."""
        self._tokens_generated += tokens_generated
        if not self._speed_ups.any_process_leaves_to_trl(batch, width_of(batch)):
            batch[_ORDER] = torch.arange(len(batch["advantages"]))

    def regrouped(self, micro_batches: list[Batch]) -> list[Batch]:
        """Undo TRL's shuffle of a new generation batch, so that the rollouts of a prompt are together again.

        This happens with the speed-ups off too, so that those change the speed and nothing else.
        """
        if _ORDER not in micro_batches[0]:
            return micro_batches
        self._by_micro_step.clear()
        shuffled = batches.join(micro_batches)
        return split_tensor_dict(permute_sequence_dict(shuffled, shuffled.pop(_ORDER).argsort()), len(micro_batches))

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        with ExitStack() as scope, replaced(self, until_backward_ends=scope, _due=None):
            yield
        self._micro_steps_done += 1

    @contextmanager
    def extra_micro_step(self, extra: Pass) -> Iterator[None]:
        """A micro-step for one more pass, where a small `token_budget` makes more passes than there are micro-steps."""
        syncs = self._accelerator.sync_gradients
        self._accelerator.sync_gradients = False
        try:
            with ExitStack() as scope, replaced(self, until_backward_ends=scope, _due=[extra]):
                yield
        finally:
            self._accelerator.sync_gradients = syncs

    def next_rows(self, micro_batches: list[Batch], slot: int, micro_steps: int) -> Batch:
        """The rows to compute in place of `micro_batches[slot]`, which may be none. The step has `micro_steps`."""
        if not self._by_micro_step:
            # Up to the end of the optimizer step or of the generation batch, whichever comes first.
            left = max(micro_steps - self._micro_steps_done, 1)
            self._plan(micro_batches[slot : slot + left], max(map(width_of, micro_batches)))
        self._due = self._by_micro_step.popleft()
        return self._due[-1].rows if self._due else {}

    def _plan(self, micro_batches: list[Batch], width: int) -> None:
        self._tokens_sampled += sum(map(tokens_in, micro_batches))
        if self._speed_ups.any_process_leaves_to_trl(micro_batches[0], width):
            passes = [Pass(rows, [len(rows["advantages"])], tokens_in(rows)) for rows in micro_batches]
        else:
            passes = plan_step(self._speed_ups, micro_batches)
        surplus = len(passes) - len(micro_batches)
        if surplus > 0:
            self._by_micro_step.extend([passes[: surplus + 1], *([each] for each in passes[surplus + 1 :])])
        else:
            self._by_micro_step.extend([*([] for _ in range(-surplus)), *([each] for each in passes)])

    def take_due(self) -> list[Pass] | None:
        """The passes of this micro-step, once. None means that none were planned, as in evaluation."""
        due = self._due
        self._due = None
        if due == [] and self.until_backward_ends is not None:
            # DeepSpeed fails on a backward pass that reaches no weight.
            self.until_backward_ends.enter_context(replaced(self._accelerator, backward=lambda *_, **__: None))
        return due

    @contextmanager
    def running(self, current: Pass, micro_batch_size: int) -> Iterator[None]:
        """Around TRL's loss on the rows of `current`."""
        self._tokens_computed += current.tokens
        self._is_placeholder = not current.tokens
        with replaced(self, micro_batch_size=micro_batch_size), ExitStack() as stack:
            if len(set(current.row_counts)) > 1:
                gather = partial(_gather_uneven_rows, self._accelerator.gather, max(current.row_counts))
                stack.enter_context(replaced(self._accelerator, gather=gather))
            yield

    def note_spared(self, tokens: int) -> None:
        """Count the tokens of the running pass that prompt sharing has spared."""
        self._tokens_computed -= 0 if self._is_placeholder else tokens

    def end_optimizer_step(self) -> dict[str, float]:
        """The step's metrics of tokens. Every process must call."""
        own = torch.tensor([self._tokens_computed, self._tokens_sampled], device=self._accelerator.device)
        computed, sampled = self._accelerator.reduce(own, "sum").tolist()
        metrics: dict[str, float] = {"gd2po/generated_tokens": self._tokens_generated, "gd2po/update_tokens": computed}
        if sampled:
            metrics["gd2po/tokens_saved"] = 1 - computed / sampled
        self._micro_steps_done = self._tokens_computed = self._tokens_sampled = self._tokens_generated = 0
        return metrics


def _gather_uneven_rows(gather: Callable[[Tensor], Tensor], most_rows: int, values: Tensor) -> Tensor:
    """TRL gathers one clip ratio a row, which takes as many rows on each process. It passes over NaN."""
    if values.dim() == 1:
        values = torch.nn.functional.pad(values, (0, most_rows - len(values)), value=torch.nan)
    return gather(values)
