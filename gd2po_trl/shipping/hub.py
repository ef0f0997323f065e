"""Talks to the Hub: checks access, and uploads a given list of files, without the prompts and keys around them."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from huggingface_hub import CommitInfo, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.pretrained import loading
from gd2po_trl.config import SharedConfig
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import layout
from gd2po_trl.shipping.saving import TrainedModel

LAST_CHECKPOINT = "last-checkpoint"


def check_write_access(repo: str, token: str | None, private: bool | None) -> str:
    """Check that the token may write to `repo`, create the repository where it is new, and return its full id.

    The Hub applies `private` only to a new repository, so one that is public already is refused.
    """
    if not (token or get_token()):
        raise UserError("Pushing to the Hub needs a token with write access: run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    try:
        repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
        try:
            api.auth_check(repo, write=True)  # creating succeeds with a read token where the repository exists
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):  # a mirror may not have this route
                raise
        is_exposed = private and api.repo_info(repo).private is False
    except Exception as error:  # the client's own errors, and those of its HTTP library
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(
                f"The Hub refused the token for writing to {repo!r} ({error.response.status_code}). Check that it is "
                "valid and has write access there."
            ) from None
        raise UserError(f"Cannot create {repo!r} on the Hub: {first_line(error)}") from None
    if is_exposed:
        raise UserError(
            f"This model is to stay private, and {repo!r} is public already. Make that repository private, choose "
            "another hub_model_id, or publish the model with --hub_private_repo false."
        )
    return repo


def is_private(repo: str, token: str | None) -> bool:
    with loading("repository", repo):
        return bool(HfApi(token=token).repo_info(repo).private)


@contextmanager
def staged(files: Mapping[str, Path], beside: Path) -> Iterator[Path]:
    """Gather `files` under their given names in a temporary folder, which outlives a checkpoint's deletion."""
    with tempfile.TemporaryDirectory(prefix="_upload-", dir=beside) as name:
        for target, source in files.items():
            path = Path(name) / target
            path.parent.mkdir(parents=True, exist_ok=True)
            if source.suffix in (".md", ".json", ".yaml"):  # these are rewritten in place
                shutil.copy(source, path)
                continue
            try:
                os.link(source, path)
            except OSError:
                shutil.copy(source, path)
        yield Path(name)


def upload(
    folder: Path, repo: str, message: str, token: str | None, revision: str | None, obsolete: list[str]
) -> CommitInfo:
    """Upload `folder` in one commit, which also deletes the files that match `obsolete` unless it replaces them."""
    api = HfApi(token=token)
    if revision not in (None, "main") and not str(revision).startswith("refs/"):
        api.create_branch(repo, branch=str(revision), exist_ok=True)
    return api.upload_folder(
        repo_id=repo, folder_path=folder, commit_message=message, revision=revision, delete_patterns=obsolete or None
    )


def upload_model(
    folder: Path, files: Sequence[Path], repo: str, message: str, token: str | None, revision: str | None
) -> None:
    """Upload these `files` of the model in `folder`, and wait for it."""
    named = {path.relative_to(folder).as_posix(): path for path in files}
    with staged(named, folder) as staging:
        try:
            upload(staging, repo, message, token, revision, superseded_by(named))
        except Exception as error:  # the client's own errors, and those of its HTTP library
            raise failed_upload(error, repo, folder, list(named), revision) from None


def superseded_by(names: Collection[str]) -> list[str]:
    """The patterns of the files in a repository that an upload of `names` makes obsolete.

    Never a whole model beside an adapter, since that may be its base.
    """
    patterns = [layout.VERDICT]  # an earlier one is about other weights
    if any(name.startswith(f"{LAST_CHECKPOINT}/") for name in names):
        patterns.append(f"{LAST_CHECKPOINT}/*")
    if any(name.startswith("model") for name in names):
        patterns += [layout.ADAPTER_CONFIG, "adapter_model.*", "model.safetensors*", layout.SHARDS]
    return patterns


def failed_upload(error: BaseException, repo: str, folder: Path, names: list[str], revision: str | None) -> UserError:
    """The error for a failed upload, with the shell command that repeats it."""
    options = [word for name in names for word in ("--include", name)] + (["--revision", revision] if revision else [])
    return UserError(
        f"The upload to {repo} failed: {first_line(error)}\nThe model is saved in {folder}. "
        f"To try again:\n  {shlex.join(['hf', 'upload', repo, str(folder), '.', *options])}"
    )


def check_hub_access(
    args: SharedConfig, token: str | None = None, private: bool | None = None, repo: str | None = None
) -> str:
    """Check that the run may write to its repository on the Hub, and return that repository's full name."""
    repo = repo or args.hub_model_id or Path(args.output_dir).absolute().name
    return check_write_access(repo, token or args.hub_token, args.hub_private_repo if private is None else private)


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
            raise failed_upload(error, repo, output_dir, list(files), revision)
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
            prefix = LAST_CHECKPOINT if strategy == "checkpoint" else folder.name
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
        folder = cleanup.enter_context(staged(files, Path(self._args.output_dir)))
        token = token or self._args.hub_token or self._token
        obsolete = superseded_by(files)

        def upload_and_clean_up() -> CommitInfo:
            with cleanup:
                return upload(folder, repo, message, token, revision, obsolete)

        self._upload = self._uploader.submit(upload_and_clean_up)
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
