"""Calls a plain function in worker processes, where a timeout can end it and all that it has started."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from pebble import ProcessExpired, ProcessPool

from gd2po_trl.rewards.calls import Outcome, call_with_notes
from gd2po_trl.rewards.types import RewardFunc

_ORPHAN_CHECK_SECONDS = 0.5
# A forked worker starts at once, shares the trainer's memory, and can run a lambda. Elsewhere, forking is not safe.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_in_worker: dict[str, Any] = {}


class Host:
    """A helper process that runs `job`, and from which the job's workers are forked.

    Forking is safe only while no other thread is at work: a copy of a pipe or of a held lock can block either side for
    ever. Workers are replaced in mid-batch, so they are forked from here, and this from the trainer between batches.
    """

    def __init__(self, job: Callable[..., Any]) -> None:
        self._pool = ProcessPool(1, initializer=_init_worker, initargs=[job, None], context=_CONTEXT)
        self._pool.schedule(os.getpid).result()

    async def run(self, *args: Any) -> Any:
        return await asyncio.wrap_future(self._pool.schedule(_run_job, args))

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()


class Workers:
    """A pool of `count` processes for a reward. Each call under way needs its own `slot`, from 0 to `count` − 1."""

    def __init__(self, func: RewardFunc, count: int) -> None:
        self._pids = _CONTEXT.RawArray("q", count)  # the process of each slot's last call
        self._pool = ProcessPool(count, initializer=_init_worker, initargs=[func, self._pids], context=_CONTEXT)

    async def call(self, kwargs: dict[str, Any], slot: int, timeout: float | None) -> Outcome:
        """Call the reward in a worker. On a timeout or a crash, kill all that the worker has started, and raise."""
        self._pids[slot] = 0
        future = self._pool.schedule(_call, [kwargs, slot], timeout=timeout)
        try:
            return await asyncio.wrap_future(future)
        except ProcessExpired as error:
            _kill_process_group(self._pids[slot])
            raise RuntimeError(f"its worker process died, with status {error.exitcode}") from None
        except TimeoutError as error:
            if error.args != ("Task timeout", timeout):  # the reward raised it, not the pool
                raise
            _kill_process_group(self._pids[slot])
            raise TimeoutError(f"no result within its timeout of {timeout:g} s") from None


def _kill_process_group(leader: int) -> None:
    if leader and hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)


def _init_worker(func: RewardFunc, pids: Any) -> None:
    _in_worker.update(func=func, pids=pids, pid=os.getpid())
    if hasattr(os, "setsid"):
        os.setsid()
    signal.signal(signal.SIGTERM, _exit_with_descendants)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its threads are not forked, and it would wait for them
    threading.Thread(target=_exit_when_orphaned, args=[os.getppid()], daemon=True).start()


def _run_job(*args: Any) -> Any:
    return _in_worker["func"](*args)


def _call(kwargs: dict[str, Any], slot: int) -> Outcome:
    _in_worker["pids"][slot] = os.getpid()
    return call_with_notes(_in_worker["func"], kwargs)


def _exit_with_descendants(*_: object) -> None:
    for process in psutil.Process().children(recursive=True):  # also those in a session of their own
        with suppress(psutil.Error):
            process.kill()
    if os.getpid() == _in_worker["pid"]:  # not a child that has inherited this handler
        _kill_process_group(os.getpid())
    os._exit(1)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    _exit_with_descendants()
