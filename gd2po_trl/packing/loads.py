"""What a set of rollouts costs in one pass, and how much a pass may hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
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


Place = tuple[int, int]  # a process, and a row there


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
