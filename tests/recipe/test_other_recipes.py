"""Recipes in the words of open-r1 and NVlabs' GDPO, and data of any shape."""

import json
import os
from pathlib import Path

import pytest

from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.data.splits import load_splits
from tests.support import processes

OLDER = {
    "torch_dtype": "float32",
    "dataset_prompt_column": "problem",
    "overwrite_output_dir": True,
    "warmup_ratio": 0.5,
    "wandb_project": "p",
    "wandb_entity": "e",
    "apply_gdpo": True,
    "gradient_checkpointing": True,
    "do_eval": False,
}
SHAPING = """
def shape(row):
    return None if row["n"] == 1 else {"prompt": f"Say {row['n']}.", "answer": row["n"] / 10}

def broken(row):
    return row["missing"]

def nothing(row):
    pass
"""


def test_older_keys_are_translated_with_one_notice_and_the_run_trains(gd2po, model, caplog, monkeypatch):
    for name in ("WANDB_PROJECT", "WANDB_ENTITY"):
        monkeypatch.setenv(name, "")
    template = "{{ messages[0].content }}" + "!" * 100
    recipe = processes.write_recipe(model, chat_template=template, max_prompt_length=103, test_split_size=2, **OLDER)
    Path("prompts.jsonl").write_text("".join(json.dumps({"problem": "x" * n}) + "\n" for n in (1, 1, 2, 2, 3, 3, 3)))
    gd2po("train", "--config", recipe, "--wandb_entity", "mine")
    assert caplog.text.count("torch_dtype as dtype: float32") == 1 and (
        os.environ["WANDB_PROJECT"],
        os.environ["WANDB_ENTITY"],
    ) == ("p", "mine")
    saved = load_recipe("out/gd2po_recipe.yaml", [])
    args = saved.args
    assert (args.conflict_filter, args.advantage_normalization, args.get_warmup_steps(10), saved.data.chat_prompts) == (
        "none",
        "rollout",
        5,
        True,
    )
    assert "prompts in the evaluation set" in gd2po(
        "eval", "rewards", "--config", recipe, "--max_prompt_length", 100, "--output_dir", "eval", fails=True
    )


@pytest.mark.parametrize(
    ("changes", "messages"),
    [
        ({"kl_coef": 1, "packing": True, "sed": 1}, ["'kl_coef'", "'packing'", "Did you mean 'seed'"]),
        (
            {"reward_funcs": ["accuracy", "format", "tag_count"]},
            ["'format'", "think_format_reward", "'tag_count'"],
        ),
        ({"torch_dtype": "float16", "dtype": "float32"}, ["torch_dtype stands for dtype: float16"]),
        (
            {"preprocess": "my_rewards.py:broken"},
            ["prompts.jsonl, line 1: preprocess raised KeyError", 'row["missing"]'],
        ),
        ({"preprocess": "my_rewards.py:nothing"}, ["returned None for every row of prompts.jsonl"]),
        ({"preprocess": "shape"}, ["must be given as file.py:name"]),
        ({"reward_funcs": [{"judge": "m", "args": {"api_key": "k"}}]}, ["api_key_env"]),
    ],
)
def test_all_that_is_wrong_is_named_at_once(gd2po, model, changes, messages):
    error = gd2po("train", "--config", processes.write_recipe(model, SHAPING, **changes), fails=True)
    assert [message for message in messages if message not in error] == []


@pytest.mark.parametrize("streaming", [False, True])
def test_preprocess_maps_and_drops_rows_and_an_entry_names_its_source(model, streaming):
    Path("odd.json").write_text(json.dumps([{"n": n} for n in range(3)]))
    entries = [
        {"path": "odd.json", "preprocess": "my_rewards.py:shape", "data_source": "odd"},
        {"path": "prompts.jsonl", "limit": 1},
    ]
    recipe = processes.write_recipe(
        model,
        SHAPING,
        datasets=entries,
        dataset_name=None,
        streaming=streaming,
        eval_datasets={"plain": "prompts.jsonl"},
    )
    training, sets = load_splits(load_recipe(recipe, []).data, True, True)
    rows = [(row["prompt"], row["answer"], row["data_source"]) for row in training]
    assert rows == [("Say 0.", 0, "odd"), ("Say 2.", 0.2, "odd"), ("private prompt 0", None, None)]
    assert sets["plain"][0]["answer"] is None
