"""`eval rewards` and `diagnose --config` load, prompt, stop, sample and score as the trainer does."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from gd2po_trl.common.messages import UserError
from gd2po_trl.runs.policy import Policy
from tests.support import processes, tiny

pytestmark = pytest.mark.slow

RECORDING = """
def recording(completion_ids, completions, **kwargs):
    import json
    with open("seen.jsonl", "a") as file:
        file.writelines(json.dumps(pair) + "\\n" for pair in zip(completion_ids, completions))
    return [0] * len(completions)
"""


def seen(gd2po, *words):
    Path("seen.jsonl").unlink(missing_ok=True)
    gd2po(*words)
    return sorted(set(Path("seen.jsonl").read_text().splitlines()))


def recipe_for(model, **changes):
    options = {"reward_funcs": ["my_rewards.py:recording"], "eval_datasets": {"all": "prompts.jsonl"}, "max_steps": 1}
    return processes.write_recipe(model, RECORDING, per_device_train_batch_size=32, **options | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 1.0},
        {"top_k": 1, "repetition_penalty": 0.2},
        {"generation_kwargs": {"do_sample": False, "max_new_tokens": 9, "suppress_tokens": list(range(50, 200))}},
    ],
    ids=str,
)
def test_where_sampling_leaves_no_choice_all_three_see_the_same_rollouts(gd2po, model, options):
    recipe = recipe_for(model, **options)
    training = seen(gd2po, "train", "--config", recipe)
    assert seen(gd2po, "eval", "rewards", "--config", recipe, "--output_dir", "eval") == training
    assert seen(gd2po, "diagnose", "--config", recipe, "--output_dir", "report") == training


def test_a_templates_end_of_turn_ends_a_completion(gd2po):
    model = tiny.save_model(Path("model"))
    tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|im_start|>")).save_pretrained(model)
    only_that_token = {"suppress_tokens": [token for token in range(tiny.VOCABULARY) if token != tiny.START]}
    recipe = recipe_for(model, chat_prompts=True, generation_kwargs=only_that_token)
    expected = [json.dumps([[tiny.START], [{"role": "assistant", "content": ""}]])]
    for words in (["train"], ["eval", "rewards"], ["diagnose"]):
        assert seen(gd2po, *words, "--config", recipe, "--output_dir", words[0]) == expected


@pytest.mark.parametrize("loader", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_on_a_multimodal_checkpoint_loads_with_its_weights(loader):
    text = tiny.config("qwen3_5_text", layer_types=["full_attention"] * 2).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    trained = get_peft_model(
        loader.from_pretrained("base"), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    trained.save_pretrained("adapter")
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        Policy("adapter", {}).load().cpu()(input_ids=tokens).logits, trained(input_ids=tokens).logits
    )


def test_an_adapter_that_fits_no_layer_is_an_error(model):
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), LoraConfig(target_modules=["v_proj"])).save_pretrained(
        "a"
    )
    Path("a/adapter_config.json").write_text(Path("a/adapter_config.json").read_text().replace("v_proj", "k_proj"))
    with pytest.raises(UserError, match="do not fit the layers"):
        Policy("a", {}).load()


def test_the_total_counts_the_rewards_that_a_row_has(gd2po, model):
    source = "\ndef one(prompts, **_):\n    return [1.0] * len(prompts)\n"
    source += "\ndef some(prompts, **_):\n    return [4.0 if p.endswith('0') else None for p in prompts]\n"
    entries = ["my_rewards.py:one", "my_rewards.py:some"]
    recipe = processes.write_recipe(model, source, reward_funcs=entries, eval_datasets={"all": "prompts.jsonl"})
    gd2po("eval", "rewards", "--config", recipe, "--output_dir", "eval")
    metrics = json.loads(Path("eval/metrics.json").read_text())["sets"]["all"]
    assert metrics["sum"]["mean"] == 1.5 and metrics["rewards"]["one"]["interval"] == pytest.approx(
        [0.6756, 1], abs=1e-4
    )


@pytest.mark.parametrize(("opening", "expected"), [("<think>\\n", 1), ("", 0)])
def test_a_think_block_that_the_template_opens_counts(gd2po, opening, expected):
    model = tiny.save_model(Path("model"), vocab_size=tiny.VOCABULARY + 1)
    tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("assistant\n", "assistant\n{{ '" + opening + "' }}"))
    tokenizer.add_tokens(["one two</think>\n<response>hi</response>"])
    tokenizer.save_pretrained(model)
    entries = ["tool_format_reward", {"func": "think_length_reward", "args": {"target_words": 2}}]
    forced = {"suppress_tokens": list(range(tiny.VOCABULARY))}
    recipe = recipe_for(
        model, reward_funcs=entries, chat_prompts=True, generation_kwargs=forced, max_completion_length=1
    )
    Path("prompts.jsonl").write_text((json.dumps({"prompt": "p", "ground_truth": "<response></response>"}) + "\n") * 8)
    assert f"tool_format {expected:5.2f}  think_length {expected:5.2f}" in gd2po("train", "--config", recipe)
    gd2po("eval", "rewards", "--config", recipe, "--output_dir", "eval")
    assert json.loads(Path("eval/metrics.json").read_text())["sets"]["all"]["sum"]["mean"] == 2 * expected


def test_a_reward_on_a_schedule_gets_the_models_own_step(gd2po, model):
    source = "\ndef progress(prompts, trainer_state, **_):\n"
    source += "    return [trainer_state.global_step / trainer_state.max_steps] * len(prompts)\n"
    options = {"reward_funcs": ["my_rewards.py:progress"], "eval_datasets": {"all": "prompts.jsonl"}}
    recipe = processes.write_recipe(model, source, save_strategy="steps", save_steps=1, **options)
    gd2po("train", "--config", recipe)
    for folder, expected in ((model, 0), ("out/checkpoint-1", 0.5)):
        gd2po("eval", "rewards", "--config", recipe, "--model", folder, "--output_dir", f"eval{expected}")
        assert json.loads(Path(f"eval{expected}/metrics.json").read_text())["sets"]["all"]["sum"]["mean"] == expected
