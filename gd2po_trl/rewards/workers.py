"""Runs a job in a worker process, where a timeout can end it and all that it has started.

Each worker has a socket of its own, since no pool at hand survives graded code. Pebble's never answers a call that
exits with status 0, and breaks for good when an idle worker is killed, as by a scheduler's SIGTERM. That of
`concurrent.futures` cannot end one call, fails all calls on a crash, and misses a crash that leaves a forked child.
"""

import asyncio
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import psutil

from gd2po_trl.rewards.failures import WorkerDied, finished_within

_ORPHAN_CHECK_SECONDS = 0.5
_HEADER_BYTES = 8
_FILES_A_WORKER = 3
# A forked worker starts at once, shares the trainer's memory, and can run a lambda. Elsewhere, forking is not safe.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_PR_SET_CHILD_SUBREAPER = 36


class Worker:
    """A process that runs `job`, one call at a time, and is replaced once it has ended. Only a `Host` may own one.

    What `job` returns or raises must be plain data, or an error of ours.
    """

    def __init__(self, job: Callable[..., Any]) -> None:
        self._job = job
        self._turn = asyncio.Lock()
        self._process: Any = None
        self._is_ready = False
        self._kill: Callable[[], object] = lambda: None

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
        """Return the pickled answer, or else the status with which the process has ended."""
        self._start()
        try:
            if not self._is_ready:  # starting does not count towards the timeout
                await self._receive()
                self._is_ready = True
            await asyncio.get_running_loop().sock_sendall(self._socket, request)
            return (await finished_within(timeout, self._receive())).result()
        except (EOFError, ConnectionError):
            return self._discard()
        except BaseException:
            self._discard()
            raise

    async def _receive(self) -> bytes:
        return await self._read(int.from_bytes(await self._read(_HEADER_BYTES)))

    async def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(data), 2**20))):
                raise EOFError
            data += part
        return bytes(data)

    def _start(self) -> None:
        """Start a new process, unless the last one is still alive."""
        if self._process is not None and self._process.is_alive():
            return
        self._discard()
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = _CONTEXT.Process(target=_serve, args=[theirs, self._job, self._prepare, os.getpid()])
            self._process.start()
        self._is_ready = False
        # It runs only once, and at exit at the latest, where multiprocessing would otherwise wait for the process.
        self._kill = Finalize(None, _kill_worker, [psutil.Process(self._process.pid)], exitpriority=0)

    def _discard(self) -> int:
        """Kill the process and its descendants, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._kill()
        process.join()
        self._socket.close()
        self._clean_up()
        return process.exitcode

    def _clean_up(self) -> None:
        """Kill the children of a worker that has crashed, which its host has adopted."""
        _kill_descendants(psutil.Process(), spared={worker.pid for worker in multiprocessing.active_children()})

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
            self._start()

    def end(self) -> None:
        """Kill the process and all of its descendants. Any thread may call."""
        self._kill()
        if not self._turn.locked():  # or else the call that is under way does so
            self._discard()

    def _clean_up(self) -> None:
        """Do nothing: a dead host's workers end by themselves, and the trainer's other children must stay."""

    @staticmethod
    def _prepare() -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # the trainer gets it too, and still needs this step's scores


def allow_files_for(worker_count: int) -> None:
    """Raise a host's limit on open files by what its workers take."""
    if sys.platform == "linux":
        soft, hard = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (min(soft + _FILES_A_WORKER * worker_count, hard), hard))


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
    """Give a new worker a session of its own, and have it end when its parent does."""
    connection.setblocking(True)
    connection.set_inheritable(False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "fork"):
        os.setsid()
        os.register_at_fork(after_in_child=connection.close)  # its closing is how the parent learns of a crash
    if sys.platform == "linux":  # adopt orphans, so that even a program that detaches itself stays a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its threads are not forked, and it would wait for them
    threading.Thread(target=_exit_when_orphaned, args=[parent], daemon=True).start()


def _tidy_after_call() -> None:
    """Clear what a call has left in its worker: an alarm, ended processes and buffered output."""
    if hasattr(signal, "alarm"):
        signal.alarm(0)  # one that a reward has left set would end a later call
    if sys.platform == "linux":  # collect adopted processes that have ended, or they fill the process table
        multiprocessing.active_children()  # first, since it would never learn of an end that we had collected
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # graded code may have closed or replaced it
            stream.flush()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    _kill_descendants(psutil.Process())
    os._exit(1)


def _kill_worker(worker: psutil.Process) -> None:
    with suppress(psutil.Error):
        worker.suspend()  # so that it starts no more processes, but still adopts orphans
        _kill_descendants(worker)
        worker.kill()
    if sys.platform == "darwin":  # where nothing adopts orphans, but they stay in the worker's process group
        with suppress(OSError):
            os.killpg(worker.pid, signal.SIGKILL)


def _kill_descendants(root: psutil.Process, spared: Container[int | None] = ()) -> None:
    """Kill the children of `root` whose ids are not `spared`, and all of theirs."""
    killed: set[psutil.Process] = set()
    while found := set(_descendants(root, spared)) - killed:  # one may have started another meanwhile
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


def _descendants(root: psutil.Process, spared: Container[int | None]) -> Iterator[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        for child in root.children():
            if child.pid not in spared:
                with suppress(psutil.NoSuchProcess):
                    yield from [child, *child.children(recursive=True)]
