"""The shipped recipe with `per`, `start` and `share`, from its diagnosis to its verdict."""

import json
from pathlib import Path

import pytest

from gd2po_trl.commands.main import main
from gd2po_trl.recipe.files import find_recipe, read_recipe_file
from tests.support import tiny, verdicts

pytestmark = pytest.mark.slow

REPLIES = [r"\boxed{1}", r"\boxed{2}"]


def test_it_is_diagnosed_trained_and_judged(gd2po):
    model = tiny.save_model(Path("model"), vocab_size=tiny.VOCABULARY + len(REPLIES))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(REPLIES)
    tokenizer.save_pretrained(model)
    choices = {"choices": {"label": ["A", "B"], "text": ["no", "yes"]}, "answerKey": "B"}
    recipe = read_recipe_file(find_recipe("mixture"))
    for number, (entry, row) in enumerate(
        zip(recipe["datasets"], ({"answer": "#### 2"}, choices, choices), strict=True)
    ):
        Path(f"{number}.json").write_text(json.dumps([{"question": f"{number} {n}?", **row} for n in range(60)]))
        entry.update(path=f"{number}.json", name=None)
    changes = {"datasets": recipe["datasets"], "model_name_or_path": model, "dtype": "float32", "bf16": False}
    changes |= {"use_vllm": False, "output_dir": "out", "test_split_size": 40, "max_steps": 2, "start_prompts": 16}
    changes |= {"max_completion_length": 1, "gradient_accumulation_steps": 1, "num_generations": 4}
    changes |= {"generation_kwargs": {"suppress_tokens": list(range(tiny.VOCABULARY))}, "num_generations_eval": 1}
    changes |= {"reward_goals.tokens.share": 0.5, "reward_goals.tokens.at_most": 1, "max_completion_length": 2}
    flags = ["--config=mixture", *(f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in changes.items())]

    gd2po("diagnose", *flags, "--output_dir", "report", "--num_prompts", 24)
    outlook = verdicts.read("report/summary.json")["outlook"]
    assert {entry["slice"] for entry in outlook["bounds"]} == {"sums", "science", "common sense", None}

    assert main(["train", *flags]) == 3
    *by_source, tail = verdicts.read("out/verdict.json")["bounds"]
    assert {entry["slice"] for entry in by_source} == {"sums", "science", "common sense"}
    assert all(0 < entry["start"] < 1 and entry["level"] == pytest.approx(entry["start"] - 0.02) for entry in by_source)
    assert (tail["within"], tail["mean"], tail["verdict"]) == ({"at_most": 1}, 0, "fail")
