"""Checkpoints from which a run goes on exactly as if it had never stopped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Sampler
from trl import GRPOTrainer

from gd2po_trl.advantages.options import ESTIMATOR_FIELDS
from gd2po_trl.messages import logger
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.runs import checkpoints
from gd2po_trl.runs.checkpoints import Stateful

_METHOD_FIELDS = (*ESTIMATOR_FIELDS, "multi_objective_aggregation", "max_prompt_length", "overlong_prompts")
_BATCH_FIELDS = (
    "world_size",
    "num_generations",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "num_iterations",
)
# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = (*_BATCH_FIELDS, "beta", "use_vllm")


class Checkpointer:
    """Adds what transformers' checkpoint lacks: an unfinished generation batch, and the state of each of `parts`."""

    def __init__(self, trainer: GRPOTrainer, rewards: RewardSet, parts: Mapping[str, Stateful]) -> None:
        self._trainer, self._args, self._rewards, self._parts = trainer, trainer.args, rewards, parts
        self.sampler: Sampler[int] | None = None  # of the training data, unless that is streamed

    def begin(self, folder: Path) -> None:
        if self._args.should_save and not self._args.save_only_model:
            checkpoints.mark_unfinished(folder)
        self._trainer.accelerator.wait_for_everyone()

    def finish(self, folder: Path) -> None:
        """Call after the last of transformers' files, and before it deletes older checkpoints."""
        trainer = self._trainer
        rollouts = checkpoints.rollouts_file(folder, self._args.process_index)
        if self._is_inside_a_batch(trainer._step):
            torch.save(trainer._buffered_inputs, rollouts)
        else:
            rollouts.unlink(missing_ok=True)
        trainer.accelerator.wait_for_everyone()
        if self._args.should_save:
            states = {name: part.state_dict() for name, part in self._parts.items()}
            checkpoints.mark_complete(folder, {"micro_step": trainer._step, "settings": self._settings(), **states})

    def restore(self, folder: Path, epochs_done: int) -> None:
        logger.info(f"Resuming from {folder}.")
        if self.sampler is not None:
            # TRL's sampler draws each epoch's order from one stream, which a resumed run would begin again.
            for _ in range(epochs_done):
                next(iter(self.sampler))
        manifest = checkpoints.read_manifest(folder) or {}
        before, now = manifest.get("settings", {}), self._settings()
        changed = [name for name in now if name in before and before[name] != now[name]]
        if changed:
            differences = "; ".join(f"{name} was {before[name]!r} and is now {now[name]!r}" for name in changed)
            logger.warning(f"The settings differ from those of {folder.name}: {differences}.")
        if self._args.sync_ref_model:
            logger.warning("A checkpoint does not hold the model of sync_ref_model: it restarts from the base model.")
        for name, part in self._parts.items():
            if manifest.get(name) is not None:
                part.load_state_dict(manifest[name])
        self._restore_rollouts(folder, manifest, fit=not set(changed) & set(_ROLLOUT_FIELDS))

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

    def _is_inside_a_batch(self, micro_step: int) -> bool:
        return micro_step % (self._args.steps_per_generation * self._trainer.num_iterations) != 0

    def _settings(self) -> dict[str, Any]:
        rewards = zip(self._rewards.names, self._rewards.origins, strict=True)
        return {
            "rewards": [f"{name}: {origin}" for name, origin in rewards],
            "reward_weights": [float(f"{weight:.7g}") for weight in self._trainer.reward_weights.tolist()],
            **{name: getattr(self._args, name) for name in (*_METHOD_FIELDS, *_ROLLOUT_FIELDS)},
        }
