"""How the package speaks to its user: errors, warnings, and quoted text."""

import difflib
import logging
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gd2po_trl.common.credentials import redact_text


class _Redacted(Exception):
    """An error without credentials in its message, which may quote a library that prints whole URLs and headers."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_text(message))


class UserError(_Redacted, ValueError):
    """A mistake in what the user gave. The command line prints its message and no traceback."""


class RewardError(_Redacted, RuntimeError):
    """The user's own code raised, such as a reward. The command line prints that code's traceback."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _redact_and_filter(record: logging.LogRecord) -> bool:
    record.msg = printable(redact_text(record.getMessage()))
    record.args = None
    return is_main_process()


logger = logging.getLogger("gd2po_trl")
logger.addFilter(_redact_and_filter)


def announce(text: str) -> None:
    """Show a notice also in a script that has set no logging up, where Python would hide it."""
    if logger.level or logger.isEnabledFor(logging.INFO):
        logger.info(text)
    elif is_main_process():
        print(text, file=sys.stderr)


@contextmanager
def warn_on_error(consequence: str) -> Iterator[None]:
    """Around a plot, a print or a card, whose failure must not cost a model that is trained and not yet saved."""
    try:
        yield
    except Exception as error:
        logger.warning(f"{consequence}: {type(error).__name__}: {first_line(error)}")
    except SystemExit as exit_request:
        if not isinstance(exit_request.__context__, BrokenPipeError):  # on which rich ends the process
            raise
        logger.warning(f"{consequence}: the output's pipe is closed.")


def suggest(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that names the known word nearest to `word`, or nothing when none is near."""
    nearest = difflib.get_close_matches(str(word)[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def excerpt(value: object, width: int = 80) -> str:
    """`value` on one short line, with control characters escaped."""
    text = redact_text(repr(value))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, except line breaks."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def first_line(error: BaseException) -> str:
    """The first non-blank line of the error's message, or else the name of its type."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def safe_cause(error: BaseException) -> BaseException | None:
    """The cause for `raise … from`: `error`, or None if its traceback would show a credential."""
    shown = "".join(traceback.format_exception(error, limit=0))
    return error if redact_text(shown) == shown else None
