"""Checkpoints that are whole or known not to be, and a run that stops and goes on from one."""

import copy
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from transformers.trainer_utils import rotate_checkpoints
from trl import GRPOTrainer

from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import UserError, logger
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import checkpoints, output_folder
from gd2po_trl.runs.checkpoints import Stateful
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer import run_settings
from gd2po_trl.trainer.stopping import EXIT_STATUS, sigterm


class Checkpointer:
    """Adds what transformers' checkpoint lacks: the run's settings, and the state of each of `parts`."""

    def __init__(
        self, trainer: GRPOTrainer, rewards: RewardSet, parts: Mapping[str, Stateful], data: str | None
    ) -> None:
        self._trainer, self._args, self._rewards, self._data = trainer, trainer.args, rewards, data
        self._parts = dict(parts)
        self._at_the_start = copy.deepcopy({name: part.state_dict() for name, part in parts.items() if name != "wandb"})
        self._saved_step: int | None = None
        self.described: dict[str, Any] = {}
        self.is_saving = False
        self.has_another_measure = False  # of the best model, than the checkpoint that was resumed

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
        more = self._save_more(folder)
        self._trainer.accelerator.wait_for_everyone()
        if self._args.should_save:
            states = {name: part.state_dict() for name, part in self._parts.items()}
            checkpoints.mark_complete(folder, {**more, "settings": self.described, **states})

    def _save_more(self, folder: Path) -> dict[str, Any]:
        """Writes a subclass's files, and returns its entries for the manifest."""
        return {}

    def _restore_more(self, folder: Path, manifest: dict[str, Any], changed: list[str]) -> None:
        """Reads what `_save_more` has written."""

    def _go_back_to_the_last_step(self) -> bool:
        """Whether there is one."""
        return self._trainer.state.global_step > 0

    def save_last_step(self) -> None:
        """After a reward has failed, on every process."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._saved_step != step and self._go_back_to_the_last_step():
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
        if not sigterm.is_requested(trainer.accelerator):
            return
        if self._saved_step != trainer.state.global_step:
            self._save_now(model, trial)
        if trainer.control.should_training_stop:  # there is nothing to come back to, so the run may as well finish
            return
        trainer._finish_current_push()
        trainer.accelerator.wait_for_everyone()
        logger.warning(f"Stopped by SIGTERM. Step {trainer.state.global_step} is saved in {args.output_dir}.")
        # Returning would let the caller save and publish a half-trained model as the final one.
        raise SystemExit(EXIT_STATUS)

    def start(self, checkpoint: str | None) -> list[str]:
        """Returns the settings that differ from the checkpoint's."""
        self._saved_step, self.has_another_measure, changed = None, False, []
        for name, state in self._at_the_start.items():  # for a second call of `train`
            self._parts[name].load_state_dict(copy.deepcopy(state))
        if checkpoint is not None:
            changed = self._restore(Path(checkpoint))
            self._saved_step = self._trainer.state.global_step if self._is_own(Path(checkpoint)) else None
        # Now, so that what a callback changes in the course of a run counts as no difference.
        self.described = run_settings.describe_run(self._trainer, self._rewards, self._data)
        return changed

    def _restore(self, folder: Path) -> list[str]:
        trainer = self._trainer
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
        # In another folder, a run branches off, and the charts of the one that it comes from must stay as they are.
        is_a_branch = not self._is_own(folder)
        for name, part in self._parts.items():
            if manifest.get(name) is not None and not (name == "wandb" and is_a_branch):
                part.load_state_dict(manifest[name])
        self._restore_more(folder, manifest, changed)
        return changed

    def _is_own(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == Path(self._args.output_dir).resolve()
