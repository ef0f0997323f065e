"""A merged model's verdict through a real `vllm serve`."""

import json
from pathlib import Path

import pytest

from gd2po_trl.commands.main import main
from tests.support import processes, verdicts
from tests.vllm.serving import free_port, serving

pytestmark = pytest.mark.slow

LOWER_CASE = """
def lower_case(completions, **kwargs):
    return [sum("a" <= letter <= "z" for letter in turns[-1]["content"]) / 12 for turns in completions]
"""


def test_its_means_agree_with_the_local_verdicts_within_their_intervals(model, gd2po):
    funcs = [{"func": "my_rewards.py:lower_case", "range": [0, 1]}, "completion_length"]
    goals = {"lower_case": [{}, {"at_least": 0.05}], "completion_length": {"at_least": 2}}
    Path("held.jsonl").write_text("".join(json.dumps({"prompt": f"held out {n}"}) + "\n" for n in range(200)))
    settings = {"reward_funcs": funcs, "reward_goals": goals, "eval_datasets": {"held": "held.jsonl"}}
    settings |= {"system_prompt": "Write.", "max_completion_length": 12, "max_steps": 30, "temperature": 0.8}
    settings |= {"use_peft": True, "lora_target_modules": "all-linear", "merge_adapter": True, "require_goals": True}
    gd2po("train", "--config", processes.write_recipe(model, LOWER_CASE, per_device_eval_batch_size=100, **settings))
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --max-model-len 128 --enforce-eager --dtype float32"
    command = [
        "verify",
        "--config",
        "recipe.yaml",
        "--base_url",
        f"http://127.0.0.1:{port}/v1",
        "--output_dir",
        "served",
    ]
    with serving(f"vllm serve out {flags}", Path("log")):
        assert "Check the model's name" in gd2po(*command, "--model", "other", fails=True)
        assert main([*command, "--model", "out"]) == 0
    local, served = (verdicts.read(f"{folder}/verdict.json") for folder in ("out", "served"))
    for own, other in zip(local["bounds"], served["bounds"], strict=True):
        assert own["interval"][0] <= other["mean"] <= own["interval"][1] and not other["failed"]
    assert served["before"] == local["before"]
    assert served["before"]["held"]["lower_case"] < served["bounds"][0]["interval"][0]  # so another model would show
