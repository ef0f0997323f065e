"""Judges `Scores` by the goals. Everything that says "met", "missed", PASS or FAIL has it from `judge_set`.

After Seldonian tests (arXiv 2506.08266) and Learn then Test (arXiv 2110.01052).
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic

from gd2po_trl.common.files import DamagedFile, write_json
from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.evaluation.falls import Fall
from gd2po_trl.evaluation.key import Key
from gd2po_trl.evaluation.limits import CONFIDENCE, Evidence
from gd2po_trl.evaluation.scores import Scores
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, LengthRange, Range, cannot_be_missed, is_in_range, needs_a_range
from gd2po_trl.goals.slices import describe_slice, label_of, rows_by_slice
from gd2po_trl.runs.hashes import weights_digest
from gd2po_trl.runs.layout import VERDICT
from gd2po_trl.runs.migrations import read_current

Outcome = Literal["pass", "fail", "undecided"]
EXIT_STATUS = {"pass": 0, "fail": 3, "undecided": 4}
WORDS = {"fail": "missed", "undecided": "undecided", "pass": "met"}  # outside a verdict. The worst comes first
_MOST_PROMPTS = 1e6  # worth naming

# Why a bound is undecided.
IN_THE_NOISE = "within the noise"
NOISY_START = "within the noise of its start"
CALLS_FAILED = "calls failed"
NO_VALUES = "no values"
NO_PROMPTS = "no held-out prompts"
NO_RANGE = "no range"
NO_START = "its start is not measured"
CANNOT_MISS = "it cannot be missed"
GREEDY = "decoded greedily"
EARLIER_MODEL = "of an earlier step"
NOT_HELD_OUT = "not held out"
ONLY_LOGGED = "only its mean is stored"
NOT_STORED = "its slices or samples are not stored"


@dataclass(frozen=True, kw_only=True)
class BoundResult:
    """How one bound stands on one slice of one set: an entry of `bounds` in verdict.json. A band is two bounds.

    For a share, `side`, `level`, `mean` and `interval` are of the share of the rollouts that are `within` its levels.
    """

    reward: str
    goal: str  # its name in the metrics
    stated: str  # such as "≥ start - 0.02 per source"
    bound: str  # with the level as a number, and the slice
    set: str
    per: str | None = None
    slice: str | None = None
    side: Literal["at_least", "at_most"]
    level: float | None  # None where it depends on a start that is not measured
    start: float | None = None
    within: dict[str, float] | None = None  # at_least, at_most or both
    mean: float | None = None
    interval: tuple[float, float] | None = None
    is_exact: bool = False  # whether it has limits that hold for any distribution
    prompts: int = 0
    failed: int = 0  # the prompts on which a call of the reward has failed
    failed_share: float = 0.0  # of its calls
    verdict: Outcome = "undecided"
    doubt: str | None = None  # why it is undecided
    more_prompts: int | None = None  # about how many would then decide it
    more_rows: int | None = None  # of a set like this one, which would bring that many to the slice and the reward

    @classmethod
    def of(
        cls, name: str, goal: Goal, set_name: str, slice_: str | None = None, start: float | None = None, **found: Any
    ) -> "BoundResult":
        """The result for one of a goal's `sides`, which is undecided unless what was `found` says otherwise."""
        (bound,) = goal.on_mean(start).bounds
        lacks_start = goal.is_relative and start is None
        return cls(
            reward=goal.reward,
            goal=name,
            stated=goal.describe(),
            bound=goal.describe_bounds(start) + describe_slice(goal, slice_),
            set=set_name,
            per=goal.per,
            slice=slice_,
            side=bound.key,
            level=None if lacks_start else bound.level,
            start=start,
            within=goal.given(start).levels if goal.share and not lacks_start else None,
            **found,
        )

    @property
    def label(self) -> str:
        """The goal's name with the slice, as the controller calls its column."""
        return label_of(self.goal, self.slice)

    @property
    def prefix(self) -> str:
        """The prefix of this bound's metrics."""
        return f"rewards/{self.reward}" if self.goal == self.reward else f"bounds/{self.label}"

    @property
    def target(self) -> Goal:
        """The bound on `mean`, which also formats numbers near it. It is empty while the level is not known."""
        return Goal() if self.level is None else Goal.of_levels({self.side: self.level})

    @property
    def gap(self) -> float | None:
        """How far the mean is on the wrong side of the level. It is negative within the bound."""
        return None if self.mean is None or self.level is None else self.target.gap(self.mean)

    @property
    def word(self) -> str:
        return WORDS[self.verdict]

    @property
    def severity(self) -> tuple[int, float]:
        """A key that sorts the worst first."""
        return list(WORDS).index(self.verdict), -math.inf if self.gap is None else -self.gap

    def doubted(self, doubt: str | None) -> "BoundResult":
        """This result for scores that can show a miss, but for the reason `doubt` not that the bound is met."""
        if not doubt or not self.interval or self.verdict == "fail":
            return self
        return replace(self, verdict="undecided", doubt=doubt, more_prompts=None, more_rows=None)


