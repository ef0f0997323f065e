"""Where a run stands in its data, which transformers cannot work out again for a stream."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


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
