"""The speed-ups change the speed and nothing else. These tests run on CUDA where there is one."""

import pytest
import torch

from gd2po_trl.packing.architectures import PACKABLE_MODEL_TYPES
from tests.support import runs, tiny
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

OFF = {"skip_dropped_rollouts": False, "share_prompts": False}
LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
# Windows shorter than the prompts, so that they matter.
SHAPES = {
    "mistral": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
LONG_GROUP = ([1, 0] * 8, [1, 0, 0, 1, 1, 0, 1, 1] * 2)


def assert_same_training(model, switches=None, tolerance=1e-4, **options):
    options = {"max_steps": 2} | options
    start = runs.weights(runs.make(model, **options | OFF))
    slow, fast = runs.train(model, **options | OFF), runs.train(model, **options | (switches or {}))
    assert len(fast.gradients) == len(slow.gradients) == options["max_steps"]
    assert runs.relative_error(torch.cat(fast.gradients), torch.cat(slow.gradients)) < tolerance
    assert runs.relative_error(runs.weights(fast) - start, runs.weights(slow) - start) < tolerance
    assert runs.logged(fast, "loss") == pytest.approx(runs.logged(slow, "loss"), abs=1e-4, rel=1e-4)
    return fast


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_architecture(tmp_path, warned, model_type, attention):
    model = tiny.save_model(tmp_path / "model", model_type, **SHAPES.get(model_type, {}))
    fast = assert_same_training(model, model_init_kwargs={"attn_implementation": attention})
    assert warned() == [] and runs.logged(fast, "gd2po/tokens_saved")[0] > 0.6
    assert fast.model.config._attn_implementation == attention


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("options", [{}, {"beta": 0.3}, {"num_iterations": 2, "epsilon": 0.05}], ids=str)
def test_each_loss_type(model, loss_type, options):
    assert_same_training(model, loss_type=loss_type, **options)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
@pytest.mark.parametrize("switches", [{"share_prompts": False}, {"skip_dropped_rollouts": False}, {}], ids=str)
def test_masks_with_each_switch(model, loss_type, switches):
    extras = {"rollout_func": runs.fixed_rollouts(with_tool_mask=True, truncate=True)}
    assert_same_training(model, switches, loss_type=loss_type, trainer_options=extras, mask_truncated_completions=True)


@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": False},
        {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"trainer_options": {"peft_config": runs.lora()}},
        {"trainer_options": {"peft_config": runs.lora()}, "beta": 0.3},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "loss_type": "grpo"},
        {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1},
        {"groups": (MIXED, AGREEING, MIXED), "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 3},
        {"steps_per_generation": 4, "gradient_accumulation_steps": 3, "num_iterations": 2, "max_steps": 4},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 4, "loss_type": "dr_grpo"},
        {"groups": (MIXED, FLAT, OPPOSED, FLAT)},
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
    ("model_type", "shape", "options", "reasons"),
    [
        ("mixtral", {"num_local_experts": 3, "router_aux_loss_coef": 0.1}, {}, ["MoE auxiliary loss", "is a mixtral"]),
        ("olmo2", {}, {}, ["is a olmo2"]),
        (
            "gemma3_text",
            {"attn_logit_softcapping": 5.0},
            {"model_init_kwargs": {"attn_implementation": "eager"}},
            ["caps its attention logits"],
        ),
        ("llama", {}, {"neftune_noise_alpha": 5}, ["NEFTune", "NEFTune"]),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, {}, ["rotary"] * 2),
    ],
)
def test_falls_back_and_says_why_once(tmp_path, warned, model_type, shape, options, reasons):
    assert_same_training(tiny.save_model(tmp_path / "model", model_type, **shape), **options)
    assert len(warned()) == len(reasons) and all(reason in line for reason, line in zip(reasons, warned(), strict=True))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the variable-length kernel needs a GPU")
@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_the_gpu_kernel_in_bfloat16_is_as_exact_as_sdpa(tmp_path, warned, model_type):
    model = tiny.save_model(tmp_path / "model", model_type, **SHAPES.get(model_type, {}))
    exact, slow, fast = (runs.train(model, **o).gradients[0] for o in (OFF, OFF | {"bf16": True}, {"bf16": True}))
    assert warned() == []
    assert runs.relative_error(fast, exact) < 2 * runs.relative_error(slow, exact) < 0.2
