"""The verdict on a model: whether held-out prompts show that it meets every bound.

After Seldonian tests (arXiv 2506.08266) and Learn then Test (arXiv 2110.01052).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from typing_extensions import TypedDict  # pydantic reads no other before Python 3.12

from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.language import Bound, Goal
from gd2po_trl.goals.standing import count_bounds, standing, worst_of
from gd2po_trl.messages import UserError, excerpt

Result = Literal["pass", "fail", "undecided"]

EXIT_STATUS = {"pass": 0, "fail": 3, "undecided": 4}
CHOSE_THE_CHECKPOINT = (
    "These prompts also chose the best checkpoint, so the verdict is too kind. Verify on others before you rely on it."
)
_VERDICTS: dict[str, Result] = {"met": "pass", "missed": "fail", "undecided": "undecided"}
_WORDS = {verdict: word for word, verdict in _VERDICTS.items()}


class BoundVerdict(TypedDict):
    """One bound on one evaluation set. A band is two bounds."""

    reward: str
    set: str
    slice: str | None
    side: Literal["at_least", "at_most"]
    level: float
    mean: float | None
    interval: tuple[float, float] | None
    is_exact: bool  # false for Student's limits, which are approximate
    prompts: int
    failed: int  # prompts on which a call of the reward has failed
    verdict: Result
    doubt: str | None  # why it is undecided
    more_prompts: int | None  # about how many would then decide it


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`, with the keys of verdict.json."""

    verdict: Result
    confidence: float
    bounds: list[BoundVerdict]
    means: dict[str, dict[str, float | None]]  # by set, of every reward
    decoding: str = ""
    samples: int = 1  # a prompt
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def words(self) -> list[tuple[str, str]]:
        """Each bound's reward, and whether it is "met", "missed" or "undecided"."""
        return [(entry["reward"], _WORDS[entry["verdict"]]) for entry in self.bounds]

    def covers(self, goals: Mapping[str, Goal]) -> bool:
        """Whether every bound of `goals` has been judged, at its level or a stricter one."""
        return all(
            any(
                (entry["reward"], entry["side"]) == (name, bound.key) and bound.gap(entry["level"]) <= 0
                for entry in self.bounds
            )
            for name, goal in goals.items()
            for bound in goal.bounds
        )


def goal_of(entry: BoundVerdict) -> Goal:
    """The one bound that `entry` is about."""
    return Goal((Bound(1 if entry["side"] == "at_least" else -1, entry["level"]),))


def check_request(goals: Mapping[str, Goal], confidence: object) -> None:
    """Refuse a verdict that has nothing to judge, or no proper confidence."""
    if not isinstance(confidence, Real) or not 0.5 < float(confidence) < 1:
        raise UserError(f"confidence must be above 0.5 and below 1, such as 0.95; not {excerpt(confidence)}.")
    if not any(goal.bounds for goal in goals.values()):
        raise UserError(
            "A verdict needs a bound, and reward_goals has none. State one, as in {format: {at_least: 0.95}}."
        )


def judge(goals: Mapping[str, Goal], sets: Mapping[str, Mapping[str, Evidence]], confidence: float) -> Verdict:
    """Judge each bound on each set to which its reward applies. `sets` has the evidence by set and reward."""
    bound_count = count_bounds(goals, len(sets))
    bounds = []
    for reward, goal in goals.items():
        # A bound whose reward applies to no set is not shown, so it must not drop out.
        for name in [name for name, each in sets.items() if each[reward].applies] or list(sets):
            for bound in goal.bounds:
                bounds.append(_judge_bound(reward, name, bound, sets[name][reward], bound_count, confidence))
    means = {name: {reward: evidence.mean for reward, evidence in each.items()} for name, each in sets.items()}
    notes = [note for entry in bounds for note in _assumptions(entry, sets[entry["set"]][entry["reward"]])]
    return Verdict(overall(bounds), confidence, bounds, means, notes=list(dict.fromkeys(notes)))


def _assumptions(entry: BoundVerdict, evidence: Evidence) -> Iterator[str]:
    reward = entry["reward"]
    if entry["is_exact"] and not evidence.known_range and entry["mean"] in (0, 1):
        yield f"{reward} was always {entry['mean']:g}, and is taken to be 0 or 1. Otherwise, declare its range."
    if 0 < entry["prompts"] < (prompts := len({row.identity for row in evidence.rows})):
        yield f"{reward} applies to {entry['prompts']:,} of the {prompts:,} prompts of {entry['set']}."


def overall(bounds: Sequence[BoundVerdict]) -> Result:
    """A model fails if one bound does, and passes if all do."""
    return _VERDICTS[worst_of([_WORDS[entry["verdict"]] for entry in bounds])]


def _judge_bound(
    reward: str, set_name: str, bound: Bound, evidence: Evidence, bound_count: int, confidence: float
) -> BoundVerdict:
    limits = evidence.limits(Goal((bound,)), bound_count, confidence)
    stands = standing(Goal((bound,)), limits)
    return BoundVerdict(
        reward=reward,
        set=set_name,
        slice=None,
        side=bound.key,
        level=bound.level,
        mean=limits.mean,
        interval=limits.interval,
        is_exact=limits.is_exact,
        prompts=limits.prompts,
        failed=len({row.identity for row in evidence.rows if row.failed}),
        verdict=_VERDICTS[stands.word],
        doubt=stands.doubt,
        more_prompts=evidence.more_prompts(bound, bound_count, confidence) if stands.doubt else None,
    )
