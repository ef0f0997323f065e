"""The speed-ups change the speed and nothing else. These tests run on CUDA where there is one."""

import pytest
import torch
from trl import GRPOTrainer

from tests.support import runs
from tests.support.runs import AGREEING, FLAT, MIXED, OFF, OPPOSED, assert_same_training

pytestmark = pytest.mark.slow

LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
LONG_GROUP = ([1, 0] * 8, [1, 0, 0, 1, 1, 0, 1, 1] * 2)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type_on_and_off_policy(model, loss_type):
    assert_same_training(model, loss_type=loss_type, num_iterations=2, epsilon=0.05)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
def test_each_kind_of_denominator_with_a_kl_term(model, loss_type):
    assert_same_training(model, loss_type=loss_type, beta=0.3)


@pytest.mark.parametrize(
    ("loss_type", "switches"),
    [("dapo", {}), ("grpo", {"share_prompts": False}), ("bnpo", {}), ("bnpo", {"skip_dropped_rollouts": False})],
    ids=str,
)
def test_masks_with_each_switch(model, loss_type, switches):
    extras = {"rollout_func": runs.fixed_rollouts(with_tool_mask=True, truncate=True)}
    assert_same_training(model, switches, loss_type=loss_type, trainer_options=extras, mask_truncated_completions=True)


@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": False, "groups": (MIXED, FLAT, OPPOSED, FLAT)},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"trainer_options": {"peft_config": runs.lora()}},
        {"trainer_options": {"peft_config": runs.lora()}, "beta": 0.3},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "loss_type": "grpo"},
        {"groups": (MIXED, AGREEING, MIXED), "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 3},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 3, "num_iterations": 2, "max_steps": 4},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 4, "loss_type": "dr_grpo"},
        {"groups": (LONG_GROUP,), "num_generations": 16, "num_iterations": 2},
        {"pad_to_multiple_of": 8, "temperature": 0.7},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2},
        {"off_policy_mask_threshold": 0.01, "num_iterations": 2},
        {"entropy_coef": 0.1},
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef": 0.1},
        {"top_entropy_quantile": 0.37},
        {
            "beta": 0.3,
            "mask_truncated_completions": True,
            "per_device_train_batch_size": 1,
            "loss_type": "bnpo",
            "trainer_options": {"rollout_func": runs.fixed_rollouts(truncate=True)},
        },
    ],
    ids=lambda options: ",".join(options),
)
def test_other_settings(model, options):
    assert_same_training(model, **options)


def test_with_everything_dropped_adamw_still_steps_on_zeros(model):
    groups = (MIXED, AGREEING, MIXED, MIXED, *[OPPOSED] * 4)
    fast = assert_same_training(model, groups=groups, weight_decay=0.1)
    assert fast.gradients[0].any() and not fast.gradients[1].any()
    assert runs.logged(fast, "gd2po/tokens_saved")[1] == 1 and len(runs.logged(fast, "entropy")) == 1


def test_entropy_is_that_of_the_computed_rollouts(model):
    with_dropped = runs.train(model, (AGREEING, OPPOSED, OPPOSED, OPPOSED))
    alone = runs.train(model, (AGREEING,), gradient_accumulation_steps=1, **OFF)
    assert runs.logged(with_dropped, "entropy") == pytest.approx(runs.logged(alone, "entropy"), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"token_budget": 1},
        {"token_budget": 30, "loss_type": "grpo", "beta": 0.3},
        {"token_budget": 30, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1},
        {"token_budget": 10_000, "loss_type": "dr_grpo"},
        {"token_budget": 50, "share_prompts": False, "loss_type": "grpo"},
        {"token_budget": 10_000, "share_prompts": False, "skip_dropped_rollouts": False, "loss_type": "grpo"},
    ],
    ids=str,
)
def test_a_token_budget_changes_no_gradient(model, options):
    switches = {key: options.pop(key) for key in ("token_budget", *OFF) if key in options}
    assert_same_training(model, switches, **options)


def test_the_gradient_is_trls_own(model):
    """The other tests compare with the switches off, which still goes through our planner."""
    plain = {"multi_objective_aggregation": "sum_then_normalize", "conflict_filter": "none"}
    plain |= {"beta": 0.3, "max_steps": 2}
    theirs = torch.cat(runs.train(model, trainer_class=GRPOTrainer, **plain).gradients)
    for switches in ({}, OFF, {"token_budget": 25}):
        assert runs.relative_error(torch.cat(runs.train(model, **plain | switches).gradients), theirs) < 1e-4, switches


def test_a_short_last_step_of_an_epoch_shifts_no_later_pass(model):
    sizes = {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "max_steps": 5}
    assert_same_training(model, groups=(MIXED, AGREEING, MIXED, AGREEING), **sizes)


def test_completions_that_begin_alike_share_those_tokens_too(model):
    def rollout(prompts, trainer):
        output = runs.fixed_rollouts()(prompts, trainer)
        return output | {"completion_ids": [[5, 6, 7, 2], [5, 6, 8, 9, 2], [5, 6, 7, 2], [5, 2]] * 4}

    options = {"groups": [AGREEING] * 4, "trainer_options": {"rollout_func": rollout}}
    assert_same_training(model, **options)
    prompts = len("prompt ") + sum(len(prompt) - len("prompt ") for prompt in runs.dataset()["prompt"])
    assert runs.count_passes(runs.make(model, token_budget=999, **options)) == [((1, prompts + 4 * 5), True)]
