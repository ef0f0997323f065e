"""Times `gd2po diagnose` on a million rollouts in each format: python -m benchmarks.diagnose"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROLLOUTS = 1_000_000
FILES = ("rollouts.parquet", "rollouts.csv", "rollouts.jsonl")


def write_tables(folder: Path) -> None:
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    groups = rng.permutation(ROLLOUTS) // 4
    table = pd.DataFrame(
        {
            "step": groups // 500,
            "prompt": [f"Request {group}. " + "Some words of a prompt. " * 8 for group in groups],
            "completion": [f"Reply {row}. " + "Some words of a reply. " * 8 for row in range(ROLLOUTS)],
            "correct": rng.integers(0, 2, ROLLOUTS),
            "length": rng.random(ROLLOUTS).round(2),
            "judge": rng.normal(size=ROLLOUTS),
        }
    )
    table.to_parquet(folder / FILES[0])
    table.to_csv(folder / FILES[1], index=False)
    table.to_json(folder / FILES[2], orient="records", lines=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_tables, args=[Path(name)])
        writer.start()
        writer.join()
        for file in FILES:
            start = time.perf_counter()
            command = [sys.executable, "-m", "gd2po_trl", "diagnose", f"{name}/{file}", "--output_dir", name]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                sys.exit(f"gd2po diagnose failed on {file}")
            gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
            print(f"diagnose, {ROLLOUTS:,} {file:<16} {time.perf_counter() - start:5.1f} s  {gigabytes:.2f} GB")
