"""Sampling outside training: how large its batches are, in which order they come, and when they are scored."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from transformers import GenerationConfig, LlamaConfig

from gd2po_trl.evaluation.with_transformers import _batches
from gd2po_trl.packing.prefill import SharedPrefill
from tests.support import processes, verdicts

WAITING = """
async def waiting(prompts, **kwargs):
    import asyncio
    def decoded():
        return len(open("v/completions.jsonl").readlines())
    for _ in range(3000):  # the first batch's call lasts until the second batch is decoded
        if decoded() >= 128:
            break
        await asyncio.sleep(0.01)
    open("calls", "a").write(f"{len(prompts)} {decoded()}\\n")
    return [len(prompt) for prompt in prompts]
"""


@pytest.mark.parametrize(
    ("lengths", "size", "expected"),
    [
        ([40] * 300, None, [128, 128, 44]),
        ([1000] * 40 + [40] * 160, None, [32, 32, 128, 8]),
        ([9000] * 10, None, [8, 2]),
        ([40] * 10, 4, [4, 4, 2]),
    ],
)
def test_shorter_prompts_make_larger_batches(lengths, size, expected):
    prompts = [[0] * length for length in lengths]
    assert [*map(len, _batches(LlamaConfig(), prompts, [24] * len(prompts), size))] == expected


@pytest.mark.slow
def test_a_trainer_samples_as_many_at_once_as_in_training_and_the_longest_first(model):
    def length(prompts, **_):
        batches.append([*map(len, prompts)])
        return batches[-1]

    batches, lengths = [], [3 + 7 * number % 40 for number in range(40)]
    held_out = Dataset.from_dict({"prompt": ["a" * each for each in lengths]})
    sizes = {"per_device_eval_batch_size": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    goals = {"length": {"at_most": 30}}
    trainer = verdicts.make(model, goals, held_out, rewards=[length], require_goals=False, max_steps=1, **sizes)
    trainer.train()
    batches.clear()
    trainer.verify()
    assert batches[:3] == [[*range(42, 26, -1)], [*range(26, 10, -1)], [*range(10, 2, -1)]]
    (before,) = trainer.evaluations.start.values()
    assert before.values[:, 0, 0].tolist() == lengths


@pytest.mark.slow
def test_an_async_reward_scores_one_batch_while_the_next_is_decoded(command, model):
    verdicts.write_recipe(model, {"waiting": {"at_most": 30}}, reward_funcs=["my_rewards.py:waiting"])
    Path("my_rewards.py").write_text(WAITING)
    prompts = ["ab" * (1 + number % 7) + str(number) for number in range(200)]
    Path("held.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    command("eval", "rewards", "--config", "recipe.yaml", "--output_dir", "v", "--batch_size", 16)
    calls = [line.split() for line in Path("calls").read_text().splitlines()]
    assert [size for size, _ in calls] == ["64", "64", "64", "8"] and calls[0][1] == "128"
    rows = map(json.loads, Path("v/scores.jsonl").read_text().splitlines())
    assert [row["rewards"]["waiting"] for row in rows] == [*map(len, prompts)]


@pytest.mark.slow
@pytest.mark.parametrize("shares", [True, False])
def test_share_prompts_decides_how_a_verdict_decodes(command, model, shares):
    verdicts.write_recipe(model, verdicts.PASSES)
    with mock.patch.object(SharedPrefill, "generate", autospec=True, side_effect=SharedPrefill.generate) as generate:
        command("verify", "--config", "recipe.yaml", "--output_dir", "v", "--share_prompts", shares)
    assert generate.called == shares


@pytest.mark.slow
def test_greedy_decoding_does_not_warn_of_the_models_own_sampling(model):
    shutil.copytree(model, "sampling")
    GenerationConfig(do_sample=True, temperature=0.7, top_p=0.9, top_k=20).save_pretrained("sampling")
    verdicts.write_recipe("sampling", verdicts.PASSES)
    output = processes.run("-m", "gd2po_trl", "eval", "rewards", "--config", "recipe.yaml", "--output_dir", "v")
    assert "greedy" in output and "generation flags" not in output
