"""Lays the rollouts of a pass out in one row without padding: each prompt, then its completions."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from gd2po_trl.packing.planning import Row


class Segment(NamedTuple):
    length: int
    prompt: int | None  # the segment that this one also attends to


class PackedLayout:
    """Where each token of a padded (B, T) batch goes. Built on the host once a pass, so no layer waits for it.

    A completion's last token predicts nothing and is left out. A row without completion tokens is left out whole.
    """

    def __init__(self, rows: Sequence[Row], prompt_width: int, width: int, device: torch.device) -> None:
        self.device = device
        self.segments: list[Segment] = []
        self.masks: dict[tuple[object, ...], Tensor] = {}  # shared by the layers; see attention.py
        sources, predictors, targets = [], [], []
        offset = 0
        wanted = [(index, row) for index, row in enumerate(rows) if row.completion_length]
        # Every process must run the model even so.
        wanted = wanted or [(0, Row(prompt=0, prompt_length=1, completion_length=1))]
        for _, grouped in groupby(wanted, key=lambda item: item[1].prompt):
            members = list(grouped)
            first_index, first = members[0]
            prompt_end = first_index * width + prompt_width
            sources.append(torch.arange(prompt_end - first.prompt_length, prompt_end))
            offset += first.prompt_length
            last_of_prompt = torch.tensor([offset - 1])
            for index, row in members:
                tokens = torch.arange(row.completion_length) + index * width + prompt_width
                sources.append(tokens[:-1])
                targets.append(tokens)
                predictors += [last_of_prompt, torch.arange(offset, offset + len(tokens) - 1)]
                offset += len(tokens) - 1
            self._add_segments(first.prompt_length, [row.completion_length - 1 for _, row in members])

        self.sources = torch.cat(sources).to(device)  # (S,) flat place in the batch of each packed token
        self.targets = torch.cat(targets).to(device)  # (C,) flat place in the batch of each completion token
        self.predictors = torch.cat(predictors).to(device)  # (C,) the packed token that predicts it

    def _add_segments(self, prompt_length: int, completion_lengths: list[int]) -> None:
        lengths = [length for length in completion_lengths if length]
        if len(lengths) <= 1:  # nothing to share: one ordinary causal sequence
            self.segments.append(Segment(prompt_length + sum(lengths), None))
            return
        prompt = len(self.segments)
        self.segments += [Segment(prompt_length, None), *(Segment(length, prompt) for length in lengths)]

    @cached_property
    def ragged(self) -> "RaggedIndex":
        """The same layout as a variable-length attention kernel takes it."""
        starts = [0, *accumulate(segment.length for segment in self.segments)]
        spans = [torch.arange(starts[i], starts[i + 1]) for i in range(len(self.segments))]
        keys = [
            span if segment.prompt is None else torch.cat([spans[segment.prompt], span])
            for span, segment in zip(spans, self.segments, strict=True)
        ]
        return RaggedIndex(
            keys=torch.cat(keys).to(self.device),
            query_starts=torch.tensor(starts, dtype=torch.int32).to(self.device),
            key_starts=torch.tensor([0, *accumulate(map(len, keys))], dtype=torch.int32).to(self.device),
            longest_query=max(map(len, spans)),
            longest_key=max(map(len, keys)),
        )


class RaggedIndex(NamedTuple):
    keys: Tensor  # the packed tokens that each segment attends to, one segment after another
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int
