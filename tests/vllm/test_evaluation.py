"""The evaluations and `diagnose --config` through vLLM. In float32 it must choose the tokens that transformers does."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gd2po_trl.evaluation.decoding import Decoder
from gd2po_trl.runs.policy import Policy
from tests.evaluation.adapters import KINDS, save_adapter
from tests.support import processes, tiny

pytestmark = pytest.mark.slow

API_BANK = processes.ROOT / "tests/reference/api_bank"
PROMPTS = [f"private prompt {number}" for number in range(8)]
WATCHING = """
import contextlib, psutil, threading, time

seen = set()

def watch():
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            seen.update(p.pid for p in psutil.Process().children(recursive=True) if p.name().startswith("VLLM"))
        time.sleep(0.5)

threading.Thread(target=watch, daemon=True).start()

def started(completions, **kwargs):
    return [len(seen)] * len(completions)

def left(completions, **kwargs):
    living = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}
    return [len(seen & living)] * len(completions)
"""


def recipe_for(model, source="", **changes):
    return processes.write_recipe(model, source, **{"eval_datasets": {"all": "prompts.jsonl"}} | changes)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def evaluate(gd2po, recipe, *flags, **options):
    """The tokens that `eval rewards --use_vllm` decodes, or its error."""
    output = gd2po("eval", "rewards", "--config", recipe, "--use_vllm", "--output_dir", "eval", *flags, **options)
    if options:
        return output
    return [row["completion_ids"] for row in sorted(rows("eval/completions.jsonl"), key=lambda row: row["index"])]


def greedy(model):
    inputs = tiny.tokenizer()(PROMPTS, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[:, inputs["input_ids"].size(1) :].tolist()
    return [tokens[: tokens.index(tiny.END) + 1] if tiny.END in tokens else tokens for tokens in new]


def diagnose(gd2po, recipe, *flags):
    gd2po("diagnose", "--config", recipe, "--output_dir", "report", *flags)
    return [row["completion"] for row in rows("report/rollouts.jsonl")]


def test_eval_rewards(gd2po, model, engines):
    expected = greedy(AutoModelForCausalLM.from_pretrained(model))
    assert evaluate(gd2po, recipe_for(model)) == expected
    small = json.loads(Path("eval/metrics.json").read_text())["sets"]["all"]["rewards"]["small"]["mean"]
    assert small == pytest.approx(-sum(map(sum, expected)) / 8000)
    (engine,) = engines
    assert engine.model_config.max_model_len == len(PROMPTS[0]) + 6
    assert engine.llm_engine.vllm_config.cache_config.gpu_memory_utilization > 0.8  # not TRL's share beside a trainer
    assert evaluate(gd2po, "recipe.yaml") == expected and len(engines) == 1  # nothing is left to decode


def test_further_samples_are_new_ones(gd2po, model, engines):
    first, all_three = (evaluate(gd2po, recipe_for(model), "--samples", count) for count in (1, 3))
    assert all_three[::3] == first and len({tuple(tokens) for tokens in all_three}) == 24


@pytest.mark.parametrize("kind", ["plain", "dora", "saved modules", "patterns", "head", "tokens", "pissa"])
def test_eval_rewards_with_an_adapter(gd2po, model, engines, kind):
    expected = greedy(save_adapter(model, KINDS[kind]()))
    assert expected != greedy(AutoModelForCausalLM.from_pretrained(model))
    assert evaluate(gd2po, recipe_for(model), "--model", "adapter") == expected
    (engine,) = engines
    assert not Path(engine.model_config.model).exists()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_eval_api_bank(gd2po, model, engines, has_adapter):
    if has_adapter:
        save_adapter(model, KINDS["plain"]())
    words = ["eval", "api-bank", "--data", API_BANK, "--model", "adapter" if has_adapter else model]
    words += ["--max_new_tokens", 8, "--dtype", "float32"]
    gd2po(*words, "--output_dir", "theirs")
    gd2po(*words, "--output_dir", "ours", "--use_vllm")
    completions = rows("ours/completions.jsonl")
    assert len(engines) == 1 and len(completions) == 6 and all(row["completion"] for row in completions)
    assert completions == rows("theirs/completions.jsonl")
    assert Path("ours/metrics.json").read_text() == Path("theirs/metrics.json").read_text()


def test_diagnose_samples_by_the_recipes_seed(gd2po, model, engines):
    recipe = recipe_for(model, use_vllm=True)
    first, again, other = (diagnose(gd2po, recipe, "--seed", seed) for seed in (1, 1, 2))
    assert len(engines) == 3 and first == again != other
    assert len(set(first[:4])) > 1  # one group
    summary = json.loads(Path("report/summary.json").read_text())
    assert (summary["rollouts"], summary["groups"]) == (32, 8)


def test_training_and_both_commands_see_the_same_rollouts(gd2po, model, colocated):
    source = (
        "\ndef recording(completion_ids, **_):\n    open('seen', 'w').write(str(sorted(map(list, completion_ids))))\n"
    )
    source += "    return [0] * len(completion_ids)\n"
    options = {"reward_funcs": ["my_rewards.py:recording"], "per_device_train_batch_size": 32, "max_steps": 1}
    # `min_tokens` holds the stop token back for one step.
    forced = {"logit_bias": {7: 50, 8: 100}, "min_tokens": 1, "stop_token_ids": [8]}
    recipe = recipe_for(model, source, generation_kwargs=forced, **options, **colocated)
    for words, count in ((["diagnose"], 32), (["eval", "rewards", "--use_vllm"], 8), (["train"], 32)):
        gd2po(*words, "--config", recipe, "--output_dir", words[0])
        assert Path("seen").read_text() == str([[7, 8]] * count)


def test_the_engine_has_the_recipes_settings(gd2po, model, engines, warned, monkeypatch):
    monkeypatch.setattr("gd2po_trl.commands.startup.cpu_has_fast_bfloat16", lambda: True)
    settings = {"vllm_gpu_memory_utilization": 0.25, "vllm_max_model_length": 40, "vllm_model_impl": "vllm"}
    settings |= {"vllm_structured_outputs_regex": "[0-9]{3}", "vllm_mode": "server"}
    recipe = recipe_for(model, dtype="float32", bf16=True, use_cpu=True, **settings)
    with Path("prompts.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "as in training, this one is too long for the engine"}) + "\n")
    save_adapter(model, KINDS["plain"]())
    texts = tiny.tokenizer().batch_decode(evaluate(gd2po, recipe, "--model", "adapter"), skip_special_tokens=True)
    assert len(texts) == 8 and all(re.fullmatch("[0-9]{3}", text) for text in texts)
    config = engines[0].llm_engine.vllm_config
    assert config.cache_config.gpu_memory_utilization == 0.25 and config.model_config.max_model_len == 40
    assert config.model_config.model_impl == "vllm" and config.model_config.dtype == torch.bfloat16
    assert warned("vllm_mode is ignored")
    other = ["--model", "adapter", "--vllm_structured_outputs_regex", "a+"]
    assert "differs in: generation" in evaluate(gd2po, recipe, *other, fails=True)


def test_an_adapter_is_merged_into_a_base_that_is_not_quantized(model, warned):
    expected = greedy(save_adapter(model, KINDS["plain"]()))
    policy = Policy("adapter", {"dtype": "float32", "quantization_config": BitsAndBytesConfig(load_in_4bit=True)})
    decoded = Decoder(policy, 1, {}).decode(policy.tokenizer(PROMPTS)["input_ids"], [6] * 8)
    assert [tokens for _, tokens in sorted(decoded)] == expected and warned("without the recipe's quantization")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generation_kwargs": {"suppress_tokens": [5]}}, "generation_kwargs: .*suppress_tokens"),
        ({"generation_kwargs": {"logit_bias": {9999: 1}}}, "vLLM cannot decode: .*9999"),
        ({"vllm_tensor_parallel_size": 3}, r"vLLM cannot start .*heads \(4\).*tensor parallel size \(3\)"),
        ({"vllm_gpu_memory_utilization": 30}, "vLLM cannot start .*gpu_memory_utilization"),
        ({"vllm_max_model_length": 10, "max_prompt_length": 20}, "prompt of 16 tokens.*vllm_max_model_length"),
    ],
    ids=["key", "token", "parallel", "memory", "length"],
)
def test_what_vllm_refuses_is_named(gd2po, model, changes, message):
    assert re.search(f"gd2po: error: .*{message}", evaluate(gd2po, recipe_for(model, **changes), fails=True))


def test_the_engines_processes_have_ended_when_the_rewards_run(model):
    """As users run it, with the engine in processes of its own. On a GPU, those hold the memory."""
    del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    expected = greedy(save_adapter(model, KINDS["dora"]()))
    recipe = recipe_for(model, WATCHING, reward_funcs=["my_rewards.py:started", "my_rewards.py:left"])
    words = ["eval", "rewards", "--config", recipe, "--model", "adapter", "--use_vllm", "--output_dir", "eval"]
    processes.run("-m", "gd2po_trl", *words)
    assert [row["completion_ids"] for row in rows("eval/completions.jsonl")] == expected
    counts = json.loads(Path("eval/metrics.json").read_text())["sets"]["all"]["rewards"]
    assert counts["started"]["mean"] > 0 and counts["left"]["mean"] == 0
