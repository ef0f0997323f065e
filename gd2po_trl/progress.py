"""Shows progress as a bar in a terminal, and as an occasional line in a log file."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

from gd2po_trl.messages import announce, is_main_process

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 60


def bars_are_clutter() -> bool:
    """Whether the output goes to a file or a pipe. A notebook draws bars of its own."""
    return not (sys.stderr.isatty() or "ipykernel" in sys.modules)


def with_progress(items: Iterable[Item], what: str, total: int | None, done: int = 0) -> Iterator[Item]:
    """Yield `items`, which follow the `done` ones of a `total`."""
    if not bars_are_clutter():
        yield from tqdm(items, what, total, initial=done, leave=False, disable=not is_main_process())
        return
    last_line = time.monotonic()
    for count, item in enumerate(items, done + 1):
        yield item
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            announce(f"{what}: {count:,}" + (f" of {total:,}" if total else ""))
