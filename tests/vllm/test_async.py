"""Both trainers against a real vLLM server, which all these tests share."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import pytest
import requests
from datasets import Dataset
from peft import LoraConfig

from gd2po_trl import AsyncGD2POConfig, AsyncGD2POTrainer
from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.runs.checkpoints import defect, read_manifest
from gd2po_trl.trainer.asynchronous.server import Server, with_adapter
from tests.support import async_on_cpu, hub_server, processes, runs
from tests.vllm.serving import free_port, serving

pytestmark = pytest.mark.slow

ROWS = [{"prompt": [{"role": "user", "content": f"private prompt {number}"}]} for number in range(40)]
REWARDS = """
def low(completion_ids, **kwargs):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]

def stopping(completion_ids, trainer_state, **kwargs):
    import os, signal
    if str(trainer_state.global_step) in os.environ.get("STOP_AT", "").split() and not os.path.exists("stopped"):
        open("stopped", "w").close()
        for process in (os.getppid(), os.getpid()):  # as a scheduler does
            os.kill(process, signal.SIGTERM)
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    """Of a server that is started with the very command that our message gives."""
    address = f"http://127.0.0.1:{free_port()}"
    args = AsyncGD2POConfig("unused", vllm_server_base_url=address, max_prompt_length=64, max_completion_length=64)
    command = (
        Server(args, model, with_adapter(model, runs.lora(), args))._advice.splitlines()[-1]
        + " --enforce-eager --dtype bfloat16"
    )
    with serving(command, tmp_path_factory.mktemp("server") / "log"):
        yield address


@pytest.fixture(autouse=True)
def _on_a_cpu():
    with async_on_cpu.stand_ins():
        yield


def write_recipe(model, url, **changes):
    settings = {"trainer": "async", "vllm_server_base_url": url, "use_peft": True, "lora_r": 8, "lora_dropout": 0}
    settings |= {"lora_target_modules": "all-linear", "max_completion_length": 8, "token_budget": 250}
    settings |= {"window_groups": 8, "max_staleness": 2, "learning_rate": 0.01, "resume_from_checkpoint": True}
    settings["max_concurrent_rollouts"] = 32  # the CPU back end dies when it splits the prefill of a seeded request
    settings["reward_funcs"] = [{"func": "my_rewards.py:low", "timeout": 30}, "my_rewards.py:stopping"]
    recipe = processes.write_recipe(model, REWARDS, **settings | changes)
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return recipe


def history():
    return json.loads(Path("out/trainer_state.json").read_text())["log_history"]


@pytest.mark.draws_curves
def test_a_reward_rises_and_the_run_stops_and_resumes(gd2po, model, url, monkeypatch):
    # TRL seeds no request, so no run is like another. The bound is one that cannot bind and pull `low` back down, and
    # the learning rate is low enough that a sample which is two steps old still resembles the policy.
    goals = {"stopping": {"at_most": 2}}
    settings = {"max_steps": 50, "token_budget": 700, "learning_rate": 0.003, "lr_scheduler_type": "constant"}
    recipe = write_recipe(model, url, reward_goals=goals, log_completions=True, **settings)
    monkeypatch.setenv("STOP_AT", "40 41 42 43")
    with pytest.raises(SystemExit, match="143"):
        gd2po("train", "--config", recipe)
    (checkpoint,) = Path("out").glob("checkpoint-*")
    saved, step = read_manifest(checkpoint)["window"], int(checkpoint.name.split("-")[1])
    assert defect(checkpoint, 1) is None and len(saved["groups"]) == 8 and saved["goals"][0]["held"] < 1

    gd2po("train", "--config", recipe)
    entries = [entry for entry in history() if "rewards/low/mean" in entry]
    assert history()[-1]["step"] == 50 and 40 <= step < 50
    before, after = ([entry for entry in entries if (entry["step"] > step) == later] for later in (False, True))
    start, stop, resumed = (fmean(e["rewards/low/mean"] for e in part) for part in (before[:4], before[-4:], after[:4]))
    assert start < 0.6 and min(stop, resumed) > start + 0.2
    assert after[0]["gd2po/weight/stopping"] > -1  # where a controller that began afresh would stand
    assert entries[0]["sampling/sampling_logp_difference/mean"] < 0.05
    assert "| stopping | the end of training | ≤ 2 |" in Path("out/README.md").read_text(encoding="utf-8")
    assert Path("out/curves.png").is_file() and "low (weight 1)" in gd2po("diagnose", "out", "--output_dir", "report")
    assert [served["id"] for served in requests.get(f"{url}/v1/models", timeout=30).json()["data"]] == [model]


def failing(completion_ids, trainer_state, **_):
    return [sum(ids) / (trainer_state.global_step < 2) for ids in completion_ids]