@dataclass(frozen=True)
class Verdict:
    """The result of `verify`. It has the keys of verdict.json as attributes."""

    results: list[BoundResult]
    confidence: float
    means: dict[str, dict[str, float | None]]  # by set, of every reward
    decoding: str = ""
    samples: int = 1  # a prompt
    notes: list[str] = field(default_factory=list)
    cut_off: dict[str, float] = field(default_factory=dict)  # by set, the share of the replies that ran out of tokens
    before: dict[str, dict[str, float | None]] = field(default_factory=dict)  # `means` of the model before training
    falls: list[Fall] = field(default_factory=list)
    trained_on: dict[str, int] = field(default_factory=dict)  # by set, the prompts that are in the training data
    earlier_verdicts: int | None = None  # of the run on these prompts, where that is known
    name: str = ""  # under which the run has recorded it
    key: Key = field(default_factory=Key)

    @property
    def verdict(self) -> Outcome:
        return overall([*self.results, *self.falls])

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def bounds(self) -> list[dict[str, Any]]:
        return [asdict(result) for result in self.results]

    def with_notes(self, notes: Iterable[str]) -> "Verdict":
        return replace(self, notes=list(dict.fromkeys([*self.notes, *notes])))


def overall(results: Iterable[BoundResult | Fall]) -> Outcome:
    """A model fails if one bound does, and passes if all do."""
    outcomes = {result.verdict for result in results}
    return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "undecided"


def check_request(goals: Mapping[str, Goal], confidence: object) -> None:
    """Refuse a verdict that has nothing to judge, or no proper confidence."""
    if not isinstance(confidence, Real) or not 0.5 < float(confidence) < 1:
        raise UserError(f"confidence must be above 0.5 and below 1, such as 0.95; not {excerpt(confidence)}.")
    if not any(goal.bounds for goal in goals.values()):
        raise UserError(
            "A verdict needs a bound, and reward_goals has none. State one, as in {format: {at_least: 0.95}}."
        )


def judge(
    goals: Mapping[str, Goal],
    sets: Mapping[str, Scores],
    confidence: float = CONFIDENCE,
    slices: Mapping[str, Collection[str]] | None = None,
) -> Verdict:
    """Judge each bound on each set and slice to which its reward applies.

    `slices` has, by goal, those that need a verdict. One that no set has is undecided.
    """
    results = [each for name, scores in sets.items() for each in judge_set(goals, name, scores, len(sets), confidence)]
    notes = _notes_on_prompts_left_out(list(results), sets)
    for name, needed in (slices or {}).items():
        goal = goals[name]
        lacking = sorted(set(needed).difference(*(scores.slices[goal.per or ""] for scores in sets.values())))
        first = next(iter(sets))
        results += [BoundResult.of(name, side, first, at, doubt=NO_PROMPTS) for side in goal.sides for at in lacking]
    results = [each for of_bound in by_bound(results) for each in sorted(of_bound, key=lambda result: result.severity)]
    means = {name: means_by_prompt(scores) for name, scores in sets.items()}
    before = {name: means_by_prompt(scores.whole_start) for name, scores in sets.items() if scores.whole_start}
    results = with_unjudged_bounds(goals, results, sets)
    return Verdict(results, confidence, means, notes=list(dict.fromkeys(notes)), before=before)


def with_unjudged_bounds(
    goals: Mapping[str, Goal], results: Sequence[BoundResult], sets: Collection[str]
) -> list[BoundResult]:
    """`results` in the order of the goals, with an undecided one for a bound whose reward applies to no set."""
    ordered: list[BoundResult] = []
    for name, goal in goals.items():
        unjudged = (BoundResult.of(name, side, each, doubt=NO_VALUES) for each in sets for side in goal.sides)
        ordered += [result for result in results if result.goal == name] or unjudged
    return ordered


def means_by_prompt(scores: Scores) -> dict[str, float | None]:
    """Each reward's mean over the prompts, of which a repeated one counts once."""
    return {reward: Evidence.of(scores, reward).mean for reward in scores.ranges}


