from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PromptTuningConfig
from transformers import AutoModelForCausalLM

from gd2po_trl.common.messages import UserError
from tests.evaluation.adapters import KINDS, lora
from tests.support import processes, runs, tiny

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([[5, 6, 7, 250]])


def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def assert_is_merged(folder, base):
    merged = logits(AutoModelForCausalLM.from_pretrained(folder))
    adapted = logits(AutoPeftModelForCausalLM.from_pretrained(f"{folder}/adapter"))
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert (merged - logits(AutoModelForCausalLM.from_pretrained(base))).abs().max() > 1e-3
    assert not list(Path(folder).glob("adapter_*"))


def trainer_for(model, adapter, **changes):
    return runs.make(model, trainer_options={"peft_config": adapter}, merge_adapter=True, **changes)


@pytest.mark.parametrize("kind", ["plain", "dora", "embedding"])
def test_the_base_in_memory_is_merged_and_the_live_model_is_left_alone(kind):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(Path("base"), tie_word_embeddings=True))
    base.model.norm.weight.data *= 2  # so that what is stored under its name is another model
    trainer = trainer_for(base, KINDS[kind]())
    trainer.train()
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.save_model()
    torch.testing.assert_close(trainer.model.state_dict(), before, atol=0, rtol=0)
    merged = AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(logits(merged), logits(trainer.model), atol=1e-4, rtol=1e-4)


def test_a_finished_run_can_be_merged_afterwards_and_trained_further(gd2po, model, warned):
    recipe = processes.write_recipe(model, use_peft=True, save_strategy="steps", resume_from_checkpoint=True)
    gd2po("train", "--config", recipe)
    assert "Saved the merged model" in gd2po("train", "--config", recipe, "--merge_adapter")
    assert_is_merged("out", model)
    assert not warned("settings differ")
    gd2po("train", "--config", recipe, "--merge_adapter", "--max_steps", 4)
    assert_is_merged("out", model)
    assert Path("out/checkpoint-4/adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        (lambda: PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "no change of weights"),
        (lambda: lora(lora_bias=True), "a layer that has none"),
    ],
    ids=["prompt", "bias"],
)
def test_what_cannot_be_merged_is_refused_before_training(model, adapter, cause):
    trainer = trainer_for(model, adapter())
    with pytest.raises(UserError, match=cause):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_base_is_never_overwritten():
    with pytest.raises(UserError, match="would overwrite the base"):
        trainer_for(tiny.save_model(Path("out")), lora()).train()


def test_without_an_adapter_it_is_ignored_with_a_warning(model, warned):
    trainer = trainer_for(model, None)
    trainer.train()
    trainer.save_model()
    assert warned("merge_adapter is ignored") and not Path("out/adapter").exists()
