"""Landing: after the last step, correct the bounds that a verdict would not pass, and keep only what is needed.

A probe samples training prompts. A bound's slack is how far its mean there is inside the mean at which a verdict on n
held-out prompts would just pass, less 1.28 standard errors for the noise of both. While a slack is below 0, a round
takes a few steps, half of them on the prompts that broke the bound. Once none is, the weights go back towards those
before the round, as far as leaves each a little slack. Where that is far, another probe checks it. Corrections that
destroy the maximized rewards are undone.

After the predicted test of Seldonian training, and the interpolation of P-SACPO (arXiv 2404.11049).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor

from gd2po_trl.goals.columns import Column, GoalTable
from gd2po_trl.goals.goal import ZERO_TO_ONE, Bound, Goal, Range
from gd2po_trl.goals.main_skill import MainReward
from gd2po_trl.goals.slices import describe_slice

ASSUMED_PROMPTS = 500  # held out, where their number is not known
_VERDICTS_ERROR = 0.05
_ERRORS = 1.28  # so that a bound whose slack is 0 passes nine times in ten
_SPARE_ERRORS = 2.0  # of slack, where the weights go back: a mean does not move quite linearly with them
_LEAST_KEPT, _LEAST_UNCHECKED = 0.125, 0.5  # shares of a correction; the latter without a probe of its own
_CLEAR_ERRORS = 2.0  # by which the slack of a clear miss is below 0
_FEWEST_PROBED, _MOST_PROBED = 64, 512
_STEPS_A_ROUND = 0.06  # of the run's
_FEWEST_STEPS, _MOST_STEPS = 3, 30
_MULTIPLIER = 3.0
_FIRST_RATE = 0.2  # of the run's peak. It doubles after a round that has not got halfway


class Standing(NamedTuple):
    """How one bound stands on one slice of a probe."""

    name: str  # as people read it
    place: tuple[str, str]  # its column's label, and "at_least" or "at_most"
    mean: float
    slack: float
    error: float  # of the mean
    broken: list[int]  # the rollouts that are beyond the level, or else the nearest to it
    has_signal: bool  # whether any rollout differs from the others
    is_within: bool = False  # whether the mean is within the level

    @property
    def is_clear_miss(self) -> bool:
        """Whether there is something to correct, beyond the noise of the probe."""
        return bool(self.broken) and self.slack < -_CLEAR_ERRORS * self.error

    def __str__(self) -> str:
        return f"{self.name} is at {self.mean:.3g}" + " (too near its level for the held-out prompts)" * self.is_within


class Probe(NamedTuple):
    """What a sample of training prompts shows of the model."""

    standings: Sequence[Standing]
    main: MainReward = MainReward()
    main_may_fall: bool = False  # as a floor allows it to

    @property
    def unlikely(self) -> set[tuple[str, str]]:
        """The places of the bounds that are not likely to pass."""
        return {each.place for each in self.standings if each.slack < 0}


# Probes the model as it would be with only this share of the last correction.
ProbeOfShare = Callable[[float], Probe]


def assess(
    table: GoalTable,
    drawn_for: Sequence[str | None],
    held_out: Mapping[tuple[str | None, str | None], int],
    ranges: Mapping[str, Range | None],
) -> Iterator[Standing]:
    """Assess each bound on a probe. A rollout is `drawn_for` the column whose slice it fills up, or else None."""
    for column, values in zip(table.columns, table.values.double().T, strict=True):
        goal = column.goal
        counts = torch.tensor([each in (None, goal.per) for each in drawn_for])
        rows = (counts & ~values.isnan()).nonzero().flatten()
        if len(rows) < 2:
            continue
        prompts = held_out.get((goal.per, column.slice), ASSUMED_PROMPTS * column.data_share)
        prompts *= 1 if goal.per else len(rows) / int(counts.sum())  # to which the reward applies
        ends = ZERO_TO_ONE if goal.share else ranges.get(goal.reward)
        for bound in column.target.bounds:
            slack, error = _slack(column, bound, values[rows], max(round(prompts), 1), ends)
            stated = goal if goal.share else type(goal)(tuple(b for b in goal.bounds if b.key == bound.key))
            name = f"{goal.reward} {stated.describe_bounds(column.start)}{describe_slice(goal, column.slice)}"
            mean, has_signal = float(values[rows].mean()), len(values[rows].unique()) > 1
            gaps = bound.gap(values[rows])
            broken = rows[gaps > 0].tolist()
            if not broken and has_signal:  # a mean can be too near its level even so
                broken = rows[gaps == gaps.max()].tolist()
            place = (column.label, bound.key)
            yield Standing(name, place, mean, slack, error, broken, has_signal, is_within=bound.gap(mean) <= 0)


def _slack(column: Column, bound: Bound, values: Tensor, prompts: int, ends: Range | None) -> tuple[float, float]:
    """A bound's slack on a probe's `values`, and the standard error of their mean."""
    spread, goal = float(values.std()), column.goal
    is_paired = goal.is_relative and not goal.share
    if ends in (None, ZERO_TO_ONE) and set(values.tolist()) <= {0, 1} and not is_paired:  # Clopper and Pearson's
        level = bound.level if bound.direction > 0 else 1 - bound.level
        fewest = stats.binom.ppf(1 - _VERDICTS_ERROR, prompts, min(max(level, 0), 1)) + 0.5
        inside = fewest / prompts - level
    else:
        spread *= math.sqrt(2) if is_paired else 1  # its start is as noisy
        unseen = 0.0 if ends is None else bound.widest_gap(ends) + is_paired * (ends[1] - ends[0]) / 2
        # Close to the verdict's limit, which allows for the spread and for worst values that no prompt has shown.
        for_spread = stats.norm.ppf(_VERDICTS_ERROR) * spread / math.sqrt(prompts)
        inside = math.hypot(for_spread, 1.1 * math.log(_VERDICTS_ERROR) * unseen / prompts)
    noise = spread * math.sqrt(1 / len(values) + 1 / prompts)
    return float(-bound.gap(float(values.mean())) - inside - _ERRORS * noise), spread / math.sqrt(len(values))


@dataclass
class Landing:
    """The state of a run's landing, which goes into its checkpoints."""

    planned_steps: int = 0  # of the run
    goals: list[str] = field(default_factory=list)  # as text, so that resuming can detect a change
    most_rounds: int = 0
    rounds: int = 0  # that have begun
    probes: int = 0
    rate_factor: float = _FIRST_RATE  # the latest round's learning rate, as a share of the run's peak
    first_step: int = 0  # of the latest round
    last_step: int = 0
    slacks: list[list[Any]] = field(default_factory=list)  # label, side and slack of each bound before that round
    broken: list[int] = field(default_factory=list)  # the rollouts of that probe which broke a bound without slack
    ever_corrected: list[list[str]] = field(default_factory=list)  # the label and side of each
    outcome: str = ""  # a sentence, once it has ended
    is_hopeless: bool = False  # whether further rounds would not have helped
    step_before: int = 0  # of the first probe
    main_before: float = 0.0  # the maximized rewards' weighted sum on that probe

    def start(self, planned_steps: int, most_rounds: int, goals: Mapping[str, Goal]) -> None:
        """Begin a run or resume it. One that has landed does so again with other steps or goals, or more rounds."""
        described = [f"{name} {goal.describe()} {goal.schedule or goal.weight}" for name, goal in sorted(goals.items())]
        if (planned_steps, described) != (self.planned_steps, self.goals):
            self.load_state_dict(asdict(Landing(planned_steps, described)))
        elif self.outcome and most_rounds > self.most_rounds:
            self.slacks, self.outcome, self.is_hopeless = [], "", False
        self.most_rounds = most_rounds

    @property
    def is_open(self) -> bool:
        return self.most_rounds > 0 and not self.outcome

    @property
    def corrected(self) -> set[tuple[str, str]] | None:
        """The bounds that the present round corrects, or None outside a round."""
        return (
            {(label, side) for label, side, slack in self.slacks if slack < 0} if self.is_open and self.slacks else None
        )

    def least_multiplier(self, label: str, side: str) -> float:
        """A bound's least weight at its aim in this round. One that an earlier round has mended would drift back."""
        if self.corrected is None or [label, side] not in self.ever_corrected:
            return 0.0
        return _MULTIPLIER if (label, side) in self.corrected else _MULTIPLIER / 3

    @property
    def steps_a_round(self) -> int:
        return min(max(round(_STEPS_A_ROUND * self.planned_steps), _FEWEST_STEPS), _MOST_STEPS)

    @staticmethod
    def probe_size(held_out_prompts: int) -> int:
        return min(max(held_out_prompts, _FEWEST_PROBED), _MOST_PROBED)

    def clearly_needs_a_round(self, part: Probe) -> bool:
        """Whether a `part` of a probe is enough to begin a round. Only a whole one may end the landing."""
        if not any(each.is_clear_miss for each in part.standings):
            return False
        trial = deepcopy(self)
        trial.advance(part, self.last_step)
        return trial.is_open

    def advance(self, probe: Probe, step: int, probe_of_share: ProbeOfShare | None = None) -> tuple[str, float]:
        """Take a probe, and begin a round or end.

        Returns a line to print, and the share to keep of the weights' change since `first_step`.
        """
        kept, probe = self._needed_share(probe, probe_of_share)
        standings, main, _ = probe
        self.probes += 1
        if not self.slacks:
            self.step_before, self.main_before = step, main.mean
        elif self._is_destroyed(probe):
            self.first_step, self.is_hopeless = self.step_before, True
            self.outcome = (
                f"Landing is undone, and the model is that of step {self.step_before}: its corrections took the "
                f"maximized rewards from {self.main_before:.3g} to {main.mean:.3g}, which is below their start."
            )
            return self.outcome, 0.0
        before = self._slacks_before
        # Equal values within the level leave nothing to correct, even where they are too near it for a verdict.
        stuck = [each for each in standings if each.slack < 0 and not each.broken]
        standings = [each._replace(slack=0.0) if each in stuck else each for each in standings]
        short = sorted(
            (each for each in standings if each.slack < 0), key=lambda each: each.slack / (each.error or 1e-9)
        )
        done = f"after {self.rounds} round{'s' * (self.rounds != 1)}, " * bool(self.rounds)
        if not short:
            rest = f", and {kept:.0%} of the last correction is kept" * bool(before)
            self.outcome = f"Landing: {done}every bound is likely to pass{rest}."
            if stuck:
                self.is_hopeless = True
                self.outcome = f"Landing has stopped: {done}{stuck[0]} in every rollout, which no round would mend."
        elif hopeless := [each for each in short if not self._is_in_reach(each, before.get(each.place))]:
            has_helped = any(each.slack > before.get(each.place, math.inf) for each in short)
            kept = float(has_helped or not before)
            self.is_hopeless = self.rounds < self.most_rounds or not kept
            why = "which no further round would mend" if self.rounds < self.most_rounds else "and no round is left"
            why += ". The last round did not help, and is undone" * (not kept)
            self.outcome = f"Landing has stopped: {done}{hopeless[0]} on training prompts, {why}."
        else:
            if self.rounds and any(each.slack < before.get(each.place, 0) / 2 <= 0 for each in short):
                self.rate_factor = min(2 * self.rate_factor, 1.0)
            self.rounds += 1
            self.first_step, self.last_step = step, step + self.steps_a_round
            self.slacks = [[*each.place, each.slack] for each in standings]
            self.ever_corrected += [[*each.place] for each in short if [*each.place] not in self.ever_corrected]
            self.broken = sorted({row for each in short for row in each.broken})
            others = f", and {len(short) - 1} more may not pass" * (len(short) > 1)
            return f"Landing, round {self.rounds}: {short[0]}{others}. Correcting for {self.steps_a_round} steps.", kept
        return self.outcome, kept

    @property
    def _slacks_before(self) -> dict[tuple[str, str], float]:
        return {(label, side): slack for label, side, slack in self.slacks}

    def _needed_share(self, whole: Probe, probe_of_share: ProbeOfShare | None) -> tuple[float, Probe]:
        """The share of the last correction that the bounds need, and the probe of it, or else of the `whole`."""
        before = self._slacks_before
        if any(each.slack < 0 and each.broken for each in whole.standings):
            return 1.0, whole
        mended = [(each, before[each.place]) for each in whole.standings if before.get(each.place, 0) < 0]
        needed = ((_SPARE_ERRORS * each.error - old) / (max(each.slack, 0) - old) for each, old in mended)
        share = max(max(needed, default=1.0), _LEAST_KEPT)
        while probe_of_share and share < (1 if self._is_destroyed(whole) else _LEAST_UNCHECKED):
            if (part := probe_of_share(share)).unlikely <= whole.unlikely:
                return share, part
            share *= 2
        return min(share, 1.0), whole

    def _is_destroyed(self, probe: Probe) -> bool:
        """Whether the corrections have taken the maximized rewards halfway to their worst, and below their start."""
        main = probe.main
        return not probe.main_may_fall and main.mean < main.start and main.has_fallen_halfway(self.main_before)

    def _is_in_reach(self, standing: Standing, slack_before: float | None) -> bool:
        """Whether the rounds that are left, each at twice the last one's pace, could give a bound its slack."""
        left = self.most_rounds - self.rounds
        if left <= 0 or not standing.has_signal:
            return False
        # Within its level, a bound lacks so little that the last round's pace says nothing about the next one's.
        if standing.is_within or slack_before is None or slack_before >= 0:
            return True
        pace = max(standing.slack - slack_before, 0) + 2 * standing.error  # noise must not end a near miss
        return standing.slack + pace * (2 ** min(left + 1, 10) - 2) >= 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
