"""How the package speaks to its user: errors, warnings, and quoted text."""

import difflib
import logging
import os
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in what the user gave. The command line prints its message and no traceback."""


class RewardError(RuntimeError):
    """The user's reward code raised. The command line prints that code's traceback."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


logger = logging.getLogger("gd2po_trl")
logger.addFilter(lambda record: is_main_process())


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to `word`, or nothing when none is near."""
    nearest = difflib.get_close_matches(str(word)[:200], list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def excerpt(value: object, width: int = 80) -> str:
    """`value` on one short line, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def printable(text: str) -> str:
    """`text` with everything but line breaks escaped that a terminal would act on."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def first_line(error: BaseException) -> str:
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
