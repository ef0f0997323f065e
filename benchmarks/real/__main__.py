"""Whether one `gd2po train` with `require_goals` ends in a PASS: two tasks on SmolLM2-135M-Instruct, five seeds each.

python -m benchmarks.real [--tasks NAME ...] [--seeds N ...] [--KEY VALUE ...]      It goes on where it was stopped.

Any recipe key may follow. The tasks, their levels and `SEEDS` are fixed, and tuning uses lower seeds.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.real import orders, titles

TASKS = {"orders": orders, "titles": titles}
SEEDS = (66, 67, 68, 69, 70)
TRAINING_PROMPTS = 2000
RECIPE = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "dtype": "bfloat16",
    "use_peft": True,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0,
    "lora_target_modules": ["q_proj", "v_proj", "down_proj"],
    "chat_prompts": True,
    "require_goals": True,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 128,
    "activation_checkpointing": False,
    "logging_steps": 5,
    "save_steps": 10,
    "save_total_limit": 1,
    "resume_from_checkpoint": True,
}


def write_recipe(folder: Path, task: Any) -> Path:
    """Write a task's recipe and its data, in which no prompt repeats."""
    rng, rows = random.Random(0), {}
    while len(rows) < task.HELD_OUT_PROMPTS + TRAINING_PROMPTS:
        row = task.make_row(rng)
        rows[row["prompt"]] = json.dumps(row) + "\n"
    lines = list(rows.values())
    rng.shuffle(lines)  # the later ones are those that repeat less often
    folder.mkdir(parents=True, exist_ok=True)
    (test := folder / "test.jsonl").write_text("".join(lines[: task.HELD_OUT_PROMPTS]))
    (train := folder / "train.jsonl").write_text("".join(lines[task.HELD_OUT_PROMPTS :]))
    data = {"dataset_name": str(train), "eval_datasets": {"test": str(test)}}
    (path := folder / "recipe.yaml").write_text(json.dumps(RECIPE | task.RECIPE | data, indent=2))
    return path


def landing_of(times: dict[str, float]) -> dict[str, int]:
    """The probes of a run's landing and its seconds, from when each line of the run was printed."""
    probes = [at for line, at in times.items() if line.startswith("Landing")]
    steps = [at for line, at in times.items() if line.startswith("step") and probes and at < probes[0]]
    return {"probes": len(probes), "landing_seconds": round(probes[-1] - steps[-1])} if steps else {}


def result_of(recipe: Path, seed: int, flags: list[str]) -> dict[str, Any]:
    """One run's verdict, means and seconds, which are kept beside its folder and its log."""
    run = recipe.with_name(f"seed-{seed}")
    if not (stored := run.with_suffix(".json")).exists():
        command = ["-m", "gd2po_trl", "train", "--config", recipe, "--output_dir", run, "--seed", seed, *flags]
        began = time.monotonic()
        times: dict[str, float] = {}  # when each line was first printed
        words, one_thread = [sys.executable, *map(str, command)], os.environ | {"OMP_NUM_THREADS": "1"}
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with run.with_suffix(".log").open("a", 1) as log, subprocess.Popen(words, env=one_thread, **pipes) as process:
            for line in process.stdout or ():
                log.write(line)
                times.setdefault(line, time.monotonic())
        status = process.returncode
        if status not in (0, 3, 4):
            return {"verdict": f"error {status}, see {log.name}"}
        verdict = json.loads((run / "verdict.json").read_text())
        means = {
            part: {name: round(mean, 3) for name, mean in verdict[part]["test"].items()} for part in ("before", "means")
        }
        timing = {"seconds": round(time.monotonic() - began), **landing_of(times)}
        stored.write_text(json.dumps({"verdict": verdict["verdict"], **means, **timing}))
    return json.loads(stored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/real"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    options, flags = parser.parse_known_args()
    recipes = {name: write_recipe(options.output_dir / name, TASKS[name]) for name in options.tasks}
    with ThreadPoolExecutor(options.workers) as pool:
        runs = {
            (name, seed): pool.submit(result_of, recipe, seed, flags)
            for name, recipe in recipes.items()
            for seed in options.seeds
        }
        for (name, seed), run in runs.items():
            print(name, seed, run.result(), flush=True)


if __name__ == "__main__":
    main()
