"""Remembers how the last finished step left a run, so that a failure in the next one can still save it exactly."""

import random
from typing import Any

import numpy as np
import torch
from transformers import TrainerState


class RandomState:
    """A copy of the state of every global random number generator: Python's, NumPy's, torch's and the device's."""

    def __init__(self, device: torch.device) -> None:
        self._states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._device_module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._device_state = self._device_module and self._device_module.get_rng_state()

    def restore(self) -> None:
        of_python, of_numpy, of_torch = self._states
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
        if self._device_module:
            self._device_module.set_rng_state(self._device_state)


class StepBoundary:
    """The random state and the trainer's state between two steps. It holds `counters` and `part_states` as given."""

    def __init__(
        self, state: TrainerState, device: torch.device, counters: dict[str, Any], part_states: dict[str, Any]
    ) -> None:
        self.counters = counters
        self.part_states = part_states
        self._tokens_seen = state.num_input_tokens_seen
        self._entries_logged = len(state.log_history)
        self._random_state = RandomState(device)

    def restore(self, state: TrainerState) -> None:
        state.num_input_tokens_seen = self._tokens_seen
        del state.log_history[self._entries_logged :]  # the sets that a failed evaluation did finish
        self._random_state.restore()
