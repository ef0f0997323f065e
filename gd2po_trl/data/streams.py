"""Lets several processes read one stream as they read a table."""

from collections.abc import Iterator
from typing import Any

import datasets
import torch


class WholeStream(torch.utils.data.IterableDataset):
    """A stream that every process reads in full, so that accelerate gives each its slice of every batch.

    Of a `datasets` stream with several shards, accelerate would give each process its own shards. But TRL has already
    repeated each prompt for its group, so groups would mix prompts, and the processes would end at different batches.
    """

    def __init__(self, stream: datasets.IterableDataset) -> None:
        self._stream = stream
        self.rows_read = 0  # in the latest pass, without the repeats that accelerate adds to fill its last batch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.rows_read = 0
        for row in self._stream:
            self.rows_read += 1
            yield row

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)