def judge_set(
    goals: Mapping[str, Goal], set_name: str, scores: Scores, set_count: int = 1, confidence: float = CONFIDENCE
) -> list[BoundResult]:
    """The results on one of `set_count` sets, with each bound's worst slice first.

    A model passes only if all of its bounds do, so the limit that passes a bound needs no correction. It fails if any
    bound does, so the limits that fail one divide the error: equally among the sets, and there among bounds and slices.
    """
    scores = replace(scores, ranges={name: _range_if_it_holds(scores, name) for name in scores.ranges}, rollouts=())
    slices = {name: _slices(goal, scores) for name, goal in goals.items() if goal.bounds}
    bound_count = max(set_count, 1) * sum(len(goals[name].sides) * (len(each) or 1) for name, each in slices.items())
    errors = 1 - confidence, (1 - confidence) / max(bound_count, 1)
    results = []
    for name, parts in slices.items():
        for side in goals[name].sides:
            of_side = (BoundResult.of(name, side, set_name, at, **_test(side, part, *errors)) for at, part in parts)
            results += sorted(of_side, key=lambda result: result.severity)
    rows = len(scores.rows)
    return [
        replace(each, more_rows=_rounded(each.more_prompts * rows / each.prompts)) if each.more_prompts else each
        for each in results
    ]


def _rounded(count: float) -> int:
    return round(float(f"{count:.2g}"))


def _range_if_it_holds(scores: Scores, reward: str) -> Range | None:
    """The reward's range, unless an answer is outside: a subclass may change the rewards, and a resumed run a range."""
    tables = (each.of(reward) for each in (scores, scores.start) if each and reward in each.ranges)
    answers = np.concatenate([values[~failed & ~np.isnan(values)] for values, failed in tables])
    extremes = (answers.min(), answers.max()) if len(answers) else ()
    return ends if (ends := scores.ranges[reward]) and all(is_in_range(each, ends) for each in extremes) else None


def _slices(goal: Goal, scores: Scores) -> list[tuple[str | None, Scores]]:
    """The slices to which the goal's reward applies. Without `per`, the set is one slice."""
    parts: list[tuple[str | None, Scores]] = [(None, scores)]
    if goal.per and goal.per in scores.slices:
        parts = [(name, scores.only(rows)) for name, rows in rows_by_slice(scores.slices[goal.per]).items()]
    return [(name, part) for name, part in parts if goal.reward in part.ranges and part.applies(goal.reward).any()]


def _test(goal: Goal, scores: Scores, passing_error: float, failing_error: float) -> dict[str, Any]:
    """Test one side of a goal on one slice, and return the fields of its `BoundResult`."""
    reward, ends = goal.reward, scores.ranges[goal.reward]
    if (goal.per and goal.per not in scores.slices) or (goal.share and reward in scores.averaged):
        return {"doubt": NOT_STORED}
    scores, before = _with_start(goal, scores)
    start = before and before.mean
    if goal.is_relative and start is None:
        return {"doubt": NO_START} | ({} if goal.share else _figures(Evidence.of(scores, reward)))
    evidence = Evidence.of(scores, reward, goal.given(start) if goal.share else None)
    if before and not goal.share:
        evidence = evidence.paired_with(before, goal.bounds[0].factor)
    found = {"start": start, **_figures(evidence)}
    if not ends and needs_a_range(goal):
        return found | {"doubt": NO_RANGE}
    # "No worse than a start of 0" is truly met. Replies that were cut off only seem to meet a level above that length.
    if ends and any(cannot_be_missed(b, ends, start if isinstance(ends, LengthRange) else None) for b in goal.bounds):
        return found | {"doubt": CANNOT_MISS}

    (bound,) = goal.on_mean(start).bounds
    at_measured_level = _limit_at_measured_level(goal, scores, before) if before and goal.share else None
    limit = at_measured_level or partial(evidence.limit, level=bound.level)
    passing, failing = limit(bound.direction, passing_error), limit(-bound.direction, failing_error)
    # The limits of a difference may reach past the reward's own range, where its mean cannot be.
    low, high = ends if ends and not goal.share else ZERO_TO_ONE
    shown = [min(max(each, low), high) for each in (passing, failing)]
    found |= {"interval": tuple(shown[:: bound.direction]), "is_exact": True}
    if bound.gap(failing) > 0 or bound.gap(passing) <= 0:
        return found | {"verdict": "fail" if bound.gap(failing) > 0 else "pass"}
    doubt = CALLS_FAILED if found["failed"] else NOISY_START if bound.gap(shown[0]) <= 0 else IN_THE_NOISE
    if (mean := evidence.mean) is None:
        return found | {"doubt": doubt}

    would_pass = bound.gap(mean) < 0
    prompts = found["prompts"]
    if at_measured_level:  # the distance from the share to its limit falls with the root of the number of prompts
        reached = passing if would_pass else failing
        needed = prompts * ((mean - reached) / (mean - bound.level)) ** 2 if mean != bound.level else math.inf
    else:
        side, error = (bound.direction, passing_error) if would_pass else (-bound.direction, failing_error)
        needed = evidence.prompts_to_reach(bound.level, side, error)
    more = _rounded(max(needed - prompts, prompts / 10, 1)) if needed < _MOST_PROMPTS else None
    return found | {"doubt": doubt, "more_prompts": more}


