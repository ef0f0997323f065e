"""Lays sequences out in one row without padding, as a prefix tree: tokens that several begin with stand once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Branch(NamedTuple):
    """A sequence to place in the packed row, and the prefix that it shares with the previous one."""

    tokens: np.ndarray  # the whole sequence
    shared: int  # how many of them it takes from the branch before it
    first_position: int = 0


class Chain(NamedTuple):
    """The tokens that one sequence adds to the row. They attend to its whole path."""

    length: int
    path: np.ndarray  # the place in the row of each of the sequence's tokens

    @property
    def shared(self) -> int:
        return len(self.path) - self.length


class RaggedIndex(NamedTuple):
    """The cumulative and longest lengths of queries and keys, for a variable-length attention kernel."""

    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int


class PackedLayout:
    """The tokens, positions and paths of one packed row. Built on the host once a pass, so that no layer waits."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.device = device
        self.size = 0
        self.paths: list[np.ndarray] = []  # one a branch
        self.chains: list[Chain] = []
        self.memo: dict[tuple[object, ...], Any] = {}  # what the first layer works out for the others
        self.witness: Callable[..., None] | None = None  # a hook that gets the inputs of each attention call
        path = np.zeros(0, dtype=np.int64)
        for branch in branches:
            length = len(branch.tokens) - branch.shared
            path = np.concatenate([path[: branch.shared], np.arange(self.size, self.size + length)])
            self.size += length
            self.paths.append(path)
            if length:
                self.chains.append(Chain(length, path))
        self.tokens = self.tensor([branch.tokens[branch.shared :] for branch in branches])  # (S,)
        self.positions = self.tensor([np.arange(b.shared, len(b.tokens)) + b.first_position for b in branches])  # (S,)

    @classmethod
    def of(
        cls, sequences: Sequence[np.ndarray], device: torch.device, first_positions: Sequence[int] | None = None
    ) -> "PackedLayout":
        """Pack `sequences` as a prefix tree, with `paths` in their order. Tokens at different positions stay apart."""
        firsts = first_positions or [0] * len(sequences)
        # Once they are sorted, a sequence shares no more with any earlier one than with its neighbour.
        order = sorted(range(len(sequences)), key=lambda row: (firsts[row], sequences[row].tobytes()))
        branches: list[Branch] = []
        for row in order:
            follows = branches and branches[-1].first_position == firsts[row]
            shared = _common_length(branches[-1].tokens, sequences[row]) if follows else 0
            branches.append(Branch(sequences[row], shared, firsts[row]))
        layout = cls(branches, device)
        layout.paths = [layout.paths[place] for place in np.argsort(order)]
        return layout

    def tensor(self, parts: Sequence[np.ndarray]) -> Tensor:
        """Concatenate `parts` into one tensor on the layout's device."""
        return torch.from_numpy(np.concatenate(parts)).to(self.device)

    @cached_property
    def keys(self) -> Tensor | None:
        """The row index of every chain's keys: their paths, end to end. None where that is the row itself."""
        return self.tensor([chain.path for chain in self.chains]) if any(c.shared for c in self.chains) else None

    @cached_property
    def ragged(self) -> RaggedIndex:
        """The chains as a variable-length attention kernel takes them."""
        queries, keys = [chain.length for chain in self.chains], [len(chain.path) for chain in self.chains]
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(self.device) for lengths in (queries, keys)
        )
        return RaggedIndex(query_starts, key_starts, max(queries), max(keys))


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
