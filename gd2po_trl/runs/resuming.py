"""Checkpoints from which a run goes on exactly as if it had never stopped."""

from pathlib import Path
from typing import Any

import torch
from trl import GRPOTrainer

from gd2po_trl.config import ESTIMATOR_FIELDS
from gd2po_trl.messages import logger
from gd2po_trl.reporting import wandb_run
from gd2po_trl.rewards.adapters import describe_reward
from gd2po_trl.runs import checkpoints
from gd2po_trl.runs.stopping import EXIT_STATUS, StopOnSigterm

_METHOD_FIELDS = (*ESTIMATOR_FIELDS, "multi_objective_aggregation", "max_prompt_length", "overlong_prompts")
_BATCH_FIELDS = (
    "world_size", "num_generations", "per_device_train_batch_size", "gradient_accumulation_steps",
    "steps_per_generation", "num_iterations",
)  # fmt: skip
# The stored rollouts carry reference log-probabilities only where `beta` was above 0.
_ROLLOUT_FIELDS = (*_BATCH_FIELDS, "beta", "use_vllm")


class ResumingTrainer(GRPOTrainer):
    """`GRPOTrainer` with exact resumption.

    `train` chooses the checkpoint and listens for SIGTERM. `_save_checkpoint` and `_save_rng_state`, the last step
    that every process writes in, store the unfinished generation batch and mark the checkpoint complete.
    `_init_training_state` restores that batch, and the order of the data that `_get_train_sampler` has drawn.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stop = StopOnSigterm(self.accelerator)
        self._sampler: Any = None
        self.add_callback(self._stop)
        if self.args.enable_jit_checkpoint:
            logger.warning("enable_jit_checkpoint is not needed, and can save in mid-step: SIGTERM is handled anyway.")

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = checkpoints.resolve_checkpoint(resume_from_checkpoint, self.args.output_dir, self.args.world_size)
        if folder is None and checkpoints.list_checkpoints(Path(self.args.output_dir)):
            logger.warning(
                f"{self.args.output_dir} holds checkpoints of an earlier run, which this one may overwrite. Set "
                "resume_from_checkpoint to true to go on from them."
            )
        with self._stop.listening():
            output = super().train(folder, *args, **kwargs)
        if self._stop.stopped:
            self.accelerator.wait_for_everyone()
            logger.warning(f"Stopped by SIGTERM. Step {self.state.global_step} is saved in {self.args.output_dir}.")
            # Returning would let the caller save and publish a half-trained model as the final one.
            raise SystemExit(EXIT_STATUS)
        return output

    def _settings(self) -> dict[str, Any]:
        rewards = zip(self.reward_func_names, self.reward_funcs, strict=True)
        return {
            "rewards": [f"{name}: {describe_reward(func)}" for name, func in rewards],
            "reward_weights": [float(f"{weight:.7g}") for weight in self.reward_weights.tolist()],
            **{name: getattr(self.args, name) for name in (*_METHOD_FIELDS, *_ROLLOUT_FIELDS)},
        }

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save and not self.args.save_only_model:
            checkpoints.mark_unfinished(Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}")
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        unfinished = self._step % (self.args.steps_per_generation * self.num_iterations) != 0
        rollouts = checkpoints.rollouts_file(Path(output_dir), self.args.process_index)
        if unfinished:
            torch.save(self._buffered_inputs, rollouts)
        else:
            rollouts.unlink(missing_ok=True)
        # Before transformers deletes older checkpoints, which it does next.
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            details = {"micro_step": self._step, "settings": self._settings(), "wandb": wandb_run.identify(self.args)}
            checkpoints.mark_complete(Path(output_dir), details)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._sampler = super()._get_train_sampler(*args, **kwargs)
        return self._sampler

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        epochs_done, batches_done = super()._init_training_state(
            max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial
        )
        if resume_from_checkpoint is not None:
            logger.info(f"Resuming from {resume_from_checkpoint}.")
            # TRL's sampler draws each epoch's order from one stream, which a resumed run would begin again.
            for _ in range(epochs_done if self._sampler is not None else 0):
                next(iter(self._sampler))
            self._restore(Path(resume_from_checkpoint))
        return epochs_done, batches_done

    def _restore(self, folder: Path) -> None:
        manifest = checkpoints.read_manifest(folder) or {}
        before, now = manifest.get("settings", {}), self._settings()
        changed = [name for name in now if name in before and before[name] != now[name]]
        if changed:
            differences = "; ".join(f"{name} was {before[name]!r} and is now {now[name]!r}" for name in changed)
            logger.warning(f"The settings differ from those of {folder.name}: {differences}.")
        if self.args.sync_ref_model:
            logger.warning("A checkpoint does not hold the model of sync_ref_model: it restarts from the base model.")
        wandb_run.continue_run(self.args, manifest.get("wandb"))

        micro_step = manifest.get("micro_step", self.state.global_step * self.args.gradient_accumulation_steps)
        unfinished = micro_step % (self.args.steps_per_generation * self.num_iterations) != 0
        own_file = checkpoints.rollouts_file(folder, self.args.process_index)
        usable = bool(manifest) and not set(changed) & set(_ROLLOUT_FIELDS) and not self.args.ignore_data_skip
        missing = torch.tensor(float(unfinished and not own_file.is_file()), device=self.args.device)
        if usable and not self.accelerator.reduce(missing, "sum").item():
            self._step: int = micro_step
            # Any list keeps TRL from guessing the step; an empty one is replaced at once.
            self._buffered_inputs: Any = torch.load(own_file, self.args.device, weights_only=True) if unfinished else []
        elif unfinished:
            logger.warning(
                f"{folder.name} lies inside a generation batch whose rollouts it lacks: they are sampled anew."
            )
