"""Starts real processes: `train.py`, the command line, and `accelerate launch`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
import yaml

ROOT = Path(__file__).parents[2]
_HANG_SECONDS = 420


def run(*words, env=None, status=0, on_gpu=False):
    """The output of a Python command, after checking its status. `status=None` stands for any failure."""
    variables = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]), "OMP_NUM_THREADS": "1"}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not on_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | variables | (env or {}),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=_HANG_SECONDS,
    )
    assert done.returncode != 0 if status is None else done.returncode == status, done.stdout[-8000:]
    return done.stdout


def launch(backend, *words, processes=2, **options):
    on_gpu = backend == "fsdp2"
    processes = min(processes, torch.cuda.device_count()) if on_gpu else processes
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return run(
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        ROOT / "configs/accelerate" / f"{backend}.yaml",
        "--num_processes",
        processes,
        "--mixed_precision",
        "no",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
        *words,
        on_gpu=on_gpu,
        **options,
    )


def commands(*argument_lists, env=None):
    """Runs several `gd2po` commands in one new process, and returns each one's status and output."""
    Path("commands.json").write_text(json.dumps([list(map(str, words)) for words in argument_lists]))
    run("-m", "tests.support.command_worker", env=env)
    return json.loads(Path("results.json").read_text())


REWARD_FILE = """
def letters(completion_ids, **kwargs):
    return [sum(token % 2 for token in ids) for ids in completion_ids]

def small(completion_ids, api_key=None, **kwargs):
    return [-sum(ids) / 1000 for ids in completion_ids]
"""


def write_recipe(model, extra_rewards="", **changes):
    """A recipe in the working directory that really samples, with its data and its reward file."""
    Path("my_rewards.py").write_text(REWARD_FILE + extra_rewards)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"private prompt {n}"}) + "\n" for n in range(8)))
    recipe = {
        "model_name_or_path": model,
        "dataset_name": "prompts.jsonl",
        "reward_funcs": ["my_rewards.py:letters", "my_rewards.py:small"],
        "output_dir": "out",
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 6,
        "max_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
    }
    recipe |= {"landing_rounds": 0} if changes.get("trainer") != "async" else {}
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | changes))
    return "recipe.yaml"
