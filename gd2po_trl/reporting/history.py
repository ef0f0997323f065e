"""Reads reward curves from a trainer's log, and how its last rewards stand against their bounds."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gd2po_trl.goals.checks import (
    FURTHER,
    MOST_SHOWN,
    Check,
    count_bounds,
    count_words,
    logged_check,
    logged_slices,
    more_slices,
    worst_few,
    worst_first,
)
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.misses import Miss
from gd2po_trl.goals.standing import EARLIER_MODEL, NOT_HELD_OUT, Measured, Standing
from gd2po_trl.goals.verdict import CHOSE_THE_CHECKPOINT
from gd2po_trl.runs.layout import UNNAMED_SET, best_step
from gd2po_trl.runs.stored_run import is_evaluation

if TYPE_CHECKING:
    from transformers import TrainerState

    from gd2po_trl.config import SharedConfig

Value = TypeVar("Value")
Explain = Callable[[str, float], Miss]  # from a column's label, and the mean with which it is beyond its bound

_END_OF_TRAINING = 0.1  # of its steps
_MOST_EXPLAINED = 3  # slices of one goal
_MEAN = re.compile(rf"(?:eval_(?:(?P<set>.*?)_)??)?(?:rewards/(?P<reward>.+)|(?P<further>{FURTHER}.+))/mean")


def reward_means(logs: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_MEAN.fullmatch(key), value) for key, value in logs.items() if value is not None)
    return {(match["set"] or "", match["reward"]): value for match, value in matches if match and match["reward"]}


def logged_sets(logs: Mapping[str, Any]) -> dict[str, dict[str, Measured]]:
    """By evaluation set ("" for none), the rewards and further goals of one log entry that apply to any of its rows."""
    sets: dict[str, dict[str, Measured]] = {}
    for match in filter(None, map(_MEAN.fullmatch, logs)):
        measured = Measured.logged(logs, match[0].removesuffix("/mean"))
        if measured.applies or match["further"]:
            sets.setdefault(match["set"] or "", {})[match["reward"] or match["further"]] = measured
    return sets


def reward_curves(history: Sequence[dict[str, Any]]) -> dict[tuple[str | None, str], list[tuple[int, float]]]:
    """The steps and means of a log's rewards, by evaluation set (None for training) and reward."""
    curves: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for entry in history:
        for (set_name, reward), mean in reward_means(entry).items():
            curves.setdefault((set_name if is_evaluation(entry) else None, reward), []).append((entry["step"], mean))
    return curves


class StandingRow(NamedTuple):
    """One row of the table of goals: a bound on one slice, and where it was measured."""

    check: Check
    measured_on: str

    @property
    def standing(self) -> Standing:
        return self.check.standing

    def cells(self) -> tuple[str, ...]:
        check = self.check
        target = check.target
        mean = target.show(check.limits.mean) + (f", {100 * check.unscored:.3g}% failed" if check.unscored else "")
        is_telling = self.standing.doubt != NOT_HELD_OUT  # or it would look like one for the final model
        interval = target.show_interval(check.limits.interval if is_telling else None)
        return check.goal.reward, check.describe(), self.measured_on, mean, interval, str(self.standing)


STANDING_HEADER = ("reward", "bound", "measured on", "mean", "interval", "result")


def standing_cells(rows: Sequence[StandingRow]) -> Iterator[tuple[str, ...]]:
    """The table of goals, with the worst slices of each, and one row for the others."""
    for shown, others in worst_few(rows, lambda row: (row.check.name, row.measured_on), MOST_SHOWN):
        yield from (row.cells() for row in shown)
        if others:
            goal = shown[0].check.goal
            words = count_words([row.standing.word for row in others])
            yield goal.reward, more_slices(goal.per, len(others)), shown[0].measured_on, "", "", words


def standings(
    goals: Mapping[str, Goal], history: list[dict[str, Any]], step: int, group_size: int
) -> list[StandingRow]:
    """Hold the model of `step` to each bound and slice: on each set's last evaluation, or else the end of training."""
    result = []
    entries = [(entry["step"], is_evaluation(entry), logged_sets(entry)) for entry in history]
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        in_training: dict[str | None, list[tuple[int, Measured]]] = {}  # by slice
        by_set: dict[str, tuple[int, dict[str | None, Measured]]] = {}
        for logged_at, is_held_out, sets in entries:
            for set_name, logged in sets.items():
                slices = {slice_: logged[key] for slice_, key in logged_slices(name, goal, logged).items()}
                if not is_held_out:
                    for slice_, measured in slices.items():
                        in_training.setdefault(slice_, []).append((logged_at, measured))
                elif slices and (logged_at > 0 or step == 0):  # one before training says nothing of the trained model
                    by_set[set_name] = logged_at, slices
        for set_name, (logged_at, slices) in by_set.items():
            checks = [logged_check(name, goal, slice_, measured) for slice_, measured in slices.items()]
            if logged_at < step:
                checks = [check._replace(limits=check.limits._replace(obstacle=EARLIER_MODEL)) for check in checks]
            result += [StandingRow(check, f"{set_label(set_name)}, step {logged_at}") for check in worst_first(checks)]
        judged = {slice_ for _, slices in by_set.values() for slice_ in slices}
        others = {slice_: points for slice_, points in in_training.items() if slice_ not in judged}
        if others or not by_set:
            result += _end_of_training_rows(name, goal, others, step, group_size, count_bounds(goals, 1))
    return result


