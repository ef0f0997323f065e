"""Decides which rollouts each process computes in each pass, by what they cost. It is the same on every process."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

_BLOCK = 16  # prompts are compared by the hashes of so many tokens, so that no process needs another's tokens
# A layer's activations for one token, in hidden sizes; a rough figure for gated-MLP transformers.
_LAYER_ACTIVATIONS = 40
_HEAD_TILE_WIDTH = 32768  # TRL's head scores this much of the vocabulary at a time
_MARGIN = 0.85  # the share of the padded micro-batch's memory that a pass may fill, since the costs are estimates
Place = tuple[int, int]  # a process, and a row there
Plan = list[list[list[Place]]]  # by pass and then by process, the rows to compute. Every process runs every pass.

_CANDIDATES = 8  # so many of the emptiest passes are tried for a group, since it may share a prefix with one


class Rollout(NamedTuple):
    """A rollout's token ids without padding, and the position id of its first token."""

    prompt: np.ndarray
    completion: np.ndarray
    first_position: int


def unpadded(input_ids: Tensor, attention_mask: Tensor, completion_width: int, keep_positions: bool) -> list[Rollout]:
    """Strip a batch's padding. With `keep_positions`, left padding still shifts the positions, as it does in TRL."""
    ids, mask = torch.stack([input_ids, attention_mask.to(input_ids.dtype)]).cpu().numpy()
    prompt_width = ids.shape[1] - completion_width
    starts, stops = prompt_width - mask[:, :prompt_width].sum(1), prompt_width + mask[:, prompt_width:].sum(1)
    return [
        Rollout(row[start:prompt_width], row[prompt_width:stop], int(start) * keep_positions)
        for row, start, stop in zip(ids, starts, stops, strict=True)
    ]


class Row(NamedTuple):
    """A rollout as the planner sees it: hashes and lengths in place of tokens."""

    prompt: int  # a hash
    blocks: frozenset[int]  # a hash of the prompt up to the end of each whole block
    prompt_length: int
    completion_length: int
    live: bool = True  # False for a rollout that the update may skip

    @property
    def length(self) -> int:
        return self.prompt_length + self.completion_length


def describe(rollouts: Sequence[Rollout], live: Sequence[bool] | None = None) -> list[Row]:
    """Summarize each rollout as a `Row`, hashing each distinct prompt once."""
    known: dict[tuple[int, bytes], tuple[int, frozenset[int]]] = {}
    rows = []
    for index, (prompt, completion, first_position) in enumerate(rollouts):
        if (key := (first_position, prompt.tobytes())) not in known:
            tokens = prompt.tolist()
            pieces = (tokens[start : start + _BLOCK] for start in range(0, len(tokens) + 1, _BLOCK))
            _, *blocks, whole = accumulate(pieces, lambda head, piece: hash((head, *piece)), initial=first_position)
            known[key] = whole, frozenset(blocks)
        rows.append(Row(*known[key], len(prompt), len(completion), live is None or live[index]))
    return rows


@dataclass
class Load:
    """A set of rollouts in one packed row. `tokens` is an upper bound: it assumes that completions share nothing."""

    places: list[Place] = field(default_factory=list)
    blocks: set[int] = field(default_factory=set)
    tails: dict[int, int] = field(default_factory=dict)  # by prompt, its tokens after the last whole block
    tokens: int = 0
    attended: int = 0
    scored: int = 0

    @classmethod
    def of(cls, place: Place, row: Row) -> "Load":
        tails = {row.prompt: row.prompt_length % _BLOCK}
        return cls([place], set(row.blocks), tails, row.length, row.length, row.completion_length)

    @classmethod
    def of_all(cls, loads: Iterable["Load"]) -> "Load":
        total = cls()
        for load in loads:
            total.add(load)
        return total

    def tokens_with(self, other: "Load") -> int:
        """The token count after adding `other`, with the prompt blocks that both have counted once."""
        tails = sum(length for prompt, length in other.tails.items() if prompt not in self.tails)
        return self.tokens + _BLOCK * len(other.blocks - self.blocks) + tails + other.scored

    def add(self, other: "Load") -> None:
        self.tokens = self.tokens_with(other)
        self.places += other.places
        self.blocks |= other.blocks
        self.tails |= other.tails
        self.attended += other.attended
        self.scored += other.scored


@dataclass(frozen=True)
class MemoryModel:
    """Rough bytes that a pass holds for each token that it computes, attends to, and scores."""

    computed: int
    attended: int
    scored: int

    @classmethod
    def for_model(cls, config: PreTrainedConfig, device: torch.device, checkpointing: bool) -> "MemoryModel":
        width = 2 * getattr(config, "hidden_size", 1024)
        layers = getattr(config, "num_hidden_layers", 24)
        open_layers = 1 if checkpointing else layers
        return cls(
            computed=width * (layers + _LAYER_ACTIVATIONS * open_layers),
            attended=4 * width * open_layers,  # keys, values and their gradients
            scored=min(config.vocab_size, _HEAD_TILE_WIDTH) * (2 if device.type == "cuda" else 16),
        )


