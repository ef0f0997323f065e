"""What a comparison knows of one run or evaluation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from gd2po_trl import intervals
from gd2po_trl.goals.language import Goal
from gd2po_trl.intervals import Estimate
from gd2po_trl.runs.stored_run import Cost

LONE_SET = "test"  # as `eval rewards` names a set that has no name of the user's
TRAINING = "training"
PromptKey = tuple[str, int]  # a digest, and how often it has come before in its set
Curve = dict[float, float]  # by step


class Column(NamedTuple):
    set: str
    reward: str


class Measure(NamedTuple):
    mean: float
    interval: tuple[float, float] | None = None
    by_prompt: Mapping[PromptKey, float] | None = None

    @classmethod
    def of_prompts(cls, by_prompt: Mapping[PromptKey, float]) -> "Measure":
        values = list(by_prompt.values())
        center, interval = (intervals.of_shares if _are_shares(values) else intervals.of_reward)(values)
        assert center is not None
        return cls(center, interval, by_prompt)

    @classmethod
    def pooled(cls, measures: Sequence["Measure"]) -> "Measure":
        """Of several runs, with the interval that the choice of prompts gives their mean."""
        scores = [each.by_prompt or {} for each in measures]
        if shared := [key for key in scores[0] if all(key in each for each in scores)]:
            return cls.of_prompts({key: fmean(each[key] for each in scores) for key in shared})
        ends = [each.interval for each in measures if each.interval]
        interval = (
            (fmean(low for low, _ in ends), fmean(high for _, high in ends)) if len(ends) == len(measures) else None
        )
        return cls(fmean(each.mean for each in measures), interval)

    @property
    def is_share(self) -> bool:
        return _are_shares(list((self.by_prompt or {}).values()))

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.interval)


@dataclass(eq=False)
class Candidate:
    name: str  # as it was given
    settings: dict[str, Any]
    cost: Cost
    goals: dict[str, Goal]
    weights: dict[str, float]  # of the rewards for which they are known
    held_out: dict[Column, Measure]
    prompts: dict[str, list[PromptKey]]  # by set, where they are known
    end_of_training: dict[Column, Measure] = field(default_factory=dict)
    training_curves: dict[str, Curve] = field(default_factory=dict)
    held_out_curves: dict[Column, Curve] = field(default_factory=dict)
    prompt_counts: dict[str, int] = field(default_factory=dict)  # of the other sets, where the log tells
    notes: list[str] = field(default_factory=list)

    @property
    def seed(self) -> int | None:
        return seed if type(seed := self.settings.get("seed")) is int else None


def _are_shares(values: Sequence[float]) -> bool:
    """As far as each prompt's mean can tell."""
    return all(0 <= value <= 1 for value in values) and any(value in (0, 1) for value in values)


def prompt_keys(digests: Iterable[str]) -> list[PromptKey]:
    """Rows may share their text, and differ in an image or an answer."""
    seen: Counter[str] = Counter()
    keys = []
    for digest in digests:
        keys.append((digest, seen[digest]))
        seen[digest] += 1
    return keys


def measures_of(
    set_name: str, keys: Sequence[PromptKey], rewards: Mapping[str, Sequence[float | None]]
) -> dict[Column, Measure]:
    present = {
        name: {key: value for key, value in zip(keys, values, strict=True) if value is not None}
        for name, values in rewards.items()
    }
    return {Column(set_name, name): Measure.of_prompts(values) for name, values in present.items() if values}
