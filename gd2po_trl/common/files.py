"""How our own files are written and read: whole or not at all, with a format version, and with a clear error."""

import errno
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from gd2po_trl.common.messages import UserError, excerpt, first_line

FORMAT_VERSION = 2  # runs/migrations.py brings older files up to it
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class DamagedFile(UserError):
    """A file is there, but does not hold what was written to it. The message names the file."""


class Stateful(Protocol):
    """A part of a trainer whose state goes into a checkpoint's manifest: plain JSON, the same on every process."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def stamped(content: Mapping[str, Any]) -> dict[str, Any]:
    """Add the format version to a file's `content`."""
    return {"format_version": FORMAT_VERSION, **content}


def unstamped(content: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Remove the format version from a file's `content`, and refuse one that is newer than this release's."""
    version = content.get("format_version", 1)
    if not isinstance(version, int | float) or not version >= 1:
        raise UserError(f"{source}: format_version must be a whole number from 1, not {excerpt(version)}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format_version {version}: format {version} is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade gd2po-trl."
        )
    return {key: value for key, value in content.items() if key != "format_version"}


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failed write, which torch and safetensors each report in their own way, into an error about the disk."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        is_torchs = isinstance(error, RuntimeError) and any(s in str(error) for s in ("inline_container", "iostream"))
        if not (is_torchs or isinstance(error, SafetensorError) or getattr(error, "errno", None) in _DISK_ERRORS):
            raise
        free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
        raise UserError(
            f"Cannot write to {folder}, whose disk may be full ({free / 1e6:,.0f} MB are free): {first_line(error)}\n"
            "Complete checkpoints and stored completions are unharmed. Make room, and go on from them."
        ) from error


def flush(files: Iterable[Path]) -> None:
    """Wait until `files` are on the disk. After a power cut they could otherwise have their size, and hold zeros."""
    for path in files:
        with path.open("rb") as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                if error.errno in _DISK_ERRORS:  # any other says that this file system cannot be asked to
                    raise


def write_text(path: Path, text: str) -> None:
    """Write a file whole or not at all, and leave nothing behind where that fails."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8", errors="replace")  # a completion may end in half a character
            flush([draft])
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2, **options: Any) -> None:
    """Write `content` with the format version. `options` go to `json.dumps`."""
    write_text(path, json.dumps(stamped(content), indent=indent, **options) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file, or None where there is no such file. Raises `DamagedFile` for any other content."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DamagedFile(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise DamagedFile(f"{path} is damaged: it holds no whole JSON object.")
    return content


def without_nan(values: Iterable[float]) -> list[float | None]:
    """Replace NaN, which JSON lacks, by None."""
    return [None if math.isnan(value) else value for value in values]


def digest(value: Any) -> str:
    """A short hash of a plain value, which tells values apart without showing them."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
