"""When a reward fails: catching whatever it raises, the error that names it, and counting what `on_error` lets pass.

Graded code can raise anything and call `exit()`. Each of those is one failed call, and the next call is made as usual.
"""

import asyncio
import signal
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity
from trl.trainer.utils import redact_secrets

from gd2po_trl.common.messages import RewardError, UserError, excerpt, logger
from gd2po_trl.rewards.text import Prompt, content_text, encodable

Result = TypeVar("Result")

PATIENCE = 3  # generation batches in a row that may mostly fail, before the run stops
_CLEAN_UP_SECONDS = 1.0  # for an async call that has been cancelled
_FEWEST_CALLS = 8  # to show that a reward never answers. Fewer may all fail by chance
# asyncio ends its loop on the first two, takes the third for the closing of a coroutine, and may lose the fourth.
_UNFIT_FOR_A_FUTURE = (SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration)


class GivenUp(UserError):
    """A failure that another try would not mend."""


class WorkerDied(RuntimeError):
    """A worker process has ended without an answer."""


@dataclass(eq=False)
class BadOutput(Exception):
    """A reward has `returned` something that is no score, for one `row` or for the whole call."""

    returned: str
    advice: str
    row: int | None = None

    def __str__(self) -> str:
        return f"it returned {self.returned}. {self.advice}"


@dataclass(eq=False)
class Raised(Exception):
    """What a reward has raised, as text: its own exception may not pickle, print, or pass through asyncio.

    That exception is the `__cause__`, but only in the process where it was raised.
    """

    kind: str
    message: str
    traceback_text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        message = "its message cannot be shown"
        with suppress(Exception):
            message = f"it exited, with status {error.code}" if isinstance(error, SystemExit) else str(error)
        if isinstance(error, asyncio.CancelledError):
            message = "something that it waited for was cancelled"
        raised = cls(type(error).__name__, encodable(message), encodable("".join(traceback.format_exception(error))))
        raised.__cause__ = error
        with suppress(TypeError):
            raised.__notes__ = [note for note in getattr(error, "__notes__", []) if type(note) is str]
        return raised


def as_failure(error: BaseException) -> Exception:
    """Return `error` if it is one of ours, and otherwise wrap it in `Raised`."""
    return error if isinstance(error, Raised | BadOutput | WorkerDied | UserError) else Raised.of(error)


