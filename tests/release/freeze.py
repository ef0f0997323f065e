"""Stores what a release writes and offers, for the tests beside this file.

Run it with the released code on the path, and never again for the same folder:

    PYTHONPATH=RELEASED_CHECKOUT:. python -P tests/release/freeze.py tests/release/COMMIT

This version made `36e8b51/`; an earlier one made `v1/`. Beside its inputs, the folder holds:

    stopped/        runs that SIGTERM has stopped, and a sampled evaluation of only the first rows
    finished/       the same runs unbroken, further runs and evaluations to compare, all without checkpoints
    expected/       each unbroken run's last weights, the warnings on resuming, and the reports' summaries
    commands.json   the commands that the tests repeat, so that they do not depend on this file
    surface.txt     the public names
"""

import contextlib
import json
import logging
import logging.handlers
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl.commands.main import main
from tests.release import surface
from tests.support import judge_server, tiny

GRADERS = '''\
import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [ids[0] % 2 for ids in completion_ids]


def sizes(completion_ids, drift, trainer_state, scale, **kwargs):
    """On held-out rows, `total` is lowest at step 2, which makes that the best checkpoint."""
    distance = abs(trainer_state.global_step - 2)
    return [
        {"total": sum(ids) / scale + each * distance, "first": ids[0] / scale, "last": ids[-1] / scale}
        for ids, each in zip(completion_ids, drift, strict=True)
    ]


def constant(completions, **kwargs):
    return [1.0] * len(completions)


def flaky(completion_ids, trainer_state, **kwargs):
    """Is out of order for the two generation batches before the stop, and with OUTAGE for the third too."""
    if trainer_state.global_step in (6, 7) or os.environ.get("OUTAGE"):
        raise ConnectionError("the grader is down")
    return [{"passed": ids[-1] % 2, "style": ids[-1] % 5} for ids in completion_ids]


class Game:
    reward_names = ("won", "moves")

    def reset(self, level, **kwargs):
        self.level = level

    def get_reward(self):
        return {"won": self.level % 2, "moves": self.level}
'''
COMMON = """\
model_name_or_path: model
use_peft: true
lora_r: 2
lora_dropout: 0
lora_target_modules: [v_proj, down_proj]
dataset_name: prompts.jsonl
num_generations: 4
max_completion_length: 4
learning_rate: 3e-2
adam_epsilon: 1e-2
use_cpu: true
bf16: false
logging_steps: 1
resume_from_checkpoint: true
"""
RECIPES = {
    "goals": """\
eval_datasets: {held: held.jsonl}
reward_funcs:
  - graders.py:odd
  - {name: size, func: graders.py:sizes, args: {scale: 1e3}, keys: [total, first, last]}
reward_goals:
  size_total: {at_most: 0.45}
  size_first: {at_least: 0.14, at_most: 0.2, weight: 0.5}
  size_last: {only_if: odd, weight: {0: 0, 8: 1}}
per_device_train_batch_size: 4
steps_per_generation: 3
max_steps: 8
per_device_eval_batch_size: 24
eval_strategy: steps
eval_steps: 2
save_steps: 2
save_total_limit: 2
load_best_model_at_end: true
log_completions: true
num_completions_to_print: 0
""",
    "graders": """\
reward_funcs:
  - graders.py:odd
  - graders.py:constant
  - name: tests
    func: graders.py:flaky
    keys: [passed, style]
    when: {data_source: [code]}
    concurrency: 2
    timeout: 60
    on_error: missing
  - name: rubric
    judge: grader
    when: {data_source: [math]}
    concurrency: 2
    timeout: 60
    args:
      reference_column: answer
      criteria: {clear: "Is it clear?", task: {column: rubric}}
reward_weights: [1, 1, 1, 0.5, 1, -0.5]
snr_threshold: 0.5
shuffle_dataset: false
num_generations: 2
per_device_train_batch_size: 4
max_steps: 11
save_strategy: no
""",
    "refill": """\
chat_prompts: true
environment_factory: graders.py:Game
reward_funcs: [graders.py:odd]
reward_goals: {moves: {at_most: 2}}
refill_rounds: 2
num_generations: 2
per_device_train_batch_size: 4
steps_per_generation: 2
max_steps: 6
save_strategy: no
""",
}
STOP_AT = {"goals": 3, "graders": 7, "refill": 2}  # the step after it is saved: 4 and 3 lie inside a generation batch

