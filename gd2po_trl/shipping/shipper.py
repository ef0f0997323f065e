"""`Shipper`: the part of a trainer that saves its model, has it verified, writes its card, and pushes it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from transformers import Trainer, TrainingArguments

from gd2po_trl.common.messages import UserError, logger, warn_on_error
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import SharedConfig, own_fields
from gd2po_trl.evaluation.scores import write_scores
from gd2po_trl.evaluation.verdict import Verdict
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import save_recipe
from gd2po_trl.reporting import model_card
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import Results
from gd2po_trl.reporting.terminal import print_results
from gd2po_trl.reporting.verdict_report import VerdictReport
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.runs import layout
from gd2po_trl.runs.policy import ModelIdentity, cached_weights_digest
from gd2po_trl.runs.stored_settings import adapter_settings, write_settings
from gd2po_trl.shipping.gate import requires_goals, why_no_push
from gd2po_trl.shipping.hub import Publisher, check_hub_access
from gd2po_trl.shipping.saving import TrainedModel, is_merging, save_merged, saving_whole_model

# `generation_batch_size` is left to follow from `steps_per_generation`: TRL refuses to be given both.
_DERIVED_FIELDS = ("generation_batch_size", "accelerator_config", "gradient_checkpointing", "fsdp_config", "local_rank")


class Shipper:
    """Writes all of `output_dir` but the checkpoints and held-out scores, and holds the verdict on the model as it is.

    It calls only public methods of `trainer`, so that a subclass's overrides take effect.

    Args:
        results: Tells how the model stands without a verdict.
        for_recipe: What a recipe of this run needs, and the trainer's config does not tell.
    """

    def __init__(self, trainer: Trainer, results: Callable[[], Results], for_recipe: Mapping[str, Any]) -> None:
        self._trainer: Any = trainer
        self._args = trainer.args
        self._results = results
        self._for_recipe = for_recipe
        self.publisher = Publisher(self._args, trainer.processing_class)
        self.verify: Callable[[], VerdictReport] | None = None  # on the trainer's own sets, if it can evaluate
        self._has_finished = self._puts_off_reports = False
        self.set_report(None)

    @property
    def _folder(self) -> Path:
        return Path(self._args.output_dir)

    @property
    def _base(self) -> str:
        return self._trainer.model.config.name_or_path

    @property
    def verdict(self) -> Verdict | None:
        return self._report.verdict if self._report else None

    def set_report(self, report: VerdictReport | None) -> None:
        """Take the verdict on the model as it is now, or None where that is about to change."""
        self._report = report
        self._has_saved_verified_model = False

    # The start and the end of a run.

    def start_run(self, run_settings: Mapping[str, Any]) -> None:
        """Record the settings. Before this, `output_dir` may hold another run."""
        self._has_finished = False
        if not self._args.should_save:
            return
        adapter = next(iter(getattr(self._trainer.model, "peft_config", {}).values()), None)
        settings = {**self._args.to_dict(), "trainer": type(self._trainer).__name__, **run_settings}
        with self._recording():
            write_settings(self._folder, settings | adapter_settings(adapter and adapter.to_dict()))
        if self._trainer.recipe or self._args.log_completions:  # diagnose reads its goals and weights
            self._save_recipe()

    def finish_run(self) -> None:
        """After the last step: verify for `require_goals`, and write the log, the curves and the card."""
        if requires_goals(self._args):
            self._save_and_verify()
        self._has_finished = True
        self.update_record()
        if self._puts_off_reports:
            return
        self._write_own_card()
        self._print_results()

    def _save_and_verify(self) -> None:
        """The model and its log are saved first, so that a grader that fails now costs only the verdict."""
        assert self.verify
        self._trainer.save_model(_internal_call=True)
        self._has_finished = True
        with replaced(self, _puts_off_reports=True):
            self.update_record()
        try:
            self.set_report(self.verify())
        except Exception:
            logger.warning(f"The model is saved in {self._folder}, without a verdict. gd2po verify can give it one.")
            raise
        self._write_verdict(self._folder)
        self._has_saved_verified_model = True

    @contextmanager
    def reporting_afterwards(self) -> Iterator[None]:
        """Around training and saving, so that the model is safe even if the process dies while it plots or prints."""
        try:
            with replaced(self, _puts_off_reports=True):
                yield
        finally:  # a failed upload must not hide the results
            self.update_record()
            if self._has_finished:
                self._print_results()

    def update_record(self) -> None:
        """Write the log and the curves of a finished run. Call again when its log has grown."""
        if not (self._has_finished and self._args.should_save):
            return
        with self._recording():
            self._trainer.save_state()
            if not self._puts_off_reports:
                history, bounds, _ = self._results()
                plot_curves(
                    self._trainer.state.log_history,
                    self._folder / layout.CURVES,
                    parse_goals(self._args.reward_goals),
                    self.verdict.results if self.verdict else bounds,
                    saved_step=history[-1]["step"] if history else None,
                )

    def _recording(self) -> AbstractContextManager[None]:
        return warn_on_error(f"The record of this run in {self._folder} is incomplete")

    @warn_on_error("The run's results were not printed")
    def _print_results(self) -> None:
        if not self._trainer.is_world_process_zero():
            return
        if self._report:
            self._report.print()
        else:
            print_results(self._results())

    # The model and the files about it.

    def save(self, folder: Path, write_weights: Callable[[str], None], is_by_the_user: bool) -> None:
        """Save the model with its verdict. As in transformers, a call by the user also pushes for `push_to_hub`."""
        trained = TrainedModel.of(self._trainer)
        weights = self._place_of_weights(folder)
        with saving_whole_model(self._args, trained, weights):
            write_weights(str(weights))
        if weights != folder:
            on_main_process(partial(save_merged, self._args, trained, weights, folder))
        self._write_verdict(folder)
        if is_by_the_user and self.verdict and folder == self._folder:
            self._write_own_card()
        if not (is_by_the_user and self._args.push_to_hub):
            return
        if obstacle := why_no_push(self._args, self.verdict):
            logger.warning(f"The model is saved in {folder}, and not pushed: {obstacle}.")
        else:
            self._trainer.push_to_hub("Model save")

    def _place_of_weights(self, folder: Path) -> Path:
        """Where the trained weights are saved: beside a merged model, in a folder of their own."""
        return folder / layout.ADAPTER if is_merging(self._args, TrainedModel.of(self._trainer)) else folder

    def _write_verdict(self, folder: Path) -> None:
        """Write the verdict, if there is one, beside the model that has been saved in `folder`."""
        if not (self._report and self._args.should_save):
            return
        is_adapter = is_peft_model(TrainedModel.of(self._trainer).model)
        base = cached_weights_digest(self._base, self._args.model_init_kwargs or {}) if is_adapter else None
        self._report.write(folder, ModelIdentity(layout.weights_digest(self._place_of_weights(folder)), base))
        for name, scores in self._report.sets.items() if folder == self._folder else ():  # for `gd2po compare`
            write_scores(layout.verdict_scores_file(folder, name), {name: scores})

    @warn_on_error("The model card is missing or incomplete")  # TRL asks for it before each checkpoint
    def write_card(self, name: str | None, write_trls_card: Callable[[str], None], rewards: Mapping[str, Any]) -> None:
        """Write TRL's card, and add the rewards, the goals and the verdict."""
        if not self._trainer.is_world_process_zero():
            return
        card = self._folder / layout.MODEL_CARD
        card.unlink(missing_ok=True)  # or a failure would leave an earlier step's results for those of this model
        name = name or (self._trainer.hub_model_id or card.absolute().parent.name).split("/")[-1]
        write_trls_card(name)
        model_card.mend_names(card, name, self._base)
        origins = {reward: Origin.of(func) for reward, func in rewards.items()}
        weights = self._trainer.reward_weights.tolist()
        model_card.add_method_section(card, self._args, origins, weights, self._results(), self.verdict)

    @warn_on_error("The model card is missing or incomplete")
    def _write_own_card(self) -> None:
        """Write the card and the recipe without being asked. A README.md that a person has written stays."""
        card = self._folder / layout.MODEL_CARD
        if self._args.should_save and (not card.exists() or model_card.is_generated(card)):
            self._save_recipe()
            self._trainer.create_model_card()

    def _save_recipe(self) -> None:
        save_recipe(
            self._trainer.recipe or {**recipe_from_args(self._args, self._base), **self._for_recipe}, self._folder
        )

    # The Hub.

    def save_and_push(self, dataset_name: str | None) -> bool:
        """Save the model and its card, and push them where the config asks and allows that. Returns whether it has."""
        if self._args.push_to_hub and not why_no_push(self._args, self.verdict):
            self._trainer.push_to_hub(dataset_name=dataset_name)  # saves first
            return True
        if not self._has_saved_verified_model:
            self._trainer.save_model(_internal_call=True)
        self._trainer.create_model_card(dataset_name=dataset_name)
        return False

    def push(
        self,
        message: str,
        blocking: bool,
        token: str | None,
        revision: str | None,
        private: bool | None,
        card_options: Mapping[str, Any],
    ) -> Any:
        """Save the model and upload it, unless `require_goals` forbids that."""
        trainer = self._trainer
        if (obstacle := why_no_push(self._args, self.verdict)) and trainer.is_in_train:  # an error would end the run
            logger.warning(f"Nothing is pushed during training: {obstacle}.")
            return None
        if obstacle:
            raise UserError(f"Nothing was pushed: {obstacle}.")
        trainer.callback_handler.on_push_begin(self._args, trainer.state, trainer.control)
        self.publisher.wait()
        if not self._has_saved_verified_model:
            trainer.save_model(_internal_call=True)
        if not trainer.is_world_process_zero():
            return None
        if not trainer.hub_model_id or private or self._args.hub_private_repo:  # it may have become public meanwhile
            trainer.hub_model_id = check_hub_access(self._args, token, private, trainer.hub_model_id)
        trainer.create_model_card(**{"model_name": trainer.hub_model_id.split("/")[-1], **card_options})
        self._save_recipe()
        trained = TrainedModel.of(trainer)
        return self.publisher.push_model(trainer.hub_model_id, trained, message, blocking, token, revision)

    def push_checkpoint(self, folder: Path) -> None:
        """Upload a checkpoint as `hub_strategy` asks. With `require_goals` none is, since it has no verdict."""
        trainer = self._trainer
        if trainer.is_world_process_zero() and self.publisher.takes_a_checkpoint and not requires_goals(self._args):
            trainer.callback_handler.on_push_begin(self._args, trainer.state, trainer.control)
            self._save_recipe()
            step = trainer.state.global_step
            self.publisher.push_checkpoint(trainer.hub_model_id, TrainedModel.of(trainer), folder, step)


def recipe_from_args(args: SharedConfig, model_name: str) -> dict[str, Any]:
    """The recipe of a run that was started from Python: all of our settings, and those of TRL's that were changed."""
    settings = TrainingArguments.to_dict(args)  # with the credentials, so that `save_recipe` knows what it takes out
    ours = {field.name for field in own_fields(type(args))}
    changed = {
        field.name: settings[field.name]
        for field in dataclasses.fields(args)
        if field.init
        and field.name not in _DERIVED_FIELDS
        and isinstance(settings[field.name], str | int | float | list | dict | None)
        and (field.name in ours or settings[field.name] not in (field.default, []))
    }
    return {"model_name_or_path": model_name, **changed}
