"""What the rollout process tells the trainer. It travels in the queue of samples, so it is in step with them."""

import pickle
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
    """Stands in for the queue of samples. It hands each report to `receive`, and raises an error that comes."""

    def __init__(self, queue: Any, receive: Callable[[GroupReport], None], on_idle: Callable[[], None]) -> None:
        self._queue = queue
        self._receive = receive
        self._on_idle = on_idle
        self.has_failed = False

    def get(self, timeout: float | None = None) -> Any:
        while isinstance(item := self._next(timeout), bytes):
            if isinstance(message := pickle.loads(item), Exception):
                self.has_failed = True
                raise message
            self._receive(message)
        return item

    def _next(self, timeout: float | None) -> Any:
        try:
            return self._queue.get(timeout=timeout)
        except Empty:
            self._on_idle()
            raise

    def qsize(self) -> int:
        return self._queue.qsize()
