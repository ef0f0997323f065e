"""Uploads a model without the credentials, prompts and stray files around it."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from huggingface_hub import CommitInfo

from gd2po_trl.common.messages import first_line, logger
from gd2po_trl.config import SharedConfig
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import hub, layout
from gd2po_trl.trainer.outputs.saving import TrainedModel


def check_hub_access(
    args: SharedConfig, token: str | None = None, private: bool | None = None, repo: str | None = None
) -> str:
    """Check that the run may write to its repository on the Hub, and return that repository's full name."""
    repo = repo or args.hub_model_id or Path(args.output_dir).absolute().name
    return hub.check_write_access(repo, token or args.hub_token, args.hub_private_repo if private is None else private)


class Publisher:
    """Uploads a known list of files, where transformers would upload all of `output_dir`."""

    def __init__(self, args: SharedConfig, processor: Any) -> None:
        self._args = args
        self._processor = processor
        self._upload: Future[CommitInfo] | None = None
        self._token = args.hub_token  # for a push from inside a callback, where the config has none

    def push_model(
        self, repo: str, trained: TrainedModel, message: str, blocking: bool, token: str | None, revision: str | None
    ) -> CommitInfo | Future[CommitInfo]:
        """Upload the model that is saved in `output_dir`."""
        output_dir = Path(self._args.output_dir)
        revision = revision or self._args.hub_revision
        files = self._files(trained, output_dir)
        upload = self._start_upload(repo, files, message, token, revision)
        if not blocking:
            return upload
        if error := upload.exception():
            raise hub.failed_upload(error, repo, output_dir, list(files), revision)
        return upload.result()

    @property
    def takes_a_checkpoint(self) -> bool:
        """Whether `hub_strategy` asks for checkpoints, and no earlier upload is in the way."""
        is_busy = self._upload is not None and not self._upload.done()
        return self._args.hub_strategy != "end" and (self._args.hub_always_push or not is_busy)

    def push_checkpoint(self, repo: str, trained: TrainedModel, folder: Path, step: int) -> None:
        """Upload a checkpoint in the background. A failure is only a warning."""
        strategy = self._args.hub_strategy
        files = self._files(trained, folder)
        if strategy in ("checkpoint", "all_checkpoints"):
            prefix = hub.LAST_CHECKPOINT if strategy == "checkpoint" else folder.name
            state = [folder / layout.MANIFEST, folder / layout.TRAINER_STATE]
            for path in [*self._model_files(trained, folder), *layout.training_state_files(folder), *state]:
                if path.is_file():
                    files[f"{prefix}/{path.relative_to(folder).as_posix()}"] = path

        def report_failure(upload: Future[CommitInfo]) -> None:
            if error := upload.exception():
                logger.warning(f"The upload of step {step} failed, and training goes on: {first_line(error)}")

        message = f"Training in progress, step {step}"
        self._start_upload(repo, files, message, None, self._args.hub_revision).add_done_callback(report_failure)

    def wait(self) -> None:
        if self._upload is not None:
            self._upload.exception()  # waits

    def _start_upload(
        self, repo: str, files: dict[str, Path], message: str, token: str | None, revision: str | None
    ) -> Future[CommitInfo]:
        cleanup = ExitStack()
        folder = cleanup.enter_context(hub.staged(files, Path(self._args.output_dir)))
        token = token or self._args.hub_token or self._token
        obsolete = hub.superseded_by(files)

        def upload() -> CommitInfo:
            with cleanup:
                return hub.upload(folder, repo, message, token, revision, obsolete)

        self._upload = self._uploader.submit(upload)
        return self._upload

    @cached_property
    def _uploader(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max_workers=1)  # one, so that commits arrive in order

    def _files(self, trained: TrainedModel, model_folder: Path) -> dict[str, Path]:
        """The model, its card, recipe and verdict, by their paths in the repository."""
        files = {path.relative_to(model_folder).as_posix(): path for path in self._model_files(trained, model_folder)}
        about = [Path(self._args.output_dir, name) for name in (layout.MODEL_CARD, SAVED_RECIPE)]
        about.append(model_folder / layout.VERDICT)
        return files | {path.name: path for path in about if path.is_file()}  # writing the card may have failed

    def _model_files(self, trained: TrainedModel, folder: Path) -> list[Path]:
        # The folder may also hold what an earlier run of the other kind has left.
        is_merged = self._args.merge_adapter and folder == Path(self._args.output_dir)
        is_adapter = is_peft_model(trained.model) and not is_merged
        weights = [path for path in layout.weight_files(folder) if path.name.startswith("adapter") == is_adapter]
        configs = [layout.ADAPTER_CONFIG] if is_adapter else layout.MODEL_CONFIGS
        others = [folder / name for name in (*configs, *self._tokenizer_files)]
        return [path for path in (*weights, *others) if path.is_file()]

    @cached_property
    def _tokenizer_files(self) -> list[str]:
        return layout.tokenizer_files(self._processor)
