"""A folder that ships, loaded with no arguments, is the model that its verdict is about."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from gd2po_trl.common.messages import UserError
from gd2po_trl.runs.hashes import hash_model
from gd2po_trl.runs.policy import merge
from tests.evaluation.adapters import lora, save_adapter
from tests.support import processes, runs, tiny
from tests.support.verdicts import HELD_OUT, PASSES, card, make, read, sound, write_recipe

pytestmark = pytest.mark.slow

TRAIN = ("train", "--config", "recipe.yaml")
MERGE = ("merge", "out", "--output_dir", "merged")
TOKENS = torch.arange(3, 60)[None]
GATED = {"use_peft": True, "require_goals": True}


def logits(model):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    return model.eval()(input_ids=TOKENS).logits


def is_about(folder):
    return read(f"{folder}/verdict.json")["key"]["model"]["files"] == hash_model(Path(folder))


def snippet(text):
    return re.search(r"(?s)```python\n(.*?\n)```", text)[1]


@pytest.fixture
def _fast_bfloat16(monkeypatch):
    monkeypatch.setattr("gd2po_trl.commands.startup.cpu_has_fast_bfloat16", lambda: True)


@pytest.mark.usefixtures("_fast_bfloat16")
def test_a_merge_in_bfloat16_is_verified_itself_and_only_once(command, model):
    write_recipe(model, **GATED, dtype="bfloat16", learning_rate=2e-4)
    command(*TRAIN)
    output = command(*MERGE)
    kept = int(re.search(r"bfloat16 has kept (\d+)% of the adapter's update", output)[1])
    assert 0 < kept < 90 and "--dtype float32" in output and "Verifying the merged model itself" in output
    verdict = read("merged/verdict.json")
    assert is_about("merged") and verdict["earlier_verdicts"] == 1 and verdict["base_weights"] is None
    assert not [path for path in Path("merged").rglob("*") if b"held out <" in path.read_bytes()]
    assert "Verifying" not in command(*MERGE) and read("merged/verdict.json") == verdict

    Path("my_rewards.py").unlink()
    assert "It has no verdict" in command("merge", "out", "--output_dir", "alone")
    assert "PASS" not in card("alone") and not Path("alone/verdict.json").exists()


def test_an_exact_merge_keeps_the_verdict_without_the_data_or_the_graders(command, model):
    write_recipe(model, **GATED)
    command(*TRAIN)
    Path("held.jsonl").unlink()
    output = command(*MERGE)
    assert "has kept 100%" in output and "PASS" in output and is_about("merged")
    assert read("merged/verdict.json")["bounds"] == read("out/verdict.json")["bounds"]


def test_a_merge_whose_logits_differ_gets_no_verdict_of_the_adapter(command, model, monkeypatch):
    write_recipe(model, **GATED)
    command(*TRAIN)
    monkeypatch.setattr("peft.tuners.lora.Linear.get_delta_weight", lambda layer, _: 0 * layer.weight)
    assert "Verifying the merged model itself" in command(*MERGE)


def test_the_share_that_a_merge_keeps_is_that_of_the_rounded_weights(model):
    adapted = save_adapter(model, lora(target_modules=["q_proj"], lora_alpha=0.01)).to(torch.bfloat16)
    layers = [layer.self_attn.q_proj for layer in adapted.get_base_model().model.layers]
    before = torch.cat([layer.weight.float() for layer in layers])
    products = [each.lora_B["default"].weight.float() @ each.lora_A["default"].weight.float() for each in layers]
    update = torch.cat(products) * 0.01 / 4
    merged, kept = merge(adapted)
    after = torch.cat([layer.self_attn.q_proj.weight for layer in merged.model.layers])
    assert after.equal((before + update).bfloat16()) and 0.05 < kept < 0.9
    assert kept == pytest.approx(float(((after - before) * update).sum() / update.square().sum()), abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_with_merge_adapter_the_one_verdict_is_sampled_from_the_merged_files(model, dtype):
    trainer = make(model, adapter=True, require_goals=True, merge_adapter=True, model_init_kwargs={"dtype": dtype})
    samplers = []
    generate = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *given: samplers.append(trainer.model) or generate(*given)
    trainer.train()
    assert not isinstance(samplers[-1], PeftModel) and logits(samplers[-1]).equal(logits("out"))
    assert isinstance(trainer.model, PeftModel) and is_about("out") and trainer.verdict.earlier_verdicts == 0
    assert len(list(Path("out/gd2po_verdicts").iterdir())) == 1


def test_a_run_from_python_is_merged_in_its_own_dtype(command):
    AutoModelForCausalLM.from_config(tiny.config(), dtype=torch.bfloat16).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    trainer = make("base", adapter=True, require_goals=True)
    trainer.train()
    assert "PASS" in command(*MERGE) and read("merged/config.json")["dtype"] == "float32"
    torch.testing.assert_close(logits("merged"), logits(trainer.model), atol=1e-4, rtol=1e-4)


def test_mixed_precision_does_not_reach_a_verdict(model):
    trainer = make(model, require_goals=True, bf16=True, use_cpu=True)
    is_mixed = []
    trainer.model.lm_head.register_forward_hook(lambda *_: is_mixed.append(torch.is_autocast_enabled("cpu")))
    trainer.train()
    assert any(is_mixed) and not is_mixed[-1]


@pytest.mark.parametrize("route", ["whole", "merge_adapter", "gd2po merge", "adapter"])
def test_the_cards_snippet_samples_as_the_verdict_has(command, route, monkeypatch, capsys):
    base = tiny.save_model(Path("base"), eos_token_id=200)
    tiny.tokenizer(eos_token="<pad>").save_pretrained(base)  # so that only the template has the end of a turn
    GenerationConfig(do_sample=True, temperature=0.2, top_k=3, min_p=0.01, eos_token_id=200).save_pretrained(base)
    kind = {"use_peft": route != "whole", "merge_adapter": route == "merge_adapter"}
    system = 'Say "hi".\n### Goals\n```'
    write_recipe(base, require_goals=True, temperature=0.9, system_prompt=system, chat_prompts=True, **kind)
    Path("my_rewards.py").write_text(
        Path("my_rewards.py").read_text().replace("prompt.ends", "prompt[-1]['content'].ends")
    )
    command(*TRAIN)
    if route == "gd2po merge":
        command(*MERGE)
    calls = []
    sample = transformers.GenerationMixin._sample
    monkeypatch.setattr(
        transformers.GenerationMixin,
        "_sample",
        lambda *given, **named: calls.append((given[1], named["generation_config"])) or sample(*given, **named),
    )
    exec(snippet(text := card("merged" if route == "gd2po merge" else "out")))
    ((ids, config),) = calls
    assert (config.do_sample, config.temperature, config.top_k, config.min_p) == (True, 0.9, 0, 0.01)
    assert config.max_new_tokens == 3 and sorted(config.eos_token_id) == [tiny.PAD, tiny.END, 200]
    assert tiny.tokenizer().decode(ids[0]).startswith(f"<|im_start|>system\n{system}<|im_end|>")
    assert '\n    Say "hi".\n' in text and text.count("PASS: with") == 1


@pytest.mark.parametrize("route", ["merge_adapter", "gd2po merge", "an object"])
def test_yarn_is_in_the_merged_config(command, model, route):
    yarn = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}}
    given = AutoModelForCausalLM.from_pretrained(model, **yarn) if route == "an object" else model
    options = {} if route == "an object" else {"model_init_kwargs": yarn}
    trainer = make(given, adapter=True, require_goals=True, merge_adapter=route == "merge_adapter", **options)
    trainer.train()
    assert "PASS" in command(*MERGE)
    torch.testing.assert_close(logits("merged"), logits(trainer.model), atol=1e-4, rtol=1e-4)
    assert read("merged/config.json")["rope_parameters"]["rope_type"] == "yarn"


def test_an_adapter_whose_start_cannot_be_repeated_is_merged_in_training_or_refused(command, model):
    def trainer(**options):
        extras = {
            "peft_config": lora(init_lora_weights="pissa_niter_4"),
            "eval_dataset": HELD_OUT,
            "rollout_func": None,
        }
        return runs.make(
            model,
            rewards=[runs.parity, sound],
            trainer_options=extras,
            reward_goals=PASSES,
            max_completion_length=4,
            **options,
        )

    with pytest.raises(UserError, match=r"require_goals cannot work.*pissa_niter_4"):
        trainer(require_goals=True).train()
    (merging := trainer(require_goals=True, merge_adapter=True)).train()
    torch.testing.assert_close(logits("out"), logits(merging.model), atol=1e-4, rtol=1e-4)
    assert "cannot be loaded, since init_lora_weights" in command(*MERGE, "--dtype", "float32", status=1)


def test_a_verdict_on_a_quantized_base_does_not_go_with_the_merge(command, model):
    write_recipe(model, **GATED)
    command(*TRAIN)
    verdict = read("out/verdict.json")
    verdict["key"]["model"]["loading"]["quantization_config"] = {"load_in_4bit": True}
    Path("out/verdict.json").write_text(json.dumps(verdict))
    assert "Verifying the merged model itself" in command(*MERGE)
    assert read("merged/verdict.json")["key"]["model"]["loading"] == {"dtype": "float32"}


def test_an_adapter_on_a_base_that_differs_from_its_files_is_verified_as_it_loads(model, caplog):
    caplog.set_level("INFO", "gd2po_trl")
    make(model, adapter=True, require_goals=True).train()
    assert "as it loads" not in caplog.text
    edited = AutoModelForCausalLM.from_pretrained(model)
    edited.model.norm.weight.data *= 2
    make(edited, adapter=True, require_goals=True).train()
    assert "Verifying the saved model as it loads" in caplog.text


def test_added_tokens_are_merged(command, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<new>"])
    base = AutoModelForCausalLM.from_pretrained(model)
    base.resize_token_embeddings(264, mean_resizing=False)
    adapted = get_peft_model(base, lora(init_lora_weights=False, trainable_token_indices=[259]))
    adapted.save_pretrained("out")
    tokenizer.save_pretrained("out")
    command(*MERGE)
    torch.testing.assert_close(logits("merged"), logits(adapted), atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained("merged").encode("<new>") == [259]


@pytest.mark.parametrize("merge_adapter", [False, True])
def test_tensors_that_transformers_does_not_load_are_kept(command, merge_adapter):
    base = tiny.save_model(Path("base"), tie_word_embeddings=True)
    extra = {"mtp.head.weight": torch.rand(3, 3)}
    save_file(load_file("base/model.safetensors") | extra, "base/model.safetensors", {"format": "pt"})
    write_recipe(base, **GATED, merge_adapter=merge_adapter)
    command(*TRAIN)
    assert "Verifying" not in command(*MERGE) and is_about("merged")
    file = read("merged/model.safetensors.index.json")["weight_map"]["mtp.head.weight"]
    assert load_file(f"merged/{file}")["mtp.head.weight"].equal(extra["mtp.head.weight"])


OWN_CODE = {
    "helper.py": "FACTOR = 2\n",
    "own.py": """
