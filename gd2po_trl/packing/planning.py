"""Decides how many micro-batches one forward pass takes. Plain Python, and the same on every process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# A layer's activations for one token, in hidden sizes; a rough figure for gated-MLP transformers.
_LAYER_ACTIVATIONS = 40
_HEAD_TILE_WIDTH = 32768  # TRL's head scores this much of the vocabulary at a time
_MARGIN = 0.85  # the share of the padded micro-batch's memory that a pass may fill, since the costs are estimates


class Row(NamedTuple):
    prompt: int  # equal for neighbours that have the same prompt
    prompt_length: int
    completion_length: int
    live: bool = True


def describe_rows(prompt_ids: Tensor, prompt_mask: Tensor, completion_mask: Tensor, live: Tensor | None) -> list[Row]:
    changes = ((prompt_ids[1:] != prompt_ids[:-1]) | (prompt_mask[1:] != prompt_mask[:-1])).any(1)
    prompts = torch.cat([changes.new_zeros(1), changes]).cumsum(0)
    flags = torch.ones_like(prompts) if live is None else live.long()
    table = torch.stack([prompts, prompt_mask.sum(1), completion_mask.sum(1), flags], dim=1).tolist()
    return [Row(prompt, before, after, bool(flag)) for prompt, before, after, flag in table]


def count_tokens(rows: Sequence[Row], shared: bool) -> int:
    """The real tokens of `rows`, with each prompt counted once when `shared`."""
    prompts = {row.prompt if shared else index: row.prompt_length for index, row in enumerate(rows)}
    return sum(prompts.values()) + sum(row.completion_length for row in rows)


@dataclass(frozen=True)
class MemoryModel:
    """Rough bytes that a pass holds for each token that it computes, attends to, and scores."""

    computed: int
    attended: int
    scored: int
    shared: bool

    @classmethod
    def for_model(
        cls, config: PreTrainedConfig, device: torch.device, checkpointing: bool, shared: bool
    ) -> "MemoryModel":
        width, layers = 2 * getattr(config, "hidden_size", 1024), getattr(config, "num_hidden_layers", 24)
        open_layers = 1 if checkpointing else layers
        return cls(
            computed=width * (layers + _LAYER_ACTIVATIONS * open_layers),
            attended=4 * width * open_layers,  # keys, values and their gradients
            scored=min(config.vocab_size, _HEAD_TILE_WIDTH) * (2 if device.type == "cuda" else 16),
            shared=shared,
        )

    def padded(self, rows: Sequence[Row], count: int) -> int:
        """For `count` rows, each padded to the longest prompt and the longest completion of `rows`."""
        prompt = max((row.prompt_length for row in rows), default=0)
        completion = max((row.completion_length for row in rows), default=0)
        return count * ((self.computed + self.attended) * (prompt + completion) + self.scored * completion)

    def fits(self, rows: Sequence[Row], whole_batch: Sequence[Row], micro_batch_size: int) -> bool:
        """Whether the live ones of `rows` need no more than the largest padded micro-batch of `whole_batch`."""
        live = [row for row in rows if row.live]
        if not self.shared:
            return len(live) <= micro_batch_size
        needed = (
            self.computed * count_tokens(live, shared=True)
            + self.attended * count_tokens(live, shared=False)
            + self.scored * sum(row.completion_length for row in live)
        )
        return needed <= _MARGIN * self.padded(whole_batch, micro_batch_size)


def end_of_pass(
    rows_by_process: Sequence[Sequence[Row]], start: int, limit: int, size: int, memory: MemoryModel
) -> int:
    """The row at which the pass that begins at `start` ends: after one or more micro-batches of `size`, by `limit`.

    A pass grows while it fits on every process, and then ends where it cuts through no group, if it can.
    """
    stop, last_clean_stop = min(start + size, limit), None
    while stop < limit:
        if not any(_cuts_a_group(rows, start, stop, limit) for rows in rows_by_process):
            last_clean_stop = stop
        further = min(stop + size, limit)
        if not all(_can_grow(rows, start, stop, further, size, memory) for rows in rows_by_process):
            return last_clean_stop or stop
        stop = further
    return stop


def _can_grow(rows: Sequence[Row], start: int, stop: int, further: int, size: int, memory: MemoryModel) -> bool:
    # Joining a stretch that has nothing to compute costs nothing, however large the other one is.
    if not any(row.live for row in rows[start:stop]) or not any(row.live for row in rows[stop:further]):
        return True
    return memory.fits(rows[start:further], rows, size)


def _cuts_a_group(rows: Sequence[Row], start: int, stop: int, limit: int) -> bool:
    before = next((row for row in reversed(rows[start:stop]) if row.live), None)
    after = next((row for row in rows[stop:limit] if row.live), None)
    return before is not None and after is not None and before.prompt == after.prompt