def _figures(evidence: Evidence) -> dict[str, Any]:
    return {
        "mean": evidence.mean,
        "prompts": len(evidence.means),
        "failed": int(np.count_nonzero(evidence.failed)),
        "failed_share": float(evidence.failed.mean()),
    }


def _with_start(goal: Goal, scores: Scores) -> tuple[Scores, Evidence | None]:
    """The rows that count for a goal, and the reward before training on them if the goal needs it and it is known."""
    start = scores.whole_start
    if not (goal.is_relative and start and goal.reward in start.ranges):
        return scores, None
    start = replace(start, ranges={name: scores.ranges.get(name) for name in start.ranges})
    if goal.share:
        return scores, Evidence.of(start, goal.reward)
    pairs = np.flatnonzero(scores.applies(goal.reward) & start.applies(goal.reward)).tolist()
    return (scores.only(pairs), Evidence.of(start.only(pairs), goal.reward)) if pairs else (scores, None)


def _limit_at_measured_level(goal: Goal, scores: Scores, before: Evidence) -> Callable[[int, float], float]:
    """`Evidence.limit` for a share whose levels are relative to `start`, which is itself only measured.

    Half of a limit's error goes to the limits of `start`. The other half goes to the share at the levels that those
    give: the strictest for the lower limit, and the mildest for the upper one.
    """

    def limit(side: int, error: float) -> float:
        of_start = error / 2 / len(goal.bounds)
        levels = tuple(each.given(before.limit(-side * each.direction, of_start)) for each in goal.bounds)
        return Evidence.of(scores, goal.reward, Goal(levels)).limit(side, error / 2, goal.share)

    return limit


def _notes_on_prompts_left_out(results: Sequence[BoundResult], sets: Mapping[str, Scores]) -> Iterator[str]:
    """A note for each bound that is judged on only some of a set's prompts."""
    for of_bound in by_bound(results):
        reward, name = of_bound[0].reward, of_bound[0].set
        judged = sum(result.prompts for result in of_bound)
        if 0 < judged < (prompts := len({row.identity for row in sets[name].rows})):
            when = ", both before and after training" * (judged < len(Evidence.of(sets[name], reward).means))
            yield f"{reward} applies to {judged:,} of the {prompts:,} prompts of {name}{when}."


def by_bound(results: Iterable[BoundResult]) -> list[list[BoundResult]]:
    """For each bound on each set, its slices' results in the given order."""
    groups: dict[object, list[BoundResult]] = {}
    for result in results:
        groups.setdefault((result.goal, result.side, result.set), []).append(result)
    return list(groups.values())


def by_goal(results: Iterable[BoundResult]) -> list[BoundResult]:
    """One result for each goal, set and slice, for outputs that are keyed by those. A band has its worse side's."""
    groups: dict[object, list[BoundResult]] = {}
    for result in results:
        groups.setdefault((result.set, result.label), []).append(result)
    joined = []
    for sides in groups.values():
        worse = min(sides, key=lambda side: side.severity)
        ends = {side.side: side.interval for side in sides if side.interval}
        is_open_band = len(ends) == 2 and worse.verdict != "fail"  # each side has passed or not by its own limit
        joined.append(replace(worse, interval=(ends["at_least"][0], ends["at_most"][1])) if is_open_band else worse)
    return joined


def write_verdict(folder: Path, verdict: Verdict) -> None:
    content = asdict(verdict)
    model = verdict.key.model
    digests = {"weights": weights_digest(model.get("files", {})), "base_weights": weights_digest(model.get("base", {}))}
    head = {"verdict": verdict.verdict, "bounds": content.pop("results"), **digests}
    write_json(folder / VERDICT, head | content | {"key": verdict.key._asdict()}, default=str)


def read_verdict(path: Path) -> Verdict:
    content = read_current(path)
    with suppress(pydantic.ValidationError):
        verdict = pydantic.TypeAdapter(Verdict).validate_python(content | {"results": content.get("bounds")})
        if content.get("verdict") == verdict.verdict and 0.5 < verdict.confidence < 1 and verdict.key.is_whole:
            return verdict
    raise DamagedFile(f"{path} is damaged, or was not written by gd2po. Run gd2po verify again.")
