"""Whether the bounds are feasible: where each stands, whether it is within reach, and whether it could be verified.

Within reach means that some reweighting of each prompt's own samples meets a bound, without any new behaviour. Training
can go further than these samples, so nothing here shows that a level is impossible.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage, sparse, stats
from scipy.optimize import linprog

from gd2po_trl.diagnosis.simulation import Simulation
from gd2po_trl.evaluation.limits import CONFIDENCE, fewest_prompts
from gd2po_trl.goals.columns import is_within
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range, needs_a_range
from gd2po_trl.goals.slices import describe_slice
from gd2po_trl.reporting.bounds import MOST_SHOWN, more_slices
from gd2po_trl.reporting.text_tables import Table

WITHIN_REACH = "within reach"
NEVER_SHOWN = "needs behaviour that these samples never show"
_LITTLE_SIGNAL = 0.1  # of the shortfall
_MOST_NAMED = 3
_MOST_CURVES = 12
_UNSEEN_WORST_VALUES = -math.log(1 - CONFIDENCE)  # the worst-case values that a sample may miss by chance
_MOST_ROLLOUTS = 8000  # in one linear program, which takes a fixed random choice of groups
_POINTS = 9  # of a curve
_TOLERANCE = 1e-7  # in spreads


class HeldOut(NamedTuple):
    """What a recipe tells about its evaluation sets and its rewards, beyond the sampled rollouts."""

    # The prompts that a reward's `when` selects, by set, goal and slice.
    prompts: Mapping[str, Mapping[str, Mapping[str | None, int]]]
    answered: Mapping[str, float]  # by reward, the share of the sampled prompts that its `when` selects and it scores
    ranges: Mapping[str, Range | None]
    training_slices: Mapping[str, Sequence[str]]  # by column


class Outlook(NamedTuple):
    """The report's section on the bounds."""

    content: dict[str, Any]  # its part of summary.json
    findings: list[str]
    table: Table


class _SampledBound:
    """One floor, ceiling or share on one slice, with the latest rollouts that have a value for it."""

    def __init__(
        self, name: str, goal: Goal, slice_: str | None, start: float | None, rows: np.ndarray, simulation: Simulation
    ) -> None:
        self.name, self.goal, self.slice, self.rows = name, goal, slice_, rows
        self.side = (name, goal.bounds[0].key)
        self.text = goal.describe_bounds(start) + describe_slice(goal, slice_)
        self.label = f"{goal.reward} {self.text}"
        self.target = goal.on_mean(start)
        self.bound = bound = self.target.bounds[0]
        rewards = simulation.latest[torch.from_numpy(rows), simulation.names.index(goal.reward)]
        self.values = (is_within(goal.given(start), rewards) if goal.share else rewards).numpy()
        self.groups = np.unique(simulation.latest_groups[rows], return_inverse=True)[1]
        self.group_means = np.bincount(self.groups, self.values) / np.bincount(self.groups)

        lowest, highest, *_ = ndimage.extrema(self.values, self.groups, np.arange(len(self.group_means)))
        shortfalls = bound.gap(self.group_means).clip(min=0)
        self.signal = float(shortfalls[highest != lowest].sum() / shortfalls.sum()) if shortfalls.any() else None
        self.mean = float(self.values.mean())
        self.gap = bound.gap(self.mean)
        self.best = float((highest if bound.direction > 0 else lowest).mean())
        self.is_reachable = bound.gap(self.best) <= 0
        self.to_pass: dict[str, Any] = {}  # from `_what_a_pass_takes`, where there is an evaluation set

    def as_json(self) -> dict[str, Any]:
        return {
            "goal": self.name,
            "reward": self.goal.reward,
            "slice": self.slice,
            "bound": self.text,
            "side": self.bound.key,
            "level": self.bound.level,
            "mean": self.mean,
            "gap": self.gap,
            "prompts": len(self.group_means),
            "signal": self.signal,
            "best": self.best,
            "reach": WITHIN_REACH if self.is_reachable else NEVER_SHOWN,
            **self.to_pass,
        }