from transformers import LlamaConfig, LlamaForCausalLM
from .helper import FACTOR

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
""",
}


def test_a_models_own_code_goes_up_and_its_snippet_runs_on_the_download(hub):
    base = Path(tiny.save_model(Path("base")))
    for name, code in OWN_CODE.items():
        (base / name).write_text(code)
    own = {
        "model_type": "own",
        "architectures": ["Own"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (base / "config.json").write_text(json.dumps(read(base / "config.json") | own))
    write_recipe(str(base), require_goals=True, trust_remote_code=True, lora_target_modules=["q_proj"])
    hub.repos["user/merged"] = {"special_tokens_map.json": b"stale", "LICENSE.txt": b"ours"}
    results = processes.commands(
        [*TRAIN, "--output_dir", "whole", "--push_to_hub"],
        [*TRAIN, "--use_peft"],
        [*MERGE, "--trust_remote_code", "--push_to_hub"],
        env=hub.env,
    )
    assert [status for status, _ in results] == [0, 0, 0], results
    assert all({*OWN_CODE, "verdict.json"} <= hub.repos[f"user/{name}"].keys() for name in ("whole", "merged"))
    assert "LICENSE.txt" in hub.repos["user/merged"] and "special_tokens_map.json" not in hub.repos["user/merged"]
    shutil.rmtree("home"), shutil.rmtree("merged")
    code = snippet(hub.repos["user/merged"]["README.md"].decode()) + "print(type(generator.model).__name__)"
    assert processes.run("-c", code, env=hub.env).split()[-1] == "Own"


def test_a_whole_model_is_shipped_with_a_later_verdict_and_its_sampling(command, hub, model):
    write_recipe(model)
    command(*TRAIN)
    command("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", "v", "--top_k", 1)
    assert "Verifying" not in command(*MERGE, "--verdict", "v", "--push_to_hub") and is_about("merged")
    files = hub.repos["user/merged"]
    assert (
        json.loads(files["generation_config.json"])["top_k"] == 1 and b"its top_k is 1 and not 0" in files["README.md"]
    )
