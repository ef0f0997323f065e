"""What both trainers override alike: the start and end of a run, checkpoints, stopping, the model card and uploads."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import logger
from gd2po_trl.reporting import model_card
from gd2po_trl.reporting.history import history_of_final_model
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import output_folder
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.merged_model import check_merging, is_merging, save_merged
from gd2po_trl.trainer.publishing import Publisher, check_hub_access
from gd2po_trl.trainer.resuming import Checkpointer
from gd2po_trl.trainer.run_record import RunRecord
from gd2po_trl.trainer.saving import saving_whole_model
from gd2po_trl.trainer.stopping import sigterm

if TYPE_CHECKING:
    from transformers import Trainer as _TrlsTrainer
else:
    _TrlsTrainer = object


class SharedOverrides(_TrlsTrainer):
    """Goes before one of TRL's trainers among the bases of a class. Only the uploads replace TRL's methods."""

    _name = "GD²PO"
    _paper = model_card.PAPER
    recipe: dict[str, Any] | None = None  # set by `gd2po train`; otherwise one is made from `args`
    reward_weights: Tensor
    _reward_set: RewardSet
    _checkpointer: Checkpointer
    _publisher: Publisher
    _record: RunRecord

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        preflight.check_something_trains(self.model)
        check_merging(self)
        with output_folder.claimed(Path(self.args.output_dir)), sigterm.listening():
            with self._around_training():
                result = super().train(self._checkpointer.prepare(request), *args, **kwargs)
            self._record.finish()
        return result

    def _around_training(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        guess = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        position = self._start_run(resume_from_checkpoint, max_steps, guess)
        self._record.start(self._checkpointer.described)
        if self.args.should_save and (self.recipe or self.args.log_completions):  # diagnose reads its goals and weights
            self._publisher.save_recipe()
        if resume_from_checkpoint is not None and self.state.global_step >= max_steps:
            logger.info(f"Step {self.state.global_step} is the last one, so there is nothing left to train.")
            return epochs, 0  # or transformers would take one more step
        return position

    def _start_run(self, checkpoint: str | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        """Takes the epochs and batches that transformers thinks are done, and returns the true ones."""
        raise NotImplementedError

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self._checkpointer.stop_if_asked(model, trial)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        self._checkpointer.save(folder, partial(super()._save_checkpoint, model, trial))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._checkpointer.is_saving or not is_merging(self):
            with nullcontext() if self._checkpointer.is_saving else saving_whole_model(self, folder):
                super().save_model(output_dir, _internal_call)
            return
        with saving_whole_model(self, adapter := folder / output_folder.ADAPTER):
            super().save_model(str(adapter), _internal_call=True)
        on_main_process(partial(save_merged, self, adapter, folder))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            card = Path(self.args.output_dir) / "README.md"
            history = self.state.log_history if self.is_in_train else history_of_final_model(self.args, self.state)
            model_card.add_method_section(card, self.args, history, self._reward_set, self.reward_weights.tolist())

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._finish_current_push()
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.hub_model_id: str = self.hub_model_id or check_hub_access(self.args, token, private)
        self.create_model_card(**{"model_name": self.hub_model_id.split("/")[-1], **card_options})
        return self._publisher.push_model(commit_message or "End of training", blocking, token, revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._publisher.push_checkpoint(checkpoint_folder)

    def _finish_current_push(self) -> None:
        self._publisher.wait()
