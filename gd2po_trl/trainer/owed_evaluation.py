"""Makes up for an evaluation that a failing reward has cut short, as the first thing that a resumed run does."""

import time
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import GRPOTrainer


class OwedEvaluation(TrainerCallback):
    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.is_owed = False
        self.checkpoint: str | None = None  # that the run resumes from

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer = self._trainer
        if not (self.is_owed and self.checkpoint and trainer.eval_dataset is not None):
            return
        trainer._load_rng_state(self.checkpoint)
        control.should_evaluate, control.should_log, control.should_save = True, False, False
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, None, trainer.model_wrapped, None, int(state.epoch), None, time.time()
        )
        # Again, since transformers is about to load the random state from there.
        trainer._save_checkpoint(trainer.model_wrapped, None)

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.is_owed = False

    def state_dict(self) -> bool:
        return self.is_owed

    def load_state_dict(self, state: bool) -> None:
        self.is_owed = state
