"""Turns SIGTERM, on any process, into a checkpoint after the current optimizer step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

EXIT_STATUS = 128 + signal.SIGTERM


class StopOnSigterm(TrainerCallback):
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._received = False
        self.stopped = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._received = self.stopped = False
        if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
            yield
            return
        previous = signal.signal(signal.SIGTERM, self._receive)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    def _receive(self, *_: Any) -> None:
        self._received = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        votes = self._accelerator.reduce(torch.tensor(float(self._received), device=args.device), "sum")
        # After the last step there is nothing to come back to, so the run may as well finish.
        if votes.item() and state.global_step < state.max_steps:
            self.stopped = control.should_save = control.should_training_stop = True
            control.should_evaluate = False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.stopped:
            control.should_evaluate = control.should_save = False