def outlook(simulation: Simulation, held_out: HeldOut | None) -> Outlook:
    """Assess each bound on the latest rollouts. With `held_out`, also say what it would take to verify it."""
    bounds, unseen = [], []
    for name, goal in simulation.steering.items():
        found = list(_sampled_bounds(name, goal, simulation)) if goal.bounds else []
        bounds += sorted(found, key=lambda bound: (bound.is_reachable, -bound.gap))
        known = (held_out.training_slices if held_out else simulation.slices)[goal.per] if goal.per else ()
        if missing := sorted(set(known) - {bound.slice for bound in found}):
            slices = _some([describe_slice(goal, each).strip() for each in missing])
            why = "Raise --num_prompts if it applies there." if held_out else "It needs recent values, and any start."
            unseen.append(f"Nothing here is about {goal.reward} {slices}, which the samples do not show. {why}")
    if not bounds:
        return Outlook({}, [], Table([], []))
    header = ["reward", "bound", "now", "prompts", "signal", "best", "by itself"]
    if held_out and held_out.prompts:
        header += ["held out", "passes from"]
        for bound in bounds:
            bound.to_pass = _what_a_pass_takes(bound, held_out)
    by_side: dict[object, list[_SampledBound]] = {}
    for bound in bounds:
        by_side.setdefault(bound.side, []).append(bound)
    reachable = [bound for bound in bounds if bound.is_reachable]
    reweighting = _Reweighting(simulation.latest_groups)
    rivals = [bound.label for bound in reweighting.rivals(reachable)]
    held = [] if rivals else reachable
    curves = (_curve(simulation, reweighting, moved, held) for moved in list(by_side.values())[:_MOST_CURVES])
    content = {
        "bounds": [bound.as_json() for bound in bounds],
        "together": WITHIN_REACH if held == bounds else NEVER_SHOWN,
        "rivals": rivals,
        "curves": list(filter(None, curves)),
    }
    findings = [*unseen, *_about_reach(bounds, rivals, bool(unseen)), *(_about_held_out(bounds) if held_out else ())]
    rows = [row[: len(header)] for slices in by_side.values() for row in _table_rows(slices)]
    caption = (
        "Signal is the share of the shortfall that is in groups which vary. Best is the mean of each prompt's best "
        "sample. These rollouts are not held out, so this is no verdict."
    )
    return Outlook(content, findings, Table(header, rows, caption))


def _sampled_bounds(name: str, goal: Goal, simulation: Simulation) -> Iterator[_SampledBound]:
    """Yield a goal's bounds on each slice that has a value, and a start if it needs one."""
    has_value = ~simulation.latest[:, simulation.names.index(goal.reward)].isnan().numpy()
    for slice_, rows in simulation.rows_by_slice(goal.per, simulation.is_latest).items():
        start = simulation.start_of(goal, slice_)
        if has_value[rows].any() and not (goal.is_relative and start is None):
            for side in goal.sides:
                yield _SampledBound(name, side, slice_, start, rows[has_value[rows]], simulation)


