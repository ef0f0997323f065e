"""A folder holds one run, and nothing in it is lost."""

import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl.common.messages import UserError
from gd2po_trl.runs.checkpoints import resolve_checkpoint
from tests.support import processes, runs
from tests.support.runs import sampling

pytestmark = pytest.mark.slow


def names(folder, pattern="*"):
    return sorted(path.name for path in Path(folder).glob(pattern))


def test_a_fresh_run_sets_the_earlier_one_aside_and_resumes_its_own(model, warned):
    sampling(model, max_steps=4, log_completions=True, num_completions_to_print=0).train()
    Path("out/notes.txt").write_text("mine")
    sampling(model, max_steps=1, seed=7).train()
    assert resolve_checkpoint(True, "out", 1) == "out/checkpoint-1" and names("out/completions") == []
    assert len(names("out/earlier_runs/1", "checkpoint-*")) == len(names("out/earlier_runs/1/completions")) == 4
    assert Path("out/notes.txt").exists() and len(warned("now moved to out/earlier_runs/1")) == 1


def test_going_back_to_a_checkpoint_sets_the_later_ones_aside(model):
    sampling(model, max_steps=4).train()
    sampling(model, max_steps=2).train("out/checkpoint-1")
    assert names("out", "checkpoint-*") == ["checkpoint-1", "checkpoint-2"]
    assert names("out/earlier_runs/1") == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


def test_a_final_model_that_no_checkpoint_holds_is_not_overwritten(model):
    sampling(model).train()
    (longer := sampling(model, max_steps=4, save_strategy="no")).train(True)
    longer.save_model()
    saved = Path("out/model.safetensors").read_bytes()
    sampling(model, max_steps=3).train(True)
    assert Path("out/earlier_runs/1/model.safetensors").read_bytes() == saved


def test_a_full_fine_tune_after_lora_loads_as_itself(gd2po, model):
    recipe = processes.write_recipe(model)
    gd2po("train", "--config", recipe, "--use_peft")
    assert "holds an adapter" in gd2po("train", "--config", recipe, "--model_name_or_path", "out", fails=True)
    gd2po("train", "--config", recipe)
    loaded = AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(loaded, load_file("out/model.safetensors"))
    assert Path("out/earlier_runs/1/adapter_model.safetensors").is_file()


def test_saving_into_any_folder_clears_the_other_kind_but_never_the_base(model):
    runs.make(model, trainer_options={"peft_config": runs.lora()}).save_model("saved")
    runs.make(model).save_model("saved")
    assert names("saved", "*.safetensors") == ["model.safetensors"] and not names("saved", "adapter*")
    runs.train("saved", trainer_options={"peft_config": runs.lora()}, output_dir="saved").save_model()
    assert names("saved", "*.safetensors") == ["adapter_model.safetensors", "model.safetensors"]


@pytest.mark.parametrize("save_strategy", ["no", "steps"])
def test_a_finished_command_changes_nothing_when_repeated(gd2po, model, caplog, save_strategy):
    recipe = processes.write_recipe(model, resume_from_checkpoint=True, save_strategy=save_strategy, max_steps=3)
    gd2po("train", "--config", recipe)
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*") if path.is_file()}
    assert "step" not in gd2po("train", "--config", recipe) and "This run has finished" in caplog.text
    assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("[!.]*") if path.is_file()} == before
    assert "step 4/4" in gd2po("train", "--config", recipe, "--max_steps", 4)


@pytest.mark.parametrize("streaming", [False, True])
def test_resuming_at_the_last_step_takes_no_further_one(model, streaming):
    finished, again = (sampling(model, streaming, resume_from_checkpoint=True) for _ in range(2))
    finished.train()
    assert again.train().global_step == 2 and runs.weights(again).equal(runs.weights(finished))
    assert again.train(False).global_step == 2 and names("out/earlier_runs") == ["1"]


def test_other_data_and_settings_are_named_and_the_recipe_says_what_was_used(gd2po, model, warned):
    recipe = processes.write_recipe(
        model, resume_from_checkpoint=True, save_strategy="steps", lr_scheduler_type="constant"
    )
    gd2po("train", "--config", recipe)
    Path("prompts.jsonl").write_text(Path("prompts.jsonl").read_text().replace("prompt 5", "prompt five"))
    gd2po("train", "--config", recipe, "--max_steps", 3, "--learning_rate", 0.5, "--loss_type", "grpo")
    assert warned("training data was '8 rows") and warned("loss_type was 'dapo' and is now 'grpo'")
    assert warned("take effect: learning_rate was 0.01 and is now 0.5") and len(warned()) == 2
    used = json.loads(Path("out/trainer_state.json").read_text())["log_history"][-2]["learning_rate"]
    assert yaml.safe_load(Path("out/gd2po_recipe.yaml").read_text())["learning_rate"] == used == 0.5


def test_the_learning_rate_of_plain_trls_checkpoint_is_known_too(model, warned):
    sampling(model, trainer_class=GRPOTrainer, config_class=GRPOConfig, use_cpu=True).train()
    (trainer := sampling(model, max_steps=3, learning_rate=0.5)).train(True)
    assert len(warned("was 0.01 and is now 0.5")) == 1 and runs.logged(trainer, "learning_rate")[-1] == 0.5


def test_a_kill_in_the_very_first_save_starts_afresh(model, monkeypatch):
    trainer = sampling(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("transformers.TrainerState.save_to_json", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        trainer.train(True)
    assert names("out", "checkpoint-*") == ["checkpoint-1"] and sampling(model).train(True).global_step == 2


def test_a_second_live_run_is_refused(gd2po, model):
    recipe = processes.write_recipe(model)
    with FileLock("out/.gd2po.lock"):
        assert "Another run or evaluation is writing to out" in gd2po("train", "--config", recipe, fails=True)
        with pytest.raises(UserError, match="Another run"):
            sampling(model).train()
    gd2po("train", "--config", recipe)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("file", ["optimizer.pt", "trainer_state.json", "../completions/completions_00002.parquet"])
def test_a_full_disk_is_named_and_the_older_checkpoint_stays(model, file):
    def filling(trainer_state, **columns):
        if trainer_state.global_step == 1:
            Path("out/checkpoint-2").mkdir()
            Path("out/checkpoint-2", file).symlink_to("/dev/full")
        return runs.parity(**columns)

    trainer = sampling(model, rewards=[filling], save_total_limit=1, log_completions=True, num_completions_to_print=0)
    with pytest.raises(UserError, match=r"Cannot write to out.*may be full"):
        trainer.train()
    assert resolve_checkpoint(True, "out", 1) == "out/checkpoint-1"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (None, {}, "holds all weights, and this run trains an adapter"),
        ({}, None, "holds an adapter, and this run trains all weights"),
        ({}, {"lora_alpha": 99}, "has lora_alpha = 8"),
        ({}, {"r": 2}, "has r = 8, and this run's has 2"),
        ({}, {"target_modules": ["k_proj"]}, "target_modules"),
    ],
)
def test_another_kind_of_model_is_refused(model, first, second, message):
    def make(adapter):
        return runs.make(
            model,
            trainer_options={"peft_config": None if adapter is None else LoraConfig(**adapter)},
            save_strategy="steps",
        )

    make(first).train()
    with pytest.raises(UserError, match=message):
        make(second).train(True)
