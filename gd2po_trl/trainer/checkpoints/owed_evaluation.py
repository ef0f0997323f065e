"""Makes up for an evaluation that a failing reward has cut short, as the first thing that a resumed run does."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class OwedEvaluation(TrainerCallback):
    """Calls `evaluate` when a run begins from a checkpoint that was saved with `is_owed` set."""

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
