"""The one door to the Hub: it uploads a given list of files, once the `Gate` has checked those very files."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitInfo, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from gd2po_trl.common.messages import UserError, first_line
from gd2po_trl.common.pretrained import loading
from gd2po_trl.config import SharedConfig
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.runs import layout
from gd2po_trl.runs.hashes import shaping_files
from gd2po_trl.shipping.gate import Gate

LAST_CHECKPOINT = "last-checkpoint"
_ABOUT_A_MODEL = (layout.MODEL_CARD, SAVED_RECIPE, layout.VERDICT)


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
def released(files: Mapping[str, Path], beside: Path, gate: Gate) -> Iterator[Path]:
    """Gather `files` under their given names in a temporary folder, which `gate` checks and no later save changes."""
    with tempfile.TemporaryDirectory(prefix="_upload-", dir=beside) as name:
        for target, source in files.items():
            path = Path(name) / target
            path.parent.mkdir(parents=True, exist_ok=True)
            if source.suffix in (".safetensors", ".bin", ".pt", ".distcp"):  # the others are rewritten in place
                with suppress(OSError):
                    os.link(source, path)
            if not path.exists():
                shutil.copy(source, path)
        gate.check(Path(name))
        yield Path(name)


def model_files(folder: Path, processor: Any, is_adapter: bool) -> dict[str, Path]:
    """The model's files by their paths in a repository. The folder may also hold a model of the other kind."""
    with tempfile.TemporaryDirectory() as scratch:  # a tokenizer may have files of any name
        processor.save_pretrained(scratch)
        of_tokenizer = [folder / path.relative_to(scratch) for path in Path(scratch).rglob("*")]
    paths = [*shaping_files(folder, is_adapter), *of_tokenizer]
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def files_about(folder: Path, names: Sequence[str] = _ABOUT_A_MODEL) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).is_file()}  # writing the card may have failed


class Destination(NamedTuple):
    repo: str
    token: str | None
    revision: str | None


class Door:
    """Uploads a known list of files, where transformers would upload all of `output_dir` with its prompts and keys."""

    def __init__(self) -> None:
        self._uploader = ThreadPoolExecutor(max_workers=1)  # one, so that commits arrive in order
        self._upload: Future[CommitInfo] | None = None

    def push(
        self, files: Mapping[str, Path], folder: Path, gate: Gate, to: Destination, message: str, blocking: bool = True
    ) -> Any:
        """Upload `files` of `folder` in one commit. Returns its `CommitInfo`, or unless `blocking` a future of that."""
        cleanup = ExitStack()
        staging = cleanup.enter_context(released(files, folder, gate))

        def upload() -> CommitInfo:
            with cleanup:
                api = HfApi(token=to.token)
                if to.revision not in (None, "main") and not str(to.revision).startswith("refs/"):
                    api.create_branch(to.repo, branch=str(to.revision), exist_ok=True)
                return api.upload_folder(
                    repo_id=to.repo,
                    folder_path=staging,
                    commit_message=message,
                    revision=to.revision,
                    delete_patterns=superseded_by(files),
                )

        self._upload = self._uploader.submit(upload)
        if blocking and (error := self._upload.exception()):
            raise UserError(
                f"The upload to {to.repo} failed: {first_line(error)}\nThe model is saved in {folder}. "
                f"To try again:\n  {_upload_command(files, folder, to)}"
            )
        return self._upload.result() if blocking else self._upload

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    def wait(self) -> None:
        if self._upload is not None:
            self._upload.exception()  # waits


def superseded_by(names: Collection[str]) -> list[str]:
    """The patterns of the files in a repository that an upload of `names` makes obsolete.

    Never a whole model beside an adapter, since that may be its base.
    """
    patterns = [layout.VERDICT]  # an earlier one is about other weights
    if any(name.startswith(f"{LAST_CHECKPOINT}/") for name in names):
        patterns.append(f"{LAST_CHECKPOINT}/*")
    if any(name.startswith("model") for name in names):
        patterns += [layout.ADAPTER_CONFIG, "adapter_model.*", "model.safetensors*", layout.SHARDS]
        patterns += [*layout.MODEL_CONFIGS, *layout.TOKENIZER]  # a stale one would make it another model
    return patterns


def _upload_command(names: Collection[str], folder: Path, to: Destination) -> str:
    words = ["hf", "upload", to.repo, str(folder), ".", *(["--revision", to.revision] if to.revision else [])]
    words += [word for name in names for word in ("--include", name)]
    words += [word for pattern in superseded_by(names) for word in ("--delete", pattern)]
    return shlex.join(words)


def check_hub_access(
    args: SharedConfig, token: str | None = None, private: bool | None = None, repo: str | None = None
) -> str:
    """Check that the run may write to its repository on the Hub, and return that repository's full name."""
    repo = repo or args.hub_model_id or Path(args.output_dir).absolute().name
    return check_write_access(repo, token or args.hub_token, args.hub_private_repo if private is None else private)
