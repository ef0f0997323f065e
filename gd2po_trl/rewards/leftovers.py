"""Finds and kills the processes that a reward has started, also those that have detached themselves."""

import ctypes
import multiprocessing.util
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MARK = "GD2PO_STARTED_BY_REWARD"
_LAST_AT_EXIT = -1000  # multiprocessing's own clean-up has priorities down to -100


def adopt_orphans() -> None:
    """On Linux, keep the descendants of this process its descendants when their parents end."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def kill_descendants(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        _kill_all(lambda: root.children(recursive=True))


def kill_adopted() -> None:
    """Kill the children of this process that `multiprocessing` has not started, and all of theirs."""

    def adopted() -> Iterator[psutil.Process]:
        own = {child.pid for child in multiprocessing.active_children()}
        for child in psutil.Process().children():
            if child.pid not in own:
                with suppress(psutil.NoSuchProcess):
                    yield from [child, *child.children(recursive=True)]

    _kill_all(adopted)


def reap_ended_children() -> None:
    """Collect the statuses of adopted processes, or each would keep its place in the process table."""
    if sys.platform == "linux":
        multiprocessing.active_children()  # first, since it would never learn of an end that we had collected
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _kill_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    killed: set[psutil.Process] = set()
    while found := set(find()) - killed:  # one may have started another meanwhile
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


class _Marker:
    """Tells the programs that rewards start in the trainer's own process from its other children, such as wandb's.

    They inherit a variable of the environment, which has our mark only while a reward is being called.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._mark: str | None = None

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Have the programs that start during this block killed when this process exits.

        That is not when training ends, since a reward may keep a server of its own for a later `evaluate()`.
        """
        with self._lock:
            if self._mark is None:
                self._mark = uuid.uuid4().hex
                multiprocessing.util.Finalize(None, self.kill_marked, exitpriority=_LAST_AT_EXIT)
            self._calls += 1
            os.environ[_MARK] = self._mark
        try:
            yield
        finally:
            with self._lock:
                self._calls = max(self._calls - 1, 0)
                if not self._calls:
                    os.environ[_MARK] = ""  # adding it anew could crash a thread that is reading the environment

    def kill_marked(self) -> None:
        if self._mark is not None:
            _kill_all(self._marked)

    def _marked(self) -> Iterator[psutil.Process]:
        this = psutil.Process()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_younger = process != this and process.create_time() >= this.create_time()
                if is_younger and process.environ().get(_MARK) == self._mark:
                    yield from [process, *process.children(recursive=True)]


marker = _Marker()
