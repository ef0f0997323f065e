"""Whether one run with default settings lands on its bounds, beside a search over weights: python -m benchmarks.goals

It uses the comparison's tiny model and prompts, and goes on where it was stopped.
"""

import argparse
import multiprocessing
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.study import plan
from benchmarks.study.runs import Result, stored, train_toy
from gd2po_trl.advantages.goals import parse_goals

STEPS, LAST_STEPS, LEARNING_RATE, SEEDS = 300, 30, 1e-3, (1, 2, 3)
SEARCHED_WEIGHTS = (0.125, 0.25, 0.5, 0.7, 1, 2)  # of the bounded reward, under GDPO, on the first seed


def letters(prompt: str, text: str) -> float:
    return len(text)


def opens_with_h(prompt: str, text: str) -> float:
    return float(text[:1] == "h")


def rare_letters(prompt: str, text: str) -> float:
    return sum(letter in "fg" for letter in text)


def count_of_a(prompt: str, text: str) -> float:
    return text.count("a")


def count_of_h(prompt: str, text: str) -> float:
    return text.count("h")


# The first reward of each is maximized.
TASKS: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "A floor": ((plan.coverage, plan.brevity), {"brevity": {"at_least": 0.6}}),
    "A ceiling": ((plan.variety, letters), {"letters": {"at_most": 5}}),
    "Four bounds": (
        (plan.coverage, letters, opens_with_h, rare_letters, plan.ascending),
        {
            "letters": {"at_most": 5},
            "opens_with_h": {"at_least": 0.7},
            "rare_letters": {"at_least": 1},
            "ascending": {"at_least": 0.5},
        },
    ),
    "Four costly bounds": (
        (plan.coverage, letters, count_of_a, count_of_h, rare_letters),
        {
            "letters": {"at_most": 6},
            "count_of_a": {"at_most": 0.5},
            "count_of_h": {"at_least": 1.5},
            "rare_letters": {"at_least": 2},
        },
    ),
}


def run(folder: Path, task: str, seed: int, weight: float | None) -> Result:
    rewards, goals = TASKS[task]
    arm = {"reward_goals": goals} if weight is None else {"conflict_filter": "none", "reward_weights": [1, weight]}
    return stored(
        folder, (task, seed, weight), lambda: train_toy(plan.Task(rewards, 0), arm, LEARNING_RATE, seed, STEPS)
    )


def describe(task: str, result: Result) -> str:
    rewards, goals = TASKS[task]
    means = {name: fmean(values[-LAST_STEPS:]) for name, values in result["rewards"].items()}
    bounds = []
    for name, goal in parse_goals(goals).items():
        weights = [weight for weight in result["weights"][name][-LAST_STEPS:] if weight is not None]
        pull = f", weight {fmean(weights):.2f}" if weights else ""
        bounds.append(f"{name} {goal.describe_bounds()}: {means[name] / goal.bounds[0].level - 1:+.1%}{pull}")
    main = rewards[0].__name__
    return f"{main} {means[main]:.3f} | {'; '.join(bounds)} | {result['kept']:.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/goals"))
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    jobs: list[tuple[str, int, float | None]] = [(task, seed, None) for task in TASKS for seed in SEEDS]
    jobs += [("A floor", SEEDS[0], weight) for weight in SEARCHED_WEIGHTS]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = pool.starmap(run, [(options.output_dir, *job) for job in jobs], chunksize=1)
    print(f"| Task | Run | Maximized | Bounded, last {LAST_STEPS} steps | Kept |\n| --- | --- | --- | --- | --- |")
    for (task, seed, weight), result in zip(jobs, results, strict=True):
        print(
            f"| {task} | {f'Goals, seed {seed}' if weight is None else f'Weight {weight}'} | {describe(task, result)} |"
        )
