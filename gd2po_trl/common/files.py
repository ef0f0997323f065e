"""What the files that this package writes have in common: JSON with a format version, and digests."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from gd2po_trl.common.messages import UserError, excerpt

FORMAT_VERSION = 1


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


def write_json(path: Path, content: Mapping[str, Any], atomic: bool = False, end: str = "\n", **options: Any) -> None:
    """Write `content` with the format version. `options` go to `json.dumps`, and `atomic` never leaves half a file."""
    options.setdefault("indent", 2)
    draft = path.with_name(f"{path.name}.tmp") if atomic else path
    draft.write_text(json.dumps(stamped(content), **options) + end, encoding="utf-8")
    if atomic:
        draft.replace(path)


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


def read_stamped(path: Path) -> dict[str, Any]:
    """The content that `write_json` has written, which is empty where there is no such file."""
    return unstamped(read_json(path) or {}, path)


def without_nan(values: Iterable[float]) -> list[float | None]:
    """Replace NaN, which JSON lacks, by None."""
    return [None if math.isnan(value) else value for value in values]


def digest(value: Any) -> str:
    """A short hash of a plain value, which tells values apart without showing them."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
