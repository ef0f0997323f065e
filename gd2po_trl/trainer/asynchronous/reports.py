"""What the rollout process tells the trainer. It travels in the queue of samples, so it is in step with them."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty
from typing import Any

from torch import Tensor

from gd2po_trl.trainer.asynchronous.window import Estimate


@dataclass
class GroupReport:
    rewards: Tensor  # (G, M)
    estimate: Estimate
    source: object
    columns: dict[str, list[Any]]  # for the completions table
    metrics: list[tuple[str, float]]
    warnings: list[str]
    state: dict[str, Any]  # of the window, with this group in it


def sealed(message: GroupReport | Exception) -> bytes:
    """torch would send a tensor as a handle, which dies with the sender."""
    return pickle.dumps(message)


class SamplesOnly:
    """Stands in for the queue of samples. It hands each report to `receive`, and raises an error that comes."""

    def __init__(self, queue: Any, receive: Callable[[GroupReport], None], on_idle: Callable[[], None]) -> None:
        self._queue, self._receive, self._on_idle = queue, receive, on_idle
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
