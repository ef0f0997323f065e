"""What TRL needs under FSDP2 and does not see to itself."""

import torch
from torch.distributed.fsdp import FSDPModule

from gd2po_trl.messages import UserError


def check_torch_version(fsdp_version: int | None) -> None:
    if fsdp_version == 2 and torch.__version__ < "2.13.0.dev0":
        raise UserError(
            f"FSDP2 needs torch 2.13 or later with TRL's fused head, and this is torch {torch.__version__}. "
            "Upgrade torch, or launch with zero3.yaml."
        )


def reshard(model: torch.nn.Module) -> None:
    """After a pass without gradients the last modules stay gathered, and TRL's sync to vLLM fails on their weights."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
