"""The study's arms, budget and score. With `tasks.py`, fixed after pilot runs of GDPO and before any other arm."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.study.tasks import Task
from gd2po_trl.goals.language import parse_goals

STEPS = 120  # under transformers' default schedule, in which the learning rate falls linearly to 0
PROMPTS_A_STEP, GROUP_SIZE = 16, 8
HELD_OUT_PROMPTS, HELD_OUT_SAMPLES = 512, 16
# Each arm takes the best for each task. The nine weightings are tried at the middle one, and the best at the others.
LEARNING_RATES = (5e-4, 1.5e-3, 4e-3)
TUNING_SEED = 0  # scored on the tuning prompts
SEEDS = (11, 12, 13, 14, 15)  # scored on the test prompts


@dataclass(frozen=True)
class Arm:
    title: str
    settings: dict[str, Any] = field(default_factory=dict)
    has_goals: bool = False


_GDPO = {"conflict_filter": "none"}
_FILTER = {"target_keep_fraction": 0.75}  # under a bound, the default drops nothing
ARMS = {
    "grpo": Arm("GRPO", {**_GDPO, "multi_objective_aggregation": "sum_then_normalize"}),
    "gdpo": Arm("GDPO", _GDPO),
    "dara": Arm("DARA", _GDPO),
    "hard": Arm("Hard", {"conflict_filter": "hard"}),
    "snr": Arm("SNR"),
    "search": Arm("GDPO, best of nine", _GDPO),
    "goals": Arm("Goals, no filter", _GDPO, has_goals=True),
    "goals-filter": Arm("Goals and filter", _FILTER, has_goals=True),
    "goals-refill": Arm("Goals, filter and refill", {**_FILTER, "refill_rounds": 3}, has_goals=True),
}
# Each asks whether the first arm is better than the second.
QUESTIONS = (
    ("goals-filter", "search"),
    ("goals", "search"),
    ("goals-filter", "goals"),
    ("goals-refill", "goals-filter"),
)


def equal_weights(task: Task) -> tuple[float, ...]:
    """Of the bounded rewards: 1 under a floor, and −1 under a ceiling."""
    return tuple(goal.bounds[0].direction for goal in parse_goals(task.bounds).values())


def score(task: Task, means: Mapping[str, float]) -> tuple[float, float]:
    """Higher is better: first how far the bounds are missed, as shares of their levels, and then the main reward."""
    gaps = (goal.gap(means[name]) / goal.bounds[0].level for name, goal in parse_goals(task.bounds).items())
    return -sum(max(gap, 0) for gap in gaps), means[task.rewards[0].__name__]
