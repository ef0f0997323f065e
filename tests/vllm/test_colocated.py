"""Training with vLLM in the trainer's process."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from safetensors.torch import load_file
from trl.chat_template_utils import qwen3_chat_template

from tests.support import processes, runs, verdicts
from tests.support.landing import make as landing_trainer

# The engine computes in bfloat16 and the trainer in float32, so their log-probabilities differ by about 0.01.
ROUNDING = 0.05


def gaps(model, colocated, adapter, is_synced=True):
    """For each step, the mean distance between the engine's log-probabilities of its samples and the trainer's."""
    options = {"max_steps": 3, "max_completion_length": 16, "per_device_train_batch_size": 16, "save_strategy": "no"}
    trainer = runs.sampling(model, adapter=adapter, **colocated, **options)
    if not is_synced:  # after the first time, which brings an adapter's random start
        trainer.vllm_generation.sync_weights()
        trainer.vllm_generation.sync_weights = lambda: None
    trainer.train()
    return runs.logged(trainer, "sampling/sampling_logp_difference/mean")


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_the_engine_follows_the_updated_weights(model, colocated, adapter):
    measured = gaps(model, colocated, adapter)
    assert len(measured) == 3 and max(measured) < ROUNDING


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
def test_without_the_sync_it_falls_behind(model, colocated, adapter):
    first, *later = gaps(model, colocated, adapter, is_synced=False)
    assert first < ROUNDING and min(later) > 3 * ROUNDING


def test_refill(model, colocated):
    def one_in_three(completion_ids, prompts, **_):
        return [sum(ids) * (int(prompt[-1]) % 3 == 0) for ids, prompt in zip(completion_ids, prompts, strict=True)]

    options = {"rewards": [one_in_three], "per_device_train_batch_size": 12, "save_strategy": "no"}
    trainer = runs.sampling(model, refill_rounds=4, **colocated, **options)
    trainer.train()
    assert runs.logged(trainer, "gd2po/live_group_fraction") == [1, 1] and all(
        runs.logged(trainer, "gd2po/refill_rounds")
    )
    # Each rollout has kept its own log-probabilities.
    assert max(runs.logged(trainer, "sampling/sampling_logp_difference/mean")) < ROUNDING


def test_a_verdict_is_on_the_present_weights_although_the_step_is_the_same(model, colocated):
    held_out = Dataset.from_dict({"prompt": ["one", "two"]})
    options = {"reward_goals": {"total": {"at_most": 99}}, "generation_kwargs": {"temperature": 0.0}}
    trainer = runs.sampling(
        model, eval_dataset=held_out, vllm_importance_sampling_correction=False, **colocated, **options
    )
    first, again = (trainer.verify().means for _ in range(2))
    trainer.model.model.norm.weight.data *= -1  # as loading the best checkpoint would change them
    assert first == again != trainer.verify().means


def test_an_evaluation_with_an_environment(gd2po, model, colocated, engines):
    game = "\nclass Game:\n    def reset(self, **_): pass\n    def get_reward(self): return 3\n"
    agent = {"environment_factory": "my_rewards.py:Game", "chat_template": qwen3_chat_template, "chat_prompts": True}
    recipe = processes.write_recipe(model, game, test_split_size=2, vllm_max_model_length=128, **agent)
    gd2po("eval", "rewards", "--config", recipe, "--use_vllm", "--output_dir", "eval")
    assert json.loads(Path("eval/metrics.json").read_text())["sets"]["test"]["rewards"]["Game"]["mean"] == 3
    assert len(engines) == 1


@pytest.mark.parametrize(("dtype", "uses_engine"), [("bfloat16", True), ("float32", False)])
def test_the_merged_model_is_verified_by_the_engine_where_that_has_its_dtype(model, colocated, dtype, uses_engine):
    options = {"require_goals": True, "merge_adapter": True, "model_init_kwargs": {"dtype": dtype}}
    trainer = verdicts.make(model, adapter=True, **colocated, **options)
    engine, synced = trainer.vllm_generation, []
    sync = engine.sync_weights
    engine.sync_weights = lambda: synced.append(engine.model) or sync()
    trainer.train()
    assert trainer.verdict.bounds[0]["prompts"] == 40 and (synced[-1] is not trainer.model) == uses_engine
    if uses_engine:
        stored = load_file("out/model.safetensors")
        assert all(weight.equal(stored[name]) for name, weight in synced[-1].named_parameters())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_landing(model, colocated, dtype):
    settings = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "save_strategy": "no"}
    trainer = landing_trainer(model, adapter=True, model_init_kwargs={"dtype": dtype}, **colocated, **settings)
    trainer.train()
    assert runs.logged(trainer, "gd2po/landing_round") == [1] * 3
    gaps = runs.logged(trainer, "sampling/sampling_logp_difference/mean")
    assert len(gaps) == 5 and max(gaps) < ROUNDING  # so the engine sampled the round, with the latest weights
