"""A trained model's verdict is on prompts that it has not been trained on, and on every slice that it has."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

from gd2po_trl.common.messages import UserError
from gd2po_trl.data.splits import DataSettings, load_splits
from gd2po_trl.rewards import Reward
from tests.support import runs
from tests.support.verdicts import IS_OPEN, card, make, read, sound, write_recipe

TRAIN = ("train", "--config", "recipe.yaml")
VERIFY = ("verify", "--config", "recipe.yaml", "--model", "out", "--output_dir")
RANGED = "[my_rewards.py:letters, {func: 'my_rewards.py:sound', range: [0, 1]}]"
PER_SOURCE = {"sound": {"at_least": 0.5, "per": "source"}}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("size", "rows"), [(0.1, 30), (25, 30), (20, 20)])
def test_all_rows_of_a_prompt_are_on_one_side_of_the_split(size, rows):
    write_rows("data.jsonl", [{"prompt": f"prompt {n % 27}", "id": n} for n in range(270)])
    training, sets = load_splits(DataSettings(dataset_name="data.jsonl", test_split_size=size), True, True)
    assert not set(training["prompt"]) & set(sets["test"]["prompt"])
    assert len(sets["test"]) == rows and sorted([*training["id"], *sets["test"]["id"]]) == list(range(270))


def test_one_prompt_cannot_be_split_unless_an_environment_sees_other_columns():
    write_rows("data.jsonl", [{"prompt": "play", "seed": n} for n in range(20)])
    settings = DataSettings(dataset_name="data.jsonl", test_split_size=5)
    with pytest.raises(UserError, match="leaves nothing to train on"):
        load_splits(settings, True, True)
    settings.has_environment = True
    assert len(load_splits(settings, True, True)[1]["test"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        {"dataset_name": "part_1.jsonl"},
        {"dataset_name": "part_*.jsonl"},
        {"dataset_name": None, "datasets": [{"path": "prompts.jsonl"}, {"path": "part_1.jsonl"}]},
        {"dataset_name": "part_1.jsonl", "dataset_streaming": True},
    ],
    ids=["file", "pattern", "mixture", "stream"],
)
def test_training_prompts_are_left_out_and_counted(command, model, source):
    write_recipe(model, require_goals=True, **source)
    write_rows("part_1.jsonl", [{"prompt": f"held out {n}"} for n in range(1, 7)])
    for words, folder in ((TRAIN, "out"), ((*VERIFY, "v"), "v")):
        assert "6 prompts of held are left out, since they are in the training data" in command(*words)
        verdict = read(f"{folder}/verdict.json")
        assert (verdict["bounds"][0]["prompts"], verdict["trained_on"]) == (34, {"held": 6})
    assert "6 prompts of held are left out" in card("out")
    assert "in row 11\n    prompt:     held out 10" in command(
        *VERIFY, "v", "--reward_goals.sound.at_least", 0.89, status=4
    )


@pytest.mark.slow
@pytest.mark.parametrize("refill_rounds", [0, 1])
def test_the_prompts_that_a_resumed_run_has_drawn_count_whatever_the_recipe_now_says(command, model, refill_rounds):
    steps = {"save_strategy": "steps", "resume_from_checkpoint": True, "shuffle_dataset": False}
    write_recipe(model, dataset_name="part.jsonl", refill_rounds=refill_rounds, **steps)
    write_rows("part.jsonl", [{"prompt": f"held out {n}"} for n in range(1, 7)])
    command(*TRAIN)
    command(*TRAIN, "--max_steps", 3)
    command(*VERIFY, "v", "--dataset_name", "prompts.jsonl")
    assert read("v/verdict.json")["trained_on"] == {"held": 6}
    Path("part.jsonl").unlink()
    assert "training data is not at hand" in command(*VERIFY, "w")
    assert "needs the training data" in command(*VERIFY, "x", "--model", model, status=1)


@pytest.mark.slow
def test_a_set_that_is_all_trained_on_shows_nothing(model, capsys):
    seen = Dataset.from_dict({"prompt": [f"prompt {number}" for number in range(1, 6)]})
    goals = {"sound": {"at_least": 0.3}}
    with pytest.raises(UserError, match="0 different prompts that are not in the training data"):
        make(model, goals, seen, rewards=[runs.parity, Reward(sound, range=(0, 1))], require_goals=True)
    trainer = make(model, goals, seen, max_steps=6, eval_strategy="steps", eval_steps=6, save_strategy="no")
    assert trainer.verify().passed
    trainer.train()
    assert "undecided, not held out" in card("out") and trainer.verify().bounds[0]["doubt"] == "not held out"


@pytest.mark.slow
def test_a_slice_that_is_not_judged_leaves_its_bound_undecided(command, model):
    write_recipe(model, PER_SOURCE)
    write_rows("prompts.jsonl", [{"prompt": f"own {n}", "source": "abc"[n % 3]} for n in range(9)])
    write_rows("held.jsonl", [{"prompt": f"{n}{int(n < 40)}", "source": "ab"[n >= 40]} for n in range(60)])
    assert "no evaluation set has" in command(*TRAIN, "--require_goals", "--reward_funcs", RANGED, status=1)
    command(*TRAIN)

    def outcomes(folder, *flags, status=4):
        command(*VERIFY, folder, *flags, status=status)
        return {each["slice"]: each["doubt"] or each["verdict"] for each in read(f"{folder}/verdict.json")["bounds"]}

    assert outcomes("all", status=3) == {"a": "pass", "b": "fail", "c": "no held-out prompts"}
    assert outcomes("few", "--limit", 40, "--dataset_name", "null") == {"a": "pass", "b": "no held-out prompts"}
    only_a = "[my_rewards.py:letters, {func: 'my_rewards.py:sound', when: {source: [a]}}]"
    assert outcomes("when", "--reward_funcs", only_a, status=0) == {"a": "pass"}


@pytest.mark.slow
def test_each_verdict_counts_those_before_it_on_the_same_prompts(command, model):
    write_recipe(model, IS_OPEN, require_goals=True, use_peft=True)
    assert "no verdict before on these prompts" in command(*TRAIN, status=4)
    for _ in range(2):
        assert "1 verdict before on these prompts: 1 UNDECIDED" in command(*VERIFY, "v", "--seed", 1, status=4)
    write_rows("fresh.jsonl", [{"prompt": f"fresh {n}1"} for n in range(30)])
    assert "no verdict before" in command(*VERIFY, "fresh", "--eval_datasets", "{new: fresh.jsonl}")
    command("merge", "out", "--output_dir", "merged")
    command(*VERIFY, "w", "--model", "merged", status=4)
    assert read("w/verdict.json")["earlier_verdicts"] == 2
    assert "no verdict before" in command(*TRAIN, status=4) and "no verdict before" in card("out")


@pytest.mark.slow
def test_a_second_stage_leaves_out_the_prompts_of_the_first(command, model):
    write_recipe(model)
    write_rows("part.jsonl", [{"prompt": f"held out {n}"} for n in range(1, 5)])
    command(*TRAIN, "--dataset_name", "part.jsonl", "--output_dir", "first")
    assert "4 prompts of held are left out" in command(*TRAIN, "--model_name_or_path", "first", "--require_goals")
