"""The highest main reward that any policy can have within a task's bounds: a linear program."""

import random
from collections import Counter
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
    """The unknowns are how many prompts get each candidate. Prompts are alike if their candidates score alike."""
    noise = _NoNoise()
    kinds = Counter(
        frozenset(tuple(score(prompt, text, noise) for score in task.rewards) for text in task.candidates(prompt))
        for prompt in prompts
    )
    owners, rewards = map(
        np.array, zip(*((index, each) for index, kind in enumerate(kinds) for each in kind), strict=True)
    )
    shares = dict(zip((score.__name__ for score in task.rewards), rewards.T / len(prompts), strict=True))
    bounds = [(name, bound) for name, goal in parse_goals(task.bounds).items() for bound in goal.bounds]
    solution = linprog(
        -shares[task.rewards[0].__name__],
        A_ub=[-bound.direction * shares[name] for name, bound in bounds],
        b_ub=[-bound.direction * bound.level for _, bound in bounds],
        A_eq=coo_array((np.ones(len(owners)), (owners, np.arange(len(owners))))),
        b_eq=list(kinds.values()),
    )
    return -solution.fun
