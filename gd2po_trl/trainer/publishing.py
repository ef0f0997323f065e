"""Uploads a model without the credentials, prompts and stray files around it."""

import dataclasses
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from huggingface_hub import CommitInfo
from trl import GRPOTrainer

from gd2po_trl.config import own_fields
from gd2po_trl.messages import UserError, first_line, logger
from gd2po_trl.recipe.files import SAVED_RECIPE, save_recipe
from gd2po_trl.runs import checkpoints, hub
from gd2po_trl.scoped import replaced
from gd2po_trl.shared_config import SharedConfig

_LAST = "last-checkpoint"


def check_hub_access(args: SharedConfig, token: str | None = None, private: bool | None = None) -> str:
    repo = args.hub_model_id or Path(args.output_dir).absolute().name
    return hub.check_write_access(repo, token or args.hub_token, args.hub_private_repo if private is None else private)


def _call_without_uploads(
    call_event: Callable[..., Any], event: str, args: SharedConfig, *more: Any, **named: Any
) -> Any:
    """wandb's callback, for one, builds a plain `Trainer` from the config, which would upload all of `output_dir`."""
    with replaced(args, push_to_hub=False, hub_token=None):
        return call_event(event, args, *more, **named)


class Publisher:
    """Uploads a known list of files, where transformers would upload all of `output_dir`."""

    def __init__(self, trainer: GRPOTrainer, as_given: dict[str, Any] | None = None) -> None:
        """`as_given` is what a recipe needs and the config does not tell."""
        self._as_given = as_given or {}
        self._trainer, self._args = trainer, trainer.args
        self._upload: Future[CommitInfo] | None = None
        self._token = self._args.hub_token  # for a push from inside a callback, where the config has none
        handler = trainer.callback_handler
        handler.call_event = partial(_call_without_uploads, handler.call_event)

    def push_model(
        self, message: str, blocking: bool, token: str | None, revision: str | None
    ) -> CommitInfo | Future[CommitInfo]:
        """Uploads what is saved in `output_dir`."""
        output_dir, revision = Path(self._args.output_dir), revision or self._args.hub_revision
        files = self.files(output_dir)
        upload = self._start_upload(files, message, token, revision)
        if not blocking:
            return upload
        repo = self._trainer.hub_model_id
        if error := upload.exception():
            raise UserError(
                f"The upload to {repo} failed: {first_line(error)}\nThe model is saved in {output_dir}. "
                f"To try again:\n  {hub.retry_command(repo, output_dir, list(files), revision)}"
            )
        return upload.result()

    def push_checkpoint(self, checkpoint_folder: str) -> None:
        strategy = self._args.hub_strategy
        is_busy = self._upload is not None and not self._upload.done()
        if (
            not self._trainer.is_world_process_zero()
            or strategy == "end"
            or (is_busy and not self._args.hub_always_push)
        ):
            return
        self._trainer.callback_handler.on_push_begin(self._args, self._trainer.state, self._trainer.control)
        folder, step = Path(checkpoint_folder), self._trainer.state.global_step
        files = self.files(folder)
        if strategy in ("checkpoint", "all_checkpoints"):
            prefix = _LAST if strategy == "checkpoint" else folder.name
            state = [folder / name for name in (checkpoints.MANIFEST, checkpoints.TRAINER_STATE)]
            for path in [*self._model_files(folder), *checkpoints.training_state_files(folder), *state]:
                if path.is_file():
                    files[f"{prefix}/{path.relative_to(folder).as_posix()}"] = path

        def report_failure(upload: Future[CommitInfo]) -> None:
            if error := upload.exception():
                logger.warning(f"The upload of step {step} failed, and training goes on: {first_line(error)}")

        message = f"Training in progress, step {step}"
        self._start_upload(files, message, None, self._args.hub_revision).add_done_callback(report_failure)

    def wait(self) -> None:
        if self._upload is not None:
            self._upload.exception()  # waits

    def _start_upload(
        self, files: dict[str, Path], message: str, token: str | None, revision: str | None
    ) -> Future[CommitInfo]:
        cleanup = ExitStack()
        folder = cleanup.enter_context(hub.staged(files, Path(self._args.output_dir)))
        repo, token = self._trainer.hub_model_id, token or self._args.hub_token or self._token
        obsolete = self._obsolete_patterns(files)

        def upload() -> CommitInfo:
            with cleanup:
                return hub.upload(folder, repo, message, token, revision, obsolete)

        self._upload = self._uploader.submit(upload)
        return self._upload

    def _obsolete_patterns(self, files: dict[str, Path]) -> list[str]:
        """What the upload supersedes. Never a whole model beside an adapter, since that may be its base."""
        patterns = [f"{_LAST}/*"] if any(name.startswith(f"{_LAST}/") for name in files) else []
        if any(name.startswith("model") for name in files):
            patterns += ["adapter_config.json", "adapter_model.*", "model.safetensors*", "model-*-of-*.safetensors"]
        return patterns

    @cached_property
    def _uploader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max_workers=1)  # one, so that commits arrive in order

    def save_recipe(self) -> None:
        save_recipe(self._trainer.recipe or self._recipe_from_args(), Path(self._args.output_dir))

    def files(self, model_folder: Path) -> dict[str, Path]:
        output_dir = Path(self._args.output_dir)
        self.save_recipe()
        files = {path.relative_to(model_folder).as_posix(): path for path in self._model_files(model_folder)}
        return {**files, **{name: output_dir / name for name in ("README.md", SAVED_RECIPE)}}

    def _model_files(self, folder: Path) -> list[Path]:
        # The folder may also hold what an earlier run of the other kind has left.
        is_adapter = is_peft_model(self._trainer.accelerator.unwrap_model(self._trainer.model))
        is_adapter &= not (self._args.merge_adapter and folder == Path(self._args.output_dir))
        weights = [path for path in checkpoints.weight_files(folder) if path.name.startswith("adapter") == is_adapter]
        configs = ["adapter_config.json"] if is_adapter else ["config.json", "generation_config.json"]
        return [
            path for path in (*weights, *(folder / n for n in (*configs, *self._tokenizer_files))) if path.is_file()
        ]

    @cached_property
    def _tokenizer_files(self) -> list[str]:
        with tempfile.TemporaryDirectory() as name:
            self._trainer.processing_class.save_pretrained(name)
            return [path.relative_to(name).as_posix() for path in Path(name).rglob("*") if path.is_file()]

    def _recipe_from_args(self) -> dict[str, Any]:
        settings, ours = self._args.to_dict(), {field.name for field in own_fields(type(self._args))}
        # `generation_batch_size` is left to follow from `steps_per_generation`: TRL refuses to be given both.
        derived = ("generation_batch_size", "accelerator_config", "gradient_checkpointing", "fsdp_config", "local_rank")
        changed = {
            field.name: settings[field.name]
            for field in dataclasses.fields(self._args)
            if field.init
            and field.name not in derived
            and isinstance(settings[field.name], str | int | float | list | dict | None)
            and (field.name in ours or settings[field.name] not in (field.default, []))
        }
        return {"model_name_or_path": self._trainer.model.config.name_or_path, **changed, **self._as_given}
