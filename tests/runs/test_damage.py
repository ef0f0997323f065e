"""A damaged file of a checkpoint or a finished run is named, and never used."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from gd2po_trl.common.messages import UserError
from gd2po_trl.runs import checkpoints, output_folder
from gd2po_trl.runs.policy import Policy
from gd2po_trl.runs.stored_run import read_run
from gd2po_trl.runs.stored_settings import read_recipe_settings
from tests.support import processes, tiny

RELEASE = Path(__file__).parents[1] / "release/36e8b51"


def zeros(path, start=0.0, end=1.0):
    content = bytearray(path.read_bytes())
    part = slice(int(start * len(content)), int(end * len(content)))
    content[part] = bytes(len(content[part]))
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def noise(path):
    path.write_bytes(b"x" * path.stat().st_size)


def save_model(folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"trained": torch.ones(500_000), "untrained": torch.zeros(100_000)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 8}))


def save_checkpoint(step):
    save_model(folder := Path(f"out/checkpoint-{step}"))
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "gd2po_rollouts_0.pt"):
        torch.save(torch.ones(100_000), folder / name)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    checkpoints.mark_complete(folder, {})
    return folder


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("optimizer.pt", zeros),
        ("optimizer.pt", noise),
        ("model.safetensors", zeros),
        ("rng_state.pth", zeros),
        ("gd2po_rollouts_0.pt", zeros),
        ("config.json", zeros),
        ("trainer_state.json", zeros),
        ("gd2po_checkpoint.json", zeros),
        ("gd2po_checkpoint.json", lambda path: path.write_text('{"complete": true}')),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(warned, file, damage):
    older, newest = save_checkpoint(1), save_checkpoint(2)
    assert checkpoints.resolve_checkpoint(True, "out", 1) == str(newest)
    damage(newest / file)
    assert checkpoints.resolve_checkpoint(True, "out", 1) == str(older)
    assert len(warned(f"Passing over checkpoint-2: {file} is")) == 1
    shutil.rmtree(older)
    with pytest.raises(UserError, match=f"none to resume from.*{file}"):  # and does not start over
        checkpoints.resolve_checkpoint(True, "out", 1)


@pytest.mark.parametrize("file", ["optimizer.pt", "adapter_model.safetensors", "scheduler.pt", "adapter_config.json"])
def test_zeros_in_an_earlier_releases_checkpoint(warned, file):
    shutil.copytree(RELEASE / "stopped/goals", "out")
    zeros(Path("out/checkpoint-4", file))
    assert checkpoints.resolve_checkpoint(True, "out", 1) == "out/checkpoint-2" and warned(file)


def test_a_checkpoint_that_a_user_has_edited_still_resumes():
    folder = save_checkpoint(1)
    torch.save(torch.full((100_000,), 2.0), folder / "scheduler.pt")
    assert checkpoints.defect(folder, 1) is None


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of the bytes read")
def test_little_of_a_large_checkpoint_is_read():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    folder = save_checkpoint(1)
    torch.save(torch.ones(10_000_000), folder / "optimizer.pt")
    checkpoints.mark_complete(folder, {})
    before = bytes_read()
    assert checkpoints.defect(folder, 1) is None
    assert bytes_read() - before < (folder / "optimizer.pt").stat().st_size / 4


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", cut),
        ("model.safetensors", zeros),
        ("config.json", cut),
        ("adapter/model.safetensors", cut),
        ("gd2po_finished.json", zeros),
    ],
)
def test_a_damaged_result_has_not_finished(warned, file, damage):
    save_model(run := Path("out"))
    save_model(run / "adapter")
    output_folder.mark_finished(run, "recipe")
    assert output_folder.has_finished(run, "recipe") and not output_folder.has_finished(run, "another")
    damage(run / file)
    with pytest.raises(UserError, match=f"{file} is.*no checkpoint"):
        output_folder.has_finished(run, "recipe")
    save_checkpoint(1)
    assert not output_folder.has_finished(run, "recipe") and warned(f"{file} is")


def test_a_result_that_lacks_a_shard_has_not_finished():
    save_model(run := Path("out"))
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (run / "model.safetensors").rename(run / shards[0])
    (run / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(shards))}))
    (run / "gd2po_finished.json").write_text('{"recipe": "recipe"}')
    with pytest.raises(UserError, match=f"{shards[1]} is missing"):
        output_folder.has_finished(run, "recipe")


@pytest.mark.slow
def test_a_cut_model_is_saved_again_from_the_last_checkpoint(gd2po, model, warned):
    recipe = processes.write_recipe(model, resume_from_checkpoint=True, save_strategy="steps")
    gd2po("train", "--config", recipe)
    saved = (weights := Path("out/model.safetensors")).read_bytes()
    cut(weights)
    gd2po("train", "--config", recipe)
    assert weights.read_bytes() == saved and warned("model.safetensors is cut short")


@pytest.mark.parametrize("damage", [cut, zeros])
def test_damaged_weights_are_not_evaluated(damage):
    damage(save_checkpoint(1) / "model.safetensors")
    with pytest.raises(UserError, match=r"checkpoint-1: model\.safetensors is"):
        Policy("out/checkpoint-1", {})


def test_a_damaged_log_is_named_where_an_older_one_is_read(warned):
    save_checkpoint(1)
    zeros(save_checkpoint(2) / "trainer_state.json")
    assert read_run(Path("out")).state["global_step"] == 1 and warned("checkpoint-2/trainer_state.json is damaged")


def test_a_recipe_that_is_cut_at_a_lines_end_loses_no_goal():
    recipe = shutil.copytree(RELEASE / "stopped/goals", Path("out")) / "gd2po_recipe.yaml"
    recipe.write_text(recipe.read_text().partition("  size_first:")[0])
    assert "size_first" not in recipe.read_text()
    assert list(read_recipe_settings(Path("out"))["reward_goals"]) == ["size_total", "size_first", "size_last"]


@pytest.mark.parametrize("damage", [cut, lambda path: zeros(path, 0.5)])
@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer.json", "config.json", "generation_config.json"])
def test_a_damaged_file_beside_the_weights_is_named(file, damage):
    run = Path(tiny.save_model("out"))
    output_folder.mark_finished(run, "recipe")
    damage(run / file)
    with pytest.raises(UserError, match=f"{file} is cut short or damaged"):
        output_folder.has_finished(run, "recipe")
    with pytest.raises(UserError, match=f"{file} is cut short or damaged"):
        Policy("out", {})


def test_an_edited_chat_template_is_not_damaged():
    run = Path(tiny.save_model("out"))
    output_folder.mark_finished(run, "recipe")
    template = "{% for m in messages %}{%- generation %}{{ m | mine }}{% endgeneration -%}{% break %}{% endfor %}"
    (run / "chat_template.jinja").write_text(template)
    assert output_folder.has_finished(run, "recipe")
