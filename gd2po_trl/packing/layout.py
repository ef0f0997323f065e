"""Lays sequences out in one row without padding, as a prefix tree: tokens that several begin with stand once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Value = TypeVar("Value")


class Branch(NamedTuple):
    """A sequence to place in the packed row, and the prefix that it shares with the previous one."""

    tokens: np.ndarray  # the whole sequence
    shared: int  # how many of them it takes from the branch before it
    first_position: int = 0


class Chain(NamedTuple):
    """The tokens of one sequence after its shared prefix, which stand together in the row."""

    length: int
    path: np.ndarray  # the place in the row of each of the sequence's tokens

    @property
    def shared(self) -> int:
        return len(self.path) - self.length


class Stretch(NamedTuple):
    """A node of the prefix tree: the tokens between two forks. The row has its descendants right after it."""

    start: int
    stop: int
    end: int  # of its descendants
    parent: int | None  # among the layout's stretches
    level: int


class RaggedIndex(NamedTuple):
    """The cumulative and longest lengths of queries and keys, for a variable-length attention kernel."""

    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "RaggedIndex":
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device) for lengths in (queries, keys)
        )
        return cls(query_starts, key_starts, max(queries), max(keys))


class PackedLayout:
    """The tokens, positions and paths of one packed row. Built on the host once a pass, so that no layer waits."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        self.device = device
        self.size = 0
        self.paths: list[np.ndarray] = []  # one a branch
        self.chains: list[Chain] = []
        self._memo: dict[tuple[object, ...], Any] = {}
        self.audit: Callable[..., None] | None = None  # a hook that gets the inputs of each attention call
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

    def remember(self, key: tuple[object, ...], work_out: Callable[[], Value]) -> Value:
        """Cache the result of `work_out` under `key`, so that the first layer computes it and the others reuse it."""
        if key not in self._memo:
            self._memo[key] = work_out()
        return self._memo[key]

    @cached_property
    def longest_path(self) -> int:
        return max(len(chain.path) for chain in self.chains)

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The tree's nodes in the order of the row, so that each comes after its parent."""
        before = {int(c.path[c.shared]): int(c.path[c.shared - 1]) + 1 if c.shared else None for c in self.chains}
        cuts = sorted({*before, *filter(None, before.values()), self.size})
        stretches: list[Stretch] = []
        stopping_at: dict[int | None, int] = {}
        for start, stop in pairwise(cuts):
            parent = stopping_at.get(before.get(start, start))
            stopping_at[stop] = len(stretches)
            stretches.append(Stretch(start, stop, stop, parent, 0 if parent is None else stretches[parent].level + 1))
        for index in reversed(range(len(stretches))):
            if (parent := stretches[index].parent) is not None:
                stretches[parent] = stretches[parent]._replace(end=max(stretches[parent].end, stretches[index].end))
        return stretches

    @cached_property
    def ends(self) -> np.ndarray:
        """(S,) where each token's descendants end. A token is on the paths of exactly those from itself up to there."""
        return np.concatenate([np.full(each.stop - each.start, each.end) for each in self.stretches])

    def joined_chains(self, longest: int) -> list[Chain]:
        """Join neighbouring chains up to `longest` tokens. A joined path has all that any of its tokens can see."""
        joined: list[Chain] = []
        for chain in self.chains:
            if joined and (length := joined[-1].length + chain.length) <= longest:
                joined[-1] = Chain(length, np.concatenate([joined[-1].path, chain.path[chain.shared :]]))
            else:
                joined.append(chain)
        return joined

    @cached_property
    def levels(self) -> list[list[int]]:
        """The indices of the stretches at each depth of the tree."""
        levels: list[list[int]] = [[] for _ in range(1 + max(each.level for each in self.stretches))]
        for index, stretch in enumerate(self.stretches):
            levels[stretch.level].append(index)
        return levels


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
