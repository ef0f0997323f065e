import json
import re
import statistics
from itertools import combinations, product
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import processes

pytestmark = pytest.mark.slow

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


COIN = """
def coin(completion_ids, prompts, **kwargs):
    return [None if prompt.endswith("0") else ids[0] % 2 for prompt, ids in zip(prompts, completion_ids)]

def fragile(prompts, **kwargs):
    return [1 / int(prompt[-1]) for prompt in prompts]
"""


def evaluate(gd2po, recipe, *flags, folder="eval"):
    output = gd2po("eval", "rewards", "--config", recipe, "--output_dir", folder, *flags)
    rows = [json.loads(line) for line in Path(folder, "scores.jsonl").read_text().splitlines()]
    return output, json.loads(Path(folder, "metrics.json").read_text())["sets"]["held"], rows


@pytest.fixture
def recipe(model):
    fragile = {"func": "my_rewards.py:fragile", "on_error": "missing", "concurrency": 1}
    rewards = [{"func": "my_rewards.py:coin", "range": [0, 1]}, {"func": "my_rewards.py:small", "range": [-10, 0]}]
    rewards.append(fragile)
    goals = {"coin": {"at_least": 0.5}, "small": {"at_most": -9}}
    settings = {"eval_datasets": {"held": "prompts.jsonl"}, "reward_funcs": rewards, "reward_goals": goals}
    return processes.write_recipe(model, COIN, **settings)


def test_samples_give_the_mean_pass_at_k_length_and_bounds(gd2po, recipe):
    output, metrics, rows = evaluate(gd2po, recipe, "--samples", 3)
    assert [(row["index"], row["sample"]) for row in rows] == list(product(range(8), range(3)))
    flips = [[row["rewards"]["coin"] for row in rows if row["index"] == index] for index in range(1, 8)]
    coin, shares = metrics["rewards"]["coin"], [statistics.fmean(each) for each in flips]
    assert coin["interval"] == pytest.approx(stats.t.interval(0.95, 6, statistics.fmean(shares), stats.sem(shares)))
    by_hand = {str(k): statistics.fmean(any(c) for each in flips for c in combinations(each, k)) for k in (1, 2, 3)}
    assert {k: each["mean"] for k, each in coin["pass_at"].items()} == pytest.approx(by_hand)
    assert by_hand["1"] < by_hand["3"] and "pass_at" not in metrics["rewards"]["small"]
    assert (coin["missing"], coin["failed"], metrics["rewards"]["fragile"]["failed"]) == (3, 0, 3)
    assert metrics["length"]["mean"] == pytest.approx(statistics.fmean(row["tokens"] for row in rows))
    assert metrics["length"]["cut_off"] > 0.5
    assert metrics["bounds"]["small"].items() >= {"bound": "≤ -9", "met": False, "result": "missed"}.items()
    assert metrics["bounds"]["coin"]["result"] == "undecided"
    assert "pass@3" in output and ", within the noise" in output


def test_more_samples_are_added_to_those_that_are_there_and_are_new_ones(gd2po, recipe):
    first, both = (evaluate(gd2po, recipe, "--samples", count)[2] for count in (1, 2))
    assert both[::2] == first == evaluate(gd2po, recipe, "--samples", 1, folder="again")[2]
    assert all(old["rewards"]["small"] != new["rewards"]["small"] for old, new in zip(first, both[1::2], strict=True))
    assert "it differs in" in gd2po("eval", "rewards", "--config", recipe, "--output_dir", "eval", fails=True)


def test_a_sampling_flag_is_not_ignored(gd2po, recipe, warned):
    greedy = evaluate(gd2po, recipe, folder="greedy")[2]
    assert evaluate(gd2po, recipe, "--temperature", 1.5)[2] != greedy and warned("as with --samples 1")
    zero = ("eval", "rewards", "--config", recipe, "--output_dir", "zero", "--temperature", "0.0")
    assert "For greedy decoding" in gd2po(*zero, fails=True)
    assert evaluate(gd2po, recipe, "--samples", 1, "--top_k", 1, folder="narrow")[2] == greedy


PICKY = """
def picky(prompts, **kwargs):
    return [1 if int(prompt[-1]) < 5 else None if prompt.endswith("5") else 1 / 0 for prompt in prompts]

def partial(prompts, **kwargs):
    return [1 if int(prompt[-1]) < 2 else None for prompt in prompts]
"""


def test_failed_calls_leave_a_bound_undecided_in_every_command(gd2po, model, monkeypatch):
    monkeypatch.setattr("gd2po_trl.evaluation.decoding._ROLLOUTS_A_CALL", 5)
    rewards = [
        {"func": "my_rewards.py:picky", "on_error": "missing", "concurrency": 1},
        {"func": "my_rewards.py:partial"},
    ]
    rewards = [entry | {"range": [0, 1]} for entry in rewards]
    goals = {name: {"at_least": level} for name, level in (("picky", 0.9), ("partial", 0.2))}
    settings = {"reward_funcs": [*rewards, "my_rewards.py:small"], "reward_goals": goals}
    recipe = processes.write_recipe(model, PICKY, eval_datasets={"held": "prompts.jsonl"}, **settings)
    output, metrics, rows = evaluate(gd2po, recipe, "--samples", 2)
    assert [row["unscored"] for row in rows] == [[]] * 12 + [["picky"]] * 4
    picky = metrics["rewards"]["picky"]
    assert [picky[key] for key in ("mean", "rows", "missing", "failed", "unscored")] == [1, 5, 6, 4, 4]
    results = {name: (each["met"], each["result"]) for name, each in metrics["bounds"].items()}
    assert results == {"picky": (False, "undecided"), "partial": (True, "met")}
    assert re.search(r"picky +5 of 8 +2 +4 +4", output) and re.search(r"7 \(\d failed\) +undecided, calls", output)
    assert re.search(r"partial .* 2 +met", output)
    assert "none is the best" in gd2po("compare", "eval", "--output_dir", "report")
    output = gd2po("diagnose", "--config", recipe, "--output_dir", "report")
    assert re.search(r"picky is at 1 .*undecided", output) and re.search(r"partial is at 1 .*is within", output)
