"""Training with vLLM in the trainer's process."""

import pytest

from tests.support import runs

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
