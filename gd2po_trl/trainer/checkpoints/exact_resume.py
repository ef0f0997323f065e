"""What a resumed run needs to go on exactly, and transformers' checkpoint leaves out.

That is its place in the data, an evaluation that was cut short, the random numbers between two steps, an unfinished
generation batch, and the moving reference model.
"""

import io
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from PIL import Image
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gd2po_trl.common.messages import logger
from gd2po_trl.config import GD2POConfig
from gd2po_trl.packing.batches import Batch, has_images
from gd2po_trl.runs.layout import reference_file, rollouts_file
from gd2po_trl.runs.migrations import has_lost_its_images
from gd2po_trl.trainer.checkpoints.run_settings import BATCH_FIELDS, Resumed

# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = {*BATCH_FIELDS, "beta", "use_vllm"}


class DataPosition(TrainerCallback):
    """Counts epochs and batches. `ends_epoch` tells whether the step that has just run was its epoch's last."""

    def __init__(self, ends_epoch: Callable[[], bool]) -> None:
        self._ends_epoch = ends_epoch
        self.move_to(0, 0)

    def move_to(self, epochs_done: int, batches_done: int) -> None:
        self.epochs_done = epochs_done
        self.batches_done = batches_done
        self.epoch_is_ending = self._save_is_held = False

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.batches_done += 1

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.batches_done += 1
        self.epoch_is_ending = self._ends_epoch()
        if self.epoch_is_ending and args.eval_strategy == "epoch":
            # That evaluation draws random numbers, and a run resumed from before it would leave it out.
            self._save_is_held = control.should_save
            control.should_save = False

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_save = control.should_save or self._save_is_held
        if self.epoch_is_ending or not control.should_training_stop:  # else max_steps has cut the epoch short
            self.move_to(self.epochs_done + 1, 0)

    def state_dict(self) -> dict[str, int]:
        if self.epoch_is_ending:
            return {"epochs_done": self.epochs_done + 1, "batches_done": 0}
        return {"epochs_done": self.epochs_done, "batches_done": self.batches_done}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.move_to(state["epochs_done"], state["batches_done"])


class OwedEvaluation(TrainerCallback):
    """Repeats, on resuming, an evaluation that was cut short. A checkpoint from before it has `is_owed` set."""

    def __init__(self, evaluate: Callable[[], None]) -> None:
        self._run_evaluation = evaluate
        self.is_owed = False

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.is_owed:
            self._run_evaluation()

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.is_owed = False

    def state_dict(self) -> bool:
        return self.is_owed

    def load_state_dict(self, state: bool) -> None:
        self.is_owed = state


class RandomState:
    """A copy of the state of every global random number generator: Python's, NumPy's, torch's and the device's."""

    def __init__(self, device: torch.device) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._device_module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._device_state = self._device_module and self._device_module.get_rng_state()

    def restore(self) -> None:
        of_python, of_numpy, of_torch = self._states
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
        if self._device_module:
            self._device_module.set_rng_state(self._device_state)


def save_batch(args: GD2POConfig, checkpoint: Path, micro_step: int, micro_batches: list[Batch]) -> None:
    """Save this process's micro-batches, unless their generation batch is used up."""
    file = rollouts_file(checkpoint, args.process_index)
    file.unlink(missing_ok=True)
    if not args.save_only_model and _is_inside_a_batch(args, micro_step):
        torch.save(_with_images(micro_batches, _as_bytes), file)


def load_batch(args: GD2POConfig, resumed: Resumed, step: int) -> tuple[int, list[Batch]] | None:
    """Load the micro-step to go on from and this process's micro-batches. None if they must be sampled anew."""
    micro_step = resumed.manifest.get("micro_step", step * args.gradient_accumulation_steps)
    is_unfinished = _is_inside_a_batch(args, micro_step)
    file = rollouts_file(resumed.folder, args.process_index)
    fits = resumed.manifest and not (resumed.changed & _ROLLOUT_FIELDS or args.ignore_data_skip)
    stored = torch.load(file, args.device, weights_only=True) if fits and is_unfinished and file.is_file() else []
    is_usable = not is_unfinished or (bool(stored) and not has_lost_its_images(stored[0]))
    if all(gather_object([is_usable])) and fits:
        return micro_step, _with_images(stored, _from_bytes)
    if is_unfinished:
        logger.warning(
            f"{resumed.folder.name} lies inside a generation batch whose rollouts it lacks: they are sampled anew."
        )
    return None


def _is_inside_a_batch(args: GD2POConfig, micro_step: int) -> bool:
    return micro_step % (args.steps_per_generation * args.num_iterations) != 0


def _with_images(micro_batches: list[Batch], convert: Callable[[Any], Any]) -> list[Batch]:
    return [
        batch | {"images": [[*map(convert, row or ())] for row in batch["images"]]} if has_images(batch) else batch
        for batch in micro_batches
    ]


def _as_bytes(image: Any) -> Any:
    """Encode an image as TIFF, which keeps every mode without loss. torch's safe loader takes no image object."""
    if not isinstance(image, Image.Image):
        return image
    image.save(file := io.BytesIO(), "TIFF", compression="tiff_deflate")
    return file.getvalue()


def _from_bytes(image: Any) -> Any:
    return Image.open(io.BytesIO(image)).copy() if isinstance(image, bytes) else image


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
    """The process whose file holds this process's weights: itself for a sharded model, and otherwise the first."""
    is_sharded = any(
        isinstance(p, DTensor) or hasattr(p, "ds_tensor") or type(p).__name__ == "FlatParameter"
        for p in model.parameters()
    )
    return process if is_sharded else 0
