"""`Scores`: every reward of every sample of a set's prompts, and the one format in which they are stored."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pydantic
from numpy.typing import NDArray

from gd2po_trl.common.files import DamagedFile, digest, without_nan, write_json
from gd2po_trl.data.preprocessing import prompt_identity, row_digest
from gd2po_trl.evaluation.key import Key
from gd2po_trl.goals.goal import LengthRange, Range
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.rewards.text import transcript
from gd2po_trl.runs.migrations import read_current


class Rollout(NamedTuple):
    """One sampled and scored completion, in plain values."""

    prompt: str  # as a person reads it, with an environment's observation
    completion: str  # with tool calls and their results
    rewards: dict[str, float | None]
    failed: list[str]  # the rewards whose call has failed, even if `on_error` has given them a score
    tokens: int | None = None
    is_cut_off: bool = False

    @classmethod
    def of_batch(cls, batch: ScoredBatch, texts: Sequence[tuple[Any, Any, bool]]) -> list["Rollout"]:
        """Take a batch apart. `texts` has each rollout's prompt and completion, and whether that was cut off."""
        columns = zip(texts, batch.rewards.tolist(), batch.failures.tolist(), batch.lengths.tolist(), strict=True)
        return [
            cls(
                transcript(prompt),
                transcript(completion),
                dict(zip(batch.names, without_nan(values), strict=True)),
                list(compress(batch.names, failures)),
                tokens,
                is_cut_off,
            )
            for (prompt, completion, is_cut_off), values, failures, tokens in columns
        ]

    @property
    def unscored(self) -> list[str]:
        """The rewards that have no value because their call has failed."""
        return [name for name in self.failed if self.rewards[name] is None]


class RowId(NamedTuple):
    """Digests of one row of a set, so that no text is stored."""

    prompt: str  # pairs the row with another run's
    identity: str  # of all that the model sees. Rows that share it count as one prompt
    key: str  # of all columns, since those may change its scores. Empty in a `start` that has not measured the row

    @classmethod
    def of(cls, row: Mapping[str, Any], has_environment: bool) -> "RowId":
        return cls(digest(row.get("prompt")), prompt_identity(row, has_environment), row_digest(row))


@dataclass(frozen=True, eq=False)
class Scores:
    """One evaluation set as a table of P rows, K samples of each, and M rewards."""

    rows: Sequence[RowId]
    ranges: Mapping[str, Range | None]  # by reward, in the table's order
    values: NDArray[np.float64]  # (P, K, M), with NaN for a missing reward
    failed: NDArray[np.bool_]  # (P, K, M) whether the call has failed, even if `on_error` has given it a score
    slices: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column of the data, each row's
    start: "Scores | None" = None  # the same rows, as the model before training has answered them
    averaged: Collection[str] = ()  # the rewards of which a file has only each row's mean, so that no share is known
    key: Key = field(default_factory=Key)
    rollouts: Sequence[Sequence[Rollout]] = ()  # by row. They hold the texts, so they are not stored

    @classmethod
    def of_rollouts(
        cls,
        rows: Sequence[RowId],
        rollouts: Sequence[Sequence[Rollout]],
        ranges: Mapping[str, Range | None],
        **more: Any,
    ) -> "Scores":
        values = np.array([[[each.rewards[name] for name in ranges] for each in row] for row in rollouts], dtype=float)
        failed = np.array([[[name in each.failed for name in ranges] for each in row] for row in rollouts], dtype=bool)
        return cls(rows, ranges, values, failed, rollouts=rollouts, **more)

    def of(self, reward: str) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """One reward's (P, K) values, and which of its calls have failed."""
        column = list(self.ranges).index(reward)
        return self.values[..., column], self.failed[..., column]

    def applies(self, reward: str) -> NDArray[np.bool_]:
        """(P,) whether the reward has a value or a failed call in each row."""
        values, failed = self.of(reward)
        return np.asarray((~np.isnan(values) | failed).any(1))

    def row_means(self, reward: str) -> NDArray[np.float64]:
        """(P,) each row's mean over its samples, with NaN where none has a value."""
        return mean_of_samples(self.of(reward)[0])

    def only(self, indices: Sequence[int]) -> "Scores":
        """The scores of the rows with these indices."""
        return replace(
            self,
            rows=[self.rows[index] for index in indices],
            values=self.values[list(indices)],
            failed=self.failed[list(indices)],
            slices={column: [names[index] for index in indices] for column, names in self.slices.items()},
            start=self.start and self.start.only(indices),
            rollouts=[self.rollouts[index] for index in indices] if self.rollouts else (),
        )

    def with_start(self, measured: Iterable["Scores"]) -> "Scores":
        """These scores, with each row's start looked up by its key among those that were `measured` before training."""
        if not (tables := list(measured)):
            return self
        places = {row.key: (table, index) for table in tables for index, row in enumerate(table.rows)}
        values = np.full((len(self.rows), *tables[0].values.shape[1:]), np.nan)
        failed = np.zeros(values.shape, dtype=bool)
        for index, row in enumerate(self.rows):
            if row.key in places:
                table, place = places[row.key]
                values[index], failed[index] = table.values[place], table.failed[place]
        rows = [row if row.key in places else row._replace(key="") for row in self.rows]
        return replace(self, start=Scores(rows, tables[0].ranges, values, failed, key=tables[0].key))

    @property
    def whole_start(self) -> "Scores | None":
        """The `start`, if it has measured every row."""
        return self.start if self.start and all(row.key for row in self.start.rows) else None

    def without_rewards(self, is_left_out: Callable[[str], bool]) -> "Scores":
        is_kept = [not is_left_out(name) for name in self.ranges]
        ranges = dict(compress(self.ranges.items(), is_kept))
        return replace(self, ranges=ranges, values=self.values[..., is_kept], failed=self.failed[..., is_kept])

    @property
    def cut_off(self) -> float:
        """The share of the `rollouts` that ran out of tokens."""
        return fmean(each.is_cut_off for row in self.rollouts for each in row)


