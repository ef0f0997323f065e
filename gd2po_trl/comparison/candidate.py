"""What a comparison knows of one run or evaluation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

from gd2po_trl.evaluation import intervals
from gd2po_trl.evaluation.intervals import Estimate
from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.goal import Goal, cannot_be_missed
from gd2po_trl.goals.standing import CANNOT_MISS, ONLY_LOGGED, Limits
from gd2po_trl.runs.stored_run import Cost

PromptKey = tuple[str, int]  # a digest, and how often it has come before in its set
Curve = dict[float, float]  # by step
LENGTH = ""  # in place of a reward's name
TRAINING = "training"  # the set of the columns that are measured on the end of training


class Column(NamedTuple):
    """One reward on one evaluation set, or on the training data."""

    set: str
    reward: str


class Measure(NamedTuple):
    """A reward's mean on one set, with its interval and each prompt's mean where those are known."""

    mean: float
    interval: tuple[float, float] | None = None
    by_prompt: Mapping[PromptKey, float] = {}
    unscored: float = 0.0  # the share of its rows that a failed call has left without a score, and out of the mean
    evidence: Evidence | None = None  # with a row for each of the set's prompts, where those are stored
    obstacle: str | None = None  # why it cannot show that a bound is met

    def limits(self, goal: Goal, bound_count: int, prompts: int) -> Limits:
        """The limits by which its bound is judged. `prompts` counts those of a measure without evidence."""
        if self.evidence and (not self.unscored or any(row.failed for row in self.evidence.rows)):
            limits = self.evidence.limits(goal, bound_count)
            ends = self.evidence.known_range
            is_empty = ends and any(cannot_be_missed(bound, ends) for bound in goal.bounds)
            return limits._replace(obstacle=self.obstacle or limits.obstacle or (CANNOT_MISS if is_empty else None))
        if self.unscored or not self.interval or prompts < 2:
            return Limits(self.mean, has_failures=self.unscored > 0, obstacle=self.obstacle or ONLY_LOGGED)
        std = intervals.spread_behind(self.interval, prompts)
        limits = Limits.from_spread(goal, self.mean, std, prompts, bound_count)
        return limits._replace(obstacle=self.obstacle or ONLY_LOGGED)

    @classmethod
    def of_prompts(cls, by_prompt: Mapping[PromptKey, float]) -> "Measure":
        """The mean of the prompts' means, with its interval over the prompts."""
        values = list(by_prompt.values())
        center, interval = (intervals.of_shares if _are_shares(values) else intervals.of_reward)(values)
        assert center is not None
        return cls(center, interval, by_prompt)

    @classmethod
    def pooled(cls, measures: Sequence["Measure"]) -> "Measure":
        """The mean of several runs' measures, with the interval that the choice of prompts gives it."""
        scores = [each.by_prompt for each in measures]
        if shared := [key for key in scores[0] if all(key in each for each in scores)]:
            return cls.of_prompts({key: fmean(each[key] for each in scores) for key in shared})
        mean = fmean(each.mean for each in measures)
        ends = [each.interval for each in measures if each.interval]
        if len(ends) < len(measures):
            return cls(mean)
        return cls(mean, (fmean(low for low, _ in ends), fmean(high for _, high in ends)))

    @property
    def is_share(self) -> bool:
        return _are_shares(self.by_prompt.values())

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.interval)


@dataclass(eq=False)
class Candidate:
    """One run, checkpoint or evaluation in a comparison: its settings, its cost and its measured rewards."""

    name: str  # as it was given
    settings: dict[str, Any]
    cost: Cost
    goals: dict[str, Goal]
    is_checkpoint: bool = False
    weights: dict[str, float] = field(default_factory=dict)  # of the rewards for which they are known
    held_out: dict[Column, Measure] = field(default_factory=dict)
    prompts: dict[str, list[PromptKey]] = field(default_factory=dict)  # by set, where they are known
    end_of_training: dict[Column, Measure] = field(default_factory=dict)
    training_curves: dict[str, Curve] = field(default_factory=dict)
    held_out_curves: dict[Column, Curve] = field(default_factory=dict)
    prompt_counts: dict[str, int] = field(default_factory=dict)  # of the other sets, where the log tells
    details: dict[Column, dict[str, Any]] = field(default_factory=dict)  # under `LENGTH`, those of a set's completions
    only_failed: list[Column] = field(default_factory=list)  # those without a mean, since every call has failed
    notes: list[str] = field(default_factory=list)

    @property
    def seed(self) -> int | None:
        return seed if type(seed := self.settings.get("seed")) is int else None

    def add_scores(self, set_name: str, digests: Iterable[str], rewards: Mapping[str, Evidence]) -> None:
        """Record a held-out set from its prompts' digests, and each reward's scores on those."""
        seen: defaultdict[str, Iterator[int]] = defaultdict(count)  # rows with one text may differ in an image
        keys = self.prompts[set_name] = [(digest, next(seen[digest])) for digest in digests]
        for name, evidence in rewards.items():
            rows = zip(keys, evidence.rows, strict=True)
            if by_prompt := {key: row.mean for key, row in rows if row.mean is not None}:
                self.held_out[Column(set_name, name)] = Measure.of_prompts(by_prompt)._replace(evidence=evidence)

    def add_obstacle(self, set_name: str, obstacle: str) -> None:
        """Record why a held-out set cannot show that a bound is met."""
        for column in (column for column in self.held_out if column.set == set_name):
            self.held_out[column] = self.held_out[column]._replace(obstacle=obstacle)

    def add_unscored(self, measures: dict[Column, Measure], shares: Mapping[Column, float]) -> None:
        """Record the unscored shares of some columns in `measures`, which is `held_out` or `end_of_training`."""
        for column, share in shares.items():
            if column in measures:
                measures[column] = measures[column]._replace(unscored=share)
            elif share:
                self.only_failed.append(column)


def _are_shares(values: Collection[float]) -> bool:
    """Whether a reward seems to be pass or fail, as far as each prompt's mean can tell."""
    return all(0 <= value <= 1 for value in values) and any(value in (0, 1) for value in values)
