"""The verdict on a model: whether held-out prompts show that it meets every bound.

After Seldonian tests (arXiv 2506.08266) and Learn then Test (arXiv 2110.01052).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic reads no other before Python 3.12

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.goals.checks import check_of, count_bounds, severity, slices_of_set
from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.goal import Bound, Goal
from gd2po_trl.goals.slice_evidence import SliceEvidence
from gd2po_trl.goals.standing import worst_of

Result = Literal["pass", "fail", "undecided"]

EXIT_STATUS = {"pass": 0, "fail": 3, "undecided": 4}
CHOSE_THE_CHECKPOINT = (
    "These prompts also chose the best checkpoint, so the verdict is too kind. Verify on others before you rely on it."
)
_VERDICTS: dict[str, Result] = {"met": "pass", "missed": "fail", "undecided": "undecided"}
_WORDS = {verdict: word for word, verdict in _VERDICTS.items()}


class BoundVerdict(TypedDict):
    """One bound on one slice of one evaluation set. A band is two bounds.

    For a share, `side`, `level`, `mean` and `interval` are of the share of the rollouts that are `within` its levels.
    """

    reward: str
    set: str
    slice: str | None
    side: Literal["at_least", "at_most"]
    level: float | None  # None where it depends on a start that is not measured
    mean: float | None
    interval: tuple[float, float] | None
    is_exact: bool  # whether it has limits that hold for any distribution
    prompts: int
    failed: int  # prompts on which a call of the reward has failed
    verdict: Result
    doubt: str | None  # why it is undecided
    more_prompts: int | None  # about how many would then decide it
    # Only a further goal has these.
    goal: NotRequired[str]  # its name in the metrics
    stated: NotRequired[str]  # such as "≥ start - 0.02 per source"
    bound: NotRequired[str]  # with the level as a number, and the slice
    per: NotRequired[str | None]
    start: NotRequired[float | None]
    within: NotRequired[dict[str, float] | None]  # at_least, at_most or both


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
    cut_off: dict[str, float] = field(default_factory=dict)  # by set, the share of the replies that ran out of tokens

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def words(self) -> list[tuple[str, str]]:
        """Each bound's goal by name, and whether it is "met", "missed" or "undecided"."""
        return [(goal_name(entry), _WORDS[entry["verdict"]]) for entry in self.bounds]

    def covers(self, goals: Mapping[str, Goal]) -> bool:
        """Whether every bound of `goals` has been judged: as it is stated, or a plain one at a stricter level."""

        def covers(entry: BoundVerdict, side: Goal) -> bool:
            if not side.is_plain:
                return entry.get("stated") == side.describe()
            (bound,) = side.bounds
            is_of_the_mean = not entry.get("within") and entry.get("start") is None and entry["side"] == bound.key
            return is_of_the_mean and entry["level"] is not None and bound.gap(entry["level"]) <= 0

        return all(
            any(entry["reward"] == goal.reward and covers(entry, side) for entry in self.bounds)
            for goal in goals.values()
            for side in sides(goal)
        )


def goal_name(entry: BoundVerdict) -> str:
    return entry.get("goal", entry["reward"])


def goal_of(entry: BoundVerdict) -> Goal:
    """The one bound on the mean that `entry` has. There is none where its level is not known."""
    return Goal() if entry["level"] is None else goal_with({entry["side"]: entry["level"]})


def goal_with(levels: Mapping[str, float]) -> Goal:
    """The goal with these values of at_least and at_most."""
    return Goal(tuple(Bound(1 if key == "at_least" else -1, level) for key, level in levels.items()))


def describe_bound(entry: BoundVerdict) -> str:
    return entry.get("bound") or goal_of(entry).describe_bounds()


