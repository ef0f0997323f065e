"""What both trainers override alike: checkpoints, stopping, the model card and uploads."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gd2po_trl.reporting import model_card
from gd2po_trl.reporting.history import history_of_final_model
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.trainer.publishing import Publisher, check_hub_access
from gd2po_trl.trainer.resuming import Checkpointer
from gd2po_trl.trainer.saving import saving_whole_model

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
        with nullcontext() if self._checkpointer.is_saving else saving_whole_model(self, folder):
            super().save_model(output_dir, _internal_call)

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
