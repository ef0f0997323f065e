"""Checks the fast path on this machine's GPU, and prints a table: python -m benchmarks.gpu

It downloads nothing but the Hub's kernels, which users get by default. USE_HUB_KERNELS=NO leaves those out.

Each part runs in a process of its own, and is ended at its time limit. The status is 1 if a check fails, or without a
GPU. A speed below its goal is reported, and is no failure.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

MINUTES = {"gradients": 6, "memory": 4, "resume": 5, "speed": 9}  # the limit of each part
QUIET = {"WANDB_MODE": "disabled", "TOKENIZERS_PARALLELISM": "false"}
FAIL = "FAIL"


def run_part(name: str, is_tiny: bool, folder: Path) -> Iterator[list[str]]:
    """The rows of one part, and a failed one if it has not finished."""
    report = folder / f"{name}.jsonl"
    report.touch()
    command = [sys.executable, "-m", "benchmarks.gpu.parts", name, str(report), *["--tiny"] * is_tiny]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # with several, a trainer would use them all
    variables = os.environ | QUIET | {"CUDA_VISIBLE_DEVICES": "" if is_tiny else visible}
    problem = None
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60 * MINUTES[name])
        if done.returncode:
            print(done.stderr[-6000:], file=sys.stderr)
            problem = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:200]
    except subprocess.TimeoutExpired:
        problem = f"ended after {MINUTES[name]} minutes"
    yield from map(json.loads, report.read_text().splitlines())
    if problem:
        yield [f"The rest of {name}", problem, "", FAIL]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument(
        "--tiny", action="store_true", help="try this program on a CPU, which shows nothing about a GPU"
    )
    options = parser.parse_args(words)

    import torch

    if not (options.tiny or torch.cuda.is_available()):
        print(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.", file=sys.stderr)
        return 1
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            print(f"Running {name}, for at most {MINUTES[name]} minutes", file=sys.stderr)
            start = time.monotonic()
            rows += run_part(name, options.tiny, Path(folder))
            print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    device = "A CPU, at a tiny size. This is no result for a GPU" if options.tiny else torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{device}; {versions}; USE_HUB_KERNELS={os.environ.get('USE_HUB_KERNELS', 'YES')}\n")
    for row in (["Check", "Measured", "Wanted", "Result"], ["---"] * 4, *rows):
        print(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |")
    return int(any(row[-1] == FAIL for row in rows))


if __name__ == "__main__":
    sys.exit(main())
