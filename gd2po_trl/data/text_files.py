"""Opens text as people save it: with or without a byte-order mark, in UTF-16, or in Windows' own code page."""

import codecs
import gzip
import io
from pathlib import Path
from typing import IO

from gd2po_trl.messages import UserError, logger

_CHUNK_BYTES = 1 << 20


def open_text(path: Path) -> IO[str]:
    """The text of `path`, with "\\n" for every kind of line end."""
    try:
        return io.TextIOWrapper(_open_bytes(path), encoding=_encoding(path))
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _encoding(path: Path) -> str:
    with _open_bytes(path) as file:
        start = file.read(4)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif start.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf")) or b"\0" in start:
        raise UserError(f"{path} is not text. Save it as UTF-8 text, or give it the suffix of its real format.")
    else:
        encoding = "utf-8-sig"
    bad_line, has_multibyte = _first_undecodable_line(path, encoding)
    if bad_line is None:
        return encoding
    # A file with real UTF-8 in it is damaged, not in another encoding.
    if encoding == "utf-16" or has_multibyte or _first_undecodable_line(path, "cp1252")[0]:
        raise UserError(f"{path}, line {bad_line}: this is not valid text. Save the file as UTF-8.")
    logger.warning(f"{path} is not UTF-8 (see line {bad_line}), so it is read as Windows-1252.")
    return "cp1252"


def _first_undecodable_line(path: Path, encoding: str) -> tuple[int | None, bool]:
    """That line, if any, and whether characters beyond ASCII came before it."""
    decoder, line, has_multibyte = codecs.getincrementaldecoder(encoding)(), 1, False
    with _open_bytes(path) as file:
        while True:
            chunk = file.read(_CHUNK_BYTES)
            try:
                text = decoder.decode(chunk, final=not chunk)
            except UnicodeDecodeError as error:
                before = error.object[: error.start]
                return line + before.count(b"\n"), has_multibyte or not before.isascii()
            if not chunk:
                return None, has_multibyte
            line, has_multibyte = line + text.count("\n"), has_multibyte or not text.isascii()