def _what_a_pass_takes(sampled: _SampledBound, held_out: HeldOut) -> dict[str, Any]:
    """Count a bound's prompts in the smallest set and the fewest that a PASS needs, and estimate the mean it needs."""
    goal, bound = sampled.goal, sampled.bound
    counts = (each[sampled.name].get(sampled.slice, 0) for each in held_out.prompts.values())
    # A reward may also leave a prompt out by returning None, which only the samples show.
    prompts = round(min(filter(None, counts), default=0) * held_out.answered[goal.reward])
    is_binary = bool(np.isin(sampled.values, (0, 1)).all())
    ends = held_out.ranges.get(goal.reward)
    if ends is None and needs_a_range(goal):
        return {"held_out": prompts, "fewest_prompts": None, "passes_from": None, "needs_a_range": True}
    ends = ends if ends and not goal.share else ZERO_TO_ONE
    fewest = fewest_prompts(goal, ends)
    mean = None
    if prompts >= fewest and is_binary and ends == (0, 1) and (goal.share or not goal.is_relative):
        level = bound.level if bound.direction > 0 else 1 - bound.level
        share = (stats.binom.ppf(CONFIDENCE, prompts, min(max(level, 0), 1)) + 1) / prompts  # Clopper and Pearson's
        mean = float(share if bound.direction > 0 else 1 - share)
    elif prompts >= fewest:
        factor = goal.bounds[0].factor
        degrees_of_freedom = max(len(sampled.values) - len(sampled.group_means), 1)
        within = ((sampled.values - sampled.group_means[sampled.groups]) ** 2).sum() / degrees_of_freedom
        variance = (1 + factor**2) * within + (1 - factor) ** 2 * max(sampled.values.var() - within, 0)
        margin = NormalDist().inv_cdf(CONFIDENCE) * math.sqrt(variance / prompts)
        worst, best = ends[:: bound.direction]
        stated = goal.bounds[0].level
        margin += _UNSEEN_WORST_VALUES * max(bound.direction * (stated - worst + factor * best), 0) / prompts / 2
        mean = bound.level + bound.direction * margin
    return {"held_out": prompts, "fewest_prompts": None if fewest == math.inf else fewest, "passes_from": mean}


def _curve(
    simulation: Simulation, reweighting: "_Reweighting", moved: list[_SampledBound], held: list[_SampledBound]
) -> dict[str, Any] | None:
    """Trace the main reward against the level of the `moved` bounds, while the other `held` ones stay at theirs."""
    goals, first = simulation.steering, moved[0]
    weights = {n: w for n, w in simulation.active_weights.items() if goals.get(n, Goal()).is_maximized}
    if not weights or (main := max(weights, key=lambda name: abs(weights[name]))) == first.goal.reward:
        return None
    sign = math.copysign(1, weights[main])
    values = simulation.latest[:, simulation.names.index(main)].numpy()
    others = [bound for bound in held if bound.side != first.side]
    if not (best_by_shift := reweighting.curve(sign * values, moved, others)):
        return None
    has_one_level = len({each.bound.level for each in moved}) == 1
    level = first.bound.level if has_one_level else 0.0
    quantity = "the share" if first.goal.share else f"the level of {first.goal.reward}"
    return {
        "goal": first.name,
        "title": f"{main} against {first.goal.reward} {first.goal.describe()}",
        "main": main,
        "quantity": quantity if has_one_level else "the change of each slice's level",
        "stated": level,
        "levels": [level + first.bound.direction * shift for shift in best_by_shift],
        "best": [sign * best for best in best_by_shift.values()],
        "now": float(np.nanmean(values)),
        "others_hold": bool(others),
    }


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_MOST_NAMED]) + f"; and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)


def _about_reach(bounds: list[_SampledBound], rivals: list[str], has_unseen: bool) -> Iterator[str]:
    beyond = [
        f"{bound.label}, where the best sample of each prompt gives {bound.target.show(bound.best)}"
        for bound in bounds
        if not bound.is_reachable
    ]
    further = "Training may find it, and more samples of each prompt may show it."
    if beyond:
        yield f"This {NEVER_SHOWN}: {_some(beyond)}. {further}"
    if rivals:
        yield f"Each of these is within reach alone, but meeting them all {NEVER_SHOWN}: {_some(rivals)}. {further}"
    elif len(bounds) > len(beyond):
        yield (
            f"{'The other levels' if beyond or has_unseen else 'All levels'} are within reach together: some choice "
            "among each prompt's own samples is within them all. A noisy grader makes that look easier than it is."
        )
    if flat := [bound.label for bound in bounds if bound.gap > 0 and (bound.signal or 0) < _LITTLE_SIGNAL]:
        yield (
            f"There is little or no signal for {_some(flat)}: the groups that miss the level hardly vary in it, so no "
            "weight can teach it. Raise num_generations or the temperature, grade more finely, or train on examples."
        )


