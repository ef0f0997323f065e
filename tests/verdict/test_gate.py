"""`require_goals` and `gd2po merge`, with the real Hub client against a stand-in server."""

import json
from pathlib import Path

import pytest

from tests.support import processes
from tests.support.verdicts import IS_OPEN, MISSES, PASSES, read, write_recipe

pytestmark = pytest.mark.slow

PUSHING = {"push_to_hub": True, "require_goals": True, "use_peft": True, "save_strategy": "steps", "save_steps": 1}
PUSHING |= {"hub_strategy": "every_save", "hub_always_push": True}


def test_only_a_pass_is_pushed_and_none_of_its_evidence(hub, model):
    write_recipe(model, **PUSHING)
    goals = {"failed": MISSES, "open": IS_OPEN, "passed": PASSES}
    hub.repos["user/merged"] = {"adapter_config.json": b"old"}
    results = processes.commands(
        *(
            ["train", "--config", "recipe.yaml", "--output_dir", k, "--reward_goals", json.dumps(v)]
            for k, v in goals.items()
        ),
        ["merge", "failed", "--output_dir", "merged_anyway", "--push_to_hub"],
        ["merge", "user/passed", "--output_dir", "merged", "--push_to_hub"],
        ["verify", "--config", "recipe.yaml", "--model", "user/passed", "--output_dir", "v"],
        env=hub.env,
    )
    assert [status for status, _ in results] == [3, 4, 0, 3, 0, 0], results
    assert {repo for repo, _, _ in hub.uploads} == {"user/passed", "user/merged"}
    assert all(Path(name, "adapter_model.safetensors").is_file() for name in goals)
    assert Path("merged_anyway/model.safetensors").is_file() and "Nothing was pushed" in results[0][1]
    assert [path for repo, path, _ in hub.uploads if repo == "user/passed"].count("adapter_model.safetensors") == 1
    merged = hub.repos["user/merged"]
    assert {
        "model.safetensors",
        "verdict.json",
        "tokenizer.json",
    } <= merged.keys() and "adapter_config.json" not in merged
    assert b"PASS: with 95%" in merged["README.md"] and b'model="user/merged"' in merged["README.md"]
    assert not [path for _, path, content in hub.uploads if b"held out <" in content or path.endswith(".html")]
    assert read("v/verdict.json")["weights"] == read("passed/verdict.json")["weights"]


def test_two_processes_judge_each_prompt_once_and_push_nothing_without_a_pass(hub, model):
    write_recipe(model, MISSES, **PUSHING, per_device_eval_batch_size=4, max_eval_samples=37)
    output = processes.launch("ddp", processes.ROOT / "train.py", "--config", "recipe.yaml", env=hub.env, status=None)
    (bound,) = read("out/verdict.json")["bounds"]
    assert (bound["prompts"], bound["mean"], bound["verdict"]) == (37, pytest.approx(33 / 37), "fail")
    assert output.count("FAIL: with") == 1 and "exitcode  : 3" in output
    assert not hub.uploads and Path("out/adapter_model.safetensors").is_file()


def test_a_private_run_stays_private(hub, model):
    write_recipe(model, use_peft=True, hub_private_repo=True, push_to_hub=True)
    hub.repos["user/public"] = {}

    def merge(adapter, name, *flags):
        return ["merge", adapter, "--output_dir", name, "--push_to_hub", *flags]

    results = processes.commands(
        ["train", "--config", "recipe.yaml"],
        merge("out", "local"),
        merge("user/out", "downloaded"),
        merge("out", "opened", "--hub_private_repo", "false"),
        merge("out", "public"),
        ["train", "--config", "recipe.yaml", "--output_dir", "public"],
        env=hub.env,
    )
    assert [status for status, _ in results] == [0, 0, 0, 0, 1, 1], results
    assert hub.private == {"user/out", "user/local", "user/downloaded"} and hub.repos["user/opened"]
    assert not hub.repos["user/public"] and all("is public already" in output for _, output in results[-2:])
