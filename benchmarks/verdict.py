"""How often the verdict errs, in simulations of its statistics alone: python -m benchmarks.verdict

In each case the true mean is exactly at the level, so both a PASS and a FAIL are as wrong as they can be.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from gd2po_trl.evaluation.scores import RowId, Scores
from gd2po_trl.evaluation.verdict import judge
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.language import parse_goals

Draw = Callable[[np.random.Generator], np.ndarray]  # (prompts, samples), with NaN for a failed call

TRIALS = 4000
_LENGTHS = stats.lognorm(1, scale=200)  # a median of 200 tokens, and one in a hundred over 2,000
_LONGEST = 4096
_MEAN_LENGTH = float(_LENGTHS.expect(lambda tokens: tokens, ub=_LONGEST) + _LONGEST * _LENGTHS.sf(_LONGEST))


class Case(NamedTuple):
    """A reward's values, and a goal that they meet exactly. For `start`, the same values are drawn again."""

    draw: Draw
    goal: dict[str, Any]
    known_range: Range | None = (0, 1)
    easier: dict[str, Any] | None = None  # what changes in a goal that they meet comfortably


def _choices(chances: dict[float, float], prompts: int) -> Draw:
    return lambda rng: rng.choice(list(chances), (prompts, 1), p=list(chances.values())) * 1.0


def _coin(share: float, prompts: int, easier: float) -> Case:
    return Case(_choices({1: share, 0: 1 - share}, prompts), {"at_least": share}, easier={"at_least": easier})


def _count(prompts: int, easier: float) -> Case:
    return Case(_choices({0: 0.96, 1: 0.03, 10: 0.01}, prompts), {"at_most": 0.13}, (0, 10), {"at_most": easier})


def _lengths(prompts: int, samples: int = 1) -> Draw:
    return lambda rng: np.minimum(rng.lognormal(math.log(200), 1, (prompts, samples)), _LONGEST)


def _share_below_start(draw: Draw, share: float, known_range: Range, easier: float) -> Case:
    return Case(draw, {"at_most": "start", "share": share}, known_range, {"share": easier})


def _grades(rng: np.random.Generator) -> np.ndarray:
    return rng.random((500, 1))


def _correlated(rng: np.random.Generator) -> np.ndarray:
    """Eight samples a prompt, and most prompts are always right or nearly always wrong."""
    return (rng.random((100, 8)) < rng.beta(0.45, 0.05, (100, 1))) * 1.0


def _failing_when_bad(rng: np.random.Generator) -> np.ndarray:
    values = (rng.random((200, 1)) < 0.9) * 1.0
    return np.where((values == 0) & (rng.random(values.shape) < 0.8), np.nan, values)


_BELOW_THE_MEAN = float(_LENGTHS.cdf(_MEAN_LENGTH))
CASES = {
    "0 or 1 at 0.5, 100 prompts": _coin(0.5, 100, 0.35),
    "0 or 1 at 0.8, 15 prompts": _coin(0.8, 15, 0.4),
    "0 or 1 at 0.95, 200 prompts": _coin(0.95, 200, 0.88),
    "0 or 1 at 0.99, 500 prompts": _coin(0.99, 500, 0.965),
    "correlated samples at 0.9, 100 prompts": Case(_correlated, {"at_least": 0.9}, easier={"at_least": 0.78}),
    "failures of bad answers, 200 prompts": Case(_failing_when_bad, {"at_least": 0.9}, easier={"at_least": 0.82}),
    "grades, 10 prompts": Case(lambda rng: rng.beta(0.6, 0.4, (10, 1)), {"at_least": 0.6}, easier={"at_least": 0.2}),
    "skewed lengths, 200 prompts": Case(_lengths(200), {"at_most": _MEAN_LENGTH}, (0, _LONGEST), {"at_most": 480}),
    "a rare count, 50 prompts": _count(50, 1.2),
    "a rare count, 100 prompts": _count(100, 0.7),
    "a rare count, 500 prompts": _count(500, 0.35),
    "2, but 0 in 1%, 30 prompts": Case(_choices({2: 0.99, 0: 0.01}, 30), {"at_least": 1.98}, (0, 2), {"at_least": 1.6}),
    "2, but 0 in 2%, against start, 30 prompts": Case(
        _choices({2: 0.98, 0: 0.02}, 30), {"at_least": "start"}, (0, 2), {"at_least": "start - 0.4"}
    ),
    "a share of lengths below start, 500 prompts": _share_below_start(_lengths(500), _BELOW_THE_MEAN, (0, 4096), 0.55),
    "the same, with 4 samples of 100 prompts": _share_below_start(_lengths(100, 4), _BELOW_THE_MEAN, (0, 4096), 0.45),
    "a share of grades below start, 500 prompts": _share_below_start(_grades, 0.5, (0, 1), 0.38),
}


def rates(case: Case, trials: int) -> dict[str, float]:
    """The share of each verdict."""
    rng = np.random.default_rng(0)
    goals = parse_goals({"reward": case.goal})

    def draw() -> Scores:
        values = case.draw(rng)[..., None]
        rows = [RowId(*[str(row)] * 3) for row in range(len(values))]
        return Scores(rows, {"reward": case.known_range}, values, failed=np.isnan(values))

    counts: Counter[str] = Counter()
    for _ in range(trials):
        start = draw() if any(goal.is_relative for goal in goals.values()) else None
        counts[judge(goals, {"test": replace(draw(), start=start)}).verdict] += 1
    return {verdict: counts[verdict] / trials for verdict in ("pass", "fail", "undecided")}


def made_easier(case: Case) -> Case:
    return case._replace(goal=case.goal | (case.easier or {}))


def main() -> None:
    for name, case in CASES.items():
        found, easier = rates(case, TRIALS), rates(made_easier(case), TRIALS // 8)
        wrong = f"PASS {found['pass']:.1%}, FAIL {found['fail']:.1%}"
        print(f"{name}: {wrong}; with {case.easier}, PASS {easier['pass']:.0%}", flush=True)


if __name__ == "__main__":
    main()
