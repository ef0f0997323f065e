"""Turns a reward's evidence into that of one goal on each of its slices: the held-out side of `columns.py`."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from gd2po_trl.goals.evidence import Evidence, PromptScore, Range
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import rows_by_slice
from gd2po_trl.goals.standing import NO_START, NOT_STORED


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
    start = None
    if goal.is_relative:
        starts = [row.start._replace(identity=row.identity) for row in evidence.rows if row.start]
        if len(starts) == len(evidence.rows) and not goal.share:
            evidence = _on_pairs(evidence)
            starts = [each for each, row in zip(starts, evidence.rows, strict=True) if row.applies]
        if not all(row.start for row in evidence.rows) or (start := Evidence(starts).mean) is None:
            return SliceEvidence(name, replace(evidence, rows=[]) if goal.share else evidence, lack=NO_START)
        if not goal.share:
            return SliceEvidence(name, _paired(evidence, goal.bounds[0].factor, start), start)
    if not goal.share:
        return SliceEvidence(name, evidence)
    if any(row.values is None for row in evidence.rows):
        return SliceEvidence(name, replace(evidence, rows=[]), start, NOT_STORED)
    shares = _as_shares(goal.given(start), evidence)
    if goal.is_relative and any(before.failed for before in starts):
        # The level itself is in doubt, so no limit of the share holds. Without a range, there is none.
        rows = [
            row._replace(failed=row.failed or before.failed) for row, before in zip(shares.rows, starts, strict=True)
        ]
        shares = Evidence(rows)
    return SliceEvidence(name, shares, start)


def _as_shares(goal: Goal, evidence: Evidence) -> Evidence:
    """Each row's share of samples within the levels. A failed call has no value, whatever `on_error` states."""
    rows = []
    for row in evidence.rows:
        share = fmean(goal.gap(value) <= 0 for value in row.values) if row.values else None
        rows.append(PromptScore(row.identity, share, row.failed, share))
    return Evidence(rows, (0.0, 1.0), is_binary=True)


def _on_pairs(evidence: Evidence) -> Evidence:
    """Without the values of the rows to which the reward did not apply before training."""
    rows = [
        row if row.start and row.start.applies else PromptScore(row.identity, None, start=row.start)
        for row in evidence.rows
    ]
    return replace(evidence, rows=rows)


def _paired(evidence: Evidence, factor: float, start: float) -> Evidence:
    """Each row's reward − factor * (its own start − the mean start).

    The mean stays the reward's, and the level is moved by the same mean start. So a limit of these values is one of
    the difference, prompt by prompt, in which how hard each prompt is cancels.
    """
    befores = [row.start for row in evidence.rows if row.start]
    was_binary = all(value in (0, 1) for before in befores for value in before.values or ())
    ends = evidence.known_range or ((0.0, 1.0) if evidence.is_binary and was_binary else None)
    shift = factor * start
    wide = ends and (ends[0] - factor * ends[1] + shift, ends[1] - factor * ends[0] + shift)
    rows = []
    for row, before in zip(evidence.rows, befores, strict=True):
        mean = None if row.mean is None or before.mean is None else row.mean - factor * before.mean + shift
        pair = PromptScore(row.identity, mean)
        if row.applies and (row.failed or before.failed):
            pair = _with_failures(pair, row, before, factor, shift, ends) if ends else pair._replace(failed=1.0)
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
