"""Brings each process the rollouts that a plan gives it."""

import io

import torch
import torch.distributed as dist
from torch import Tensor

from gd2po_trl.packing import batches
from gd2po_trl.packing.batches import Batch
from gd2po_trl.packing.loads import Place
from gd2po_trl.packing.planning import Plan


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