def check_request(goals: Mapping[str, Goal], confidence: object) -> None:
    """Refuse a verdict that has nothing to judge, or no proper confidence."""
    if not isinstance(confidence, Real) or not 0.5 < float(confidence) < 1:
        raise UserError(f"confidence must be above 0.5 and below 1, such as 0.95; not {excerpt(confidence)}.")
    if not any(goal.bounds for goal in goals.values()):
        raise UserError(
            "A verdict needs a bound, and reward_goals has none. State one, as in {format: {at_least: 0.95}}."
        )


def judge(goals: Mapping[str, Goal], sets: Mapping[str, Mapping[str, Evidence]], confidence: float) -> Verdict:
    """Judge each bound on each set and slice to which its reward applies. `sets` has the evidence by set and reward."""
    slices = {name: slices_of_set(goals, evidence) for name, evidence in sets.items()}
    bounds = []
    notes: list[str] = []
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        # A bound whose reward applies to no set is not shown, so it must not drop out.
        nothing = {set_name: [SliceEvidence(None, Evidence([]))] for set_name in sets}
        for set_name, parts in ({key: each[name] for key, each in slices.items() if each[name]} or nothing).items():
            bound_count = count_bounds(goals, len(sets), slices[set_name])
            for side in sides(goal):
                entries = [_judge_bound(name, side, set_name, part, bound_count, confidence) for part in parts]
                bounds += sorted(entries, key=_severity)
                notes += _left_out(side, entries, sets[set_name][goal.reward])
    means = {name: {reward: evidence.mean for reward, evidence in each.items()} for name, each in sets.items()}
    return Verdict(overall(bounds), confidence, bounds, means, notes=list(dict.fromkeys(notes)))


def sides(goal: Goal) -> list[Goal]:
    """The goals of one bound each that make up `goal`."""
    return [goal] if goal.share else [replace(goal, bounds=(bound,)) for bound in goal.bounds]


def _severity(entry: BoundVerdict) -> tuple[int, float]:
    is_known = entry["mean"] is not None and entry["level"] is not None
    return severity(_WORDS[entry["verdict"]], goal_of(entry).gap(entry["mean"] or 0) if is_known else None)


def _left_out(goal: Goal, entries: Sequence[BoundVerdict], evidence: Evidence) -> Iterator[str]:
    """A note where one bound's `entries`, for all slices of a set, are on only some of the prompts in `evidence`."""
    reward = goal.reward
    judged = sum(entry["prompts"] for entry in entries)
    if 0 < judged < (prompts := len({row.identity for row in evidence.rows})):
        when = ", both before and after training" * (judged < evidence.prompts)
        yield f"{reward} applies to {judged:,} of the {prompts:,} prompts of {entries[0]['set']}{when}."


def overall(bounds: Sequence[BoundVerdict]) -> Result:
    """A model fails if one bound does, and passes if all do."""
    return _VERDICTS[worst_of([_WORDS[entry["verdict"]] for entry in bounds])]


def _judge_bound(
    name: str, goal: Goal, set_name: str, part: SliceEvidence, bound_count: int, confidence: float
) -> BoundVerdict:
    check = check_of(name, goal, part, bound_count, confidence)
    (bound,) = goal.on_mean(part.start).bounds
    stands = check.standing
    could_be_decided = stands.doubt and check.target.bounds and not part.lack
    entry = BoundVerdict(
        reward=goal.reward,
        set=set_name,
        slice=part.slice,
        side=bound.key,
        level=None if bound.factor else bound.level,
        mean=check.limits.mean,
        interval=check.limits.interval,
        is_exact=check.limits.is_exact,
        prompts=check.limits.prompts,
        failed=len({row.identity for row in part.evidence.rows if row.failed}),
        verdict=_VERDICTS[stands.word],
        doubt=stands.doubt,
        more_prompts=part.evidence.more_prompts(bound, bound_count, confidence) if could_be_decided else None,
    )
    if name == goal.reward:
        return entry
    within = goal.given(part.start).levels if goal.share and not check.lacks_start else None
    further = {"goal": name, "stated": goal.describe(), "bound": check.describe(), "per": goal.per}
    return entry | further | {"start": part.start, "within": within}  # type: ignore[return-value]