def retrying(retries: int, func: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a plain or async `func`, so that a failure is tried again up to `retries` times, after growing pauses."""
    return tenacity.retry(
        stop=tenacity.stop_after_attempt(1 + retries),
        wait=tenacity.wait_exponential(0.25, max=8),
        retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_not_exception_type(GivenUp),
        reraise=True,
    )(func)


async def finished_within(timeout: float | None, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Run `work` as a task and return that task once it is done, or cancel it and raise `TimeoutError`.

    Unlike `asyncio.timeout`, this takes a result that came in time while the loop was busy, and does not hang on work
    that ignores its cancellation.
    """
    task = _guarded_task(asyncio.get_running_loop(), work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio logs a late call's error
    try:
        await asyncio.wait([task], timeout=timeout)
    finally:
        if is_late := not task.done() and task.cancel():
            await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
    if is_late:
        raise TimeoutError(f"no result within its timeout of {timeout:g} s")
    return task


def call_guarded(work: Callable[[], Result]) -> Result:
    """Run a reward's code, and pass all that it raises through `as_failure`.

    The user's Ctrl-C goes through as it is, unlike a `KeyboardInterrupt` that the reward raises itself.
    """
    handler: Any = signal.getsignal(signal.SIGINT)
    gets_ctrl_c = threading.current_thread() is threading.main_thread() and callable(handler)
    ctrl_c = None

    def note_ctrl_c(*args: Any) -> None:
        nonlocal ctrl_c
        try:
            handler(*args)
        except BaseException as interrupt:
            ctrl_c = interrupt
            raise

    if gets_ctrl_c:
        signal.signal(signal.SIGINT, note_ctrl_c)
    try:
        return work()
    except BaseException as error:
        if error is ctrl_c:
            raise
        raise as_failure(error)  # noqa: B904  (`Raised` has its cause already)
    finally:
        if gets_ctrl_c:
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
        def guarded() -> Any:
            try:
                return func(*args, **kwargs)
            except _UNFIT_FOR_A_FUTURE as error:
                raise Raised.of(error) from error

        return super().submit(guarded)


@contextmanager
def noting_row(row: int | None) -> Iterator[None]:
    """Add the row of the batch to any error that is raised in the block."""
    try:
        yield
    except Exception as error:
        if row is not None:
            error.add_note(f"for row {row} of this process's batch")
        raise


def explained(error: Exception, name: str, when: str, prompts: Sequence[Prompt], first_row: int) -> Exception:
    """Build the error to show for one that the reward `name` has caused. `prompts` begin at row `first_row`."""
    error = as_failure(error)
    if isinstance(error, BadOutput):
        if error.row is not None:
            prompt = prompts[error.row]
            text = prompt if isinstance(prompt, str) else content_text(prompt[-1].get("content"))
            when += f", for row {first_row + error.row} of the batch (prompt {excerpt(redact_secrets(text))})"
        return UserError(f"Reward {name!r} returned {error.returned} at {when}. {error.advice}")
    if isinstance(error, UserError):
        return UserError(f"Reward {name!r} failed at {when}: {error}")
    where = ", ".join([when, *getattr(error, "__notes__", [])])
    if not isinstance(error, Raised):
        return RewardError(f"Reward {name!r} failed at {where}: {error}")
    failure = RewardError(f"Reward {name!r} raised {error.kind} at {where}: {error.message}")
    is_from_worker = error.__cause__ is None
    failure.__cause__ = RuntimeError(f"in a worker:\n{error.traceback_text}") if is_from_worker else error.__cause__
    return failure


def for_another_process(error: Exception) -> Exception:
    """Copy `error` with the traceback of its cause in the message, since pickling loses that."""
    if not isinstance(error, RewardError):
        return UserError(str(error))
    trace = "" if error.__cause__ is None else "".join(traceback.format_exception(error.__cause__))
    return RewardError(f"{error}\nOn the process where it failed:\n{trace}" if trace else str(error))


@dataclass(frozen=True)
class Tally:
    """How many rollouts a reward was asked about, for how many it failed, and the last cause."""

    asked: int = 0
    failed: int = 0
    cause: str = ""

    def __add__(self, later: "Tally") -> "Tally":
        return Tally(self.asked + later.asked, self.failed + later.failed, later.cause or self.cause)


class FailureWatch:
    """Counts each reward's tolerated failures, warns of the first, and stops a run in which they are the rule."""

    def __init__(self) -> None:
        self.rollouts_a_batch = 0  # where rollouts are scored a few at a time, so many count as one batch
        self._totals: dict[str, Tally] = defaultdict(Tally)
        self._of_batch: dict[str, Tally] = defaultdict(Tally)
        self._streaks: Counter[str] = Counter()

    def state_dict(self) -> dict[str, Any]:
        """Return each reward's count of mostly failed batches in a row, so that a restart does not reset it."""
        return dict(self._streaks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks = Counter(state)

    def check_all_have_answered(self) -> None:
        """Refuse to report on a reward whose every call has failed, which would look like one that never applies."""
        for name, total in self._totals.items():
            if total.failed == total.asked >= _FEWEST_CALLS:
                raise RewardError(
                    f"Reward {name!r} has failed for all {total.asked} rollouts. The cause: {total.cause}"
                )

    def observe(self, name: str, tally: Tally, score: float | None, when: str, is_training: bool) -> None:
        """Count the reward's calls in one batch, over all processes. `score` is what `on_error` gives a failed one."""
        if tally.failed and not self._totals[name].failed:
            counted = "missing" if score is None else f"a score of {score:g}"
            logger.warning(
                f"Reward {name!r} failed for {tally.failed} of {tally.asked} rollouts at {when}, which count as "
                f"{counted}. Later failures are counted in rewards/{name}/failed. The cause: {tally.cause}"
            )
        self._totals[name] += tally
        if not is_training:
            return
        self._of_batch[name] += tally
        if self._of_batch[name].asked < self.rollouts_a_batch:
            return
        tally = self._of_batch.pop(name)
        self._streaks[name] = self._streaks[name] + 1 if 2 * tally.failed > tally.asked else 0
        if self._streaks[name] >= PATIENCE:
            self._streaks.clear()
            raise RewardError(
                f"Reward {name!r} has failed for over half of its rollouts in {PATIENCE} generation batches "
                f"in a row, at {when} for {tally.failed} of {tally.asked}. The cause: {tally.cause}"
            )
