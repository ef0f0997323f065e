"""Runs a job in a worker process, where a timeout can end it and all that it has started.

Each worker has a socket of its own, since no pool at hand survives graded code. Pebble's never answers a call that
exits with status 0, and breaks for good when an idle worker is killed, as by a scheduler's SIGTERM. That of
`concurrent.futures` cannot end one call, fails all calls on a crash, and misses a crash that leaves a forked child.
"""

import asyncio
import ctypes
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

_ORPHAN_CHECK_SECONDS = 0.5
_HEADER_BYTES = 8
_FILES_A_WORKER = 3
# A forked worker starts at once, shares the trainer's memory, and can run a lambda. Elsewhere, forking is not safe.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_PR_SET_CHILD_SUBREAPER = 36
_MARK = "GD2PO_STARTED_BY_REWARD"
_LAST_AT_EXIT = -1000  # multiprocessing's own clean-up has priorities down to -100


class WorkerDied(RuntimeError):
    """A worker process has ended without an answer."""


class Worker:
    """A process that runs `job`, one call at a time, and is replaced once it has ended. Only a `Host` may own one.

    What `job` returns or raises must be plain data, or an error of ours.
    """

    def __init__(self, job: Callable[..., Any]) -> None:
        self._job = job
        self._turn = asyncio.Lock()
        self._child: _Child | None = None

    async def call(self, *args: Any, timeout: float | None = None) -> Any:
        """Return `job(*args)`. On a timeout, a crash or a cancellation, kill all that the process has started."""
        request = pickle.dumps(args)
        async with self._turn:
            answer = await self._ask(request, timeout)
            if answer == -signal.SIGTERM:  # a scheduler signals all processes of a job, which is not the call's fault
                answer = await self._ask(request, timeout)
        if not isinstance(answer, bytes):
            raise WorkerDied(f"its worker process died, with status {answer}")
        value, error = pickle.loads(answer)
        if error is not None:
            raise error
        return value

    async def _ask(self, request: bytes, timeout: float | None) -> bytes | int:
        """The pickled answer, or else the status with which the process has ended."""
        child = self._living_child()
        try:
            return await child.ask(request, timeout)
        except BaseException as error:
            self._discard_child()
            if isinstance(error, EOFError | ConnectionError):
                return child.status
            raise

    def _living_child(self) -> "_Child":
        if self._child is not None and not self._child.is_alive():
            self._discard_child()
        self._child = self._child or _Child(self._job, self._prepare)
        return self._child

    def _discard_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()
            self._clean_up()

    def _clean_up(self) -> None:
        kill_adopted()  # the children of a worker that has crashed are now its host's

    @staticmethod
    def _prepare() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        asyncio.set_event_loop(asyncio.new_event_loop())  # in place of the copy of its host's running loop


class Host(Worker):
    """The worker whose `job` owns a reward's other workers, so that they are forked from it.

    Forking is safe only while no other thread is at work: a copy of a pipe or of a held lock can block either side for
    ever. Workers are replaced in mid-batch, so they are forked from here, and this from the trainer between batches.
    """

    def start(self) -> None:
        if not self._turn.locked():
            self._living_child()

    def end(self) -> None:
        """Kill the process and all of its descendants. Any thread may call."""
        if not self._turn.locked():
            self._discard_child()
        elif child := self._child:
            child.kill()  # the call that is under way closes it

    def _clean_up(self) -> None:
        """Leave the trainer's other children alone. The workers of a host that has died end by themselves."""

    @staticmethod
    def _prepare() -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # the trainer gets it too, and still needs this step's scores


def allow_files_for(worker_count: int) -> None:
    """Raise a host's limit on open files by what its workers take."""
    if sys.platform == "linux":
        soft, hard = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (min(soft + _FILES_A_WORKER * worker_count, hard), hard))


class _Child:
    """One process of a `Worker`, as its parent sees it."""

    def __init__(self, job: Callable[..., Any], prepare: Callable[[], None]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = _CONTEXT.Process(target=_serve, args=[theirs, job, prepare, os.getpid()])
            self._process.start()
        self._root = psutil.Process(self._process.pid)  # which never signals a later process with the same id
        self._is_ready = False
        self._is_killed = False
        self._killing = threading.Lock()
        # At exit, multiprocessing would otherwise wait for the process.
        self._kill_at_exit = multiprocessing.util.Finalize(None, self.kill, exitpriority=0)
        self.status = 0

    def is_alive(self) -> bool:
        return not self._is_killed and self._process.is_alive()

    async def ask(self, request: bytes, timeout: float | None) -> bytes:
        if not self._is_ready:  # starting does not count towards the timeout
            await self._receive()
            self._is_ready = True
        await asyncio.get_running_loop().sock_sendall(self._socket, request)
        # Unlike `asyncio.timeout`, this takes an answer that came in time while the loop was busy forking.
        answer = asyncio.create_task(self._receive())
        try:
            await asyncio.wait([answer], timeout=timeout)
        finally:
            if answer.cancel():
                await asyncio.wait([answer])  # until the loop has let go of the socket
        if answer.cancelled():
            raise timed_out(timeout)
        return answer.result()

    def kill(self) -> None:
        with self._killing:
            if self._is_killed:
                return
            self._is_killed = True
            self._kill_at_exit.cancel()
            with suppress(psutil.Error):
                self._root.suspend()  # so that it starts no more processes, but still adopts orphans
            kill_descendants(self._root)
            if sys.platform == "darwin":  # where nothing adopts them
                with suppress(OSError):
                    os.killpg(self._root.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self.status = self._process.exitcode

    def close(self) -> None:
        self.kill()
        self._process.close()
        self._socket.close()

    async def _receive(self) -> bytes:
        return await self._read(int.from_bytes(await self._read(_HEADER_BYTES)))

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(data), 2**20))):
                raise EOFError
            data += part
        return bytes(data)


def timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"no result within its timeout of {timeout:g} s")


def _serve(connection: socket.socket, job: Callable[..., Any], prepare: Callable[[], None], parent: int) -> None:
    """The life of a worker process: answer each request, until it is killed."""
    try:
        _detach(connection, parent)
        prepare()
        answer = b""  # says that it is ready
        while True:
            connection.sendall(len(answer).to_bytes(_HEADER_BYTES) + answer)
            with connection.makefile("rb") as stream:
                args = pickle.load(stream)
            try:
                answer = pickle.dumps((job(*args), None))
            except Exception as error:
                answer = pickle.dumps((None, error))
            _tidy_after_call()
    finally:
        os._exit(1)  # without waiting for the threads and processes that a reward has left


def _detach(connection: socket.socket, parent: int) -> None:
    connection.setblocking(True)
    connection.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "fork"):
        os.setsid()
        os.register_at_fork(after_in_child=connection.close)  # its closing is how the parent learns of a crash
    adopt_orphans()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its threads are not forked, and it would wait for them
    threading.Thread(target=_exit_when_orphaned, args=[parent], daemon=True).start()


def _tidy_after_call() -> None:
    if hasattr(signal, "alarm"):
        signal.alarm(0)  # one that a reward has left set would end a later call
    reap_ended_children()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # graded code may have closed or replaced it
            stream.flush()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    kill_descendants(psutil.Process())
    os._exit(1)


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
