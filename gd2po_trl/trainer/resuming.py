"""Checkpoints from which a run goes on exactly as if it had never stopped."""

import copy
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import IterableDataset
from torch.utils.data import Sampler
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer

from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import UserError, logger
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import checkpoints, output_folder
from gd2po_trl.runs.checkpoints import Stateful
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer import run_settings
from gd2po_trl.trainer.data_position import DataPosition
from gd2po_trl.trainer.owed_evaluation import OwedEvaluation
from gd2po_trl.trainer.reference_model import load_reference, save_reference
from gd2po_trl.trainer.step_boundary import StepBoundary
from gd2po_trl.trainer.stopping import EXIT_STATUS, sigterm

# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = (*run_settings.BATCH_FIELDS, "beta", "use_vllm")


class Checkpointer:
    """Adds what transformers' checkpoint lacks: an unfinished generation batch, and the state of each of `parts`."""

    def __init__(
        self, trainer: GRPOTrainer, rewards: RewardSet, parts: Mapping[str, Stateful], data: str | None
    ) -> None:
        self._trainer, self._args, self._rewards, self._data = trainer, trainer.args, rewards, data
        self._position = DataPosition(trainer)
        self._owed = OwedEvaluation(trainer)
        self._parts = {**parts, "data_position": self._position, "owes_an_evaluation": self._owed}
        self._boundary: StepBoundary | None = None
        self._at_the_start = copy.deepcopy({name: part.state_dict() for name, part in parts.items() if name != "wandb"})
        self._saved_step: int | None = None
        self._described: dict[str, Any] = {}
        self.sampler: Sampler[int] | None = None  # of the training data, unless that is streamed
        self.is_saving = False
        self.has_another_measure = False  # of the best model, than the checkpoint that was resumed
        trainer.add_callback(self._position)
        trainer.add_callback(self._owed)

    def prepare(self, request: str | bool | None) -> str | None:
        """The checkpoint to start from, once it is known to fit and the folder holds no other run."""
        trainer, args = self._trainer, self._args
        found = checkpoints.resolve_checkpoint(request, args.output_dir, args.world_size)
        folder, model = None if found is None else Path(found), trainer.accelerator.unwrap_model(trainer.model)
        if folder is not None:
            run_settings.check_same_kind_of_model(model, folder)
            if checkpoints.is_model_only(folder) and self._needs_its_own_files:
                raise UserError(
                    f"Cannot resume from {folder}: DeepSpeed and FSDP need more than save_only_model saves."
                )
        source, is_adapter = model.config.name_or_path, is_peft_model(model)
        on_main_process(lambda: output_folder.make_room(Path(args.output_dir), folder, source, is_adapter))
        return found

    @property
    def _needs_its_own_files(self) -> bool:
        return self._trainer.is_deepspeed_enabled or self._trainer.is_fsdp_enabled

    def save(self, folder: Path, save_trls_files: Callable[[], None]) -> None:
        """Only a checkpoint that is marked complete is uploaded, or lets an older one be deleted."""
        trainer, args = self._trainer, self._args
        try:
            with output_folder.writing(folder), replaced(self, is_saving=True):
                if args.should_save:
                    checkpoints.mark_unfinished(folder)
                trainer.accelerator.wait_for_everyone()
                with replaced(args, save_total_limit=None, push_to_hub=False):
                    save_trls_files()
                self._save_our_files(folder)
        except UserError:
            if args.should_save:  # it is of no use, and takes the room that the user now has to find
                shutil.rmtree(folder, ignore_errors=True)
            raise
        self._saved_step = trainer.state.global_step
        if args.push_to_hub:
            trainer._push_from_checkpoint(str(folder))
        if args.should_save:
            rotate_checkpoints(str(folder.parent), args.save_total_limit, trainer.state.best_model_checkpoint)

    def _save_our_files(self, folder: Path) -> None:
        trainer, args = self._trainer, self._args
        rollouts = checkpoints.rollouts_file(folder, args.process_index)
        rollouts.unlink(missing_ok=True)
        if not args.save_only_model:
            if self._is_inside_a_batch(trainer._step):
                torch.save(trainer._buffered_inputs, rollouts)
            if args.sync_ref_model:
                save_reference(trainer.ref_model, folder, args.process_index)
        trainer.accelerator.wait_for_everyone()
        if args.should_save:
            states = {name: part.state_dict() for name, part in self._parts.items()}
            checkpoints.mark_complete(folder, {"micro_step": trainer._step, "settings": self._described, **states})

    def mark_boundary(self, before_evaluation: bool = False) -> None:
        """Call between steps, wherever a checkpoint would let the run go on exactly."""
        self._owed.is_owed = before_evaluation
        self._boundary = StepBoundary(
            self._trainer, {name: part for name, part in self._parts.items() if name != "wandb"}
        )

    def save_last_step(self) -> None:
        """After a reward has failed, on every process."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._boundary is not None and self._saved_step != step:
            self._boundary.restore()
            self._save_now(trainer.model_wrapped, None)
        trainer._finish_current_push()
        trainer.accelerator.wait_for_everyone()
        if self._saved_step == step:
            logger.warning(
                f"Step {step} is saved in {self._args.output_dir}. resume_from_checkpoint: true goes on from there."
            )

    def _save_now(self, model: torch.nn.Module, trial: Any) -> None:
        trainer, args = self._trainer, self._args
        with replaced(args, save_only_model=args.save_only_model and not self._needs_its_own_files):
            trainer._save_checkpoint(model, trial)
        trainer.control = trainer.callback_handler.on_save(args, trainer.state, trainer.control)

    def stop_if_asked(self, model: torch.nn.Module, trial: Any) -> None:
        """Call once a step has been logged, evaluated and saved as planned, so that a resumed run misses nothing."""
        trainer, args = self._trainer, self._args
        if self._position.epoch_is_ending or not sigterm.is_requested(trainer.accelerator):
            return  # the end of the epoch comes here again
        if self._saved_step != trainer.state.global_step:
            self._save_now(model, trial)
        if trainer.control.should_training_stop:  # there is nothing to come back to, so the run may as well finish
            return
        trainer._finish_current_push()
        trainer.accelerator.wait_for_everyone()
        logger.warning(f"Stopped by SIGTERM. Step {trainer.state.global_step} is saved in {args.output_dir}.")
        # Returning would let the caller save and publish a half-trained model as the final one.
        raise SystemExit(EXIT_STATUS)

    def start(self, checkpoint: str | None, epochs_done: int, batches_done: int) -> tuple[int, int]:
        """Takes the place in the data that transformers has worked out, and returns the true one."""
        self._position.move_to(epochs_done, batches_done)
        self._saved_step, self.has_another_measure, changed = None, False, []
        for name, state in self._at_the_start.items():  # for a second call of `train`
            self._parts[name].load_state_dict(copy.deepcopy(state))
        self._boundary, self._owed.is_owed, self._owed.checkpoint = None, False, checkpoint
        if checkpoint is not None:
            changed = self._restore(Path(checkpoint))
            self._saved_step = self._trainer.state.global_step if self._is_own(Path(checkpoint)) else None
        # Now, so that what a callback changes in the course of a run counts as no difference.
        self._described = run_settings.describe_run(self._trainer, self._rewards, self._data)
        is_as_it_was = not self._args.ignore_data_skip and not set(changed) & {*run_settings.BATCH_FIELDS}
        if not (is_as_it_was and isinstance(self._trainer.train_dataset, IterableDataset)):
            self._position.move_to(epochs_done, batches_done)
        # TRL's sampler draws each epoch's order from one stream, which a resumed run would begin again.
        for _ in range(epochs_done if self.sampler is not None else 0):
            next(iter(self.sampler or ()))
        return self._position.epochs_done, self._position.batches_done

    def _restore(self, folder: Path) -> list[str]:
        trainer, args = self._trainer, self._args
        logger.info(f"Resuming from {folder}.")
        manifest = checkpoints.read_manifest(folder) or {}
        now = run_settings.describe_run(trainer, self._rewards, self._data)
        changed = run_settings.reconcile(trainer, folder, manifest.get("settings", {}), now)
        measures = ("metric_for_best_model", "reward_goals")
        self.has_another_measure = any(manifest.get("settings", {}).get(name) != now[name] for name in measures)
        if checkpoints.is_model_only(folder):
            logger.warning(
                f"{folder.name} was saved with save_only_model, so the optimizer, the learning rate's schedule and the "
                "random numbers start afresh."
            )
        if args.sync_ref_model:
            load_reference(trainer.ref_model, folder, args.process_index)
        # In another folder, a run branches off, and the charts of the one that it comes from must stay as they are.
        is_a_branch = not self._is_own(folder)
        for name, part in self._parts.items():
            if manifest.get(name) is not None and not (name == "wandb" and is_a_branch):
                part.load_state_dict(manifest[name])
        self._restore_rollouts(folder, manifest, fit=not set(changed) & set(_ROLLOUT_FIELDS))
        return changed

    def _restore_rollouts(self, folder: Path, manifest: dict[str, Any], fit: bool) -> None:
        trainer, args = self._trainer, self._args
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

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == Path(self._args.output_dir).resolve()

    def _is_inside_a_batch(self, micro_step: int) -> bool:
        return micro_step % (self._args.steps_per_generation * self._trainer.num_iterations) != 0
