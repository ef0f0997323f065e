"""Remembers how the last finished step left a run, so that a failure in the next one can still save it exactly."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from trl import GRPOTrainer

from gd2po_trl.runs.checkpoints import Stateful

# What a micro-step changes in a trainer, besides its gradients.
_COUNTERS = ("_step", "_buffered_inputs", "entropy_coef", "_last_world_entropy")


class StepBoundary:
    def __init__(self, trainer: GRPOTrainer, parts: Mapping[str, Stateful]) -> None:
        self._trainer, self._parts = trainer, parts
        device = trainer.args.device
        self._generator: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._counters = {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)}
        self._tokens_seen, self._logged = trainer.state.num_input_tokens_seen, len(trainer.state.log_history)
        self._states = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._device = self._generator and self._generator.get_rng_state()

    def restore(self) -> None:
        trainer = self._trainer
        vars(trainer).update(self._counters)
        trainer.state.num_input_tokens_seen = self._tokens_seen
        del trainer.state.log_history[self._logged :]  # the sets that a failed evaluation did finish
        for name, state in self._states.items():
            self._parts[name].load_state_dict(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._generator:
            self._generator.set_rng_state(self._device)
