"""Reads the entries of a trainer's log."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.standing import Standing, standing

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

_END_OF_TRAINING = 0.1  # of its steps
_REWARD_MEAN = re.compile(r"(?:eval_(?:(.*?)_)??)?rewards/(.+)/mean")


def reward_means(logs: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_REWARD_MEAN.fullmatch(key), value) for key, value in logs.items() if value is not None)
    return {(match[1] or "", match[2]): value for match, value in matches if match}


def is_evaluation(logs: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") for key in logs)


def history_of_final_model(args: "TrainingArguments", state: "TrainerState") -> list[dict[str, Any]]:
    """The log up to the step whose weights a finished run is left with."""
    best = re.search(r"checkpoint-(\d+)$", state.best_model_checkpoint or "") if args.load_best_model_at_end else None
    return [entry for entry in state.log_history if best is None or entry["step"] <= int(best[1])]


class StandingRow(NamedTuple):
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
    """Each bound against the last evaluation of each set, or else against the end of training."""
    result = []
    last_step = history[-1]["step"] if history else 0
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        logged = [
            (entry, set_name, mean)
            for entry in history
            for (set_name, reward), mean in reward_means(entry).items()
            if reward == name
        ]
        held_out = {
            f"held out {set_name}".strip(): (entry["step"], mean)
            for entry, set_name, mean in logged
            if is_evaluation(entry) and (entry["step"] or not last_step)
        }
        values: dict[str, float | None] = {f"{place}, step {step}": mean for place, (step, mean) in held_out.items()}
        if not values:
            values = _mean_at_the_end([(e["step"], mean) for e, _, mean in logged if not is_evaluation(e)], last_step)
        for place, value in values.items():
            result.append(StandingRow(name, goal.describe_bounds(), place, value, standing(goal, value)))
    return result


def end_of_training(points: Sequence[tuple[float, float]], last_step: int) -> list[float]:
    """Of steps and values, the values of the last tenth of the steps, or else the last one."""
    return [mean for step, mean in points if step > (1 - _END_OF_TRAINING) * last_step] or [m for _, m in points[-1:]]


def _mean_at_the_end(points: list[tuple[int, float]], last_step: int) -> dict[str, float | None]:
    recent = end_of_training(points, last_step)
    if not recent:
        return {"training": None}
    before = points[-len(recent) - 1][0] if len(points) > len(recent) else 0  # an entry is a mean since the one before
    return {f"training, from step {before + 1}": fmean(recent)}
