"""What the rollout process tells the trainer. It travels in the queue of samples, so it is in step with them."""

import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty
from typing import Any

from gd2po_trl.pipeline.advantage_pipeline import Estimate
from gd2po_trl.rewards.scored_batch import ScoredBatch


@dataclass
class GroupReport:
    """One scored group, for the trainer's log and checkpoints."""

    scored: ScoredBatch  # its `log` has the columns of the completions table
    estimate: Estimate
    warnings: list[str]
    state: dict[str, Any]  # of the window, with this group in it


def pickled(message: GroupReport | Exception) -> bytes:
    """Pickle a message for the queue, in which torch would send a tensor as a handle that dies with the sender."""
    return pickle.dumps(message)


class SamplesOnly:
    """Stands in for the queue of samples. It hands each report to `receive`, and raises an error that comes.

    TRL reads ahead: it empties the queue before each sample that it trains on. So a message waits here until TRL has
    used as many samples as came before it, or the log and the checkpoints would be ahead of the model.
    """

    def __init__(self, queue: Any, receive: Callable[[GroupReport], None], on_idle: Callable[[], None]) -> None:
        self._queue = queue
        self._receive = receive
        self._on_idle = on_idle
        self._read_ahead: deque[bytes | None] = deque()  # the messages, and None for each sample between them
        self.has_failed = False

    def get(self, timeout: float | None = None) -> Any:
        """Wait for a sample. TRL does so only when it has used all that it holds."""
        while True:
            self._deliver_due_messages()
            try:
                item = self._note(self._queue.get(timeout=timeout))
            except Empty:
                self._on_idle()
                raise
            if not isinstance(item, bytes):
                return item

    def get_nowait(self) -> Any:
        try:
            while isinstance(item := self._note(self._queue.get_nowait()), bytes):
                pass
        except Empty:  # now TRL uses one sample
            self._deliver_due_messages()
            self._read_ahead.popleft()
            raise
        return item

    def _note(self, item: Any) -> Any:
        if not isinstance(item, int):  # the id of a group without samples
            self._read_ahead.append(item if isinstance(item, bytes) else None)
        return item

    def _deliver_due_messages(self) -> None:
        while self._read_ahead and (due := self._read_ahead[0]) is not None:
            self._read_ahead.popleft()
            if isinstance(message := pickle.loads(due), Exception):
                self.has_failed = True
                raise message
            self._receive(message)

    def qsize(self) -> int:
        return self._queue.qsize()
