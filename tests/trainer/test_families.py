"""The speed-ups on the models that people train, and the fallbacks. These tests run on CUDA where there is one."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import IA3Config
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from trl import GRPOTrainer

from gd2po_trl.runs.checkpoints import record_sizes
from tests.support import families, runs
from tests.support.runs import OFF, assert_same_training

pytestmark = pytest.mark.slow

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gpt2", "smollm3", "olmo3", "phi3", "glm4"]
DENSE += ["granite"]
HYBRID = ["qwen3_5_text", "lfm2"]
MOE = ["mixtral", "qwen3_moe"]


@pytest.mark.parametrize("family", [*DENSE, *HYBRID, *MOE, *families.MULTIMODAL])
def test_each_family_skips_and_shares(tmp_path, warned, family):
    options = {"router_aux_loss_coef": 0.0} if family in MOE else {}
    fast = assert_same_training(families.save(tmp_path / "model", family), max_steps=1, **options)
    assert warned() == [] and runs.logged(fast, "gd2po/tokens_saved")[0] > 0.6
    assert fast.model.config.get_text_config()._attn_implementation == "sdpa"


@pytest.mark.parametrize("attention", ["eager", "flash_attention_2"])
def test_sharing_brings_its_own_attention(model, warned, monkeypatch, attention):
    """SDPA stands in for FlashAttention's kernel, which runs on no CPU."""
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", sdpa_attention_forward)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "flash_attention_2", sdpa_mask)

    def gradient(**switches):
        loaded = AutoModelForCausalLM.from_pretrained(model)
        loaded.config._attn_implementation = attention
        trainer = runs.train(loaded, **switches)
        assert loaded.config._attn_implementation == attention
        return trainer.gradients[0], runs.logged(trainer, "gd2po/tokens_saved")[0]

    (fast, saved), (slow, _) = gradient(), gradient(output_dir="slow", **OFF)
    assert runs.relative_error(fast, slow) < 1e-4 and saved > 0.6 and warned() == []


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {"loss_type": "grpo", "beta": 0.3}),
        ("qwen3_moe", {"loss_type": "bnpo"}),
        ("qwen3_moe", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "loss_type": "dr_grpo"}),
        (
            "qwen3_moe",
            {
                "mask_truncated_completions": True,
                "trainer_options": {"rollout_func": runs.fixed_rollouts(truncate=True)},
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": 16,
            },
        ),
    ],
)
def test_moe_shares_with_its_auxiliary_loss_intact(tmp_path, warned, family, options):
    model = families.save(tmp_path / "model", family)
    fast = assert_same_training(model, **options)
    assert runs.logged(fast, "aux_loss") == pytest.approx(runs.logged(fast.slow, "aux_loss"), rel=0.02)
    assert runs.logged(fast, "gd2po/tokens_saved")[0] > 0.1
    assert len(warned()) == 1 and "router_aux_loss_coef: 0 brings it back" in warned()[0]


def test_the_auxiliary_loss_is_large_enough_for_those_tests_to_see(tmp_path):
    model = families.save(tmp_path / "model", "qwen3_moe")
    with_it, without = (runs.train(model, router_aux_loss_coef=c).gradients[0] for c in (None, 0.0))
    assert runs.relative_error(with_it, without) > 0.01


def test_an_adapter_need_not_be_lora(model, warned):
    adapter = IA3Config(task_type="CAUSAL_LM")
    fast = assert_same_training(model, trainer_options={"peft_config": adapter})
    assert warned() == [] and runs.logged(fast, "gd2po/tokens_saved")[0] > 0.6


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    ("family", "shape", "options", "reasons"),
    [
        ("gpt_oss", {}, {}, ["MoE auxiliary loss", "attention sinks"]),
        ("jamba", {}, {}, ["recurrent layer"]),
        ("gemma2", {}, {"model_init_kwargs": {"attn_implementation": "eager"}}, ["capped attention logits"]),
        ("llama", {}, {"neftune_noise_alpha": 5}, ["NEFTune", "NEFTune"]),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, {}, ["over 16 tokens wide"]),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, {}, []),
    ],
)
def test_falls_back_and_says_once_why_and_what_helps(tmp_path, warned, family, shape, options, reasons):
    assert_same_training(families.save(tmp_path / "model", family, **shape), max_steps=1, **options)
    assert len(warned()) == len(reasons)
    for reason, line in zip(reasons, warned(), strict=True):
        assert reason in line and line.endswith((" it back.", " them back."))


