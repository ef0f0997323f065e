"""Opens text as people save it: in UTF-8 with or without a byte-order mark, in UTF-16, or in Windows' code page."""

import codecs
import gzip
import io
import math
import re
from functools import partial
from pathlib import Path
from typing import IO

import charset_normalizer

from gd2po_trl.messages import UserError, logger

# What charset-normalizer may answer, in our order of preference, and the codec that drops a byte-order mark.
_CODECS = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "cp1252": "cp1252"}
_BLOCK_BYTES = 1024
_BINARY_STARTS = (b"PK\x03\x04", b"PAR1", b"\xd0\xcf")


def open_text(path: Path) -> IO[str]:
    """Open `path`, gzipped or not, in its detected encoding, with "\\n" for every kind of line end."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            # Blocks of plain ASCII read alike in all of these, so of a large file few have to be held.
            blocks = enumerate(iter(partial(file.read, _BLOCK_BYTES), b""))
            encoding = _encoding(path, b"".join(_encoding_evidence(*block) for block in blocks))
        return io.TextIOWrapper(opener(path, "rb"), encoding=_CODECS[encoding])
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _encoding_evidence(number: int, block: bytes) -> bytes:
    """The bytes of a block that encoding detection needs.

    A later ASCII block shrinks to its line breaks, for line numbers in messages, and keeps its length's parity, for
    UTF-16.
    """
    if number == 0 or not block.isascii():
        return block
    return b"\n" * (lines := block.count(b"\n")) + b" " * (2 - (len(block) - lines) % 2)


def _encoding(path: Path, content: bytes) -> str:
    # The bytes alone decide: a prompt may look like noise, or speak of another encoding, and still be UTF-8.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=[*_CODECS], threshold=math.inf, preemptive_behaviour=False, enable_fallback=False
    )
    possible = {name for match in matches for name in match.could_be_from_charset}
    encoding = next((name for name in _CODECS if name in possible), None)
    if encoding != "utf_16" and (content.startswith(_BINARY_STARTS) or b"\0" in content[:4]):
        raise UserError(f"{path} is not text. Save it as UTF-8 text, or give it the suffix of its real format.")
    if encoding in ("utf_8", "utf_16"):
        return encoding
    valid_prefix = re.split(r"[\udc80-\udcff]", content.decode("utf-8", "surrogateescape"), maxsplit=1)[0]
    line = valid_prefix.count("\n") + 1
    # With real UTF-8 in it, or the mark of UTF-16, a file is damaged and not in another encoding.
    if encoding is None or not valid_prefix.isascii() or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path}, line {line}: this is not valid text. Save the file as UTF-8.")
    logger.warning(f"{path} is not UTF-8 (see line {line}), so it is read as Windows-1252.")
    return encoding
