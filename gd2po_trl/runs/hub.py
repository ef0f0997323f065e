"""Talks to the Hub: checks access, and uploads a given list of files and nothing else."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from gd2po_trl.common.messages import UserError, first_line
from gd2po_trl.common.pretrained import loading
from gd2po_trl.runs import layout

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