SAMPLED = "eval rewards --config goals.yaml --samples 2"
COMMANDS = {
    "evaluation": f"{SAMPLED} --model finished/goals",
    "reports": {
        "runs": "compare finished/goals finished/goals_seed finished/hard --tolerance 0.2",
        "evaluations": "compare finished/untrained finished/sampled",
        "diagnosis": "diagnose stopped/goals",
    },
    "surface": [
        "train --config goals.yaml --max_steps 2 --output_dir new/goals",
        "train --config graders.yaml --max_steps 1 --output_dir new/graders",
        "train --config refill.yaml --max_steps 1 --output_dir new/refill",
        f"{SAMPLED} --model new/goals --output_dir new/sampled",
        "compare finished/goals finished/hard --output_dir new/comparison",
    ],
}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    shape = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "tie_word_embeddings": True}
    tiny.save_model(Path("model"), **shape)
    Path("graders.py").write_text(GRADERS)
    for name, own in RECIPES.items():
        common = [line for line in COMMON.splitlines(keepends=True) if f"\n{line.split(':')[0]}:" not in own]
        template = f"chat_template: {json.dumps(qwen3_chat_template)}\n" if "environment_factory" in own else ""
        Path(f"{name}.yaml").write_text(f"{''.join(common)}{own}output_dir: stopped/{name}\n{template}")
    columns = {"answer": "yes", "rubric": "Is it kind?"}
    rows = [{"prompt": f"prompt {n}", "data_source": ("math", "code")[n % 2], "level": n, **columns} for n in range(16)]
    write_rows("prompts.jsonl", [row | {"drift": 0} for row in rows[:10]])
    write_rows("held.jsonl", [row | {"drift": 1} for row in rows[10:]])


def gd2po(command):
    assert main(command.split()) == 0


def train_unbroken(name):
    last_step = {"goals": "checkpoint-8"}.get(name, "")  # where the run's own weights are those of its best step
    gd2po(f"train --config {name}.yaml --output_dir finished/{name}")
    shutil.copy(Path("finished", name, last_step, "adapter_model.safetensors"), f"expected/{name}.safetensors")


def train_until_sigterm(name):
    with mock.patch.dict(os.environ, STOP_AT=str(STOP_AT[name])):
        try:
            gd2po(f"train --config {name}.yaml")
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
        else:
            raise AssertionError(f"{name} was not stopped")


def warnings_on_resuming(name):
    handler = logging.handlers.BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    logging.getLogger("gd2po_trl").addHandler(handler)
    with in_a_copy():
        gd2po(f"train --config {name}.yaml")
    logging.getLogger("gd2po_trl").removeHandler(handler)
    return [record.getMessage() for record in handler.buffer]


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
    Path("expected").mkdir()
    for name in RECIPES:
        train_unbroken(name)
        train_until_sigterm(name)
    write_json("expected/warnings.json", {name: warnings_on_resuming(name) for name in RECIPES})

    gd2po("train --config goals.yaml --seed 1 --output_dir finished/goals_seed")
    gd2po("train --config goals.yaml --conflict_filter hard --output_dir finished/hard")
    remove("finished/*/checkpoint-*", "finished/*/completions", "finished/*/curves.png")
    remove("finished/goals_seed/tokenizer*", "finished/hard/tokenizer*")  # these two are only compared

    # A sampled evaluation that was stopped draws other samples than an unbroken one, so the release goes on with it.
    gd2po(f"{COMMANDS['evaluation']} --limit 2 --output_dir stopped/sampled")
    shutil.copytree("stopped/sampled", "finished/sampled")
    gd2po(f"{COMMANDS['evaluation']} --output_dir finished/sampled")
    gd2po(f"{SAMPLED} --output_dir finished/untrained")

    for name, command in COMMANDS["reports"].items():
        gd2po(f"{command} --output_dir expected/{name}")
    with in_a_copy():
        offered = surface.describe(COMMANDS["surface"])
    Path("surface.txt").write_text("".join(f"{line}\n" for line in sorted(offered)))
    remove("expected/*/report.html", "__pycache__")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with judge_server.serve() as server, contextlib.chdir(folder):
        os.environ.update(OPENAI_BASE_URL=server.url, OPENAI_API_KEY="unused")
        freeze()