def mean_of_samples(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """(P,) the mean of each row of (P, K) values, which leaves NaN out, and is NaN where nothing is left."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, 1) / (~np.isnan(values)).sum(1)


@dataclass
class _StoredScores:
    """One set in a file. A row's list of values may be shorter than the others', and is then padded."""

    rows: list[RowId]
    ranges: dict[str, Range | None]
    values: dict[str, list[list[float | None]]]  # by reward, row and sample
    failed: dict[str, list[tuple[int, int]]]  # by reward, the row and the sample of each failed call
    slices: dict[str, list[str]] = field(default_factory=dict)
    start: "_StoredScores | None" = None
    averaged: list[str] = field(default_factory=list)
    lengths: list[str] = field(default_factory=list)  # the rewards whose range is a `LengthRange`

    @classmethod
    def of(cls, scores: Scores) -> "_StoredScores":
        failures = {name: np.argwhere(scores.of(name)[1]).tolist() for name in scores.ranges}
        return cls(
            list(scores.rows),
            dict(scores.ranges),
            {name: [*map(without_nan, scores.of(name)[0].tolist())] for name in scores.ranges},
            {name: [(row, sample) for row, sample in places] for name, places in failures.items()},
            {column: list(names) for column, names in scores.slices.items()},
            cls.of(scores.start) if scores.start else None,
            list(scores.averaged),
            [name for name, ends in scores.ranges.items() if isinstance(ends, LengthRange)],
        )

    def as_scores(self, key: Key) -> Scores:
        start = self.start.as_scores(key) if self.start else None
        lists: list[Sized] = [*self.values.values(), *self.slices.values(), (start or self).rows]
        if any(len(each) != len(self.rows) for each in lists):
            raise ValueError("its lists differ in length")
        samples = max((len(row) for rows in self.values.values() for row in rows), default=1)
        values = np.full((len(self.rows), samples, len(self.ranges)), np.nan)
        failed = np.zeros(values.shape, dtype=bool)
        for column, name in enumerate(self.ranges):
            values[..., column] = [[*row, *[None] * (samples - len(row))] for row in self.values[name]]
            for row, sample in self.failed[name]:
                failed[row, sample, column] = True
        ranges = self.ranges | {name: LengthRange(*ends) for name in self.lengths if (ends := self.ranges.get(name))}
        return Scores(self.rows, ranges, values, failed, self.slices, start, self.averaged, key)


_STORED_SETS = pydantic.TypeAdapter(dict[str, _StoredScores])


def write_scores(path: Path, sets: Mapping[str, Scores]) -> None:
    """Store the sets of one evaluation, by name."""
    stored = {name: asdict(_StoredScores.of(scores)) for name, scores in sets.items()}
    write_json(path, {"key": next(iter(sets.values())).key._asdict(), "sets": stored}, indent=None, default=str)


def read_scores(path: Path) -> dict[str, Scores]:
    """The sets that `write_scores` has stored. There are none where there is no such file."""
    content = read_current(path)
    try:
        key = Key(**content.get("key", {}))
        sets = _STORED_SETS.validate_python(content["sets"] if path.is_file() else content.get("sets", {}))
        return {name: each.as_scores(key) for name, each in sets.items()}
    except (KeyError, IndexError, TypeError, ValueError):
        raise DamagedFile(f"{path} is damaged, or was not written by gd2po.") from None


def read_set(path: Path) -> Scores | None:
    """The set in one of a run's held-out files, which each have one."""
    return next(iter(read_scores(path).values()), None)
