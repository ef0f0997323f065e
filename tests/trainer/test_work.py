"""How many tokens pass through the model."""

from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from tests.support import families, runs
from tests.support.runs import AGREEING, MIXED, OPPOSED, count_passes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("micro_batch", [2, 16])
def test_each_live_prompt_and_completion_is_computed_once(model, micro_batch):
    groups = (MIXED, AGREEING, OPPOSED, MIXED)
    data = runs.dataset(groups).map(lambda row, index: {"prompt": str(index) * 100}, with_indices=True)
    extras = {"train_dataset": data, "rollout_func": runs.fixed_rollouts([5] * 16)}
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": 16 // micro_batch}
    trainer = runs.make(model, trainer_options=extras, num_iterations=2, **sizes)
    passes = count_passes(trainer)
    # A completion's last token predicts nothing.
    assert sum(shape[1] for shape, in_update in passes if in_update) == 3 * 100 + 8 * 4
    assert sum(shape[1] for shape, in_update in passes if not in_update) == 4 * 100 + 16 * 4  # the old policy
    assert runs.logged(trainer, "gd2po/tokens_saved") == pytest.approx([1 - (300 + 8 * 4) / (16 * 105)])


def with_system_prompt(groups):
    data = runs.dataset(groups).map(
        lambda row, index: {"prompt": "s" * 200 + str(index) * (9 + index)}, with_indices=True
    )
    return {"train_dataset": data, "rollout_func": runs.fixed_rollouts([5] * 16)}


def test_a_system_prompt_is_computed_once_for_prompts_of_any_length(model):
    trainer = runs.make(model, trainer_options=with_system_prompt([AGREEING] * 4), token_budget=1000)
    assert [shape for shape, _ in count_passes(trainer)] == [(1, 200 + 9 + 10 + 11 + 12 + 16 * 4)]


@pytest.mark.parametrize("switches", [{}, runs.OFF])
def test_no_pass_exceeds_the_token_budget(model, switches):
    extras = with_system_prompt([AGREEING] * 4) | {"eval_dataset": runs.dataset()}
    budget = 500 if switches else 230
    trainer = runs.make(
        model, trainer_options=extras, token_budget=budget, num_iterations=1 if switches else 2, **switches
    )
    sizes = [rows * width for (rows, width), _ in count_passes(trainer)]
    assert len(sizes) >= 8 and 200 < min(sizes) <= max(sizes) <= budget


def test_a_budget_that_the_loss_cannot_follow_gets_a_warning(model, warned):
    runs.train(model, token_budget=20, loss_type="bnpo")
    assert len(warned("token_budget does not resize micro-batches: bnpo")) == 1


@pytest.mark.parametrize(
    ("family", "lora", "prefill"),
    [
        ("llama", False, (1, 18)),  # "a longer promp" and "twic"
        ("qwen3", True, (1, 18)),
        ("gpt2", False, (1, 18)),
        ("gemma3", False, (1, 18)),
        ("gemma4_text", False, (1, 18)),
        ("qwen3_5_text", False, (3, 14)),  # a recurrent state is not kept by token, so whole prompts are shared
        ("gpt_oss", False, (3, 14)),
    ],
)
def test_generation_prefills_each_prefix_once_and_gives_trls_tokens(tmp_path, warned, family, lora, prefill):
    model = families.save(tmp_path / "model", family)
    data = Dataset.from_dict({"prompt": ["a l", "a longer prompt", "twice", "twice"]})
    completions = []

    def record(completion_ids, **_):
        completions.append(completion_ids)
        return [0] * len(completion_ids)

    extras = {"train_dataset": data, "rollout_func": None, "peft_config": runs.lora() if lora else None}
    options = {"rewards": [record], "trainer_options": extras, "max_completion_length": 10}
    ours = count_passes(runs.make(model, **options))
    theirs = count_passes(runs.make(model, trainer_class=GRPOTrainer, **options))
    assert completions[0] == completions[1] and warned("generation") == []
    assert [shape for shape, _ in ours[:2]] == [prefill, (16, 1)] and theirs[0][0] == (16, 15)


@pytest.mark.parametrize("lora", [False, True])
def test_generation_is_shared_under_autocast_on_float32_weights(model, warned, lora):
    extras = {"train_dataset": Dataset.from_dict({"prompt": ["a prompt", "another"] * 2}), "rollout_func": None}
    extras |= {"peft_config": runs.lora() if lora else None}
    options = {"trainer_options": extras, "bf16": True, "max_completion_length": 4, "max_steps": 1}
    runs.make(model, rewards=[runs.parity], **options).train()
    assert warned("generation") == []


def test_under_autocast_an_adapter_reads_its_input_uncopied_and_learns_the_same(model, monkeypatch):
    def trained():
        torch.manual_seed(0)
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        trainer = runs.make(loaded, trainer_options={"peft_config": runs.lora()}, bf16=True)
        down, dtypes = trainer.model.get_decoder().layers[0].mlp.down_proj.lora_A["default"], set()
        down.register_forward_pre_hook(lambda _, inputs: dtypes.add(inputs[0].dtype) if down.training else None)
        return runs.with_gradients(trainer).gradients[0], dtypes

    gradient, dtypes = trained()
    monkeypatch.setattr("gd2po_trl.trainer.update.speed_ups.disable_input_dtype_casting", nullcontext)
    with_copies, dtypes_of_copies = trained()
    assert (dtypes, dtypes_of_copies) == ({torch.bfloat16}, {torch.float32})
    runs.assert_same_weights(gradient, with_copies, torch.cuda.is_available())


def test_a_completion_may_outgrow_the_spare_tokens_of_the_cache(model):
    options = {"max_completion_length": 140, "generation_kwargs": {"min_new_tokens": 140}, "max_steps": 1}
    completions = []
    for switches in ({}, runs.OFF):
        trainer = runs.sampling(model, **options | switches)
        trainer.train()
        completions.append(list(trainer._logs["completion"]))
    assert completions[0] == completions[1]