def _end_of_training_rows(
    name: str,
    goal: Goal,
    points: Mapping[str | None, list[tuple[int, Measured]]],
    step: int,
    group_size: int,
    bound_count: int,
) -> list[StandingRow]:
    ends = {slice_: _at_the_end(of_slice, step) for slice_, of_slice in (points or {None: []}).items()}
    checks = (
        logged_check(name, goal, slice_, each, int(each.rows / group_size), bound_count, NOT_HELD_OUT)
        for slice_, (_, each) in ends.items()
    )
    place = "the end of training" if goal.per else ends[None][0]  # a rare slice's last batch may be an earlier one
    return [StandingRow(check, place) for check in worst_first(checks)]


class Results(NamedTuple):
    """How a trainer's model stands, as the closing table, the card and the plot all show it."""

    history: list[dict[str, Any]]  # up to the model's step
    standings: list[StandingRow]
    remarks: list[str]


def results_of(args: "SharedConfig", state: "TrainerState", explain: Explain, is_in_train: bool = False) -> Results:
    best = best_step(state.best_model_checkpoint) if args.load_best_model_at_end and not is_in_train else None
    step = state.global_step if best is None else best
    history = [entry for entry in state.log_history if entry["step"] <= step]
    goals = parse_goals(args.reward_goals)
    rows = standings(goals, history, step, args.num_generations)
    remarks = reasons_for_misses([row.check for row in rows], explain)
    is_too_kind = best is not None and any(row.standing.is_met for row in rows)
    return Results(history, rows, remarks + [CHOSE_THE_CHECKPOINT] * is_too_kind)


def reasons_for_misses(checks: Iterable[Check], explain: Explain) -> list[str]:
    """One paragraph for each goal whose mean is beyond its bound, or for its worst slices: why, and what to do."""
    beyond = ((check, mean) for check in checks if (mean := check.limits.mean) is not None and (check.gap or 0) > 0)
    paragraphs = (
        f"Why {check.goal.reward} is not {'within ' * (len(check.goal.bounds) == 2)}"
        f"{check.describe()}: {explain(check.label, mean)}"
        for worst, _ in worst_few(beyond, lambda pair: pair[0].name, _MOST_EXPLAINED)
        for check, mean in worst
    )
    return list(dict.fromkeys(paragraphs))


def means_before_training(history: Sequence[dict[str, Any]]) -> dict[tuple[str, str], float]:
    """The held-out means of step 0, by set and reward."""
    entries = (entry for entry in history if entry["step"] == 0 and is_evaluation(entry))
    found = (item for entry in entries for item in reward_means(entry).items())
    return {(set_name or UNNAMED_SET, reward): mean for (set_name, reward), mean in found}


def set_label(set_name: str | None) -> str:
    return "training" if set_name is None else f"held out {set_name}".strip()


def end_of_training(points: Sequence[tuple[float, Value]], last_step: int) -> list[Value]:
    """The values of (step, value) points that lie in the last tenth of the steps, or else the last value."""
    return [mean for step, mean in points if step > (1 - _END_OF_TRAINING) * last_step] or [m for _, m in points[-1:]]


def _at_the_end(points: list[tuple[int, Measured]], last_step: int) -> tuple[str, Measured]:
    """The last entries of training as one, and the words that say which they are."""
    recent = end_of_training(points, last_step)
    if not recent:
        return "training", Measured(None)
    before = points[-len(recent) - 1][0] if len(points) > len(recent) else 0  # an entry is a mean since the one before
    scored = [(each.mean, each.rows) for each in recent if each.mean is not None]
    mean = fmean(*zip(*scored, strict=True)) if scored else None
    variances = [each.std**2 for each in recent if each.std is not None]
    std = math.sqrt(fmean(variances)) if variances else None
    unscored = fmean(each.unscored for each in recent)
    return f"training, from step {before + 1}", Measured(
        mean, unscored, sum(rows for _, rows in scored), std, start=recent[-1].start
    )
