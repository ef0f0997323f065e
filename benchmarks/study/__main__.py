"""Runs the comparison of docs/comparison.md, or goes on with it: python -m benchmarks.study"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.study import plan, report
from benchmarks.study.runs import quickstart_run, toy_run


def toy_cell(folder: Path, task: str, arm: str) -> report.Cell:
    rate = max(plan.LEARNING_RATES, key=lambda rate: report.score(toy_run(folder, task, arm, rate, plan.TUNING_SEED)))
    return report.Cell(
        task, arm, rate, plan.TASKS[task].level, [toy_run(folder, task, arm, rate, s) for s in plan.SEEDS]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/study"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    parser.add_argument("--without_quickstart", action="store_true")
    options = parser.parse_args()
    folder = options.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.workers) as pool:
        quickstart = {
            arm: [pool.submit(quickstart_run, folder, arm, seed) for seed in plan.QUICKSTART_SEEDS]
            for arm in ([] if options.without_quickstart else plan.QUICKSTART_ARMS)
        }
        toys = [pool.submit(toy_cell, folder, task, arm) for task, arm in product(plan.TASKS, plan.ARMS)]
        cells = [future.result() for future in toys]
        for arm, runs in quickstart.items():
            cells.append(report.Cell("Quickstart", arm, 1e-3, plan.QUICKSTART_LEVEL, [run.result() for run in runs]))
    table = report.table(cells)
    (folder / "table.md").write_text(table + "\n", encoding="utf-8")
    report.draw(cells, folder / "comparison.png")
    print(table)


if __name__ == "__main__":
    main()
