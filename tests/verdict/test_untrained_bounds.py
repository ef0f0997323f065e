"""A bound with `train: false` is judged, and never steers."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.language import parse_goals, rewards_outside_training
from gd2po_trl.rewards import Reward
from tests.support import processes, runs, verdicts

pytestmark = pytest.mark.slow

STEERING = {"cost": {"at_most": 0.2}}
ONLY_JUDGED = {"at_least": "start - 0.3", "per": "topic", "train": False}
KNOWS = """
def knows(answer, prompts, **kwargs):
    assert all(prompt.startswith("general") for prompt in prompts)
    return [each == "yes" for each in answer]
"""


def cost(prompts, trainer_state, **_):
    return [trainer_state.global_step < 5 and prompt[-1] in "789" for prompt in prompts]


def knows(answer, prompts, **_):
    assert all(prompt.startswith("general") for prompt in prompts)
    return [each == "yes" for each in answer]


def rows(name, count, **columns):
    return Dataset.from_list([{"prompt": f"{name} {number}", "kind": name, **columns} for number in range(count)])


def make(model, goals, has_check=True, streaming=False, trainer_class=GD2POTrainer, **options):
    rewards = [runs.total, Reward(cost, when={"kind": ["train", "held"]})]
    rewards += [Reward(knows, when={"kind": ["general"]})] * has_check
    sets = {"held": rows("held", 100)} | (
        {"general": rows("general", 40, answer="yes", topic="a")} if has_check else {}
    )
    data = rows("train", 100)
    extras = {"train_dataset": data.to_iterable_dataset() if streaming else data, "eval_dataset": sets}
    settings = {"reward_goals": goals, "landing_rounds": 3, "max_steps": 2, "max_completion_length": 3}
    settings |= {"per_device_eval_batch_size": 100, "num_generations_eval": 1, "output_dir": f"out-{has_check}"}
    extras |= {"rollout_func": None}
    return runs.make(model, runs.GROUPS, rewards, trainer_class, extras, **settings | options)


class Rescoring(GD2POTrainer):
    def _calculate_rewards(self, *args):
        return super()._calculate_rewards(*args)


@pytest.mark.parametrize(
    ("goals", "options"),
    [
        (STEERING, {}),
        (STEERING, {"streaming": True, "refill_rounds": 1, "trainer_class": Rescoring}),
        ({"cost": {"at_most": "start * 0.6"}}, {"start_prompts": 32}),
        ({}, {}),
        ({}, {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}),
    ],
    ids=str,
)
def test_the_trained_weights_are_those_of_a_run_without_the_bound_its_reward_and_its_set(model, goals, options):
    without = make(model, goals, has_check=False, **options)
    without.train()
    judged = make(model, goals | {"knows": ONLY_JUDGED}, **options)
    judged.train()
    assert judged.state.global_step == without.state.global_step and bool(
        runs.logged(judged, "gd2po/landing_round")
    ) == bool(goals)
    assert torch.equal(runs.weights(judged), runs.weights(without))
    assert not [key for entry in judged.state.log_history for key in entry if "knows" in key]
    (bound,) = [each for each in judged.verify().bounds if each["reward"] == "knows"]
    assert (bound["set"], bound["slice"], bound["start"], bound["verdict"]) == ("general", "a", 1, "pass")


def test_beside_a_bound_of_the_same_reward_it_moves_nothing_and_chooses_no_checkpoint(model):
    options = {"eval_strategy": "steps", "eval_steps": 5, "has_check": False}
    without = make(model, STEERING, **options)
    without.train()
    judged = make(model, {"cost": [{"at_least": 0.1, "train": False}, STEERING["cost"]]}, **options, output_dir="b")
    judged.train()
    assert torch.equal(runs.weights(judged), runs.weights(without))
    assert runs.logged(judged, "eval_goals") == runs.logged(without, "eval_goals") != []
    assert runs.logged(judged, "eval_held_gd2po/goals_missed")[-1] == 0.5


def test_a_resumed_run_can_gain_one(model):
    make(model, STEERING | {"knows": {"weight": 0}}, save_strategy="steps", save_steps=1).train()
    resumed = make(model, STEERING | {"knows": ONLY_JUDGED})
    resumed.train(resume_from_checkpoint=True)
    assert resumed.verify().passed


def test_its_per_column_is_needed_where_its_reward_applies(model):
    with pytest.raises(UserError, match="per: 'topics', which is no column of the evaluation set 'general'"):
        make(model, {"knows": ONLY_JUDGED | {"per": "topics"}})


def test_require_goals_refuses_a_reward_that_applies_to_no_held_out_row(model):
    with pytest.raises(UserError, match="The `when` of knows selects no row"):
        rewards = [runs.total, Reward(knows, when={"kind": ["typo"]})]
        verdicts.make(model, {"knows": {"at_least": 0.5, "train": False}}, rewards=rewards, require_goals=True)


def test_a_condition_keeps_its_reward_in_training():
    goals = parse_goals(
        {"a": {"only_if": "b"}, "b": {"at_least": 1, "train": False}, "c": ONLY_JUDGED, "d": ONLY_JUDGED}
    )
    assert rewards_outside_training(goals, also_needed=["d"]) == {"c"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"train": False}, "needs a bound"),
        ({"at_least": 1, "train": "no"}, "true or false"),
        ({"at_least": 1, "train": False, "weight": 1}, "only in training"),
        ({"at_least": {0: 0, 9: 1}, "train": False}, "only in training"),
    ],
)
def test_what_makes_no_sense_beside_it_is_refused(entry, message):
    with pytest.raises(UserError, match=message):
        parse_goals({"a": entry})


def test_a_run_with_nothing_else_is_refused(model):
    with pytest.raises(UserError, match="nothing to train on"):
        runs.make(model, rewards=[runs.total], reward_goals={"total": {"at_least": 1, "train": False}})


def write_recipe(model, answer, **changes):
    funcs = ["my_rewards.py:letters", "my_rewards.py:knows"]
    goals = {"knows": {"at_least": 0.8, "train": False}}
    verdicts.write_recipe(model, goals, require_goals=True, landing_rounds=3, **{"reward_funcs": funcs} | changes)
    Path("my_rewards.py").write_text(processes.REWARD_FILE + KNOWS)
    Path("held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows("general", 40, answer=answer)))


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_it_gates_the_push_and_the_card_has_the_held_out_means(model, command, hub, answer):
    write_recipe(model, answer, push_to_hub=True, hub_model_id="user/model", use_peft=True)
    output = command("train", "--config", "recipe.yaml", status=0 if answer == "yes" else 3)
    assert ("verdict.json" in hub.repos["user/model"]) == (answer == "yes") and "Landing" not in output
    assert ("training does not pursue it" in output) == ("cover what the model" in output) == (answer == "no")
    assert "it is only judged" in verdicts.card("out") and "nan" not in verdicts.card("out")
    command("merge", "out", "--output_dir", "merged")
    for folder in ("out", "merged"):
        results = {
            (each.dataset_name, each.metric_name): each.metric_value
            for each in ModelCard.load(f"{folder}/README.md").data.eval_results
        }
        means = verdicts.read(f"{folder}/verdict.json")["means"]["held"]
        assert results == pytest.approx({("held", name): mean for name, mean in means.items()}, rel=1e-3)


def test_diagnose_and_compare_take_such_a_run(model, command):
    write_recipe(
        model,
        "yes",
        log_completions=True,
        reward_funcs=[f"my_rewards.py:{name}" for name in ("letters", "small", "knows")],
    )
    command("train", "--config", "recipe.yaml")
    for source in (["--config", "recipe.yaml"], ["out"]):
        output = command("diagnose", *source, "--output_dir", f"diagnosis{len(source)}")
        assert ("left out here" in output) == (source != ["out"]) and "train: false" in output.partition(
            "reward_goals:"
        )[2]
    command("train", "--config", "recipe.yaml", "--output_dir", "other", "--seed", 1)
    assert "knows" in command("compare", "out", "other", "--output_dir", "comparison")


def test_in_two_processes(model):
    write_recipe(model, "no")
    processes.launch("ddp", processes.ROOT / "train.py", "--config", "recipe.yaml", status=None)
    assert verdicts.read("out/verdict.json")["verdict"] == "fail"
