"""Plans the passes of an optimizer step, spreads them over transformers' micro-steps, and counts their tokens."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import permute_sequence_dict, split_tensor_dict

from gd2po_trl.common.scoped import replaced
from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.packing.planning import (
    Capacity,
    Place,
    Plan,
    describe,
    micro_batches_of,
    plan_packed,
    plan_padded,
    unpadded,
)
from gd2po_trl.trainer.update.speed_ups import SpeedUps

_ORDER = "sampled_order"


@dataclass
class Pass:
    """The rows of one forward and backward pass on this process."""

    rows: Batch
    row_counts: Sequence[int]  # of each process; one with none runs a placeholder
    tokens: int  # before sharing
    scale: float | Tensor = 1.0  # turns TRL's loss on `rows` into their part of the step's loss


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
        """Count a new generation batch's tokens, and record the order of its rows before TRL shuffles them."""
        self._tokens_generated += tokens_generated
        if not self._speed_ups.any_process_leaves_to_trl(batch, _width_of(batch)):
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
        """One of transformers' micro-steps. What enters `until_backward_ends` lasts until the block ends."""
        with ExitStack() as scope, replaced(self, until_backward_ends=scope, _due=None):
            yield
        self._micro_steps_done += 1

    @contextmanager
    def extra_micro_step(self, extra: Pass) -> Iterator[None]:
        """A micro-step for one more pass, where a small `token_budget` makes more passes than there are micro-steps."""
        unsynced = replaced(self._accelerator, sync_gradients=False)
        with unsynced, ExitStack() as scope, replaced(self, until_backward_ends=scope, _due=[extra]):
            yield

    def next_rows(self, micro_batches: list[Batch], slot: int, micro_steps: int) -> Batch:
        """The rows to compute in place of `micro_batches[slot]`, which may be none. The step has `micro_steps`."""
        if not self._by_micro_step:
            # Up to the end of the optimizer step or of the generation batch, whichever comes first.
            left = max(micro_steps - self._micro_steps_done, 1)
            self._plan(micro_batches[slot : slot + left], max(map(_width_of, micro_batches)))
        self._due = self._by_micro_step.popleft()
        return self._due[-1].rows if self._due else {}

    def _plan(self, micro_batches: list[Batch], width: int) -> None:
        self._tokens_sampled += sum(map(_tokens_in, micro_batches))
        if self._speed_ups.any_process_leaves_to_trl(micro_batches[0], width):
            passes = [Pass(rows, [len(rows["advantages"])], _tokens_in(rows)) for rows in micro_batches]
        else:
            passes = _plan_step(self._speed_ups, micro_batches)
        surplus = len(passes) - len(micro_batches)
        if surplus > 0:
            self._by_micro_step.extend([passes[: surplus + 1], *([each] for each in passes[surplus + 1 :])])
        else:
            self._by_micro_step.extend([*([] for _ in range(-surplus)), *([each] for each in passes)])

    def take_due(self) -> list[Pass] | None:
        """Return this micro-step's passes, and forget them. None means that none were planned, as in evaluation."""
        due = self._due
        self._due = None
        if due == [] and self.until_backward_ends is not None:
            # DeepSpeed fails on a backward pass that reaches no weight.
            self.until_backward_ends.enter_context(replaced(self._accelerator, backward=lambda *_, **__: None))
        return due

    @contextmanager
    def running(self, current: Pass, micro_batch_size: int) -> Iterator[None]:
        """Count the tokens of `current`, and within the block let TRL's loss gather unequal numbers of rows."""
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
    """Pad one value a row with NaN, which TRL's metrics ignore, so that all processes gather as many."""
    if values.dim() == 1:
        values = torch.nn.functional.pad(values, (0, most_rows - len(values)), value=torch.nan)
    return gather(values)


