"""Turns SIGTERM into a request to stop, which the trainer honours after the current optimizer step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator

EXIT_STATUS = 128 + signal.SIGTERM
# A scheduler signals every process of a job, and the launcher among them then passes it on again.
_ECHO_SECONDS = 1.0
_STDERR = 2


class _Listener:
    """Handles SIGTERM while a block is `listening`. A process has one listener, as it has one handler."""

    def __init__(self) -> None:
        self._received_at: float | None = None
        self._previous: Any = None  # the handler to put back; None while nobody listens
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._leave_child)

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may set a handler.
        if self._previous is not None or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._previous = signal.signal(signal.SIGTERM, self._receive) or signal.SIG_DFL
        try:
            yield
        finally:
            self._restore()

    def has_arrived(self) -> bool:
        """Whether this process has received SIGTERM."""
        return self._received_at is not None

    def is_requested(self, accelerator: Accelerator) -> bool:
        """Whether any process has received SIGTERM. All of them have to ask."""
        vote = torch.tensor(float(self.has_arrived()), device=accelerator.device)
        return bool(accelerator.reduce(vote, "sum").item())

    def _receive(self, *_: object) -> None:
        # Not through logging: the signal may have interrupted a write to the same stream.
        if self._received_at is None:
            self._received_at = time.monotonic()
            os.write(
                _STDERR, b"\nSIGTERM: saving after the current step. A second one exits at once, without saving.\n"
            )
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            os.write(_STDERR, b"\nSIGTERM again: exiting without saving.\n")
            os._exit(EXIT_STATUS)

    def _restore(self) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
        self._previous = self._received_at = None

    def _block(self) -> None:
        """Block SIGTERM until a forked child has dropped our handler, or a reward could not end its own children."""
        if self._previous is not None:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def _unblock(self) -> None:
        if self._previous is not None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    def _leave_child(self) -> None:
        if self._previous is not None:
            self._restore()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


sigterm = _Listener()
