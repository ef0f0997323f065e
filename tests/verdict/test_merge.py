"""`gd2po merge`, and `require_goals` in a recipe."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.verdicts import MISSES, card, read, write_recipe

pytestmark = pytest.mark.slow

TRAIN = ("train", "--config", "recipe.yaml")
TOKENS = torch.tensor([[5, 6, 7, 250]])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_is_merge_of(folder, adapter):
    merged = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
    adapted = AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(merged, adapted(TOKENS).logits, atol=1e-4, rtol=1e-4)
    with adapted.disable_adapter():
        assert (merged - adapted(TOKENS).logits).abs().max() > 1e-3
    assert AutoTokenizer.from_pretrained(folder).chat_template and not list(Path(folder).glob("adapter*"))


def test_a_run_and_its_checkpoint_are_merged_and_left_as_they_are(command, model):
    write_recipe(model, use_peft=True, require_goals=True, eval_on_start=True, save_strategy="steps", save_steps=1)
    assert "before   after" in command(*TRAIN)
    before = contents("out")
    assert "PASS" in command("merge", "out", "--output_dir", "merged")
    Path("merged/README.md").write_text(card("merged") + "\n## Licence\n\nOurs.\n", encoding="utf-8")
    assert "PASS" in command("merge", "out", "--output_dir", "merged") and "Ours." in card("merged")
    assert_is_merge_of("merged", "out")
    assert card("merged").count("PASS: with 95%") == 1 and "# Model Card for merged" in card("merged")
    assert "### Conflict filter" in card("merged") and read("merged/verdict.json")["verdict"] == "pass"

    assert "no verdict" in command("merge", "out/checkpoint-1", "--output_dir", "early")
    assert_is_merge_of("early", "out/checkpoint-1")
    assert "PASS" not in card("early") and contents("out") == before
    assert "holds something else" in command("merge", "out/checkpoint-1", "--output_dir", "merged", status=1)
    copied = shutil.copytree("out/checkpoint-1", "elsewhere/copied")
    assert "has no verdict yet" in command("merge", copied, "--output_dir", "x", "--push_to_hub", status=1)

    assert "Verifying" not in command("merge", "out", "--output_dir", "a", "--base", shutil.copytree(model, "same"))
    output = command(
        "merge", "out", "--output_dir", "b", "--base", tiny.save_model(Path("other"), initializer_range=1.0)
    )
    assert (
        "Verifying the merged model itself" in output
        and read("b/verdict.json")["weights"] != read("a/verdict.json")["weights"]
    )


def test_the_set_that_failed_cannot_be_left_out(command, model):
    write_recipe(model, use_peft=True, require_goals=True, eval_datasets={"a": "held.jsonl", "b": "bad.jsonl"})
    Path("bad.jsonl").write_text("".join(f'{{"prompt": "{number}0"}}\n' for number in range(30)))
    command(*TRAIN, status=3)
    command(
        "verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", "v", "--eval_datasets", "{a: held.jsonl}"
    )
    assert "30 rows of the evaluation set 'b'" in command(
        "merge", "out", "--output_dir", "m", "--verdict", "v", "--push_to_hub", status=1
    )


def test_a_later_verdict_goes_into_the_card_if_it_is_about_these_weights(command, model):
    write_recipe(model, MISSES, use_peft=True, require_goals=True, merge_adapter=True)
    command(*TRAIN, status=3)
    verify = ("verify", "--config", "recipe.yaml", "--reward_goals.sound.at_most", 0.99, "--output_dir")
    command(*verify, "v", "--model", "out")
    command(*verify, "of_base")
    command("merge", "out", "--output_dir", "merged", "--verdict", "v")
    assert "PASS: with" in card("merged") and "FAIL: with" not in card("merged")
    assert "1 verdict before on these prompts: 1 FAIL" in card("merged") and "not the run's own" in card("merged")
    merge = ("merge", "out", "--output_dir", "other")
    assert "other weights" in command(*merge, "--verdict", "of_base", status=1)
    assert "does not judge sound ≤ 0.5" in command(*merge, "--verdict", "v", "--push_to_hub", status=1)
    Path("v/verdict.json").write_text(Path("out/verdict.json").read_text().replace('"fail"', '"pass"', 1))
    assert "damaged" in command(*merge, "--verdict", "v", status=1) and not Path("other").exists()


def test_a_finished_run_keeps_its_status_and_a_longer_one_loses_its_verdict(command, model):
    write_recipe(model, MISSES, require_goals=True, resume_from_checkpoint=True, save_strategy="steps")
    assert "Why sound is not ≤ 0.5" in command(*TRAIN, status=3)
    assert "nothing left to do" in command(*TRAIN, status=3)
    command(*TRAIN, "--max_steps", 3, "--require_goals", "false")
    assert not Path("out/verdict.json").exists() and "FAIL" not in card("out")


def test_merge_adapter_without_a_checkpoint_does_not_train_again(command, model):
    write_recipe(model, use_peft=True)
    command(*TRAIN)
    before = contents("out")
    advice = command(*TRAIN, "--merge_adapter", "--resume_from_checkpoint", "true", status=1)
    assert "gd2po merge out --output_dir out-merged" in advice and contents("out") == before


def test_bad_input(command, model):
    write_recipe(shutil.copytree(model, "base"), use_peft=True)
    command(*TRAIN)
    Path("empty").mkdir()
    for adapter, folder, cause in (
        ("empty", "m", "holds no adapter"),
        ("base", "m", "a whole model"),
        ("out", "out", "holds something else"),
        ("out", "base", "holds something else"),
    ):
        assert cause in command("merge", adapter, "--output_dir", folder, status=1)
    Path("base").rename("moved")
    Path("base").mkdir()  # or the name would be looked for on the Hub
    assert "--base" in command("merge", "out", "--output_dir", "m", status=1) and not Path("m").exists()
    command("merge", "out", "--output_dir", "m", "--base", "moved")
    assert "PASS" not in card("m") and Path("m/model.safetensors").is_file()


@pytest.mark.parametrize("later", ["a run", "another program"])
def test_a_merge_does_not_replace_a_model_that_came_into_its_folder_later(command, model, later):
    write_recipe(model, use_peft=True)
    command(*TRAIN)
    command("merge", "out", "--output_dir", "merged")
    if later == "a run":
        command(*TRAIN, "--use_peft", "false", "--model_name_or_path", "merged", "--output_dir", "merged")
    else:
        tiny.save_model(Path("merged"), initializer_range=1.0)
    before = contents("merged")
    assert "holds something else" in command("merge", "out", "--output_dir", "merged", status=1)
    assert contents("merged") == before
