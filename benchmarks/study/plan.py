"""The comparison's tasks, arms, budget and score. These were fixed before any arm was run.

The last task is an exception: it was added, and fixed before its own runs, because no arm learnt `double_echo`.

A prompt is four of the letters a to h, drawn with Zipf's law, and a completion is up to eight. Every reward runs from
0 to 1, and a run's score is the mean of its rewards on held-out prompts, sampled as in training.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

LETTERS = "abcdefgh"
LONGEST = 8

STEPS = 100
PROMPTS_A_STEP, GROUP_SIZE = 32, 4
HELD_OUT_PROMPTS = 256
LEARNING_RATES = (1e-3, 3e-3, 1e-2)  # each arm takes the best for each task, on the tuning seed and prompts
TUNING_SEED, SEEDS = 0, (1, 2, 3, 4, 5)
SMOOTHING_STEPS = 5  # a level is reached when the training score, averaged over so many steps, gets there

ARMS: dict[str, dict[str, object]] = {
    "GRPO": {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"},
    "GDPO": {"conflict_filter": "none"},
    "Hard": {"conflict_filter": "hard"},
    "SNR": {},
    "SNR, no reweighting": {"query_reweighting": False},
    "SNR, drop flat groups": {"drop_flat_groups": True},
    "Adaptive τ": {"target_keep_fraction": 0.7},
}

QUICKSTART_ARMS = {"GDPO": "none", "SNR": "snr"}
QUICKSTART_SEEDS = (1, 2, 3)
QUICKSTART_LEVEL = 1.5  # of correctness


def coverage(prompt: str, text: str) -> float:
    return len(set(prompt) & set(text)) / len(set(prompt))


def brevity(prompt: str, text: str) -> float:
    return 1 - len(text) / LONGEST


def echo(prompt: str, text: str) -> float:
    return float(text[:1] == prompt[-1])


def five_long(prompt: str, text: str) -> float:
    return 1 - abs(len(text) - 5) / 5


def variety(prompt: str, text: str) -> float:
    return len(set(text)) / LONGEST


def ascending(prompt: str, text: str) -> float:
    return sum(a < b for a, b in pairwise(text)) / max(len(text) - 1, 1)


def double_echo(prompt: str, text: str) -> float:
    """About 1 in 81 by chance."""
    return float(text[:2] == 2 * prompt[-1])


def password(prompt: str, text: str) -> float:
    """As rare by chance as `double_echo`, but the same for every prompt."""
    return float(text[:2] == "hh")


@dataclass(frozen=True)
class Task:
    rewards: tuple[Callable[[str, str], float], ...]
    level: float


TASKS = {
    "Two in tension": Task((coverage, brevity), level=0.6),
    "Five rewards": Task((echo, five_long, variety, ascending, coverage), level=0.7),
    "Sparse and dense": Task((double_echo, variety), level=0.55),
    "Easier sparse and dense": Task((password, variety), level=0.55),
}


def prompt_splits() -> dict[str, list[str]]:
    """Training, tuning and test prompts, with no prompt in two of them."""
    rng = random.Random(0)
    zipf = [1 / rank for rank in range(1, len(LETTERS) + 1)]
    drawn = ["".join(rng.choices(LETTERS, zipf, k=4)) for _ in range(8000)]
    owner = {prompt: rng.choices(["train", "tune", "test"], [6, 2, 2])[0] for prompt in sorted(set(drawn))}
    splits = {name: [prompt for prompt in drawn if owner[prompt] == name] for name in ("train", "tune", "test")}
    return {name: prompts if name == "train" else prompts[:HELD_OUT_PROMPTS] for name, prompts in splits.items()}
