"""Reads reward curves from a trainer's log, and how its last rewards stand against their bounds."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.standing import Standing, standing
from gd2po_trl.runs.layout import best_step
from gd2po_trl.runs.stored_run import is_evaluation

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

_END_OF_TRAINING = 0.1  # of its steps
_REWARD_MEAN = re.compile(r"(?:eval_(?:(.*?)_)??)?rewards/(.+)/mean")


def reward_means(logs: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_REWARD_MEAN.fullmatch(key), value) for key, value in logs.items() if value is not None)
    return {(match[1] or "", match[2]): value for match, value in matches if match}


def reward_curves(history: Sequence[dict[str, Any]]) -> dict[tuple[str | None, str], list[tuple[int, float]]]:
    """The steps and means of a log's rewards, by evaluation set (None for training) and reward."""
    curves: dict[tuple[str | None, str], list[tuple[int, float]]] = {}
    for entry in history:
        for (set_name, reward), mean in reward_means(entry).items():
            curves.setdefault((set_name if is_evaluation(entry) else None, reward), []).append((entry["step"], mean))
    return curves


def history_of_final_model(args: "TrainingArguments", state: "TrainerState") -> list[dict[str, Any]]:
    """The log up to the step whose weights a finished run is left with."""
    best = best_step(state.best_model_checkpoint) if args.load_best_model_at_end else None
    return [entry for entry in state.log_history if best is None or entry["step"] <= best]


class StandingRow(NamedTuple):
    """One row of the table of goals: a reward's bound, where it was measured, and how it stands."""

    reward: str
    bound: str
    measured_on: str
    value: float | None
    standing: Standing

    def cells(self) -> tuple[str, ...]:
        value = "none" if self.value is None else f"{self.value:.4g}"
        return self.reward, self.bound, self.measured_on, value, self.standing.word


STANDING_HEADER = ("reward", "bound", "measured on", "value", "result")


def standings(goals: Mapping[str, Goal], history: list[dict[str, Any]]) -> list[StandingRow]:
    """Hold each bound against the last evaluation of each set, or else against the end of training."""
    result = []
    last_step = history[-1]["step"] if history else 0
    curves = reward_curves(history)
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        held_out = {}
        for (set_name, reward), points in curves.items():
            step, mean = points[-1]
            is_before_training = step == 0 and last_step > 0
            if reward == name and set_name is not None and not is_before_training:
                held_out[f"{set_label(set_name)}, step {step}"] = mean
        values = held_out or _mean_at_the_end(curves.get((None, name), []), last_step)
        for place, value in values.items():
            result.append(StandingRow(name, goal.describe_bounds(), place, value, standing(goal, value)))
    return result


def set_label(set_name: str | None) -> str:
    return "training" if set_name is None else f"held out {set_name}".strip()


def end_of_training(points: Sequence[tuple[float, float]], last_step: int) -> list[float]:
    """The values of (step, value) points that lie in the last tenth of the steps, or else the last value."""
    return [mean for step, mean in points if step > (1 - _END_OF_TRAINING) * last_step] or [m for _, m in points[-1:]]


def _mean_at_the_end(points: list[tuple[int, float]], last_step: int) -> dict[str, float | None]:
    recent = end_of_training(points, last_step)
    if not recent:
        return {"training": None}
    before = points[-len(recent) - 1][0] if len(points) > len(recent) else 0  # an entry is a mean since the one before
    return {f"training, from step {before + 1}": fmean(recent)}
