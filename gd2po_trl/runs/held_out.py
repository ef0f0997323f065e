"""Each held-out prompt's mean rewards, which a run keeps so that it can be compared with another prompt by prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pydantic

from gd2po_trl.common.files import DamagedFile, read_stamped, write_json
from gd2po_trl.goals.evidence import Evidence, PromptScore
from gd2po_trl.goals.goal import Goal, Range


class StoredScore(NamedTuple):
    """A `PromptScore` of the model before training, as files hold it."""

    mean: float | None
    failed: float
    answered: float | None
    values: Sequence[float] | None

    @classmethod
    def of(cls, score: PromptScore) -> "StoredScore":
        return cls(score.mean, score.failed, score.answered, score.values)

    def as_score(self) -> PromptScore:
        return PromptScore("", *self)


class PromptScores(NamedTuple):
    """Each prompt's mean rewards in one evaluation during training."""

    prompts: list[str]  # digests, so that no prompt's text is stored
    rewards: dict[str, list[float | None]]  # one value a prompt
    # For the limits of a bound. Those of the releases up to 36e8b51 have none of these.
    identities: list[str] | None = None  # where they differ from `prompts`
    ranges: dict[str, Range | None] | None = None
    failed: dict[str, list[tuple[int, float, float | None]]] | None = None  # a row, and its `failed` and `answered`
    # Where a goal needs them.
    slices: dict[str, list[str]] | None = None  # by column of the data
    samples: dict[str, list[Sequence[float] | None]] | None = None  # by reward, the values of each prompt's samples
    start: dict[str, list[StoredScore | None]] | None = None

    @classmethod
    def of_evidence(
        cls, prompts: list[str], evidence: Mapping[str, Evidence], goals: Mapping[str, Goal]
    ) -> "PromptScores":
        rows = next(iter(evidence.values())).rows
        identities = [row.identity for row in rows]
        return cls(
            prompts,
            {name: [row.mean for row in each.rows] for name, each in evidence.items()},
            None if identities == prompts else identities,
            {name: each.known_range for name, each in evidence.items()},
            {
                name: [(index, row.failed, row.answered) for index, row in enumerate(each.rows) if row.failed]
                for name, each in evidence.items()
            },
            {column: [row.slices[column] for row in rows] for column in rows[0].slices} or None,
            {goal.reward: [row.values for row in evidence[goal.reward].rows] for goal in goals.values() if goal.share}
            or None,
            {
                name: [row.start and StoredScore.of(row.start) for row in each.rows]
                for name, each in evidence.items()
                if any(row.start for row in each.rows)
            }
            or None,
        )

    def evidence(self) -> dict[str, Evidence]:
        result = {}
        for name, means in self.rewards.items():
            rows = [PromptScore(*row) for row in zip(self.identities or self.prompts, means, strict=True)]
            for index, failed, answered in (self.failed or {}).get(name, ()):
                rows[index] = rows[index]._replace(failed=failed, answered=answered)
            if samples := (self.samples or {}).get(name):
                rows = [row._replace(values=values) for row, values in zip(rows, samples, strict=True)]
            start = [each and each.as_score() for each in (self.start or {}).get(name, ())]
            result[name] = Evidence(rows, (self.ranges or {}).get(name)).with_context(self.slices or {}, start)
        return result


_READER = pydantic.TypeAdapter(PromptScores)


def write_scores(path: Path, scores: PromptScores) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, scores._asdict(), atomic=True, indent=None)


def read_scores(path: Path) -> PromptScores | None:
    """Read one evaluation's scores, or return None where the run has not stored them."""
    if not path.is_file():
        return None
    damaged = DamagedFile(f"{path} is damaged. Without it, the run is compared by its logged means.")
    try:
        content = read_stamped(path)
    except DamagedFile:
        raise damaged from None
    try:
        scores = _READER.validate_python([content.get(name) for name in PromptScores._fields])
        scores.evidence()  # checks that its lists are of one length
    except (ValueError, IndexError):
        raise damaged from None
    return scores