def test_an_error_in_a_reward_ends_the_job_with_its_message(model, url):
    options = {"num_generations": 4, "max_completion_length": 8, "token_budget": 250, "max_steps": 50}
    options["max_concurrent_rollouts"] = 32
    args = AsyncGD2POConfig("out", vllm_server_base_url=url, max_staleness=1, save_strategy="no", **options)
    trainer = AsyncGD2POTrainer(
        model, failing, args, Dataset.from_list(ROWS).to_iterable_dataset(), peft_config=runs.lora()
    )
    with pytest.raises(RewardError, match="Reward 'failing' raised ZeroDivisionError at step"):
        trainer.train()
    assert defect(Path(f"out/checkpoint-{trainer.state.global_step}"), 1) is None and trainer.state.global_step < 10


def hanging(completion_ids, trainer_state, **_):
    if trainer_state.global_step:
        time.sleep(3)  # until the trainer has taken what is queued
        with suppress(FileExistsError):  # a second signal would end the test's process at once
            Path("signalled").touch(exist_ok=False)
            os.kill(os.getppid(), signal.SIGTERM)
        while not list(Path("out").glob("checkpoint-*/gd2po_checkpoint.json")):
            time.sleep(0.2)
    return [sum(ids) for ids in completion_ids]


def test_sigterm_saves_while_a_reward_hangs(model, url):
    options = {"num_generations": 4, "max_completion_length": 8, "token_budget": 250, "max_concurrent_rollouts": 32}
    args = AsyncGD2POConfig("out", vllm_server_base_url=url, max_steps=50, save_strategy="no", **options)
    trainer = AsyncGD2POTrainer(model, hanging, args, Dataset.from_list(ROWS), peft_config=runs.lora())
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert defect(Path(f"out/checkpoint-{trainer.state.global_step}"), 1) is None


def test_two_processes_train_and_push_only_the_model(model, url, tmp_path):
    with hub_server.serve() as hub:
        uploads = {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_token": hub_server.WRITE_TOKEN}
        recipe = write_recipe(model, url, max_steps=3, log_completions=True, streaming=True, **uploads)
        command = ("-m", "tests.support.async_on_cpu", "train", "--config", recipe)
        output = processes.launch("ddp", *command, env=hub.client_environment(tmp_path / "home"))
    assert "did not exit" not in output
    assert history()[-1]["step"] == 3 and any(entry.get("grad_norm") for entry in history())
    assert {"adapter_model.safetensors", "README.md", "gd2po_recipe.yaml"} <= hub.repos["me/tuned"].keys()
    for _, path, content in hub.uploads:
        assert not path.startswith((".vllm", "completions")), path
        assert b"private prompt" not in content and hub_server.WRITE_TOKEN.encode() not in content


def test_start_is_measured_through_the_server_and_costs_no_part_of_the_epoch(gd2po, model, url):
    goals = {"low": [{}, {"at_least": "start + 0.1", "per": "source"}], "stopping": {"at_most": 0.7, "share": 0.9}}
    settings = {"max_steps": -1, "num_train_epochs": 1, "start_prompts": 32, "window_groups": 4, "token_budget": 500}
    recipe = write_recipe(model, url, reward_goals=goals, **settings)
    Path("prompts.jsonl").write_text("".join(json.dumps(row | {"source": n % 2}) + "\n" for n, row in enumerate(ROWS)))
    gd2po("train", "--config", recipe)
    for source in "01":
        (start,) = {entry.get(f"bounds/low.start_per_source/{source}/start") for entry in history()} - {None}
        assert 0.35 < start < 0.65
    assert history()[-1]["step"] >= 4 and max(entry.get("bounds/stopping.share/weight", 0) for entry in history()) > 0


def on_the_server(model, url, adapter, **options):
    data = Dataset.from_dict({"prompt": [f"prompt {number}" for number in range(16)]})
    extras = {"train_dataset": data, "eval_dataset": data, "rollout_func": None, "peft_config": adapter}
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url, "max_completion_length": 16}
    settings |= {"rewards": [runs.parity, runs.total], "max_steps": 3, "per_device_eval_batch_size": 16}
    return runs.make(model, trainer_options=extras, **settings | options)


@pytest.mark.parametrize(("dtype", "uses_server"), [("bfloat16", True), ("float32", False)])
def test_the_ordinary_trainer_sends_only_its_adapter(model, url, dtype, uses_server):
    settings = {"reward_goals": {"parity": {"at_least": 1, "share": 0.5}}, "model_init_kwargs": {"dtype": dtype}}
    trainer = on_the_server(model, url, runs.lora(), generation_kwargs={"stop_strings": ["e", "a"]}, **settings)
    trainer.train()
    gaps = runs.logged(trainer, "sampling/sampling_logp_difference/mean")
    assert trainer.vllm_generation.lora_sync and len(gaps) == 3 and max(gaps) < 0.05
    before = trainer.vllm_generation.lora_name
    trainer.verify()
    # The verdict is on the last step's adapter, and never from a server that may round the model.
    assert (trainer.vllm_generation.lora_name != before) == uses_server


def test_an_adapter_that_has_changed_its_base_is_not_sent_alone(model, url):
    with pytest.raises(UserError, match="init_lora_weights changes other weights too"):
        on_the_server(model, url, LoraConfig(r=4, target_modules="all-linear", init_lora_weights="pissa"))
