"""Keeps the trained weights on the disk, and moves the model back towards them: in landing, or after a fall."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from gd2po_trl.common.files import flush, writing
from gd2po_trl.common.messages import logger
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.runs import layout
from gd2po_trl.runs.hashes import gathered, whole
from gd2po_trl.shipping.saving import TrainedModel

_MOMENTUM = {"exp_avg", "momentum_buffer"}  # in the state of Adam and its kin, and of SGD and Muon


def _file(run: Path, step: int) -> Path:
    return run / layout.KEPT_WEIGHTS.replace("*", str(step))


def _trained_weights(trained: TrainedModel) -> dict[str, Any]:
    return {name: weight for name, weight in trained.model.named_parameters() if weight.requires_grad}


def keep_weights(trained: TrainedModel, run: Path, step: int, is_main_process: bool) -> None:
    """Store the weights of `step`. Every process must call this."""
    copies: dict[str, torch.Tensor] = {}
    for name, weight in _trained_weights(trained).items():
        with gathered(weight):
            values = whole(weight)
            copies |= {name: values.clone()} if is_main_process else {}

    def write() -> None:
        with writing(run):
            save_file(copies, _file(run, step))
            flush([_file(run, step)])

    on_main_process(write)


def has_weights(run: Path, step: int) -> bool:
    """Whether the weights of `step` are stored, which they are not beside a checkpoint that was copied alone."""
    return on_main_process(_file(run, step).is_file)


@torch.no_grad()
def move_back(trained: TrainedModel, run: Path, step: int, kept: float) -> None:
    """Keep only the share `kept` of the change since `step`. Every process must call this."""
    if not has_weights(run, step):
        logger.warning(f"The weights of step {step} are gone, so the whole correction is kept.")
        return
    before = safe_open(_file(run, step), "pt")
    for name, weight in _trained_weights(trained).items():
        with gathered(weight, modifier_rank=0):
            values = before.get_tensor(name).float().lerp(whole(weight).float(), kept).to(weight.device)
            is_split = isinstance(weight, DTensor)
            weight.copy_(distribute_tensor(values, weight.device_mesh, weight.placements) if is_split else values)
    if trained.uses_deepspeed and hasattr(trained.wrapped.optimizer, "refresh_fp32_params"):
        trained.wrapped.optimizer.refresh_fp32_params()  # or a checkpoint would bring the whole correction back


def drop_momentum(optimizer: Any) -> None:
    """Forget the direction of the last steps, which would otherwise carry a model that has gone back the same way."""
    for state in optimizer.state.values():
        for name in state.keys() & _MOMENTUM:
            state[name].zero_()


def discard_weights(run: Path, needed_at: Iterable[int] = ()) -> None:
    """Delete the stored weights, except for the latest ones up to each step of `needed_at`."""
    stored = {int(path.stem.rpartition("_")[2]): path for path in run.glob(layout.KEPT_WEIGHTS.replace("*", "[0-9]*"))}
    needed = {max((step for step in stored if step <= last), default=None) for last in needed_at}
    for step in stored.keys() - needed:
        stored[step].unlink()