def _about_held_out(bounds: list[_SampledBound]) -> Iterator[str]:
    if not bounds[0].to_pass:
        yield "The recipe has no evaluation set, so nothing can show that a bound is met. Set eval_datasets."
        return
    small, tight, rangeless = [], [], []
    for each in bounds:
        fewest, passes_from = each.to_pass["fewest_prompts"], each.to_pass["passes_from"]
        if each.to_pass.get("needs_a_range"):
            rangeless.append(each.goal.reward)
        elif fewest is None:
            small.append(f"{each.label}, which no number of prompts can show")
        elif passes_from is None:
            prompts = each.to_pass["held_out"]
            small.append(f"{each.label}, with {prompts:,} prompts where a flawless model needs {fewest:,}")
        elif each.is_reachable and each.bound.direction * (passes_from - each.best) > 0:
            tight.append(f"{each.label}, which passes only from about {each.target.show(passes_from)}")
    if rangeless:
        yield (
            f"No bound on {_some([*dict.fromkeys(rangeless)])} can pass without a range. Add range: [LOW, HIGH] to "
            "the reward's entry, or clip: [LOW, HIGH] where its values have no ends."
        )
    if small:
        yield f"The evaluation set is too small to decide {_some(small)}."
    if tight:
        yield f"The evaluation set is small for {_some(tight)}. No choice among these samples gets that far."
    if not (small or tight or rangeless):
        yield "The evaluation set is large enough to decide every bound, for a model as far inside as the table says."


def _table_rows(slices: list[_SampledBound]) -> Iterator[list[str]]:
    """Yield the table's rows for the worst slices of one bound, and one row that counts the others."""
    for bound in slices[:MOST_SHOWN]:
        show, to_pass = bound.target.show, bound.to_pass
        now = f"{show(bound.mean)}, {'outside' if bound.gap > 0 else 'within'}"
        signal = "not needed" if bound.signal is None or bound.gap <= 0 else f"{bound.signal:.0%}"
        reach = WITHIN_REACH if bound.is_reachable else "needs new behaviour"
        lack = "no range" if to_pass.get("needs_a_range") else "too few"
        passes = lack if to_pass.get("passes_from") is None else show(to_pass["passes_from"])
        figures = [now, f"{len(bound.group_means):,}", signal, show(bound.best), reach]
        yield [bound.goal.reward, bound.text, *figures, f"{to_pass.get('held_out', 0):,}", passes]
    if others := slices[MOST_SHOWN:]:
        outside = f"{sum(bound.gap > 0 for bound in others):,} outside"
        yield [others[0].goal.reward, more_slices(others[0].goal.per, len(others)), outside, *[""] * 6]


