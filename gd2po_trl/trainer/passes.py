"""Runs the planned passes of an optimizer step within transformers' micro-steps."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import Trainer
from trl import GRPOTrainer
from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer.speed_ups import SpeedUps
from gd2po_trl.trainer.step_plan import Pass, plan_step, tokens_in, width_of

_ORDER = "sampled_order"


class Passes:
    """The passes take the last micro-steps, since the very last one syncs the gradients. The others compute nothing."""

    def __init__(self, trainer: GRPOTrainer, speed_ups: SpeedUps) -> None:
        self._trainer, self._speed_ups = trainer, speed_ups
        self._by_micro_step: deque[list[Pass]] = deque()
        self._due: list[Pass] | None = None
        self._micro_steps_done = 0  # of this optimizer step
        self._tokens_sampled = self._tokens_computed = 0  # by this process
        self._tokens_generated = 0  # by all
        self._pass_counts = False
        self.until_backward_ends: ExitStack | None = None
        self.micro_batch_size: int | None = None  # while a pass runs

    @contextmanager
    def micro_step(self) -> Iterator[None]:
        try:
            with ExitStack() as self.until_backward_ends:
                yield
        finally:
            self.until_backward_ends = self._due = None
        self._micro_steps_done += 1
        if self._trainer.accelerator.sync_gradients:
            self._micro_steps_done = 0
            self._log_tokens()

    def note_order(self, batch: Batch) -> None:
        """Call before TRL shuffles a generation batch."""
        if not self._speed_ups.any_process_leaves_to_trl(batch, width_of(batch)):
            batch[_ORDER] = torch.arange(len(batch["advantages"]))

    def note_generated(self, tokens: int) -> None:
        self._tokens_generated += tokens

    def note_spared(self, tokens: int) -> None:
        self._tokens_computed -= tokens if self._pass_counts else 0

    def rows_for(self, micro_batch: Batch) -> Batch:
        """What to compute in place of TRL's `micro_batch`, which may be nothing."""
        trainer = self._trainer
        if _ORDER in micro_batch:
            # Rows go back into their groups with the switches off too, so that those change the speed and nothing else.
            shuffled = batches.join(trainer._buffered_inputs)
            grouped = permute_sequence_dict(shuffled, shuffled.pop(_ORDER).argsort())
            trainer._buffered_inputs = split_tensor_dict(grouped, trainer.args.steps_per_generation)
            self._by_micro_step.clear()
        slot = trainer._step % trainer.args.steps_per_generation
        if self.until_backward_ends is None:  # not called by `training_step`, so no later call will run a pass
            return trainer._buffered_inputs[slot]
        if not self._by_micro_step:
            self._plan_from(slot)
        self._due = self._by_micro_step.popleft()
        return self._due[-1].rows if self._due else {}

    def _plan_from(self, slot: int) -> None:
        """Up to the end of the optimizer step or of the generation batch, whichever comes first."""
        trainer = self._trainer
        left = max(trainer.current_gradient_accumulation_steps - self._micro_steps_done, 1)
        micro_batches = trainer._buffered_inputs[slot : slot + left]
        self._tokens_sampled += sum(map(tokens_in, micro_batches))
        if self._speed_ups.any_process_leaves_to_trl(micro_batches[0], max(map(width_of, trainer._buffered_inputs))):
            passes = [Pass(rows, [len(rows["advantages"])], tokens_in(rows)) for rows in micro_batches]
        else:
            passes = plan_step(trainer, self._speed_ups, micro_batches)
        surplus = len(passes) - len(micro_batches)
        if surplus > 0:
            self._by_micro_step.extend([passes[: surplus + 1], *([each] for each in passes[surplus + 1 :])])
        else:
            self._by_micro_step.extend([*([] for _ in range(-surplus)), *([each] for each in passes)])

    def loss(self, model: torch.nn.Module, trls_loss: Callable[[], Tensor]) -> Tensor:
        """This micro-step's part of the step's loss."""
        trainer, due = self._trainer, self._due
        if due is None or self.until_backward_ends is None:
            return trls_loss()
        self._due = None
        if not due:
            # DeepSpeed fails on a backward pass that reaches no weight.
            self.until_backward_ends.enter_context(replaced(trainer.accelerator, backward=lambda *_, **__: None))
            return torch.zeros((), device=trainer.args.device)
        *earlier, current = due
        done = sum(self._run_ahead(model, each) for each in earlier)
        self._tokens_computed += current.tokens
        self._pass_counts = current.tokens > 0  # a placeholder does not
        size = len(trainer._buffered_inputs[0]["advantages"])
        with ExitStack() as stack:
            stack.enter_context(replaced(self, micro_batch_size=size))
            if not any(current.row_counts):  # a placeholder measures nothing
                stack.enter_context(replaced(trainer, _metrics={"train": defaultdict(list)}))
            if len(set(current.row_counts)) > 1:
                gather = partial(_gather_uneven_rows, trainer.accelerator.gather, max(current.row_counts))
                stack.enter_context(replaced(trainer.accelerator, gather=gather))
            if trainer.aux_loss_enabled and (count := len(current.rows["advantages"]) // size) != 1:
                # TRL gets the mean of the micro-batches' auxiliary losses, which it logs, and must add their sum.
                coefficient = trainer.router_aux_loss_coef * count / current.scale
                stack.enter_context(replaced(trainer, router_aux_loss_coef=coefficient))
            return trls_loss() * current.scale + done

    def _run_ahead(self, model: torch.nn.Module, extra: Pass) -> Tensor:
        """A small `token_budget` makes more passes than there are micro-steps. These end no optimizer step."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        syncs, accelerator.sync_gradients = accelerator.sync_gradients, False
        try:
            with ExitStack() as scope, replaced(self, _due=[extra], until_backward_ends=scope):
                scope.enter_context(replaced(trainer, _prepare_inputs=lambda rows: rows))
                return Trainer.training_step(trainer, model, extra.rows)
        finally:
            accelerator.sync_gradients = syncs

    def _log_tokens(self) -> None:
        trainer = self._trainer
        own = torch.tensor([self._tokens_computed, self._tokens_sampled], device=trainer.args.device)
        computed, sampled = trainer.accelerator.reduce(own, "sum").tolist()
        metrics = trainer._metrics["train"]
        metrics["gd2po/generated_tokens"].append(self._tokens_generated)
        metrics["gd2po/update_tokens"].append(computed)
        if sampled:
            metrics["gd2po/tokens_saved"].append(1 - computed / sampled)
        self._tokens_computed = self._tokens_sampled = self._tokens_generated = 0


def _gather_uneven_rows(gather: Callable[[Tensor], Tensor], most_rows: int, values: Tensor) -> Tensor:
    """TRL gathers one clip ratio a row, which takes as many rows on each process. It passes over NaN."""
    if values.dim() == 1:
        values = torch.nn.functional.pad(values, (0, most_rows - len(values)), value=torch.nan)
    return gather(values)
