"""`Shipper`: the part of a trainer that saves its model, has it verified, writes its card, and pushes it."""

import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object, is_peft_model
from transformers import Trainer, TrainingArguments

from gd2po_trl.common.files import write_json
from gd2po_trl.common.messages import UserError, first_line, logger, warn_on_error
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.config import SharedConfig, own_fields
from gd2po_trl.evaluation.key import Key
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.scores import write_scores
from gd2po_trl.evaluation.verdict import Verdict
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE, save_recipe
from gd2po_trl.reporting import model_card, wandb_run
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import Results
from gd2po_trl.reporting.terminal import print_results
from gd2po_trl.reporting.verdict_report import VerdictReport, with_later_verdicts
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.runs import layout
from gd2po_trl.runs.hashes import hash_model
from gd2po_trl.runs.output_folder import withdraw_verdict
from gd2po_trl.runs.policy import Policy, describe_loading
from gd2po_trl.runs.stored_settings import adapter_settings, write_settings
from gd2po_trl.shipping import hub
from gd2po_trl.shipping.folder import write_decoding
from gd2po_trl.shipping.gate import Gate, check_is_about, requires_goals
from gd2po_trl.shipping.saving import TrainedModel, save_merged, saving_whole_model

# `generation_batch_size` is left to follow from `steps_per_generation`: TRL refuses to be given both.
_DERIVED_FIELDS = ("generation_batch_size", "accelerator_config", "gradient_checkpointing", "fsdp_config", "local_rank")


