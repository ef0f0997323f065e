import json
import statistics
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import processes

SETS = {"near": ["a", "b c d", "a"], "far": ["something else"]}


def greedy(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].size(1) :].tolist()


@pytest.mark.parametrize("which", ["base", "adapter", "checkpoint"])
def test_each_rewards_mean_on_each_set(gd2po, model, which):
    for name, prompts in SETS.items():
        Path(f"{name}.csv").write_text("\n".join(["prompt", *prompts]))
    named = {name: f"{name}.csv" for name in SETS}
    recipe = processes.write_recipe(
        model, eval_datasets=named, use_peft=which == "adapter", save_strategy="steps", learning_rate=0.1
    )
    folder = {"base": model, "adapter": "out", "checkpoint": "out/checkpoint-2"}[which]
    if which != "base":
        gd2po("train", "--config", recipe)
    output = gd2po(
        "eval", "rewards", "--config", recipe, "--output_dir", "eval", *(["--model", folder] * (which != "base"))
    )

    loaded = (AutoPeftModelForCausalLM if which == "adapter" else AutoModelForCausalLM).from_pretrained(folder)
    metrics = json.loads(Path("eval/metrics.json").read_text())["sets"]
    for name, prompts in SETS.items():
        completions = [greedy(loaded, AutoTokenizer.from_pretrained(model), prompt) for prompt in prompts]
        letters = statistics.fmean(sum(token % 2 for token in ids) for ids in completions)
        small = statistics.fmean(-sum(ids) / 1000 for ids in completions)
        assert [entry["mean"] for entry in metrics[name]["rewards"].values()] == pytest.approx([letters, small])
        assert metrics[name]["sum"]["mean"] == pytest.approx(letters + small) and f"{small:.3f}" in output
    assert metrics["far"]["sum"]["interval"] is None and metrics["near"]["rows"] == 3


def test_repeated_prompts_can_count_once(gd2po, model):
    Path("near.csv").write_text("\n".join(["prompt", *SETS["near"]]))
    recipe = processes.write_recipe(model, eval_datasets={"near": "near.csv"})
    gd2po("eval", "rewards", "--config", recipe, "--output_dir", "eval", "--unique_prompts")
    assert json.loads(Path("eval/metrics.json").read_text())["sets"]["near"]["rows"] == 2
