"""Turns a reward's evidence into that of one goal on each of its slices: the held-out side of `columns.py`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from gd2po_trl.goals.evidence import Evidence, PromptScore
from gd2po_trl.goals.goal import ZERO_TO_ONE, Bound, Goal, LengthRange, Range, cannot_be_missed
from gd2po_trl.goals.slices import rows_by_slice
from gd2po_trl.goals.standing import CANNOT_MISS, NO_START, NOT_STORED


class SliceEvidence(NamedTuple):
    """What one set shows about one goal on one slice. The goal's `on_mean` bounds are on the mean of `evidence`."""

    slice: str | None
    evidence: Evidence
    start: float | None = None
    lack: str | None = None  # why the bounds cannot be judged by it at all


def evidence_by_slice(goal: Goal, evidence: Evidence) -> list[SliceEvidence]:
    """The evidence for `goal` on each slice to which its reward applies. Without `per`, the set is one slice."""
    if goal.per is None:
        return [_of_slice(goal, None, evidence)] if evidence.applies else []
    if not all(goal.per in row.slices for row in evidence.rows):
        return [SliceEvidence(None, replace(evidence, rows=[]), lack=NOT_STORED)] if evidence.applies else []
    parts = rows_by_slice(row.slices[goal.per] for row in evidence.rows).items()
    slices = ((name, replace(evidence, rows=[evidence.rows[index] for index in rows])) for name, rows in parts)
    return [_of_slice(goal, name, each) for name, each in slices if each.applies]


def _of_slice(goal: Goal, name: str | None, evidence: Evidence) -> SliceEvidence:
    ends = evidence.known_range
    nothing = replace(evidence, rows=[])
    before = nothing
    if goal.is_relative:
        if all(row.start for row in evidence.rows):
            evidence = evidence if goal.share else _on_pairs(evidence)
            counted = (row for row in evidence.rows if goal.share or row.applies)
            before = Evidence([row.start._replace(identity=row.identity) for row in counted if row.start], ends)
        if before.mean is None:
            return SliceEvidence(name, nothing if goal.share else evidence, lack=NO_START)
    start = before.mean
    if not goal.share:
        judged = evidence if start is None or not ends else _paired(evidence, ends, goal.bounds[0].factor, start)
    elif any(row.values is None for row in evidence.rows):
        return SliceEvidence(name, nothing, start, NOT_STORED)
    else:
        judged = _as_shares(goal.given(start), evidence)
        if goal.is_relative:
            judged = _SharesAtMeasuredLevel(judged.rows, ends and ZERO_TO_ONE, goal=goal, after=evidence, before=before)
    # "No worse than a start of 0" is truly met. Replies that were cut off only seem to meet a level above that length.
    measured = start if isinstance(ends, LengthRange) else None
    is_empty = ends and any(cannot_be_missed(bound, ends, measured) for bound in goal.bounds)
    return SliceEvidence(name, judged, start, CANNOT_MISS if is_empty else None)


def _as_shares(goal: Goal, evidence: Evidence) -> Evidence:
    """Each row's share of samples within the levels. A failed call has no value, whatever `on_error` states."""
    rows = []
    for row in evidence.rows:
        share = fmean(goal.gap(value) <= 0 for value in row.values) if row.values else None
        rows.append(PromptScore(row.identity, share, row.failed, share))
    return Evidence(rows, ZERO_TO_ONE)


@dataclass(frozen=True, kw_only=True)
class _SharesAtMeasuredLevel(Evidence):
    """The shares within levels that are relative to `start`, which is itself only measured.

    Half of a limit's error goes to the limits of `start`. The other half goes to the share at the levels that those
    give: the strictest for the lower limit, and the mildest for the upper one.
    """

    goal: Goal
    after: Evidence
    before: Evidence

    def limit(self, side: int, error: float, bounds: Sequence[Bound] = ()) -> float:
        of_start = error / 2 / len(self.goal.bounds)
        levels = (each.given(self.before.limit(-side * each.direction, of_start)) for each in self.goal.bounds)
        return _as_shares(replace(self.goal, bounds=tuple(levels)), self.after).limit(side, error / 2, bounds)

    def _prompts_to_decide(self, bound: Bound, side: int, error: float) -> float:
        """The distance from the share to its limit is taken to fall with the root of the number of prompts."""
        share = self.mean or 0.0
        distance = share - bound.level
        return self.prompts * ((share - self.limit(side, error)) / distance) ** 2 if distance else math.inf


def _on_pairs(evidence: Evidence) -> Evidence:
    """Without the values of the rows to which the reward did not apply before training."""
    rows = [
        row if row.start and row.start.applies else PromptScore(row.identity, None, start=row.start)
        for row in evidence.rows
    ]
    return replace(evidence, rows=rows)


def _paired(evidence: Evidence, ends: Range, factor: float, start: float) -> Evidence:
    """Each row's reward − factor * (its own start − the mean start).

    The mean stays the reward's, and the level is moved by the same mean start. So a limit of these values is one of
    the difference, prompt by prompt, in which how hard each prompt is cancels.
    """
    befores = [row.start for row in evidence.rows if row.start]
    shift = factor * start
    wide = (ends[0] - factor * ends[1] + shift, ends[1] - factor * ends[0] + shift)
    rows = []
    for row, before in zip(evidence.rows, befores, strict=True):
        mean = None if row.mean is None or before.mean is None else row.mean - factor * before.mean + shift
        pair = PromptScore(row.identity, mean)
        if row.applies and (row.failed or before.failed):
            pair = _with_failures(pair, row, before, factor, shift, ends)
        rows.append(pair)
    return Evidence(rows, wide)


def _with_failures(
    pair: PromptScore, after: PromptScore, before: PromptScore, factor: float, shift: float, ends: Range
) -> PromptScore:
    """`pair`, made to span all that the failed calls of either model could have given."""
    failed = (after.failed + factor * before.failed) / (1 + factor)
    lowest = after.with_failures_as(ends[0]) - factor * before.with_failures_as(ends[1])
    answered = (lowest - failed * (ends[0] - factor * ends[1])) / (1 - failed) + shift if failed < 1 else None
    return pair._replace(failed=failed, answered=answered)