class Shipper:
    """Writes all of `output_dir` but the checkpoints and held-out scores, and holds the verdict on the model as it is.

    It calls only public methods of `trainer`, so that a subclass's overrides take effect.

    Args:
        results: Tells how the model stands without a verdict.
        question: Tells what a verdict would now be about, but for the model.
        for_recipe: What a recipe of this run needs, and the trainer's config does not tell.
    """

    def __init__(
        self,
        trainer: Trainer,
        results: Callable[[], Results],
        question: Callable[[], Key],
        for_recipe: Mapping[str, Any],
    ) -> None:
        self._trainer: Any = trainer
        self._args = trainer.args
        self._results = results
        self._question = question
        self._for_recipe = for_recipe
        self._token = self._args.hub_token  # for a push from inside a callback, where the config has none
        self.door = hub.Door()
        # Judges the trainer's own sets by a confidence and a number of samples, with any saved model in its place.
        self.verify: Callable[[float, int, Policy | None], VerdictReport] | None = None
        self.saves_at_the_end = False  # as `gd2po train` asks. With `require_goals`, the model is saved anyway
        self._runs_question: Key | None = None
        self._has_finished = False
        self.set_report(None)

    @property
    def _folder(self) -> Path:
        return Path(self._args.output_dir)

    @property
    def _trained(self) -> TrainedModel:
        return TrainedModel.of(self._trainer)

    # The verdict.

    @property
    def verdict(self) -> Verdict | None:
        return self._report.verdict if self._report else None

    @property
    def gate(self) -> Gate:
        return Gate(True, self._runs_question or self._question()) if requires_goals(self._args) else Gate()

    @property
    def obstacle(self) -> str | None:
        """The reason, as a clause, for which the model must not be published."""
        return self.gate.obstacle(self.verdict)

    def set_report(self, report: VerdictReport | None) -> None:
        """Take the verdict on the model as it is now, or None where that is about to change. Call on every process."""
        self._report = report
        self._verified_state = self._state() if report else None
        self._is_saved = False  # whether `finish_run` has saved the model as it is, so that a push need not

    def _state(self) -> tuple[Any, ...]:
        return self._trained.fingerprint(), self._question(), list(self._trainer.reward_funcs)

    def _forget_an_outdated_verdict(self) -> None:
        if self._report and any(gather_object([self._state() != self._verified_state])):
            logger.warning("The model, its decoding, prompts, rewards or goals have changed, so its verdict is void.")
            self.set_report(None)

    def _verify_saved_model(self, folder: Path) -> None:
        """Write a verdict on the very files in `folder`, and verify those where they are not the model in memory."""
        assert self.verify
        trained, report = self._trained, self._report
        is_adapter, options = trained.ships_as_adapter, trained.loading_options(self._args)
        self._trainer.accelerator.wait_for_everyone()
        saved = Policy(str(folder), options, trained.base) if is_adapter else Policy.as_shipped(folder, options)
        model = on_main_process(lambda: saved.description)
        if not report or report.verdict.key.model != model:
            is_live = not is_peft_model(trained.model) or (is_adapter and trained.is_loaded_by(saved))
            asked = (report.verdict.confidence, report.verdict.samples) if report else (CONFIDENCE, 1)
            if not is_live:
                logger.info(f"Verifying the {'saved' if is_adapter else 'merged'} model as it loads from {folder}.")
                report = self.verify(*asked, saved)
            elif not report:
                report = self.verify(*asked, None)
            self.set_report(report := report.about(model))
        if self._args.should_save:
            report.write(folder)
        if self._args.should_save and folder == self._folder:
            for name, scores in report.sets.items():  # for `gd2po compare`
                write_scores(layout.verdict_scores_file(folder, name), {name: scores})

    def _record_the_question(self) -> None:
        """Fix what a verdict must be about to open the gate, here and for `gd2po merge`."""
        self._runs_question = self._question()._replace(model={"loading": self._loading()})
        if self._args.should_save:
            content = {"key": self._runs_question._asdict(), "recipe_folder": self._trainer.recipe_folder}
            with self._recording():
                write_json(self._folder / layout.QUESTION, content, indent=None, default=str)

    def _loading(self) -> dict[str, Any]:
        options = self._trained.loading_options(self._args)
        return describe_loading(self._trained.stored_config(options), options)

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

    def start_training(self) -> None:
        """Call once the model is ready for its first step."""
        self._record_the_question()

    def finish_run(self) -> None:
        """After the last step: save and verify the model where that is asked, and write the log, curves and card.

        The model is saved first, so that it is safe even if the process dies while it verifies, plots or prints.
        """
        self._record_the_question()  # again, since a callback may have changed the rewards or the sampling
        saves = self.saves_at_the_end or requires_goals(self._args)
        try:
            if saves:
                self._trainer.save_model(_internal_call=True)
            if requires_goals(self._args):
                self._verify_result()
            self._is_saved = saves
        finally:  # a full disk or a failed grader must not hide the results
            self._has_finished = True
            self.update_record()
            self._print_results()
        self._write_own_card()

    def _verify_result(self) -> None:
        with self._recording():
            self._trainer.save_state()  # so that a kill costs only the verdict
        try:
            self._verify_saved_model(self._folder)
        except Exception:
            logger.warning(f"The model is saved in {self._folder}, without a verdict. gd2po verify can give it one.")
            raise

    def update_record(self) -> None:
        """Write the log and the curves of a finished run. Call again when its log has grown."""
        if not (self._has_finished and self._args.should_save):
            return
        with self._recording():
            self._trainer.save_state()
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
        self.door.wait()  # it may be reading these files
        self._forget_an_outdated_verdict()
        self._is_saved = False
        had_verdict = (folder / layout.VERDICT).is_file()
        if self._args.should_save:
            withdraw_verdict(folder)
        self._write_model(folder, write_weights)
        if self._report:
            try:
                self._verify_saved_model(folder)
            except UserError as error:
                logger.warning(f"The model is saved in {folder}, without a verdict. {error}")
                self.set_report(None)
        if folder == self._folder and (had_verdict or self.verdict):
            self._write_own_card()
        if not (is_by_the_user and self._args.push_to_hub):
            return
        if self.obstacle:
            logger.warning(f"The model is saved in {folder}, and not pushed: {self.obstacle}.")
        else:
            self._trainer.push_to_hub("Model save")

    def _write_model(self, folder: Path, write_weights: Callable[[str], None]) -> None:
        trained, decoding = self._trained, self._question().decoding
        weights = folder / layout.ADAPTER if trained.is_merging else folder
        with saving_whole_model(self._args, trained, weights):
            write_weights(str(weights))
        if trained.is_merging:
            on_main_process(partial(save_merged, self._args, trained, weights, folder, decoding))
        elif self._args.should_save and not hasattr(trained.model, "peft_config"):
            write_decoding(folder, decoding, trained.model.generation_config, trained.processor)

    @warn_on_error("The model card is missing or incomplete")  # TRL asks for it before each checkpoint
    def write_card(self, name: str | None, write_trls_card: Callable[[str], None], rewards: Mapping[str, Any]) -> None:
        """Write TRL's card, and add the rewards, the goals and the verdict."""
        if not self._trainer.is_world_process_zero():
            return
        card = self._folder / layout.MODEL_CARD
        card.unlink(missing_ok=True)  # or a failure would leave an earlier step's results for those of this model
        name = name or (self._trainer.hub_model_id or card.absolute().parent.name).split("/")[-1]
        write_trls_card(name)
        model_card.mend_names(card, name, self._trained.base)
        model_card.write_quick_start(card, self._usage(self._trainer.hub_model_id or name))
        origins = {reward: Origin.of(func) for reward, func in rewards.items()}
        weights = self._trainer.reward_weights.tolist()
        model_card.add_method_section(card, self._args, origins, weights, self._results(), self.verdict)

    def _usage(self, name: str) -> model_card.Usage:
        trained = self._trained
        key = self.verdict.key if self.verdict else self._question()
        system_prompt = (key.prompts if self.verdict else self._trainer.recipe or {}).get("system_prompt")
        options = {"trust_remote_code": True} if getattr(trained.model.config, "auto_map", None) else {}
        if not trained.ships_as_adapter:
            return model_card.Usage(name, key.decoding, system_prompt, options)
        commit = getattr(trained.model.config, "_commit_hash", None)
        options |= self._loading() | ({"revision": commit} if commit else {})
        base_class = type(trained.model.get_base_model()).__name__
        return model_card.Usage(name, key.decoding, system_prompt, options, trained.base, base_class)

    @warn_on_error("The model card is missing or incomplete")
    def _write_own_card(self) -> None:
        """Write the card and the recipe without being asked. A README.md that a person has written stays."""
        card = self._folder / layout.MODEL_CARD
        if self._args.should_save and (not card.exists() or model_card.is_generated(card)):
            self._save_recipe()
            self._trainer.create_model_card()

    def _save_recipe(self) -> None:
        dtype = str(self._trained.model.get_input_embeddings().weight.dtype).removeprefix("torch.")
        from_python = {**recipe_from_args(self._args, self._trained.base), "dtype": dtype, **self._for_recipe}
        save_recipe(self._trainer.recipe or from_python, self._folder)

    # The Hub.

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
        self._forget_an_outdated_verdict()
        if not self.obstacle:
            trainer.callback_handler.on_push_begin(self._args, trainer.state, trainer.control)
            if not self._is_saved:
                trainer.save_model(_internal_call=True)  # which may give a merged model another verdict
        if self.obstacle and trainer.is_in_train:  # an error would end the run
            logger.warning(f"Nothing is pushed during training: {self.obstacle}.")
            return None
        if self.obstacle:
            raise UserError(f"Nothing was pushed: {self.obstacle}.")
        if not trainer.is_world_process_zero():
            return None
        self._check_saved_model()
        if not trainer.hub_model_id or private or self._args.hub_private_repo:  # it may have become public meanwhile
            trainer.hub_model_id = hub.check_hub_access(self._args, token, private, trainer.hub_model_id)
        trainer.create_model_card(**{"model_name": trainer.hub_model_id.split("/")[-1], **card_options})
        self._save_recipe()
        return self.door.push(self._files(), self._folder, self.gate, self._to(token, revision), message, blocking)

    def _check_saved_model(self) -> None:
        """Refuse a folder that another trainer has used since the verdict, or a base that has been replaced."""
        if self._report:
            verdict = self._report.verdict
            base = self._trained.stored_base(self._args) if "base" in verdict.key.model else None
            check_is_about(verdict, files=hash_model(self._folder), base=base.base_hashes if base else None)
            self._report = dataclasses.replace(self._report, verdict=with_later_verdicts(verdict, self._folder))
            self._report.write(self._folder)

    def push_checkpoint(self, folder: Path) -> None:
        """Upload a checkpoint as `hub_strategy` asks. With `require_goals` none is, since it has no verdict."""
        trainer, strategy = self._trainer, self._args.hub_strategy
        is_due = strategy != "end" and (self._args.hub_always_push or not self.door.is_busy)
        if not (trainer.is_world_process_zero() and is_due) or requires_goals(self._args):
            return
        trainer.callback_handler.on_push_begin(self._args, trainer.state, trainer.control)
        self._save_recipe()
        model = hub.model_files(folder, trainer.processing_class, is_peft_model(self._trained.model))
        files = model | hub.files_about(self._folder, [layout.MODEL_CARD, SAVED_RECIPE])
        if strategy in ("checkpoint", "all_checkpoints"):
            prefix = hub.LAST_CHECKPOINT if strategy == "checkpoint" else folder.name
            state = layout.matching(folder, [layout.MANIFEST, layout.TRAINER_STATE])
            paths = [*model.values(), *layout.training_state_files(folder), *state]
            files |= {f"{prefix}/{path.relative_to(folder).as_posix()}": path for path in paths}
        step = trainer.state.global_step

        def report_failure(upload: Future[Any]) -> None:
            if error := upload.exception():
                logger.warning(f"The upload of step {step} failed, and training goes on: {first_line(error)}")

        message = f"Training in progress, step {step}"
        self.door.push(files, self._folder, self.gate, self._to(), message, False).add_done_callback(report_failure)

    @warn_on_error("The model was not logged to wandb")
    def log_to_wandb(self) -> None:
        """For `WANDB_LOG_MODEL` under `require_goals`: log the files that a push would upload, if the gate opens."""
        if self._trainer.is_world_process_zero() and not self.obstacle:
            self._trainer.create_model_card()
            with hub.released(self._files(), self._folder, self.gate) as folder:
                wandb_run.log_model(folder)

    def _files(self) -> dict[str, Path]:
        model = hub.model_files(self._folder, self._trained.processor, self._trained.ships_as_adapter)
        return model | hub.files_about(self._folder)

    def _to(self, token: str | None = None, revision: str | None = None) -> hub.Destination:
        token = token or self._args.hub_token or self._token
        return hub.Destination(self._trainer.hub_model_id, token, revision or self._args.hub_revision)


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
