"""Stores the generation batch that a checkpoint lies inside, so that a resumed run trains on the same rollouts."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from PIL import Image

from gd2po_trl.config import GD2POConfig
from gd2po_trl.messages import logger
from gd2po_trl.packing.batches import Batch, has_images
from gd2po_trl.runs.layout import rollouts_file
from gd2po_trl.trainer.checkpoints.checkpointer import Resumed
from gd2po_trl.trainer.checkpoints.run_settings import BATCH_FIELDS

# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = {*BATCH_FIELDS, "beta", "use_vllm"}


def save_batch(args: GD2POConfig, checkpoint: Path, micro_step: int, micro_batches: list[Batch]) -> None:
    """Save this process's micro-batches, unless their generation batch is used up."""
    file = rollouts_file(checkpoint, args.process_index)
    file.unlink(missing_ok=True)
    if not args.save_only_model and _is_inside_a_batch(args, micro_step):
        torch.save(_with_images(micro_batches, _as_bytes), file)


def load_batch(args: GD2POConfig, resumed: Resumed, step: int) -> tuple[int, list[Batch]] | None:
    """The micro-step to go on from and this process's micro-batches, or None where they must be sampled anew."""
    micro_step = resumed.manifest.get("micro_step", step * args.gradient_accumulation_steps)
    is_unfinished = _is_inside_a_batch(args, micro_step)
    file = rollouts_file(resumed.folder, args.process_index)
    fits = resumed.manifest and not (resumed.changes.names & _ROLLOUT_FIELDS or args.ignore_data_skip)
    stored = torch.load(file, args.device, weights_only=True) if fits and is_unfinished and file.is_file() else []
    # Format 1 may hold the processor's output in place of the images, and TRL would train without them.
    is_usable = not is_unfinished or (bool(stored) and "num_images" not in stored[0])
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
    """torch's safe loader takes no image object. TIFF keeps every mode without loss."""
    if not isinstance(image, Image.Image):
        return image
    image.save(file := io.BytesIO(), "TIFF", compression="tiff_deflate")
    return file.getvalue()


def _from_bytes(image: Any) -> Any:
    return Image.open(io.BytesIO(image)).copy() if isinstance(image, bytes) else image