def _plan_step(speed_ups: SpeedUps, micro_batches: list[Batch]) -> list[Pass]:
    """Plan this process's passes over `micro_batches`: at least one, and as many on every process."""
    setup = speed_ups.describe_setup()
    choice = speed_ups.choose()
    process = setup.accelerator.process_index
    size = len(micro_batches[0]["advantages"])
    own = batches.join(micro_batches)
    ids, mask = (torch.cat([own[f"prompt_{part}"], own[f"completion_{part}"]], dim=1) for part in ("ids", "mask"))
    rollouts = unpadded(ids, mask, own["completion_ids"].size(1), ids.size(1) > choice.free_positions)
    has_gradient = (own["advantages"].view(len(ids), -1) * batches.loss_mask(own)).any(1)
    rows = describe(rollouts, has_gradient.tolist() if choice.skip else None)
    rows_by_process, prompt_widths = zip(*gather_object([(rows, own["prompt_ids"].size(1))]), strict=True)
    all_rows = [row for each in rows_by_process for row in each]
    capacity = Capacity(speed_ups.memory, all_rows, size, setup.args.token_budget)

    wholes: list[list[int]] = []  # where each pass stands for one micro-batch, all the rows of that
    plan: Plan = []
    if choice.micro_batches == "apart":
        for each in zip(*(micro_batches_of(rows, size, choice.by_length) for rows in rows_by_process), strict=True):
            places = [[(p, row) for row in members if rows_by_process[p][row].live] for p, members in enumerate(each)]
            if any(places):
                plan.append(places)
                wholes.append(each[process])
        plan = plan or [[[] for _ in rows_by_process]]
    elif choice.share:
        # A row that moves gets other left padding, and with it other positions.
        widest = max(prompt_widths) + max(row.completion_length for row in all_rows) + (setup.pad_to_multiple_of or 2)
        may_move = dist.is_initialized() and not setup.splits_rows and widest <= choice.free_positions
        plan = plan_packed(rows_by_process, capacity, choice.micro_batches == "whole", may_move)
    else:
        plan = plan_padded(rows_by_process, capacity, prompt_widths)

    here, index = _collect_rows(own, plan, process)
    passes = []
    for number, places in enumerate(plan):
        counts = [len(each) for each in places]
        if not places[process]:
            passes.append(Pass(batches.placeholder(own), counts, 0))
            continue
        computed = batches.take(here, [index[place] for place in places[process]], setup.pad_to_multiple_of)
        whole = batches.take(own, wholes[number], None) if wholes else computed
        is_untouched = bool(wholes) and counts[process] == size  # as under a subclass's own kind of loss
        scale = 1.0 if is_untouched else batches.loss_scale(setup.loss_type, computed, whole, size)
        passes.append(Pass(computed, counts, _tokens_in(computed), scale))
    return passes


def _collect_rows(own: Batch, plan: Plan, process: int) -> tuple[Batch, dict[Place, int]]:
    """Fetch the rows that `plan` moves to this process. Returns `own` with those, and each place's row in it."""
    count = len(own["advantages"])
    processes = range(len(plan[0]))
    index = {(process, row): row for row in range(count)}
    incoming = [sorted(p for places in plan for p in places[to] if p[0] != to) for to in processes]
    if not any(incoming):
        return own, index
    own = {key: value for key, value in own.items() if isinstance(value, Tensor)}
    leaving = [[row for source, row in places if source == process] for places in incoming]
    arrived = _all_to_all([batches.take(own, rows, None) if rows else {} for rows in leaving], own["advantages"].device)
    index |= {place: count + order for order, place in enumerate(incoming[process])}
    return batches.join([own, *filter(None, arrived)]), index


def _all_to_all(outgoing: list[Batch], device: torch.device) -> list[Batch]:
    """Send one batch to each process, and receive one from each. Gathering would send every row to all of them."""
    buffer = io.BytesIO()
    sizes = []
    for batch in outgoing:
        part = io.BytesIO()
        torch.save({key: value.to("cpu", copy=True) for key, value in batch.items()}, part)
        sizes.append(buffer.write(part.getvalue()))
    wire = torch.device("cpu") if dist.get_backend() == "gloo" else device
    incoming_sizes = torch.empty(len(sizes), dtype=torch.long, device=wire)
    dist.all_to_all_single(incoming_sizes, torch.tensor(sizes, device=wire))
    splits = incoming_sizes.tolist()
    incoming = torch.empty(sum(splits), dtype=torch.uint8, device=wire)
    dist.all_to_all_single(incoming, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(wire), splits, sizes)
    parts = (io.BytesIO(part.numpy().tobytes()) for part in incoming.cpu().split(splits))
    return [torch.load(part, device, weights_only=True) for part in parts]


def _width_of(batch: Batch) -> int:
    """The padded length of a batch's rows: prompt and completion."""
    return batch["prompt_ids"].size(1) + batch["completion_ids"].size(1)


def _tokens_in(batch: Batch) -> int:
    """The prompt and completion tokens of a batch, without padding."""
    return int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
