"""Work that the main process does for all: running it, and showing its progress."""

import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from gd2po_trl.common.messages import UserError, announce, is_main_process

Result = TypeVar("Result")
Item = TypeVar("Item")

_LONGEST_WAIT = timedelta(days=1)
_SECONDS_BETWEEN_LINES = 60


def on_main_process(work: Callable[[], Result]) -> Result:
    """Run `work` on the main process, and share its result or `UserError` with all. Every process must call this.

    The others wait at the job's key-value store and not in a collective, which would end after `ddp_timeout`.
    """
    outcome: Result | UserError | None = None
    store = dist.distributed_c10d._get_default_store() if dist.is_initialized() else None
    done = gather_object([f"gd2po/{uuid.uuid4()}"])[0]  # a restarted job may find its old keys
    if is_main_process():
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        finally:
            if store:
                store.set(done, "")
    elif store:
        store.wait([done], _LONGEST_WAIT)
    if isinstance(shared := gather_object([outcome])[0], UserError):
        raise shared
    return shared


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
