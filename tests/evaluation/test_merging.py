"""What vLLM is given for an adapter. tests/vllm has the engine itself."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from peft import PromptTuningConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gd2po_trl.common.messages import UserError
from gd2po_trl.evaluation.with_vllm import merged_folder
from gd2po_trl.runs.policy import Policy
from tests.evaluation.adapters import KINDS, lora, save_adapter
from tests.support import processes, tiny

TOKENS = torch.tensor([[5, 6, 7, 250]])


@pytest.fixture(autouse=True)
def _no_merged_model_is_left(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert not list(tmp_path.glob("gd2po-merged-*"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_computes_what_the_adapter_does(kind):
    base = tiny.save_model(Path("base"), attention_bias=True, tie_word_embeddings=True)
    expected = save_adapter(base, KINDS[kind]())(input_ids=TOKENS).logits
    with merged_folder(Policy("adapter", {})) as folder:
        merged = AutoModelForCausalLM.from_pretrained(folder)(input_ids=TOKENS).logits
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=1e-4)
    assert (AutoModelForCausalLM.from_pretrained(base)(input_ids=TOKENS).logits - expected).abs().max() > 0.1


def test_a_multimodal_model_with_a_trained_head_is_untied():
    text = tiny.config("qwen3_5_text", layer_types=["full_attention"] * 2, tie_word_embeddings=True).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=True)
    AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    adapted = save_adapter("base", KINDS["head"](), loader=AutoModelForImageTextToText)
    with merged_folder(Policy("adapter", {})) as folder:
        merged = AutoModelForImageTextToText.from_pretrained(folder)
    torch.testing.assert_close(merged(input_ids=TOKENS).logits, adapted(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert not merged.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING is no change of weights"),
        (lora(alora_invocation_tokens=[5]), "acts on some tokens only"),
        (lora(lora_bias=True), "a layer that has none"),
    ],
    ids=["prompt", "activated", "bias"],
)
def test_an_adapter_that_cannot_be_merged_is_refused(model, config, cause):
    save_adapter(model, config)
    with pytest.raises(UserError, match=f"{cause}.*without use_vllm"), merged_folder(Policy("adapter", {})):
        pass


def test_a_quantized_base_is_refused():
    save_adapter(tiny.save_model(Path("base")), lora())
    config = json.loads(Path("base/config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="stored quantized"), merged_folder(Policy("adapter", {})):
        pass


def test_asking_for_vllm_without_it_is_an_error(gd2po, model, monkeypatch):
    monkeypatch.setattr("gd2po_trl.common.optional_packages.find_spec", lambda name: None)
    recipe = processes.write_recipe(model, use_vllm=True)
    assert "vLLM is not installed" in gd2po("diagnose", "--config", recipe, "--output_dir", "report", fails=True)
