"""Stores the moving reference model of `sync_ref_model`, which transformers' checkpoint leaves out."""

from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gd2po_trl.messages import logger
from gd2po_trl.runs.layout import reference_file


def save_reference(model: torch.nn.Module, folder: Path, process: int) -> None:
    """Save this process's share of the reference model. Unsharded, the first process saves all of it."""
    if _owner(model, process) == process:
        torch.save([part.detach().cpu().clone() for part in _local_parts(model)], reference_file(folder, process))


@torch.no_grad()
def load_reference(model: torch.nn.Module, folder: Path, process: int) -> None:
    """Restore what `save_reference` has saved, or warn where that does not fit `model`."""
    file = reference_file(folder, _owner(model, process))
    parts = _local_parts(model)
    stored = torch.load(file, "cpu", weights_only=True) if file.is_file() else []
    if [part.shape for part in stored] != [part.shape for part in parts]:
        logger.warning(f"{folder.name} has no model of sync_ref_model that fits this run: it restarts from the base.")
        return
    for part, values in zip(parts, stored, strict=True):
        part.copy_(values)


def _local_parts(model: torch.nn.Module) -> list[Tensor]:
    """This process's share of each weight under FSDP2 or ZeRO-3, and otherwise all of it."""
    return [p.to_local() if isinstance(p, DTensor) else getattr(p, "ds_tensor", p) for p in model.parameters()]


def _owner(model: torch.nn.Module, process: int) -> int:
    is_sharded = any(
        isinstance(p, DTensor) or hasattr(p, "ds_tensor") or type(p).__name__ == "FlatParameter"
        for p in model.parameters()
    )
    return process if is_sharded else 0
