"""Reads reward curves from a trainer's log, and how its last rewards stand against their bounds."""

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from gd2po_trl.goals.language import Goal
from gd2po_trl.goals.progress import Miss
from gd2po_trl.goals.standing import Measured, Standing
from gd2po_trl.runs.layout import best_step
from gd2po_trl.runs.stored_run import is_evaluation

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

Value = TypeVar("Value")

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


def history_of_final_model(args: "TrainingArguments", state: "TrainerState") -> list[dict[str, Any]]:
    """The log up to the step whose weights a finished run is left with."""
    best = best_step(state.best_model_checkpoint) if args.load_best_model_at_end else None
    return [entry for entry in state.log_history if best is None or entry["step"] <= best]


class StandingRow(NamedTuple):
    """One row of the table of goals: a reward's bound, where it was measured, and how it stands."""

    reward: str
    bound: str
    measured_on: str
    measured: Measured
    standing: Standing
    miss: Miss | None = None

    def cells(self) -> tuple[str, ...]:
        mean, unscored, _ = self.measured
        value = ("none" if mean is None else f"{mean:.4g}") + (f", {100 * unscored:.3g}% failed" if unscored else "")
        return self.reward, self.bound, self.measured_on, value, self.standing.word


STANDING_HEADER = ("reward", "bound", "measured on", "value", "result")


def standings(
    goals: Mapping[str, Goal], history: list[dict[str, Any]], explain: Callable[[str, float], Miss] | None = None
) -> list[StandingRow]:
    """Hold each bound against the last evaluation of each set, or else against the end of training.

    `explain` takes a reward and the mean with which it has missed its bound.
    """
    result = []
    last_step = history[-1]["step"] if history else 0
    entries = [(entry["step"], is_evaluation(entry), measured_rewards(entry)) for entry in history]
    for name, goal in ((name, goal) for name, goal in goals.items() if goal.bounds):
        in_training: list[tuple[int, Measured]] = []
        by_set: dict[str, tuple[int, Measured]] = {}
        for step, is_held_out, rewards in entries:
            for set_name, measured in ((key[0], value) for key, value in rewards.items() if key[1] == name):
                if not is_held_out:
                    in_training.append((step, measured))
                elif step > 0 or last_step == 0:  # one before training says nothing of the trained model
                    by_set[set_name] = step, measured
        held_out = {f"{set_label(set_name)}, step {step}": each for set_name, (step, each) in by_set.items()}
        for place, measured in (held_out or _at_the_end(in_training, last_step)).items():
            stands = measured.against(goal)
            miss = None
            if explain and measured.mean is not None and stands.word == "missed":
                miss = explain(name, measured.mean)
            result.append(StandingRow(name, goal.describe_bounds(), place, measured, stands, miss))
    return result


def reasons_for_misses(rows: Sequence[StandingRow]) -> list[str]:
    """One paragraph for each missed bound: its reason, and what to do."""
    return list(dict.fromkeys(f"Why {row.reward} missed {row.bound}: {row.miss}" for row in rows if row.miss))


def set_label(set_name: str | None) -> str:
    return "training" if set_name is None else f"held out {set_name}".strip()


def end_of_training(points: Sequence[tuple[float, Value]], last_step: int) -> list[Value]:
    """The values of (step, value) points that lie in the last tenth of the steps, or else the last value."""
    return [mean for step, mean in points if step > (1 - _END_OF_TRAINING) * last_step] or [m for _, m in points[-1:]]


def _at_the_end(points: list[tuple[int, Measured]], last_step: int) -> dict[str, Measured]:
    recent = end_of_training(points, last_step)
    if not recent:
        return {"training": Measured(None)}
    before = points[-len(recent) - 1][0] if len(points) > len(recent) else 0  # an entry is a mean since the one before
    scored = [(each.mean, each.rows) for each in recent if each.mean is not None]
    mean = fmean(*zip(*scored, strict=True)) if scored else None
    return {f"training, from step {before + 1}": Measured(mean, fmean(each.unscored for each in recent))}
