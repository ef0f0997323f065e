"""Runs the study of docs/measurements.md, or goes on with it: python -m benchmarks.study"""

import argparse
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.study import plan
from benchmarks.study.report import Cell, write_report
from benchmarks.study.runs import Run, base_model, prepare_worker, result_of
from benchmarks.study.tasks import TASKS


def tune(pool: Executor, root: Path, task: str, arm: str) -> tuple[Run, list[Run]]:
    """The best run on the tuning seed, and all that were tried."""
    tried: dict[Run, tuple[float, float]] = {}

    def best_with(runs: Iterable[Run]) -> Run:
        new = [run for run in runs if run not in tried]
        for run, result in zip(new, pool.map(partial(result_of, root), new), strict=True):
            tried[run] = plan.score(TASKS[task], result["held_out"])
        return max(tried, key=tried.__getitem__)

    weights = () if plan.ARMS[arm].has_goals else plan.equal_weights(TASKS[task])
    start = Run(task, arm, weights, plan.LEARNING_RATES[1], plan.TUNING_SEED)
    if arm == "search":
        start = best_with(replace(start, weights=each) for each in TASKS[task].weightings)
    return best_with(replace(start, learning_rate=rate) for rate in plan.LEARNING_RATES), list(tried)


def _cell(best: Run, tried: list[Run]) -> Cell:
    searched = [run for run in tried if run.learning_rate == plan.LEARNING_RATES[1]]
    return Cell([replace(best, seed=seed) for seed in plan.SEEDS], searched if len(searched) > 1 else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/study"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--arms", nargs="+", choices=plan.ARMS, default=list(plan.ARMS))
    parser.add_argument("--tuning_only", action="store_true", help="leave the reported seeds unseen")
    options = parser.parse_args()
    root, cells = options.output_dir, list(product(TASKS, options.arms))
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), prepare_worker) as pool:
        list(pool.map(partial(base_model, root), TASKS))
        with ThreadPoolExecutor(len(cells)) as threads:
            tuned = list(threads.map(lambda cell: tune(pool, root, *cell), cells))
        for best, _ in tuned:
            print(best, {name: round(mean, 3) for name, mean in result_of(root, best)["held_out"].items()}, flush=True)
        if options.tuning_only:
            return
        reported = {cell: _cell(*each) for cell, each in zip(cells, tuned, strict=True)}
        list(pool.map(partial(result_of, root), (run for cell in reported.values() for run in cell.reported)))
    print(write_report(root, reported))


if __name__ == "__main__":
    main()
