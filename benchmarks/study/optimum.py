"""The highest main reward that any policy can have within a task's bounds: a linear program."""

import random
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from benchmarks.study.tasks import Task
from gd2po_trl.goals.language import parse_goals


class _NoNoise(random.Random):
    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        return mu


def optimum(task: Task, prompts: Sequence[str]) -> float:
    """The unknowns are the chances of each prompt's candidates, of which those with equal rewards count once."""
    noise = _NoNoise()
    choices = [
        (index, rewards)
        for index, prompt in enumerate(prompts)
        for rewards in {tuple(score(prompt, text, noise) for score in task.rewards) for text in task.candidates(prompt)}
    ]
    owners, rewards = map(np.array, zip(*choices, strict=True))
    shares = dict(zip((score.__name__ for score in task.rewards), rewards.T / len(prompts), strict=True))
    bounds = [(name, bound) for name, goal in parse_goals(task.bounds).items() for bound in goal.bounds]
    solution = linprog(
        -shares[task.rewards[0].__name__],
        A_ub=[-bound.direction * shares[name] for name, bound in bounds],
        b_ub=[-bound.direction * bound.level for _, bound in bounds],
        A_eq=coo_array((np.ones(len(owners)), (owners, np.arange(len(owners))))),
        b_eq=np.ones(len(prompts)),
    )
    return -solution.fun
