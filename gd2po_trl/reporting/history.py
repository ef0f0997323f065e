"""Reads reward curves from a trainer's log, and how its last rewards stand against their bounds."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gd2po_trl.goals.language import Goal, parse_goals
from gd2po_trl.goals.progress import Miss
from gd2po_trl.goals.standing import EARLIER_MODEL, NOT_HELD_OUT, Limits, Measured, Standing, count_bounds, standing
from gd2po_trl.goals.verdict import CHOSE_THE_CHECKPOINT
from gd2po_trl.runs.layout import UNNAMED_SET, best_step
from gd2po_trl.runs.stored_run import is_evaluation

if TYPE_CHECKING:
    from transformers import TrainerState

    from gd2po_trl.shared_config import SharedConfig

Value = TypeVar("Value")
Explain = Callable[[str, float], Miss]  # from a reward, and the mean with which it is beyond its bound

_END_OF_TRAINING = 0.1  # of its steps
_REWARD_MEAN = re.compile(r"(?:eval_(?:(.*?)_)??)?rewards/(.+)/mean")


def reward_means(logs: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_REWARD_MEAN.fullmatch(key), value) for key, value in logs.items() if value is not None)
    return {(match[1] or "", match[2]): value for match, value in matches if match}


def measured_rewards(logs: Mapping[str, Any]) -> dict[tuple[str, str], Measured]:
    """The rewards of one log entry that apply to any of its rows, by evaluation set ("" for none) and reward."""
    matches = filter(None, map(_REWARD_MEAN.fullmatch, logs))
    found = {(match[1] or "", match[2]): Measured.logged(logs, match[0].removesuffix("/mean")) for match in matches}
    return {key: measured for key, measured in found.items() if measured.applies}


def reward_curves(history: Sequence[dict[str, Any]]) -> dict[tuple[str | None, str], list[tuple[int, float]]]:
    """The steps and means of a log's rewards, by evaluation set (None for training) and reward."""
    curves: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for entry in history:
        for (set_name, reward), mean in reward_means(entry).items():
            curves.setdefault((set_name if is_evaluation(entry) else None, reward), []).append((entry["step"], mean))
    return curves


class StandingRow(NamedTuple):
    """One row of the table of goals: a reward's bound, where it was measured, and how it stands."""

    reward: str
    goal: Goal
    measured_on: str
    limits: Limits
    unscored: float

    @property
    def standing(self) -> Standing:
        return standing(self.goal, self.limits)

    def cells(self) -> tuple[str, ...]:
        goal = self.goal
        mean = goal.show(self.limits.mean) + (f", {100 * self.unscored:.3g}% failed" if self.unscored else "")
        is_telling = self.standing.doubt != NOT_HELD_OUT  # or it would look like one for the final model
        interval = goal.show_interval(self.limits.interval if is_telling else None)
        return self.reward, goal.describe_bounds(), self.measured_on, mean, interval, str(self.standing)


STANDING_HEADER = ("reward", "bound", "measured on", "mean", "interval", "result")


def standings(
    goals: Mapping[str, Goal], history: list[dict[str, Any]], step: int, group_size: int
) -> list[StandingRow]:
    """Hold the model of `step` to each bound: on the last evaluation of each set, or else on the end of training."""
    result = []
    entries = [(entry["step"], is_evaluation(entry), measured_rewards(entry)) for entry in history]
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        in_training: list[tuple[int, Measured]] = []
        by_set: dict[str, tuple[int, Measured]] = {}
        for logged_at, is_held_out, rewards in entries:
            for set_name, measured in ((key[0], value) for key, value in rewards.items() if key[1] == name):
                if not is_held_out:
                    in_training.append((logged_at, measured))
                elif logged_at > 0 or step == 0:  # one before training says nothing of the trained model
                    by_set[set_name] = logged_at, measured
        for set_name, (logged_at, measured) in by_set.items():
            limits = measured.limits_for(goal)
            limits = limits._replace(obstacle=EARLIER_MODEL) if logged_at < step else limits
            result.append(
                StandingRow(name, goal, f"{set_label(set_name)}, step {logged_at}", limits, measured.unscored)
            )
        if not by_set:
            place, measured = _at_the_end(in_training, step)
            limits = measured.limits_for(goal, int(measured.rows / group_size), count_bounds(goals, 1), NOT_HELD_OUT)
            result.append(StandingRow(name, goal, place, limits, measured.unscored))
    return result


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
    remarks = reasons_for_misses(goals, [(row.reward, row.limits.mean) for row in rows], explain)
    is_too_kind = best is not None and any(row.standing.is_met for row in rows)
    return Results(history, rows, remarks + [CHOSE_THE_CHECKPOINT] * is_too_kind)


def reasons_for_misses(
    goals: Mapping[str, Goal], means: Iterable[tuple[str, float | None]], explain: Explain
) -> list[str]:
    """One paragraph for each reward whose mean is beyond its bound: the reason, and what to do."""
    beyond = ((name, mean) for name, mean in means if mean is not None and goals[name].gap(mean) > 0)
    paragraphs = (f"Why {name} is not {_within(goals[name])}: {explain(name, mean)}" for name, mean in beyond)
    return list(dict.fromkeys(paragraphs))


def _within(goal: Goal) -> str:
    return "within " * (len(goal.bounds) == 2) + goal.describe_bounds()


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
    return f"training, from step {before + 1}", Measured(mean, unscored, sum(rows for _, rows in scored), std)
