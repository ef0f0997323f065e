"""Checkpoints from which `GD2POTrainer` goes on exactly as if it had never stopped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from torch.utils.data import Sampler
from trl import GRPOTrainer

from gd2po_trl.messages import logger
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import checkpoints
from gd2po_trl.runs.checkpoints import Stateful
from gd2po_trl.trainer import run_settings
from gd2po_trl.trainer.data_position import DataPosition
from gd2po_trl.trainer.owed_evaluation import OwedEvaluation
from gd2po_trl.trainer.reference_model import load_reference, save_reference
from gd2po_trl.trainer.resuming import Checkpointer
from gd2po_trl.trainer.step_boundary import StepBoundary

# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = (*run_settings.BATCH_FIELDS, "beta", "use_vllm")


class ExactCheckpointer(Checkpointer):
    """Adds the place in the data, an unfinished generation batch, and a moving reference model."""

    def __init__(
        self, trainer: GRPOTrainer, rewards: RewardSet, parts: Mapping[str, Stateful], data: str | None
    ) -> None:
        super().__init__(trainer, rewards, parts, data)
        self._position, self._owed = DataPosition(trainer), OwedEvaluation(trainer)
        self._parts |= {"data_position": self._position, "owes_an_evaluation": self._owed}
        self._boundary: StepBoundary | None = None
        self.sampler: Sampler[int] | None = None  # of the training data, unless that is streamed
        trainer.add_callback(self._position)
        trainer.add_callback(self._owed)

    def _save_more(self, folder: Path) -> dict[str, Any]:
        trainer, args = self._trainer, self._args
        rollouts = checkpoints.rollouts_file(folder, args.process_index)
        rollouts.unlink(missing_ok=True)
        if not args.save_only_model:
            if self._is_inside_a_batch(trainer._step):
                torch.save(trainer._buffered_inputs, rollouts)
            if args.sync_ref_model:
                save_reference(trainer.ref_model, folder, args.process_index)
        return {"micro_step": trainer._step}

    def mark_boundary(self, before_evaluation: bool = False) -> None:
        """Call between steps, wherever a checkpoint would let the run go on exactly."""
        self._owed.is_owed = before_evaluation
        self._boundary = StepBoundary(
            self._trainer, {name: part for name, part in self._parts.items() if name != "wandb"}
        )

    def _go_back_to_the_last_step(self) -> bool:
        if self._boundary is not None:
            self._boundary.restore()
        return self._boundary is not None

    def stop_if_asked(self, model: torch.nn.Module, trial: Any) -> None:
        self.mark_boundary()
        if not self._position.epoch_is_ending:  # the end of the epoch comes here again
            super().stop_if_asked(model, trial)

    def place_in_data(self, checkpoint: str | None, epochs_done: int, batches_done: int) -> tuple[int, int]:
        """Starts the run. Takes the place in the data that transformers has worked out, and returns the true one."""
        self._position.move_to(epochs_done, batches_done)
        self._boundary, self._owed.is_owed, self._owed.checkpoint = None, False, checkpoint
        changed = self.start(checkpoint)
        is_as_it_was = not self._args.ignore_data_skip and not set(changed) & {*run_settings.BATCH_FIELDS}
        if not (is_as_it_was and isinstance(self._trainer.train_dataset, IterableDataset)):
            self._position.move_to(epochs_done, batches_done)
        # TRL's sampler draws each epoch's order from one stream, which a resumed run would begin again.
        for _ in range(epochs_done if self.sampler is not None else 0):
            next(iter(self.sampler or ()))
        return self._position.epochs_done, self._position.batches_done

    def _restore_more(self, folder: Path, manifest: dict[str, Any], changed: list[str]) -> None:
        trainer, args = self._trainer, self._args
        if args.sync_ref_model:
            load_reference(trainer.ref_model, folder, args.process_index)
        fit = not set(changed) & set(_ROLLOUT_FIELDS)
        micro_step = manifest.get("micro_step", trainer.state.global_step * args.gradient_accumulation_steps)
        unfinished = self._is_inside_a_batch(micro_step)
        own_file = checkpoints.rollouts_file(folder, args.process_index)
        missing = torch.tensor(float(unfinished and not own_file.is_file()), device=args.device)
        if manifest and fit and not args.ignore_data_skip and not trainer.accelerator.reduce(missing, "sum").item():
            trainer._step = micro_step
            # Any list keeps TRL from guessing the step; an empty one is replaced at once.
            trainer._buffered_inputs = torch.load(own_file, args.device, weights_only=True) if unfinished else []
        elif unfinished:
            logger.warning(
                f"{folder.name} lies inside a generation batch whose rollouts it lacks: they are sampled anew."
            )

    def _is_inside_a_batch(self, micro_step: int) -> bool:
        return micro_step % (self._args.steps_per_generation * self._trainer.num_iterations) != 0
