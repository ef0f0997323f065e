"""Stores what a release writes and offers, for the tests beside this file.

Run it with the released code and its libraries on the path, and never again for the same folder:

    PYTHONPATH=RELEASED_CHECKOUT:. python -P tests/release/freeze.py tests/release/COMMIT

This version made `8cfaecc/`; earlier ones made the other folders. Beside its inputs, the folder holds:

    stopped/        a run with slices and `start` that SIGTERM has stopped
    finished/       the same run unbroken and without checkpoints, `gd2po verify` on it, and its merged model;
                    also a run and a verdict whose bounded rewards have no range
    expected/       the reports' summaries
    commands.json   the commands that the tests repeat, so that they do not depend on this file
    surface.txt     the public names
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from gd2po_trl.commands.main import main
from tests.release import surface
from tests.support import tiny

GRADERS = """\
import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [ids[0] % 2 for ids in completion_ids]


def size(completion_ids, **kwargs):
    return [ids[-1] / 300 for ids in completion_ids]


def small(completion_ids, **kwargs):
    return [int(ids[0] < 240) for ids in completion_ids]
"""
COMMON = """\
model_name_or_path: model
use_peft: true
lora_r: 2
lora_dropout: 0
lora_target_modules: [v_proj, down_proj]
dataset_name: prompts.jsonl
eval_datasets: {held: held.jsonl}
num_generations: 4
num_generations_eval: 1
max_completion_length: 4
learning_rate: 3e-2
adam_epsilon: 1e-2
per_device_train_batch_size: 4
per_device_eval_batch_size: 40
eval_strategy: steps
use_cpu: true
bf16: false
logging_steps: 1
resume_from_checkpoint: true
require_goals: true
"""
RECIPES = {
    "slices": """\
reward_funcs:
  - {func: graders.py:odd, range: [0, 1]}
  - {func: graders.py:size, range: [0, 1]}
reward_goals:
  odd: [{}, {at_least: start - 0.8, per: source}]
  size: [{at_most: 0.8}, {at_most: 0.7, share: 0.4}]
start_prompts: 32
steps_per_generation: 3
max_steps: 6
eval_steps: 2
save_strategy: no
output_dir: stopped/slices
""",
    "no_range": """\
reward_funcs: [graders.py:odd, graders.py:size, graders.py:small]
reward_goals:
  size: [{at_most: 0.8}, {at_most: start * 1.9, share: 0.5}]
  small: {at_least: 0.5}
start_prompts: 32
max_steps: 2
eval_steps: 2
save_strategy: no
""",
}
STOP_AT = 3  # the step after it is saved, which lies inside a generation batch

COMMANDS = {
    "verify": "verify --config slices.yaml --model finished/slices",
    "merge": "merge finished/slices",
    "reports": {"runs": "compare finished/slices", "evaluations": "compare finished/verdict"},
    "surface": [
        "train --config slices.yaml --max_steps 2 --output_dir new/slices",
        "verify --config slices.yaml --model new/slices --output_dir new/verdict",
        "merge new/slices --verdict new/verdict --output_dir new/merged",
        "compare new/slices --output_dir new/comparison",
    ],
}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    shape = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "tie_word_embeddings": True}
    tiny.save_model(Path("model"), **shape)
    Path("graders.py").write_text(GRADERS)
    for name, own in RECIPES.items():
        Path(f"{name}.yaml").write_text(COMMON + own)
    rows = [{"prompt": f"prompt {n}", "source": ("math", "code")[n % 2]} for n in range(80)]
    write_rows("prompts.jsonl", rows[:40])
    write_rows("held.jsonl", rows[40:])


def gd2po(command):
    assert main(command.split()) == 0


def train_until_sigterm(name):
    with mock.patch.dict(os.environ, STOP_AT=str(STOP_AT)):
        try:
            gd2po(f"train --config {name}.yaml")
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
        else:
            raise AssertionError(f"{name} was not stopped")


@contextlib.contextmanager
def in_a_copy():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(".", f"{scratch}/work")):
        yield


def remove(*patterns):
    for path in [path for pattern in patterns for path in Path().glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_json(name, content):
    Path(name).write_text(json.dumps(content, indent=2) + "\n")


def freeze():
    write_inputs()
    write_json("commands.json", COMMANDS)
    for name in RECIPES:
        gd2po(f"train --config {name}.yaml --output_dir finished/{name}")
    train_until_sigterm("slices")
    gd2po(f"{COMMANDS['verify']} --output_dir finished/verdict")
    gd2po(f"{COMMANDS['merge']} --verdict finished/verdict --output_dir finished/merged")
    gd2po("verify --config no_range.yaml --model finished/no_range --output_dir finished/no_range_verdict")

    for name, command in COMMANDS["reports"].items():
        gd2po(f"{command} --output_dir expected/{name}")
    with in_a_copy():
        offered = surface.describe(COMMANDS["surface"])
    Path("surface.txt").write_text("".join(f"{line}\n" for line in sorted(offered)))
    remove("**/*.html", "**/curves.png", "__pycache__")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with contextlib.chdir(folder):
        freeze()
