"""What the files that this package writes have in common: a format version, and digests."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from gd2po_trl.messages import UserError, excerpt

FORMAT_VERSION = 1


def stamped(content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **content}


def unstamped(content: Mapping[str, Any], source: object) -> dict[str, Any]:
    """`content` without its version, where this release can read it: that is every version but a newer one."""
    version = content.get("format_version", 1)
    if not isinstance(version, int | float) or not version >= 1:
        raise UserError(f"{source}: format_version must be a whole number from 1, not {excerpt(version)}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format_version {version}: format {version} is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade gd2po-trl."
        )
    return {key: value for key, value in content.items() if key != "format_version"}


def digest(value: Any) -> str:
    """Tells plain values apart without showing them."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
