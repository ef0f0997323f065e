"""Our overrides of transformers' `Trainer`, which both trainers share: a run's start and end, checkpoints and stops.

All about the finished model is handed over to the `Shipper`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers.integrations.integration_utils import WandbCallback, WandbLogModel
from transformers.trainer_utils import rotate_checkpoints

from gd2po_trl.common.files import Stateful
from gd2po_trl.common.messages import logger
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig
from gd2po_trl.evaluation.key import Key, describe_decoding
from gd2po_trl.evaluation.verdict import Verdict
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline
from gd2po_trl.reporting import model_card
from gd2po_trl.reporting.history import Results
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.runs import layout, output_folder
from gd2po_trl.shipping.gate import requires_goals
from gd2po_trl.shipping.saving import TrainedModel, check_merging
from gd2po_trl.shipping.shipper import Shipper
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.checkpoints.checkpointer import Checkpointer, find_checkpoint
from gd2po_trl.trainer.checkpoints.run_settings import Resumed, describe_run
from gd2po_trl.trainer.evaluations import Evaluations
from gd2po_trl.trainer.stopping import EXIT_STATUS, sigterm

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class TrainerAdapter(_Trainer):
    """A mixin that goes before one of TRL's trainers. It wraps their methods, and replaces only those that upload."""

    _name = "GD²PO"
    _paper = model_card.PAPER
    recipe: dict[str, Any] | None = None  # set by `gd2po train`; otherwise one is made from `args`
    recipe_folder: Path | None = None  # where that recipe's reward files are looked for
    model_was_named = True
    reward_funcs: list[RewardFunc]
    reward_func_names: list[str]
    reward_weights: Tensor
    _pipeline: AdvantagePipeline
    _data_checks: preflight.DataChecks

    def _attach_parts(self, stateful: Mapping[str, Stateful], **for_recipe: Any) -> None:
        """Call after TRL's constructor.

        Args:
            stateful: The parts whose state goes into a checkpoint, by their keys there.
            for_recipe: What a recipe of this run needs, and `args` does not tell.
        """
        self._has_own_optimizer = self.optimizer is not None
        self._checkpointer = Checkpointer(self.args, {**stateful, "conflict_log": self._pipeline.conflict_log})
        self.evaluations = Evaluations(self.args, self._pipeline.controller)
        self.shipper = Shipper(self, self._results, self._question, for_recipe)
        self.callback_handler.call_event = partial(_call_without_uploads, self.callback_handler.call_event)
        preflight.warn_about_settings(self.args, self._trained_model)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the model as it is: from `require_goals`, or from `verify` on the trainer's own sets."""
        return self.shipper.verdict

    # What each trainer's adapter adds.

    def _around_training(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _start_run(self, resumed: Resumed | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        """Take the epochs and batches that transformers thinks are done, and return the true ones."""
        raise NotImplementedError

    def _question(self) -> Key:
        """What a verdict would now be about, but for the model. Without evaluation, that is only the decoding."""
        return Key(decoding=self._decoding(self.args))

    def _decoding(self, args: SharedConfig, **code: Any) -> dict[str, Any]:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        sampling, defaults = Sampling.of_training(args, is_random=True), self._trained_model.model.generation_config
        return describe_decoding(args, sampling, defaults, tokenizer, self._data_checks.is_chat, **code)

    def _save_own_files(self, checkpoint: Path) -> dict[str, Any]:
        """Write this trainer's further files, and return its further entries for the manifest."""
        return {}

    def _measure_start(self) -> None:
        """Sample the model before its first update, if the goals or a verdict need that."""

    def _rewind_to_last_step(self) -> bool:
        """Undo what a failed step has changed, and return whether there is a finished step to save."""
        return self.state.global_step > 0

    # The start and the end of a run.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        preflight.check_something_trains(self.model)
        check_merging(self.args, self._trained_model)
        self.shipper.set_report(None)
        with output_folder.claimed(Path(self.args.output_dir)), sigterm.listening():
            with self._around_training(), self._holding_back_wandbs_model() as is_held_back:
                result = super().train(find_checkpoint(self.args, request, self._trained_model), *args, **kwargs)
            self.evaluations.save_prompts()
            self.shipper.finish_run()
            if is_held_back:
                self.shipper.log_to_wandb()
        return result

    @contextmanager
    def _holding_back_wandbs_model(self) -> Iterator[bool]:
        """With `require_goals`, keep `WANDB_LOG_MODEL` from uploading a model without a verdict."""
        callbacks = (each for each in self.callback_handler.callbacks if isinstance(each, WandbCallback))
        held_back = [each for each in callbacks if each._log_model.is_enabled and requires_goals(self.args)]
        with ExitStack() as stack:
            for callback in held_back:
                stack.enter_context(replaced(callback, _log_model=WandbLogModel.FALSE))
            yield bool(held_back)

    def _results(self) -> Results:
        explain = self._pipeline.bound_watch.explain
        return self.evaluations.results(self.state, self.is_in_train, self._named_rewards, explain)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        guess = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        step = self.state.global_step
        resumed = self._checkpointer.start(resume_from_checkpoint, step, self._describe_run, self._has_own_optimizer)
        self._resumed = resumed
        if resumed and step < max_steps:
            self._pipeline.controller.starts.check_can_resume(resumed.alters)
        if resumed and self.recipe is not None:
            self.recipe = {**self.recipe, **resumed.kept}
        checkpoint, is_outdated = (resumed.folder, resumed.alters) if resumed else (None, bool)
        self.evaluations.start_run(self._trained_model.base, checkpoint, self.state, is_outdated)
        position = self._start_run(resumed, max_steps, guess)
        self.shipper.start_run(self._checkpointer.settings)
        landing = self._pipeline.controller.landing  # whose outcome may be an early stop
        if resumed and (landing.outcome or (step >= max_steps and not landing.is_open)):
            logger.info(f"Step {step} is the last one, so there is nothing left to train.")
            return epochs, 0  # or transformers would take one more step
        return position

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)  # loads the checkpoint's optimizer and scheduler
        if self._resumed and self.state.global_step:
            _resume_learning_rate(self.optimizer, self.lr_scheduler, self._resumed.learning_rate_factor)
        else:
            self._measure_start()  # only now can a sharded model generate
        self.shipper.start_training()
        return prepared

    def _describe_run(self) -> dict[str, Any]:
        owner: Any = getattr(self, "loop_cls", self)
        estimator = owner.compute_advantages
        model = self.model.config.name_or_path
        origins = {name: Origin.of(func) for name, func in self._named_rewards.items()}
        return describe_run(self.args, model, self._data_checks.fingerprint, estimator, origins, self.reward_weights)

    @property
    def _named_rewards(self) -> dict[str, RewardFunc]:
        return dict(zip(self.reward_func_names, self.reward_funcs, strict=True))

    # Checkpoints, and stopping with one.

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        step = self.state.global_step
        folder = layout.checkpoint_folder(Path(self._get_output_dir(trial)), step)
        self.evaluations.consider(folder, self.state, self.reward_weights)
        with self._checkpointer.writing(folder, step) as manifest:
            with replaced(self.args, save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            manifest |= self._save_own_files(folder)
            self.evaluations.save_start(folder)
            self.evaluations.save_prompts()
        # Only a checkpoint that is marked complete is uploaded, or lets an older one be deleted.
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if self.args.should_save:
            rotate_checkpoints(str(folder.parent), self.args.save_total_limit, self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with self._loading_renamed_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading_renamed_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _loading_renamed_weights(self, checkpoint: str) -> AbstractContextManager[None]:
        """transformers saves experts and vision models under their Hub names, and would load none of those back."""
        warn = self._issue_warnings_after_load

        def load_the_rest(result: Any) -> None:
            if result.unexpected_keys and not is_peft_model(self.model):
                stored = type(self.model).from_pretrained(checkpoint)
                result = self.model.load_state_dict(stored.state_dict(), strict=False)
            warn(result)

        return replaced(self, _issue_warnings_after_load=load_the_rest)

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self._stop_if_asked(model, trial)

    def _stop_if_asked(self, model: torch.nn.Module, trial: Any) -> None:
        """Honour SIGTERM. Call once a step is logged, evaluated and saved, so that a resumed run misses nothing."""
        if not sigterm.is_requested(self.accelerator):
            return
        if self._checkpointer.saved_step != self.state.global_step:
            self._save_checkpoint_now(model, trial)
        if self.control.should_training_stop:  # there is nothing to come back to, so the run may as well finish
            return
        self._finish_current_push()
        self.accelerator.wait_for_everyone()
        logger.warning(f"Stopped by SIGTERM. Step {self.state.global_step} is saved in {self.args.output_dir}.")
        # Returning would let the caller save and publish a half-trained model as the final one.
        raise SystemExit(EXIT_STATUS)

    def _save_last_step(self) -> None:
        """Save the last finished step after a reward has failed, and honour SIGTERM. Every process must call."""
        step = self.state.global_step
        if self._checkpointer.saved_step != step and self._rewind_to_last_step():
            self._save_checkpoint_now(self.model_wrapped, None)
        self._finish_current_push()
        self.accelerator.wait_for_everyone()
        if self._checkpointer.saved_step == step:
            logger.warning(
                f"Step {step} is saved in {self.args.output_dir}. resume_from_checkpoint: true goes on from there."
            )
        if sigterm.is_requested(self.accelerator):  # a scheduler sends it to the rewards' processes too
            logger.warning("Stopped by SIGTERM, before all rewards had answered.")
            raise SystemExit(EXIT_STATUS) from None

    def _save_checkpoint_now(self, model: torch.nn.Module, trial: Any) -> None:
        # DeepSpeed and FSDP cannot resume from the weights alone.
        with replaced(self.args, save_only_model=self.args.save_only_model and not self._trained_model.is_sharded):
            self._save_checkpoint(model, trial)
        self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)

    # The final model, its card and the Hub.

    @property
    def _trained_model(self) -> TrainedModel:
        return TrainedModel.of(self)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._checkpointer.is_saving:
            super().save_model(output_dir, _internal_call)
        else:
            write_weights = partial(super().save_model, _internal_call=True)
            self.shipper.save(Path(output_dir or self.args.output_dir), write_weights, not _internal_call)

    def create_model_card(self, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        write = super().create_model_card
        self.shipper.write_card(model_name, lambda name: write(name, *args, **kwargs), self._named_rewards)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> Any:
        return self.shipper.push(commit_message or "End of training", blocking, token, revision, private, card_options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self.shipper.push_checkpoint(Path(checkpoint_folder))

    def _finish_current_push(self) -> None:
        self.shipper.door.wait()


def _resume_learning_rate(optimizer: Any, scheduler: Any, factor: float) -> None:
    """Multiply every rate by `factor`, so that the schedule keeps its place and each group its share."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # inside accelerate's wrapper
    if factor != 1:
        for group in optimizer.param_groups:
            for key in group.keys() & {"lr", "initial_lr"}:
                group[key] = group[key] * factor
        for name in vars(scheduler).keys() & {"base_lrs", "_last_lr"}:  # DeepSpeed's own schedulers store no rates
            setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])
    # The stored rate is that of the old schedule, which is 0 where a finished run is extended.
    if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        shares = (share_at(scheduler.last_epoch) for share_at in scheduler.lr_lambdas)
        scheduler._last_lr = [rate * share for rate, share in zip(scheduler.base_lrs, shares, strict=True)]
        for group, rate in zip(optimizer.param_groups, scheduler._last_lr, strict=False):
            group["lr"] = rate


def _call_without_uploads(call_event: Callable[..., Any], event: str, args: Any, *more: Any, **named: Any) -> Any:
    """wandb's callback, for one, builds a plain `Trainer` from the config, which would upload all of `output_dir`."""
    with replaced(args, push_to_hub=False, hub_token=None):
        return call_event(event, args, *more, **named)