def test_a_fallback_pads_no_more_than_trl(tmp_path):
    model = families.save(tmp_path / "model", "gpt_oss")
    same = {"trainer_options": {"rollout_func": runs.fixed_rollouts([2, 9, 4, 7] * 4)}}
    ours, theirs = (
        sorted(shape for shape, in_update in runs.count_passes(runs.make(model, **same | options)) if in_update)
        for options in ({}, {"trainer_class": GRPOTrainer})
    )
    assert ours == theirs and len(set(ours)) > 1


def test_real_images_train_as_under_trl_and_text_between_them_is_shared(tmp_path, warned):
    model = families.save(tmp_path / "model", "gemma3")
    rows = [{"prompt": [{"role": "user", "content": f"What is picture {n}?"}], "images": []} for n in range(6)]
    for row, photograph in zip([*rows[:2], *rows[4:]], families.photographs(), strict=True):
        row["images"] = [photograph]
    options = {"rewards": [runs.parity, runs.total], "max_completion_length": 5, "gradient_accumulation_steps": 2}
    options |= {"multi_objective_aggregation": "sum_then_normalize", "conflict_filter": "none", "max_steps": 3}
    options |= {"trainer_options": {"train_dataset": Dataset.from_list(rows), "rollout_func": None}, "beta": 0.1}
    ours, theirs = runs.train(model, **options), runs.train(model, trainer_class=GRPOTrainer, **options)
    assert runs.relative_error(torch.cat(ours.gradients), torch.cat(theirs.gradients)) < 1e-3
    assert len(ours.gradients[0]) > len(ours.gradients[1])  # the vision tower learns from the images alone
    saved = runs.logged(ours, "gd2po/tokens_saved")
    assert saved[0] == saved[2] == 0 and saved[1] > 0.5 and len(warned("batches with images")) == 1


@pytest.mark.parametrize("family", ["gemma3", *MOE])
def test_weights_that_are_saved_under_other_names_come_back(tmp_path, family):
    model = families.save(tmp_path / "model", family)
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken = runs.train(model, **options)
    resumed = runs.train(model, **options, output_dir="resumed", resume_from_checkpoint="out/checkpoint-1")
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), torch.cuda.is_available())
    unbroken.state.best_model_checkpoint = "out/checkpoint-1"
    unbroken._load_best_model()
    first_step = runs.train(model, output_dir="first")
    runs.assert_same_weights(runs.weights(unbroken), runs.weights(first_step), torch.cuda.is_available())


def test_a_run_stopped_inside_a_batch_of_images_goes_on_with_them(tmp_path, warned):
    model, prompt = families.save(tmp_path / "model", "gemma3"), [{"role": "user", "content": "What is it?"}]
    data = Dataset.from_list([{"prompt": prompt, "image": image} for image in families.photographs()])
    options = {"rewards": [runs.parity, runs.total], "max_completion_length": 5, "gradient_accumulation_steps": 1}
    options |= {"steps_per_generation": 2, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    options |= {"trainer_options": {"train_dataset": data, "rollout_func": None}, "conflict_filter": "none"}
    unbroken = runs.train(model, **options)
    resumed = runs.train(model, **options, output_dir="resumed", resume_from_checkpoint="out/checkpoint-1")
    assert runs.relative_error(resumed.gradients[0], unbroken.gradients[1]) < 1e-5 and warned("anew") == []

    # Up to 8cfaecc, a stored batch had the processor's output, which TRL no longer reads.
    file = "out/checkpoint-1/gd2po_rollouts_0.pt"
    batches = [batch | {"num_images": [*map(len, batch.pop("images"))]} for batch in torch.load(file)]
    torch.save([{key: value for key, value in batch.items() if key != "images"} for batch in batches], file)
    manifest = Path("out/checkpoint-1/gd2po_checkpoint.json")
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"files": record_sizes(manifest.parent, [Path(file)])})
    )
    runs.train(model, **options, output_dir="older", resume_from_checkpoint="out/checkpoint-1")
    assert len(warned("sampled anew")) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the variable-length kernel needs a GPU")
@pytest.mark.parametrize("family", [*DENSE, *HYBRID, *MOE, *families.MULTIMODAL])
def test_the_gpu_kernel_in_bfloat16_is_as_exact_as_sdpa(tmp_path, warned, family):
    model = families.save(tmp_path / "model", family)
    arms = {"exact": OFF, "slow": OFF | {"bf16": True}, "fast": {"bf16": True}}
    options = {"router_aux_loss_coef": 0.0} if family in MOE else {}
    exact, slow, fast = (runs.train(model, output_dir=name, **arm | options).gradients[0] for name, arm in arms.items())
    assert warned() == []
    assert runs.relative_error(fast, exact) < 2 * runs.relative_error(slow, exact) < 0.2
