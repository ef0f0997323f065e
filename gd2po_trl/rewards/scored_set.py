"""An evaluation set with its sampled and scored completions, whoever has sampled them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets.fingerprint import Hasher
from torch import Tensor

from gd2po_trl.common.files import digest, without_nan
from gd2po_trl.goals.evidence import Evidence, PromptScore
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.rewards.text import Completion, Prompt, transcript

Scores = Mapping[str, PromptScore]  # of one row, by reward


class ScoredRollout(NamedTuple):
    """One completion of a held-out prompt, in plain values."""

    prompt: str  # as a person reads it, with an environment's observation
    completion: str  # with tool calls and their results
    rewards: dict[str, float | None]
    failed: list[str]  # the rewards whose call has failed, even if `on_error` has given them a score
    tokens: int
    is_cut_off: bool

    @property
    def unscored(self) -> list[str]:
        return [name for name in self.failed if self.rewards[name] is None]


def scored_rollouts(
    batch: ScoredBatch, texts: Sequence[tuple[Prompt, Completion]], is_cut_off: Sequence[bool]
) -> list[ScoredRollout]:
    """Take a batch apart. `texts` has each rollout's prompt and completion."""
    columns = zip(
        texts, batch.rewards.tolist(), batch.failures.tolist(), batch.lengths.tolist(), is_cut_off, strict=True
    )
    return [
        ScoredRollout(
            transcript(prompt),
            transcript(completion),
            dict(zip(batch.names, without_nan(values), strict=True)),
            [name for name, has_failed in zip(batch.names, failures, strict=True) if has_failed],
            tokens,
            is_cut,
        )
        for (prompt, completion), values, failures, tokens, is_cut in columns
    ]


@dataclass(frozen=True)
class ScoredSet:
    """The rollouts of each row of an evaluation set."""

    samples: Sequence[Sequence[ScoredRollout]]  # by row
    identities: Sequence[str]  # by row
    ranges: Mapping[str, Range | None]  # of every reward, in their order
    overlong: int = 0  # the rows that were dropped for their prompt's length
    slices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column of the data, each row's
    start: Sequence[Scores | None] = ()  # by row, of the model before training

    @property
    def cut_off(self) -> float:
        """The share of the replies that ran out of tokens."""
        return float(np.mean([each.is_cut_off for row in self.samples for each in row]))

    def rewards(self) -> Tensor:
        """(rows, samples, M), with NaN for a missing reward."""
        values = [[[each.rewards[name] for name in self.ranges] for each in row] for row in self.samples]
        return torch.from_numpy(np.array(values, dtype=float))

    def evidence(self) -> dict[str, Evidence]:
        """What the set shows about each reward."""
        return {
            name: Evidence.of_samples(
                self.identities,
                [[each.rewards[name] for each in row] for row in self.samples],
                [[name in each.failed for each in row] for row in self.samples],
                known_range,
            ).with_context(self.slices, [(each or {}).get(name) for each in self.start])
            for name, known_range in self.ranges.items()
        }

    def scores_by_row(self) -> list[Scores]:
        """Each row's scores, as another set takes them for its `start`."""
        rows = {name: each.rows for name, each in self.evidence().items()}
        return [
            {name: each[row]._replace(slices={}) for name, each in rows.items()} for row in range(len(self.samples))
        ]


def identity_of(row: Mapping[str, Any], has_environment: bool) -> str:
    """A digest that two rows share if they pose the same task: their prompt's, unless the model sees more than that."""
    images = [row.get("image"), *(row.get("images") or ())]
    pixels = [image.tobytes() if hasattr(image, "tobytes") else image for image in images if image is not None]
    task = {key: value for key, value in row.items() if key not in ("image", "images")}
    identity = digest(task if has_environment else row.get("prompt"))
    return digest([identity, *map(Hasher.hash, pixels)]) if pixels else identity