class Capacity:
    """How much one pass holds: `token_budget` tokens, or else what fits the largest padded micro-batch's memory."""

    def __init__(
        self, memory: MemoryModel, rows: Sequence[Row], micro_batch_size: int, token_budget: int | None
    ) -> None:
        self.micro_batch_size = micro_batch_size
        self.token_budget = token_budget
        self._memory = memory
        prompt, completion = max(row.prompt_length for row in rows), max(row.completion_length for row in rows)
        padded_row = (memory.computed + memory.attended) * (prompt + completion) + memory.scored * completion
        self._bytes = _MARGIN * micro_batch_size * padded_row

    def passes_for(self, load: Load, more: Load) -> float:
        """The number of passes, as a fraction, that `load` and `more` fill together."""
        tokens = load.tokens_with(more)
        if self.token_budget:
            return tokens / self.token_budget
        attended, scored = load.attended + more.attended, load.scored + more.scored
        needed = self._memory.computed * tokens + self._memory.attended * attended + self._memory.scored * scored
        return min(needed / self._bytes, (len(load.places) + len(more.places)) / self.micro_batch_size)

    def fits(self, load: Load, more: Load) -> bool:
        """Whether `more` fits in one pass with `load`. Anything fits an empty pass, since it cannot be split."""
        return not load.places or self.passes_for(load, more) <= 1


def plan_packed(rows_by_process: Sequence[Sequence[Row]], capacity: Capacity, tied: bool, may_move: bool) -> Plan:
    """Plan the fewest packed passes that fit `capacity`, of about equal size.

    Groups stay whole where they fit. With `tied`, micro-batches stay whole instead, whatever their size. With
    `may_move`, a process may compute another's rows.
    """
    split = _micro_batches if tied else _groups
    units = [split(process, rows, capacity) for process, rows in enumerate(rows_by_process)]
    best = _fewest_passes(units, 1, capacity)
    if may_move and len(units) > 1:
        moved = _fewest_passes([[unit for own in units for unit in own]], len(units), capacity)
        best = min(best, moved, key=lambda passes: sum(max(load.tokens for load in loads) for loads in passes))
    return [[load.places for load in loads] for loads in best]


def _groups(process: int, rows: Sequence[Row], capacity: Capacity) -> list[Load]:
    parts_by_prompt: dict[int, list[Load]] = defaultdict(lambda: [Load()])
    for index, row in enumerate(rows):
        if row.live:
            parts = parts_by_prompt[row.prompt]
            load = Load.of((process, index), row)
            if not capacity.fits(parts[-1], load):
                parts.append(Load())
            parts[-1].add(load)
    return [part for parts in parts_by_prompt.values() for part in parts]


def _micro_batches(process: int, rows: Sequence[Row], capacity: Capacity) -> list[Load]:
    loads = [Load.of((process, index), row) for index, row in enumerate(rows)]
    size = capacity.micro_batch_size
    return [Load.of_all(loads[start : start + size]) for start in range(0, len(loads), size)]


def _fewest_passes(pools: list[list[Load]], processes_per_pool: int, capacity: Capacity) -> list[list[Load]]:
    least = max(min(capacity.passes_for(Load(), Load.of_all(pool)), len(pool)) for pool in pools)
    count = max(math.ceil(least / processes_per_pool), 1)
    while True:
        spread = [_spread(pool, count * processes_per_pool, capacity) for pool in pools]
        if all(spread):
            # The loads are sorted, so those that run side by side are alike.
            starts = range(0, count * processes_per_pool, processes_per_pool)
            return [[load for loads in spread for load in loads[at : at + processes_per_pool]] for at in starts]
        count += 1 + count // 16


def _spread(units: list[Load], count: int, capacity: Capacity) -> list[Load]:
    """Spread `units` greedily and evenly over `count` loads, returned largest first. Empty if they do not fit."""
    loads = [Load() for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for unit in sorted(units, key=lambda unit: -unit.tokens):
        tried = [heapq.heappop(emptiest)[1] for _ in range(min(_CANDIDATES, count))]
        fitting = [index for index in tried if capacity.fits(loads[index], unit)]
        if not fitting:
            return []
        loads[min(fitting, key=lambda index: loads[index].tokens_with(unit))].add(unit)
        for index in tried:
            heapq.heappush(emptiest, (loads[index].tokens, index))
    return sorted(loads, key=lambda load: -load.tokens)


def plan_padded(rows_by_process: Sequence[Sequence[Row]], capacity: Capacity, prompt_widths: Sequence[int]) -> Plan:
    """Plan padded passes as in TRL, over the live rows sorted by length, so that each pass has little padding."""
    passes_by_process = []
    for process, (rows, prompt_width) in enumerate(zip(rows_by_process, prompt_widths, strict=True)):
        passes: list[list[Place]] = [[]]
        for index in _by_length(rows):
            if rows[index].live:
                width = prompt_width + rows[index].completion_length
                most_rows = capacity.token_budget // width if capacity.token_budget else capacity.micro_batch_size
                if len(passes[-1]) >= max(most_rows, 1):
                    passes.append([])
                passes[-1].append((process, index))
        passes_by_process.append(passes)
    return [list(side_by_side) for side_by_side in zip_longest(*passes_by_process, fillvalue=[])]


def micro_batches_of(rows: Sequence[Row], size: int, by_length: bool) -> list[list[int]]:
    """Split row indices into fixed micro-batches, for a loss that depends on which rollouts share one."""
    order = _by_length(rows) if by_length else list(range(len(rows)))
    return [order[start : start + size] for start in range(0, len(order), size)]


def _by_length(rows: Sequence[Row]) -> list[int]:
    return sorted(range(len(rows)), key=lambda index: rows[index].completion_length)
