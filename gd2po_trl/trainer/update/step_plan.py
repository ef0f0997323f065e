"""Turns the micro-batches of one optimizer step into the passes that this process runs for them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from accelerate.utils import gather_object
from torch import Tensor

from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.packing.planning import (
    Capacity,
    Place,
    Plan,
    Row,
    describe,
    micro_batches_of,
    plan_packed,
    plan_padded,
    unpadded,
)
from gd2po_trl.trainer.update.speed_ups import SpeedUps


@dataclass
class Pass:
    """The rows of one forward and backward pass on this process."""

    rows: Batch
    row_counts: Sequence[int]  # of each process; one with none runs a placeholder
    tokens: int  # before sharing
    scale: float | Tensor = 1.0  # turns TRL's loss on `rows` into their part of the step's loss


def width_of(batch: Batch) -> int:
    """The padded length of a batch's rows: prompt and completion."""
    return batch["prompt_ids"].size(1) + batch["completion_ids"].size(1)


def tokens_in(batch: Batch) -> int:
    """The prompt and completion tokens of a batch, without padding."""
    return int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())


def plan_step(speed_ups: SpeedUps, micro_batches: list[Batch]) -> list[Pass]:
    """Plan this process's passes over `micro_batches`: at least one, and as many on every process."""
    setup = speed_ups.describe_setup()
    choice = speed_ups.choose()
    process = setup.accelerator.process_index
    size = len(micro_batches[0]["advantages"])
    own = batches.join(micro_batches)
    rows = _describe(own, speed_ups)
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

    here, index = collect_rows(own, plan, process)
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
        passes.append(Pass(computed, counts, tokens_in(computed), scale))
    return passes


def _describe(batch: Batch, speed_ups: SpeedUps) -> list[Row]:
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], dim=1) for part in ("ids", "mask"))
    rollouts = unpadded(ids, mask, batch["completion_ids"].size(1), ids.size(1) > speed_ups.choose().free_positions)
    has_gradient = (batch["advantages"].view(len(ids), -1) * batches.loss_mask(batch)).any(1)
    return describe(rollouts, has_gradient.tolist() if speed_ups.choose().skip else None)


def collect_rows(own: Batch, plan: Plan, process: int) -> tuple[Batch, dict[Place, int]]:
    """`own` with the rows from other processes after it, and where each row of the plan now is."""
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
    """torch has this collective for tensors alone. Gathering instead would send every row to every process."""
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
