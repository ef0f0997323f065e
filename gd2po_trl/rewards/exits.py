"""Makes a reward's `exit()` or cancellation a failure like any other. Graded code brings about both."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def exits_as_errors(task: asyncio.Task[Any] | None = None) -> Iterator[None]:
    """Turn `SystemExit` and `CancelledError` into `RuntimeError`.

    A cancellation of `task` itself, as by a timeout, passes through.
    """
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it exited, with status {error.code}") from error
    except asyncio.CancelledError as error:
        if task is not None and task.cancelling():
            raise
        raise RuntimeError("something that it waited for was cancelled") from error


def task_without_exit(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """An asyncio task factory that makes `SystemExit` an error: it would end the loop on which the trainer waits."""
    task = asyncio.Task(_without_exit(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # if it was cancelled before it began
    return task


async def _without_exit(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit:
        with exits_as_errors():
            raise
