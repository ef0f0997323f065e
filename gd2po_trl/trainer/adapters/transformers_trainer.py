"""Our overrides of transformers' `Trainer`, which both trainers share: a run's start and end, saving and uploads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor
from transformers.trainer_utils import rotate_checkpoints

from gd2po_trl.common.files import Stateful
from gd2po_trl.common.messages import UserError, logger, warn_on_error
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.goals.standing import NO_RANGE
from gd2po_trl.goals.verdict import Verdict
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline
from gd2po_trl.recipe.files import save_recipe
from gd2po_trl.reporting import model_card
from gd2po_trl.reporting.history import Results, results_of
from gd2po_trl.reporting.terminal import print_results
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.range_checks import how_to_give_a_range
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.runs import layout, output_folder
from gd2po_trl.runs.policy import cached_weights_digest
from gd2po_trl.runs.verdict_file import ModelIdentity
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.checkpoints.checkpointer import Checkpointer, Resumed, find_checkpoint
from gd2po_trl.trainer.checkpoints.run_settings import describe_run
from gd2po_trl.trainer.outputs.merged_model import check_merging, is_merging, save_merged
from gd2po_trl.trainer.outputs.publishing import Publisher, check_hub_access
from gd2po_trl.trainer.outputs.run_record import RunRecord, recipe_from_args
from gd2po_trl.trainer.outputs.saving import TrainedModel, saving_whole_model
from gd2po_trl.trainer.stopping import EXIT_STATUS, sigterm
from gd2po_trl.trainer.verification import Verification

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object


class TrainerAdapter(_Trainer):
    """A mixin that goes before one of TRL's trainers. It wraps their methods, and replaces only those that upload."""

    _name = "GD²PO"
    _paper = model_card.PAPER
    recipe: dict[str, Any] | None = None  # set by `gd2po train`; otherwise one is made from `args`
    reward_funcs: list[RewardFunc]
    reward_func_names: list[str]
    reward_weights: Tensor
    _pipeline: AdvantagePipeline
    _verification: Verification | None = None  # of the model as it is, on the trainer's own evaluation sets
    _has_saved_verified_model = False  # in `output_dir`
    _reports_after_training = True

    def _attach_parts(self, stateful: Mapping[str, Stateful], data: str | None, **for_recipe: Any) -> None:
        """Call after TRL's constructor.

        Args:
            stateful: The parts whose state goes into a checkpoint, by their keys there.
            data: The training data's fingerprint.
            for_recipe: What a recipe of this run needs, and `args` does not tell.
        """
        self._data_fingerprint = data
        self._for_recipe = for_recipe
        self._has_own_optimizer = self.optimizer is not None
        self._checkpointer = Checkpointer(self.args, stateful)
        self._publisher = Publisher(self.args, self.processing_class)
        self._record = RunRecord(self.args, self.save_state, self._results, lambda: self.verdict)
        self.callback_handler.call_event = partial(_call_without_uploads, self.callback_handler.call_event)
        preflight.warn_about_settings(self.args, self._trained_model)

    @property
    def verdict(self) -> Verdict | None:
        """The verdict on the model as it is: from `require_goals`, or from `verify` on the trainer's own sets."""
        return self._verification.verdict if self._verification else None

    # What each trainer's adapter adds.

    def _around_training(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _start_run(self, resumed: Resumed | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        """Take the epochs and batches that transformers thinks are done, and return the true ones."""
        raise NotImplementedError

    def _save_own_files(self, checkpoint: Path) -> dict[str, Any]:
        """Write this trainer's further files, and return its further entries for the manifest."""
        return {}

    def _verify_own_sets(self) -> Verification:
        raise NotImplementedError

    def _rewind_to_last_step(self) -> bool:
        """Undo what a failed step has changed, and return whether there is a finished step to save."""
        return self.state.global_step > 0

    # The start and the end of a run.

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        request = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        preflight.check_something_trains(self.model)
        check_merging(self.args, self._trained_model)
        self._set_verification(None)
        with output_folder.claimed(Path(self.args.output_dir)), sigterm.listening():
            with self._around_training():
                result = super().train(find_checkpoint(self.args, request, self._trained_model), *args, **kwargs)
            if self._requires_goals:
                self._save_and_verify()
            self._record.finish(self.state)
            if self._reports_after_training:
                self._write_card_of_run()
                self._print_results()
        return result

    def _save_and_verify(self) -> None:
        """The model and its log are saved first, so that a grader that fails now costs only the verdict."""
        folder = Path(self.args.output_dir)
        self.save_model(_internal_call=True)
        with replaced(self._record, draws_curves=False):
            self._record.finish(self.state)
        try:
            self._set_verification(self._verify_own_sets())
        except Exception:
            logger.warning(f"The model is saved in {folder}, without a verdict. gd2po verify can give it one.")
            raise
        self._write_verdict(folder)
        self._has_saved_verified_model = True

    def _set_verification(self, verification: Verification | None) -> None:
        self._verification = verification
        self._has_saved_verified_model = False

    def _write_verdict(self, folder: Path) -> None:
        """Write the verdict, if there is one, beside the model that has been saved in `folder`."""
        if self._verification and self.args.should_save:
            weights = folder / layout.ADAPTER if is_merging(self.args, self._trained_model) else folder
            base = None
            if is_peft_model(self._trained_model.model):
                base = cached_weights_digest(self.model.config.name_or_path, self.args.model_init_kwargs or {})
            with output_folder.writing(folder):
                self._verification.write(folder, ModelIdentity(layout.weights_digest(weights), base))
                if folder == Path(self.args.output_dir):
                    self._verification.write_scores(folder, self._pipeline.controller.goals)

    def _results(self) -> Results:
        results = results_of(self.args, self.state, self._pipeline.bound_watch.explain, self.is_in_train)
        rangeless = {row.check.goal.reward for row in results.standings if row.standing.doubt == NO_RANGE}
        advice = [how_to_give_a_range(name, func) for name, func in self._named_rewards.items() if name in rangeless]
        return results._replace(remarks=results.remarks + advice)

    @warn_on_error("The run's results were not printed")
    def _print_results(self) -> None:
        if not self.is_world_process_zero():
            return
        if self._verification:
            self._verification.print()
        else:
            print_results(self._results())

    @warn_on_error("The model card is missing or incomplete")
    def _write_card_of_run(self) -> None:
        """After training from Python. A README.md that a person has written stays."""
        card = Path(self.args.output_dir, layout.MODEL_CARD)
        if self.args.should_save and (not card.exists() or model_card.is_generated(card)):
            self._save_recipe()
            self.create_model_card()

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        guess = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        resumed = self._checkpointer.start(
            resume_from_checkpoint, self.state, self._describe_run, self._has_own_optimizer
        )
        if resumed:
            self._pipeline.controller.starts.check_can_resume(resumed.changes.alter)
        self._learning_rate_factor = resumed.changes.learning_rate_factor if resumed else 1.0
        if resumed and self.recipe is not None:
            self.recipe = {**self.recipe, **resumed.changes.kept}
        position = self._start_run(resumed, max_steps, guess)
        self._record.start(type(self).__name__, self.model, self._checkpointer.settings)
        if self.args.should_save and (self.recipe or self.args.log_completions):  # diagnose reads its goals and weights
            self._save_recipe()
        if resumed and self.state.global_step >= max_steps:
            logger.info(f"Step {self.state.global_step} is the last one, so there is nothing left to train.")
            return epochs, 0  # or transformers would take one more step
        return position

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)  # loads the checkpoint's optimizer and scheduler
        if self.state.global_step:
            _resume_learning_rate(self.optimizer, self.lr_scheduler, self._learning_rate_factor)
        return prepared

    def _describe_run(self) -> dict[str, Any]:
        owner: Any = getattr(self, "loop_cls", self)
        estimator = owner.compute_advantages
        model = self.model.config.name_or_path
        return describe_run(self.args, model, self._data_fingerprint, estimator, self._origins, self.reward_weights)

    @property
    def _origins(self) -> dict[str, Origin]:
        return {name: Origin.of(func) for name, func in self._named_rewards.items()}

    @property
    def _named_rewards(self) -> dict[str, RewardFunc]:
        return dict(zip(self.reward_func_names, self.reward_funcs, strict=True))

    # Checkpoints, and stopping with one.

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        step = self.state.global_step
        folder = layout.checkpoint_folder(Path(self._get_output_dir(trial)), step)
        with self._checkpointer.writing(folder, step) as manifest:
            with replaced(self.args, save_total_limit=None, push_to_hub=False):
                super()._save_checkpoint(model, trial)
            manifest |= self._save_own_files(folder)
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
        return TrainedModel(
            model=self.accelerator.unwrap_model(self.model, keep_torch_compile=False),
            wrapped=self.model_wrapped,
            processor=self.processing_class,
            uses_deepspeed=self.is_deepspeed_enabled,
            fsdp_plugin=self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None,
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._checkpointer.is_saving:
            super().save_model(output_dir, _internal_call)
            return
        trained = self._trained_model
        weights = folder / layout.ADAPTER if is_merging(self.args, trained) else folder
        with saving_whole_model(self.args, trained, weights):
            super().save_model(str(weights), _internal_call=True)
        if weights != folder:
            on_main_process(partial(save_merged, self.args, trained, weights, folder))
        self._write_verdict(folder)
        if self.verdict and not _internal_call and folder == Path(self.args.output_dir):
            self._write_card_of_run()
        if not self.args.push_to_hub or _internal_call:
            return
        if obstacle := self._why_no_push():
            logger.warning(f"The model is saved in {folder}, and not pushed: {obstacle}.")
        else:
            self.push_to_hub("Model save")

    @property
    def _requires_goals(self) -> bool:
        return getattr(self.args, "require_goals", False)

    def _why_no_push(self) -> str | None:
        """The reason for which `require_goals` forbids a push now, if it does."""
        if not self._requires_goals or (self.verdict and self.verdict.passed):
            return None
        lack = f"the verdict is {self.verdict.verdict.upper()}" if self.verdict else "this model has no verdict yet"
        return f"require_goals is set, and {lack}"

    @warn_on_error("The model card is missing or incomplete")  # TRL writes it before each checkpoint
    def create_model_card(self, model_name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            card = Path(self.args.output_dir) / layout.MODEL_CARD
            card.unlink(missing_ok=True)  # or a failure would leave an earlier step's results for those of this model
            model_name = model_name or (self.hub_model_id or card.absolute().parent.name).split("/")[-1]
            super().create_model_card(model_name, *args, **kwargs)
            model_card.mend_names(card, model_name, self.model.config.name_or_path)
            weights = self.reward_weights.tolist()
            model_card.add_method_section(card, self.args, self._origins, weights, self._results(), self.verdict)

    def _save_recipe(self) -> None:
        recipe = self.recipe or recipe_from_args(self.args, self.model.config.name_or_path) | self._for_recipe
        save_recipe(recipe, Path(self.args.output_dir))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_options: Any,
    ) -> Any:
        if (obstacle := self._why_no_push()) and self.is_in_train:  # an error would end the run
            logger.warning(f"Nothing is pushed during training: {obstacle}.")
            return None
        if obstacle:
            raise UserError(f"Nothing was pushed: {obstacle}.")
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._finish_current_push()
        if not self._has_saved_verified_model:
            self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.hub_model_id: str
        if not self.hub_model_id or private or self.args.hub_private_repo:  # it may have become public meanwhile
            self.hub_model_id = check_hub_access(self.args, token, private, self.hub_model_id)
        self.create_model_card(**{"model_name": self.hub_model_id.split("/")[-1], **card_options})
        self._save_recipe()
        message = commit_message or "End of training"
        return self._publisher.push_model(self.hub_model_id, self._trained_model, message, blocking, token, revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self._publisher.takes_a_checkpoint and not self._requires_goals:
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            self._save_recipe()
            folder = Path(checkpoint_folder)
            self._publisher.push_checkpoint(self.hub_model_id, self._trained_model, folder, self.state.global_step)

    def _finish_current_push(self) -> None:
        self._publisher.wait()


@contextmanager
def results_afterwards(trainer: TrainerAdapter) -> Iterator[None]:
    """Around training and saving, so that the model is safe even if the process dies while it plots or prints."""
    try:
        with replaced(trainer._record, draws_curves=False), replaced(trainer, _reports_after_training=False):
            yield
    finally:  # a failed upload must not hide them
        trainer._record.update(trainer.state)
        if trainer._record.has_finished:
            trainer._print_results()


def save_and_push(trainer: TrainerAdapter, dataset_name: str | None) -> bool:
    """Save the model and its card, and push them where the config asks and allows that. Returns whether it has."""
    obstacle = trainer._why_no_push()
    if trainer.args.push_to_hub and not obstacle:
        trainer.push_to_hub(dataset_name=dataset_name)  # saves first
        return True
    if not trainer._has_saved_verified_model:
        trainer.save_model(_internal_call=True)
    trainer.create_model_card(dataset_name=dataset_name)
    return False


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
