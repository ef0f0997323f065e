"""Makes whatever a reward raises an ordinary failure of its call. Graded code can raise anything, and call `exit()`."""

import asyncio
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards.outputs import BadOutput

# asyncio ends its loop on the first two, takes the third for the closing of a coroutine, and may lose the fourth.
_UNFIT_FOR_A_FUTURE = (SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration)


class GivenUp(Exception):
    """A failure that another try would not mend."""


class Raised(Exception):
    """What a reward has raised, as text: its own exception may not pickle, print, or pass through asyncio.

    That exception is the `__cause__`, but only in the process where it was raised.
    """

    def __init__(self, kind: str, message: str, traceback_text: str) -> None:
        super().__init__(kind, message, traceback_text)
        self.kind = kind
        self.message = message
        self.traceback_text = traceback_text

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        raised = cls(type(error).__name__, _message(error), _encodable("".join(traceback.format_exception(error))))
        with suppress(TypeError):
            raised.__notes__ = [note for note in getattr(error, "__notes__", []) if type(note) is str]
        return raised


class RewardGuard:
    """A `with` block around a reward's code, which turns all that it raises into `Raised`, but for our own errors.

    It is a class, since `contextmanager` writes to an exception, and a frozen dataclass refuses that.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or isinstance(error, Raised | BadOutput | GivenUp | UserError):
            return
        is_unwatched = _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if isinstance(error, KeyboardInterrupt) and is_unwatched:  # so it may be the user's Ctrl-C
            return
        raise Raised.of(error) from error


@contextmanager
def watching_ctrl_c() -> Iterator[None]:
    """Let the user's Ctrl-C through a `RewardGuard` in this block, and no `KeyboardInterrupt` that a reward raises."""
    handler = signal.getsignal(signal.SIGINT)
    if not (_is_main_thread() and callable(handler)):
        yield
        return
    interrupts: list[BaseException] = []

    def note_interrupt(*args: Any) -> None:
        try:
            handler(*args)
        except BaseException as interrupt:
            interrupts.append(interrupt)
            raise

    signal.signal(signal.SIGINT, note_interrupt)
    try:
        yield
    except Raised as error:
        if interrupts and error.__cause__ is interrupts[-1]:
            raise interrupts[-1] from None
        raise
    finally:
        signal.signal(signal.SIGINT, handler)


def guard_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Keep the tasks and threads that a reward starts from ending `loop`, or from leaving a waiter there for ever."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_guarded_task)
        loop.set_default_executor(_GuardedThreads())


def _guarded_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(_await_guarded(work), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # if it was cancelled before it began
    return task


async def _await_guarded(work: Coroutine[Any, Any, Any]) -> Any:
    task = asyncio.current_task()
    try:
        return await work
    except _UNFIT_FOR_A_FUTURE as error:
        if task is None or asyncio.current_task(task.get_loop()) is not task:  # an unfinished task is being collected
            raise
        raise Raised.of(error) from error


class _GuardedThreads(ThreadPoolExecutor):
    def submit(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(_call_guarded, partial(func, *args, **kwargs))


def _call_guarded(func: Callable[[], Any]) -> Any:
    try:
        return func()
    except _UNFIT_FOR_A_FUTURE as error:
        raise Raised.of(error) from error


def _message(error: BaseException) -> str:
    try:
        if isinstance(error, SystemExit):
            return _encodable(f"it exited, with status {error.code}")
        if isinstance(error, asyncio.CancelledError):
            return "something that it waited for was cancelled"
        return _encodable(str(error))
    except Exception:
        return "its message cannot be shown"


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
