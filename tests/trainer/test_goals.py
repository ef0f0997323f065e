"""`reward_goals` in a real trainer."""

import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import torch
import trl.trainer.grpo_trainer
import yaml
from transformers import EarlyStoppingCallback, HfArgumentParser, TrainerCallback

from gd2po_trl import GD2POConfig, compute_advantages
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import completion_length
from tests.support import letters, processes, runs
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

pytestmark = pytest.mark.slow

METHODS = {
    "snr": {},
    "hard": {"conflict_filter": "hard"},
    "gdpo": {"conflict_filter": "none"},
    "grpo": {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"},
}
EACH_METHOD = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
ONE_GROUP = {"gradient_accumulation_steps": 1}
BY_TWOS = ([1, 0, 1, 0], [1, 1, 3, 3])  # the second has the mean 2, and the std 2/√3


def advantages(trainer):
    return list(trainer._logs["advantages"])


def test_weights_gaps_and_advantages_by_hand(model, bounds_do_not_wait):
    trainer = runs.train(model, [BY_TWOS], reward_goals={"second": {"at_most": 1.5}}, max_steps=2, **ONE_GROUP)
    gap = 0.5 / math.sqrt(1.25) + 3 / math.sqrt(500)
    added = 24 / 40 * (gap - 0.8 * (gap - 0.3))  # a run counts as 40 batches at least
    weight = -(added * (0.25 + 0.25 + 0.75 / 40) + 5 * gap)
    first_weight = -(added * 0.25 + 5 * gap)
    assert runs.logged(trainer, "gd2po/weight/second") == pytest.approx([first_weight, weight])
    names = ("gd2po/weight/first", "gd2po/goal_gap/second", "gd2po/goals_met", "reward", "gd2po/running_mean/second")
    assert [runs.logged(trainer, name)[-1] for name in names] == [1, 0.5, 0, 0.5, 2]
    lengths = trainer._buffered_inputs[0]["completion_mask"].sum(1)
    credited = 1 + 0.5 * 5 * gap / -weight  # the proportional part takes a 1 for the level
    rewards = torch.tensor([BY_TWOS[0], [credited, credited, 3, 3]]).T
    expected = compute_advantages(rewards, 4, [1, weight], lengths, "none", reward_scales=[0, 2 / math.sqrt(3)])
    assert advantages(trainer) == pytest.approx(expected.advantages.tolist(), abs=1e-5)


def test_a_small_evaluation_set_widens_the_margin(model):
    def weight(prompts):
        extras = {"eval_dataset": {"small": runs.dataset([BY_TWOS] * prompts), "large": runs.dataset([BY_TWOS] * 600)}}
        goals = {"second": {"at_most": 2.5}}
        trainer = runs.train(model, [BY_TWOS], reward_goals=goals, trainer_options=extras, **ONE_GROUP)
        return runs.logged(trainer, "gd2po/weight/second")[0]

    assert weight(40) < weight(600) == 0


@EACH_METHOD
def test_only_if_equals_returning_none_by_hand(model, method):
    by_hand = [(a, [y if x > 0 else None for x, y in zip(a, b, strict=True)]) for a, b in runs.GROUPS]
    gated = runs.train(model, reward_goals={"second": {"only_if": "first", "weight": 0.5}}, **method)
    expected = runs.train(model, by_hand, reward_weights=[1, 0.5], **method)
    assert advantages(gated) == pytest.approx(advantages(expected), abs=1e-5)
    assert runs.logged(gated, "rewards/second/mean") == pytest.approx([0.4375])  # ungated


@EACH_METHOD
def test_a_reward_in_other_units_with_its_bound_trains_alike(model, method):
    def train(factor, shift):
        groups = [(a, [factor * value + shift for value in b]) for a, b in runs.GROUPS]
        goals = {"second": {"at_most": 0.4 * factor + shift}}
        return runs.train(model, groups, reward_goals=goals, max_steps=2, **method)

    plain, moved = train(1, 0), train(600, 128)
    assert advantages(moved) == pytest.approx(advantages(plain), abs=1e-3)
    assert advantages(plain) != pytest.approx(advantages(runs.train(model, **method)), abs=0.1)


@EACH_METHOD
@pytest.mark.parametrize(
    ("group", "goals"),
    [
        (FLAT, {"second": {"at_least": 0.9}}),
        (([1, 0, 0, 1], [None] * 4), {"second": {"at_most": 1}}),
        (MIXED, {"first": {"at_least": -9}, "second": {"at_most": 9}}),
        (MIXED, {"first": {"weight": {5: 0, 9: 1}}, "second": {"weight": 0}}),
    ],
    ids=["constant", "missing", "all met", "not yet begun"],
)
def test_no_nan_and_no_crash(model, method, group, goals):
    extras = {"eval_dataset": runs.dataset([group])}
    trainer = runs.train(model, [group], reward_goals=goals, trainer_options=extras, max_steps=2, **ONE_GROUP, **method)
    trainer.evaluate()
    values = [value for entry in trainer.state.log_history for key, value in entry.items() if "gd2po/" in key]
    assert values and all(map(math.isfinite, values)) and runs.weights(trainer).isfinite().all()
    assert any(advantages(trainer)) == (group[1][0] is None)


def test_a_schedule_and_a_callback_set_the_maximized_weights(model, bounds_do_not_wait):
    class Doubling(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.reward_weights = torch.tensor([2.0**state.global_step, 7, 7])

    goals = {"first": {"weight": 0.5}, "second": {"weight": {0: 0, 4: 1}}, "completion_length": {"at_most": -99}}
    trainer = runs.make(model, rewards=[runs.first, runs.second, completion_length], reward_goals=goals, max_steps=3)
    trainer.add_callback(Doubling)
    trainer.train()
    weights = [runs.logged(trainer, f"gd2po/weight/{name}") for name in goals]
    assert weights[:2] == [[0.5, 2, 4], [0, 0.25, 0.5]]
    assert weights[2] == pytest.approx([-5.5 * 0.5, -5.5 * 2, -5.5 * 4], rel=0.1)  # in units of the largest of those


def test_evaluation_reports_each_set_and_never_moves_the_controller(model):
    options = {"reward_goals": {"second": {"at_least": 0.45}}, "max_steps": 3}
    held_out = {"eval_dataset": {"low": runs.dataset([AGREEING]), "high": runs.dataset([OPPOSED])}}
    quiet = runs.train(model, **options)
    evaluated = runs.train(
        model, trainer_options=held_out, eval_strategy="steps", eval_steps=1, eval_on_start=True, **options
    )
    assert runs.logged(evaluated, "gd2po/weight/second") == runs.logged(quiet, "gd2po/weight/second")
    metrics = evaluated.evaluate()
    assert [metrics[f"eval_{name}_gd2po/goal_gap/second"] for name in ("low", "high")] == pytest.approx([0.2, -0.05])
    assert metrics["eval_low_gd2po/goals_undecided"] == metrics["eval_high_gd2po/goals_undecided"] == 1  # one prompt
    assert metrics["eval_goals"] == metrics["eval_low_goals"] < 0 < metrics["eval_high_goals"]
    assert metrics["eval_high_gd2po/weight/second"] == runs.logged(quiet, "gd2po/weight/second")[-1]
    quiet.train()
    assert runs.logged(quiet, "gd2po/weight/second") == runs.logged(evaluated, "gd2po/weight/second")


@pytest.mark.parametrize("named_sets", [False, True])
@pytest.mark.parametrize(
    ("goals", "best"),
    [({"cost": {"at_most": 5}}, 2), ({"cost": {"at_most": 0}}, 1), (None, 3)],
    ids=["met", "missed", "none"],
)
def test_the_best_checkpoint_follows_the_goals(model, named_sets, goals, best):
    def gain(completions, trainer_state, **_):
        return [[0, 1, 2, 9, 1.5][trainer_state.global_step]] * len(completions)

    def cost(completions, trainer_state, **_):
        return [[0, 1, 5, 6, 2][trainer_state.global_step]] * len(completions)

    extras = {"eval_dataset": {"x": runs.dataset(), "y": runs.dataset()} if named_sets else runs.dataset()}
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 4}
    trainer = runs.train(
        model, rewards=[gain, cost], trainer_options=extras, reward_goals=goals, load_best_model_at_end=True, **options
    )
    assert trainer.state.best_model_checkpoint == f"out/checkpoint-{best}"


def test_other_goals_rank_the_stored_checkpoints_anew_and_early_stopping_sees_all_sets(model):
    def cost(completions, trainer_state, **_):
        return [trainer_state.global_step] * len(completions)

    def make(goal, **options):
        extras = {"eval_dataset": {"x": runs.dataset(), "y": runs.dataset()}, "callbacks": [EarlyStoppingCallback(2)]}
        options |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
        goals = {"cost": goal}
        return runs.make(
            model,
            rewards=[runs.first, cost],
            trainer_options=extras,
            reward_goals=goals,
            load_best_model_at_end=True,
            **options,
        )

    (first := make({"at_most": 1}, max_steps=9)).train()
    assert (first.state.global_step, first.state.best_global_step, len(runs.logged(first, "eval_goals"))) == (3, 1, 3)
    (second := make({"at_least": 2, "at_most": 2.5}, max_steps=4)).train(True)
    assert second.state.best_model_checkpoint == "out/checkpoint-2"


def test_a_best_checkpoint_chosen_by_loss_is_measured_anew(model):
    options = {"trainer_options": {"eval_dataset": runs.dataset()}, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    runs.train(model, metric_for_best_model="loss", **options)
    resumed = runs.make(model, max_steps=2, **options)
    resumed.train(True)
    assert (resumed.state.best_global_step, resumed.state.best_metric) == (1, pytest.approx(0.875))


def test_defaults_that_follow_from_goals(warned, monkeypatch):
    bound = {"reward_goals": {"a": {"at_least": 1}}}
    cases = [
        bound,
        bound | {"target_keep_fraction": 0},
        bound | METHODS["gdpo"],
        {"reward_goals": {"a": {"weight": 2}}},
    ]
    assert [runs.config(**case).target_keep_fraction for case in cases] == [1, 0, None, None] and warned() == []
    runs.config(conflict_filter="hard", **bound)
    assert len(warned("'hard' drops every rollout")) == 1
    for field in dataclasses.fields(GD2POConfig):  # the parser changes these for good
        monkeypatch.setattr(field, "type", field.type)
    flags = ["--output_dir", "out", "--reward_goals", '{"a": {"weight": {"0": 1}}}']
    assert HfArgumentParser(GD2POConfig).parse_args_into_dataclasses(flags)[0].reward_goals == {
        "a": {"weight": {"0": 1}}
    }


@pytest.mark.parametrize(
    ("goals", "message"),
    [
        ({"secnd": {"at_least": 1}}, "'secnd', which is no reward. Did you mean 'second'"),
        ({"second": {"only_if": "frist"}}, "Did you mean 'first'"),
        ({"second": {"at_lest": 1}}, "unknown key 'at_lest'. Did you mean 'at_least'"),
        ({"second": {"max": 1}}, "Did you mean 'at_most'"),
        ({"second": {"at_least": 2, "at_most": 1}}, "at_least 2 is above at_most 1"),
        ({"second": {"only_if": "second"}}, "second only if second"),
        ({"second": {"only_if": "first"}, "first": {"only_if": {"second": 1}}}, "in a circle"),
        ({"second": {"at_most": 1, "weight": {0: 1}}}, "a schedule cannot go with a bound"),
        *(
            ({"second": {"at_most": bad}}, "must be a finite number")
            for bad in (math.nan, math.inf, "95%", None, True, 10**400)
        ),
        *(({"second": {"weight": bad}}, "distinct optimizer steps") for bad in ({}, {-1: 1}, {0.5: 1}, {1: 0, "1": 1})),
        ({"second": {"only_if": 3}}, "only_if must name a reward"),
        ({"second": 0.95}, "must be a mapping"),
        ("second >= 1", "must be a mapping such as"),
        ({"first": {"weight": 0}, "second": {"weight": {0: 0}}}, "at least one not 0"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_goals_are_refused_before_the_model_loads(model, monkeypatch, goals, message):
    monkeypatch.setattr(trl.trainer.grpo_trainer, "create_model_from_path", lambda *a, **k: pytest.fail("it loaded"))
    with pytest.raises(UserError, match=message):
        runs.make(model, reward_goals=goals)


def test_from_a_recipe_and_the_command_line_to_the_terminal_and_the_card(gd2po, model):
    entries = [
        {"name": "pass", "func": "my_rewards.py:letters"},
        "my_rewards.py:small",
        {"name": "tokens", "func": "my_rewards.py:six", "range": [0, 100]},
    ]
    six = "\ndef six(completions, **_):\n    return [6] * len(completions)\n"
    recipe = processes.write_recipe(model, six, reward_funcs=entries, reward_goals={"tokens": {"at_least": 99}})
    output = gd2po("train", "--config", recipe)
    assert (
        re.search(r"tokens  6.00 \(≥ 99, running 6, weight [1-9][.\d]*\)", output)
        and "Why tokens is not ≥ 99: too early to tell" in output
        and "Why tokens is not ≥ 99: too early to tell" in Path("out/README.md").read_text(encoding="utf-8")
        and " ".join(output.split()).count("tokens the end of training ≥ 99 6 none undecided") == 1
    )
    flag = "{tokens: {at_most: 90}, pass: {weight: {0: 0, 9: 1}}, small: {only_if: {pass: 2}}}"
    output = gd2po(
        "train", "--config", recipe, "--reward_goals", flag, "--test_split_size", 2, "--eval_strategy", "steps"
    )
    assert output.count(" (≤ 90: met)") == output.count(" (≤ 90, running ") == 2
    card = Path("out/README.md").read_text(encoding="utf-8")
    for row in (
        "| tokens | held out, step 2 | ≤ 90 | 6 | \\[",
        "| 0 at step 0, 1 at step 9 |",
        "| 1, only if pass ≥ 2 |",
    ):
        assert row in card
    assert load_recipe("out/gd2po_recipe.yaml", []).args.reward_goals["pass"] == {"weight": {0: 0, 9: 1}}
    assert "eval_goals" in json.loads(Path("out/trainer_state.json").read_text())["log_history"][1]


def test_the_reason_for_a_miss_is_in_a_warning_the_closing_table_and_the_card(gd2po, model, warned):
    entries = ["my_rewards.py:small", {"name": "tokens", "func": "completion_length"}]
    goals = {"tokens": {"at_least": 2}}
    recipe = processes.write_recipe(
        model, reward_funcs=entries, reward_goals=goals, max_completion_length=1, max_steps=30
    )
    output = gd2po("train", "--config", recipe)
    assert len(warned("The bound 'tokens' ≥ 2 will not be met as things are, at a running mean of 1: no signal.")) == 1
    assert "Why tokens is not ≥ 2: no signal. " in output
    assert "Why tokens is not ≥ 2: no signal. " in Path("out/README.md").read_text(encoding="utf-8")


def test_the_goal_that_the_warning_prints_stops_the_collapse(warned):
    collapsed = letters.train(steps=40)
    (warning,) = warned("gives up one for the other")
    goals = yaml.safe_load(warning.rpartition("reward_goals: ")[2])
    steered = letters.train(steps=40, reward_goals=goals)
    assert collapsed["coverage"] < 0.05 and steered["coverage"] > 0.8 * goals["coverage"]["at_least"]
