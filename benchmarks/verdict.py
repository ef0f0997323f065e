"""How often the verdict errs, in simulations of its statistics alone: python -m benchmarks.verdict

In each case the true mean is exactly at the level, so both a PASS and a FAIL are as wrong as they can be.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from gd2po_trl.goals.evidence import Evidence, Range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.verdict import judge

TRIALS = 4000
_LENGTHS = stats.lognorm(1, scale=200)  # a median of 200 tokens, and one in a hundred over 2,000
_LONGEST = 4096
_MEAN_LENGTH = float(_LENGTHS.expect(lambda tokens: tokens, ub=_LONGEST) + _LONGEST * _LENGTHS.sf(_LONGEST))


class Case(NamedTuple):
    draw: Callable[[np.random.Generator], np.ndarray]  # (prompts, samples), with NaN for a failed call
    side: str
    true_mean: float
    known_range: Range | None = None
    comfortable_level: float | None = None
    is_exact: bool = True


def _coin(share: float, prompts: int, comfortable: float | None) -> Case:
    return Case(lambda rng: (rng.random((prompts, 1)) < share) * 1.0, "at_least", share, None, comfortable)


def _lengths(prompts: int, known_range: Range | None, comfortable: float | None = None) -> Case:
    def draw(rng: np.random.Generator) -> np.ndarray:
        return np.minimum(rng.lognormal(math.log(200), 1, (prompts, 1)), _LONGEST)

    return Case(draw, "at_most", _MEAN_LENGTH, known_range, comfortable, is_exact=bool(known_range))


def _correlated(rng: np.random.Generator) -> np.ndarray:
    """Eight samples a prompt, and most prompts are always right or nearly always wrong."""
    return (rng.random((100, 8)) < rng.beta(0.45, 0.05, (100, 1))) * 1.0


def _failing_when_bad(rng: np.random.Generator) -> np.ndarray:
    values = (rng.random((200, 1)) < 0.9) * 1.0
    return np.where((values == 0) & (rng.random(values.shape) < 0.8), np.nan, values)


CASES = {
    "0 or 1 at 0.5, 100 prompts": _coin(0.5, 100, 0.35),
    "0 or 1 at 0.95, 200 prompts": _coin(0.95, 200, 0.88),
    "0 or 1 at 0.99, 500 prompts": _coin(0.99, 500, 0.965),
    "0 or 1 at 0.8, 15 prompts": _coin(0.8, 15, 0.4),
    "correlated samples at 0.9, 100 prompts": Case(_correlated, "at_least", 0.9, None, 0.78),
    "failures of bad answers at 0.9, 200 prompts": Case(_failing_when_bad, "at_least", 0.9, None, 0.82),
    "grades from 0 to 1, 10 prompts": Case(lambda rng: rng.beta(0.6, 0.4, (10, 1)), "at_least", 0.6, (0, 1), 0.2),
    "skewed lengths, 200 prompts, with their range": _lengths(200, (0, _LONGEST), 480),
    "skewed lengths, 30 prompts, no range": _lengths(30, None),
    "skewed lengths, 200 prompts, no range": _lengths(200, None, 430),
    "skewed lengths, 1,000 prompts, no range": _lengths(1000, None),
    "skewed lengths, 5 prompts, no range": _lengths(5, None),
    "normal grades, no range": Case(lambda rng: rng.normal(5, 1, (30, 1)), "at_least", 5, None, 4.4, is_exact=False),
}


def rates(case: Case, trials: int, level: float | None = None) -> dict[str, float]:
    """The share of each verdict at `level`, which is by default the true mean."""
    rng = np.random.default_rng(0)
    goals = parse_goals({"reward": {case.side: level or case.true_mean}})
    counts: Counter[str] = Counter()
    for _ in range(trials):
        values = case.draw(rng)
        failed = np.isnan(values)
        scores = np.where(failed, None, values).tolist()
        evidence = Evidence.of_samples([*map(str, range(len(values)))], scores, failed.tolist(), case.known_range)
        counts[judge(goals, {"test": {"reward": evidence}}, 0.95).verdict] += 1
    return {verdict: counts[verdict] / trials for verdict in ("pass", "fail", "undecided")}


def main() -> None:
    for name, case in CASES.items():
        found = rates(case, TRIALS)
        line = f"{name}: PASS {found['pass']:.1%}, FAIL {found['fail']:.1%}"
        if level := case.comfortable_level:
            line += f"; at the level {level:g}, PASS {rates(case, TRIALS // 8, level)['pass']:.0%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
