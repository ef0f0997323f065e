"""Tells whether the files of a saved model or a checkpoint are damaged, from a few hundred kilobytes of each.

After a power cut, a file can have its full size and zeros where its content had not reached the disk. A file of
weights may hold zeros rightly, so its record says how many of the sampled blocks were zeros when it was written.
"""

import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from safetensors import SafetensorError, safe_open

from gd2po_trl.common.files import DamagedFile, read_json

_BLOCK_BYTES = 4096
_BLOCKS_A_FILE = 64
_ZIP_START = b"PK\x03\x04"
_LEGACY_TORCH_START = b"\x80\x02\x8a\n"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' addition to Jinja


def flush(files: Iterable[Path]) -> None:
    """Wait until `files` are on the disk."""
    for path in files:
        with path.open("rb") as file, suppress(OSError):  # not every file system can
            os.fsync(file.fileno())


def record_files(folder: Path, files: Iterable[Path]) -> dict[str, dict[str, int]]:
    """The record of newly written `files`, by which `find_damage` checks them later."""
    named = {path.relative_to(folder).as_posix(): path for path in files}
    return {
        "files": {name: path.stat().st_size for name, path in named.items()},
        "zero_blocks": {name: _zero_blocks(path) for name, path in named.items()},
    }


def find_damage(folder: Path, files: Iterable[Path], record: Mapping[str, Any]) -> str | None:
    """A clause that names the first damaged one of `files`, or None. Earlier releases' records count no zeros."""
    for path in files:
        name = path.relative_to(folder).as_posix()
        try:
            if not _has_its_format(path):
                return f"{name} is cut short or damaged"
            has_its_size = record.get("files", {}).get(name) == path.stat().st_size
            zeros = record.get("zero_blocks", {}).get(name)
            if has_its_size and zeros is not None and _zero_blocks(path) > zeros:
                return f"{name} is damaged: it has zeros where data was written"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror or error})"
    return None


def _has_its_format(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES)
    if path.suffix in (".pt", ".pth", ".bin"):  # torch writes a zip, whose directory comes last
        return start.startswith(_LEGACY_TORCH_START) or (start.startswith(_ZIP_START) and zipfile.is_zipfile(path))
    if path.suffix == ".jinja":
        return _is_template(path.read_bytes())
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix == ".json":
            read_json(path)
    except (SafetensorError, DamagedFile):
        return False
    return any(start) or (path.suffix == ".distcp" and not start)  # a process may have had no shard to write


def _is_template(content: bytes) -> bool:
    """Whether a chat template parses. Its size tells nothing, since a user may have edited it."""
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", content.decode()))
    except (jinja2.TemplateSyntaxError, UnicodeDecodeError):
        return False
    return bool(content) and b"\0" not in content


def _zero_blocks(path: Path) -> int:
    """Count the blocks of zeros among some that are spread evenly from the file's start to its end."""
    last = max(path.stat().st_size - _BLOCK_BYTES, 0)
    zeros = 0
    with path.open("rb") as file:
        for offset in sorted({last * number // (_BLOCKS_A_FILE - 1) for number in range(_BLOCKS_A_FILE)}):
            file.seek(offset)
            zeros += not any(file.read(_BLOCK_BYTES))
    return zeros
