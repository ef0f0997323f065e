"""Stores what a release writes and offers, for the tests beside this file.

Run it with the released code on the path, and never again for the same folder:

    PYTHONPATH=RELEASED_CHECKOUT:. python -P tests/release/freeze.py tests/release/v1
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

from gd2po_trl.commands.main import main
from tests.release import surface
from tests.support import tiny

REWARDS = """\
import os
import signal


def odd(completion_ids, trainer_state, **kwargs):
    if os.environ.get("STOP_AT") == str(trainer_state.global_step):
        signal.raise_signal(signal.SIGTERM)
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def sizes(completion_ids, scale, **kwargs):
    return [{"total": sum(ids) / scale, "first": ids[0] / scale} for ids in completion_ids]
"""
RECIPE = """\
model_name_or_path: model
dataset_name: prompts.jsonl
eval_datasets: {held: prompts.jsonl}
reward_funcs:
  - graders.py:odd
  - {name: size, func: graders.py:sizes, args: {scale: 1e3}, keys: [total, first]}
reward_weights: [1, -0.5, 0.25]
snr_threshold: 0.5
num_generations: 4
per_device_train_batch_size: 4
steps_per_generation: 3
max_completion_length: 6
max_steps: 8
learning_rate: 1e-2
adam_epsilon: 1e-2
use_cpu: true
bf16: false
logging_steps: 1
log_completions: true
num_completions_to_print: 0
save_strategy: no
resume_from_checkpoint: true
output_dir: run
"""
EVALUATIONS = {
    "rewards": ["rewards", "--config", "recipe.yaml"],
    "api_bank": ["api-bank", "--data", "api_bank", "--model", "model", "--max_new_tokens", "6"],
}


def write_inputs():
    shape = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4, "tie_word_embeddings": True}
    tiny.save_model(Path("model"), **shape)
    Path("graders.py").write_text(REWARDS)
    Path("recipe.yaml").write_text(RECIPE)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"prompt {n}"}) + "\n" for n in range(6)))
    Path("api_bank").mkdir()
    for level in (1, 2, 3):
        rows = [{"system": "s", "user": "u" * (level + n), "answer": {"name": "f", "parameters": {}}} for n in (0, 3)]
        Path(f"api_bank/level-{level}-api_processed.json").write_text(json.dumps(rows))


def gd2po(*words):
    assert main(list(words)) == 0


def freeze():
    write_inputs()
    expected = Path("expected")
    gd2po("train", "--config", "recipe.yaml", "--output_dir", "unbroken")
    os.environ["STOP_AT"] = "3"  # so step 4 is saved, the first of the second generation batch
    with contextlib.suppress(SystemExit):
        gd2po("train", "--config", "recipe.yaml")
    del os.environ["STOP_AT"]
    gd2po("diagnose", "run", "--output_dir", "expected")
    shutil.copy("unbroken/model.safetensors", expected)
    for name, words in EVALUATIONS.items():
        gd2po("eval", *words, "--limit", "1", "--output_dir", f"evaluations/{name}")
        gd2po("eval", *words, "--output_dir", f"expected/{name}")
    Path("surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface.describe())))
    for leftover in ("unbroken", "__pycache__"):
        shutil.rmtree(leftover, ignore_errors=True)
    (expected / "report.html").unlink()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with contextlib.chdir(folder):
        freeze()