class _Reweighting:
    """Linear programs over the chances of each prompt's rollouts, in which every mean is linear (arXiv 2405.19544)."""

    def __init__(self, groups: np.ndarray) -> None:
        numbers = np.unique(groups, return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(numbers.max() + 1)
        count = max(int((np.bincount(numbers)[order].cumsum() <= _MOST_ROLLOUTS).sum()), 1)
        self._is_taken = np.isin(numbers, order[:count])
        self._place = self._is_taken.cumsum() - 1
        self._groups = np.unique(numbers[self._is_taken], return_inverse=True)[1]
        self._size = len(self._groups)
        self._sum_to_one = sparse.csr_array((np.ones(self._size), (self._groups, np.arange(self._size))))

    def rivals(self, bounds: Sequence[_SampledBound]) -> list[_SampledBound]:
        """Find the bounds that cannot all hold at once, the most hindering first."""
        if not (bounds := self._present(bounds)):
            return []
        gaps, _ = self._gaps(bounds)
        worst_gap = self._solve(np.zeros(self._size), 1.0, gaps, -np.ones(len(bounds)), (0, None))
        if worst_gap.fun <= _TOLERANCE:
            return []
        prices = -worst_gap.ineqlin.marginals
        return [bounds[index] for index in np.argsort(-prices) if prices[index] > _TOLERANCE]

    def curve(self, main: np.ndarray, moved: list[_SampledBound], held: list[_SampledBound]) -> dict[float, float]:
        """Maximize the mean of the (N,) `main` rewards, for each of several shifts that tighten the `moved` bounds.

        The shifts run from where those bounds cost nothing, to the tightest at which the `held` ones can hold.
        """
        moved, held = self._present(moved), self._present(held)
        main = main[self._is_taken]
        has_value = ~np.isnan(main)
        counts = np.bincount(self._groups, has_value)
        if not moved or not counts.any():
            return {}
        means = np.bincount(self._groups, np.nan_to_num(main)) / counts.clip(min=1)
        gains = np.where(has_value, main, means[self._groups]) / np.count_nonzero(counts)  # a missing one is no gain
        gaps, spreads = self._gaps([*moved, *held])
        per_shift = np.where(np.arange(len(spreads)) < len(moved), 1 / spreads, 0.0)
        tightest = self._solve(np.zeros(self._size), -1.0, gaps, per_shift, (None, None))
        if not tightest.success:
            return {}
        # Of the reweightings with the highest main reward, this is the one that suits the moved bounds best.
        nudge = 1e-6 * (np.abs(gains).sum() or 1.0) * per_shift.max()
        free = self._solve(-gains, -nudge, gaps, per_shift, (None, None))
        lowest, highest = min(free.x[-1], 0.0), tightest.x[-1]
        lowest -= (highest - lowest) / 8 or spreads[0] / 8
        shifts = np.linspace(lowest, highest - 1e-6 * (highest - lowest), _POINTS).tolist()
        shifts += [0.0] if highest > 0 else []  # the stated level
        solved = {shift: self._solve(-gains, 0.0, gaps, per_shift, (shift, shift)) for shift in sorted(shifts)}
        return {shift: -result.fun for shift, result in solved.items() if result.success}

    def _present(self, bounds: Sequence[_SampledBound]) -> list[_SampledBound]:
        return [each for each in bounds if self._is_taken[each.rows].any()]

    def _gaps(self, bounds: Sequence[_SampledBound]) -> tuple[Any, np.ndarray]:
        """Build the matrix from the chances to each bound's gap, in units of its spread. Also return the spreads."""
        rows, spreads = [], []
        for each in bounds:
            is_taken = self._is_taken[each.rows]
            gaps = each.bound.gap(each.values[is_taken])
            spreads.append(float(np.sqrt(np.mean(gaps**2))) or 1.0)
            places = self._place[each.rows[is_taken]]
            scaled = gaps / spreads[-1] / len(np.unique(self._groups[places]))
            rows.append(sparse.csr_array((scaled, (np.zeros_like(places), places)), shape=(1, self._size)))
        return sparse.vstack(rows), np.array(spreads)

    def _solve(self, costs: np.ndarray, cost: float, gaps: Any, per_unit: np.ndarray, ends: tuple[Any, Any]) -> Any:
        """Minimize `costs` · chances + `cost` * x, with `gaps` · chances + `per_unit` * x ≤ 0 and x within `ends`."""
        groups = self._sum_to_one.shape[0]
        return linprog(
            np.append(costs, cost),
            A_ub=sparse.hstack([gaps, per_unit[:, None]]),
            b_ub=np.zeros(len(per_unit)),
            A_eq=sparse.hstack([self._sum_to_one, np.zeros((groups, 1))]),
            b_eq=np.ones(groups),
            bounds=[(0, None)] * self._size + [ends],
        )
