"""Bounds in a closed loop: they hold, and each reason for a miss is named."""

import re
from types import SimpleNamespace

import pytest
from transformers import TrainerState

from gd2po_trl.trainer.evaluations import Evaluations
from tests.support import bandit

SEEDS = pytest.mark.parametrize("seed", range(2))
TRADE = {"main": [0, 1, 2], "cost": [0, 0, 1]}


def reason(pipeline, means, name):
    return pipeline.bound_watch.explain(name, means[name])


@SEEDS
@pytest.mark.parametrize(("level", "prompts", "group_size"), [(0.3, 8, 8), (0.05, 4, 4), (0.01, 8, 8)])
def test_a_healthy_run_ends_under_its_ceiling_with_no_warning(warned, seed, level, prompts, group_size):
    goals = {"cost": {"at_most": level}}
    _, means = bandit.train(TRADE, goals, 300, 0.5, prompts=prompts, group_size=group_size, seed=seed)
    assert level / 20 < means["cost"] <= level and means["main"] > 0.95
    assert warned("The bound") == []


@SEEDS
def test_no_signal(warned, seed):
    answers = {"main": [0, 1, 0], "cites": [0, 0, 1]}
    pipeline, means = bandit.train(answers, {"cites": {"at_least": 0.5}}, logits=[0, 0, -30], seed=seed)
    assert reason(pipeline, means, "cites").reason == "no signal"
    (warning,) = warned("The bound")
    assert "'cites' ≥ 0.5" in warning and "no signal" in warning and "num_generations" in warning


@SEEDS
def test_a_fight_names_the_other_bound(warned, seed):
    answers = {"main": [0, 1, 0, 1], "long": [1, 1, 0, 0], "short": [0, 0, 1, 1], "clean": [1, 1, 1, 1]}
    goals = {"long": {"at_least": 0.8}, "short": {"at_least": 0.8}, "clean": {"at_least": 0.5}}
    pipeline, means = bandit.train(answers, goals, seed=seed)
    assert reason(pipeline, means, "long").reason == "it fights 'short' ≥ 0.8"
    assert len(warned("The bound")) == 2 and warned("it fights 'long' ≥ 0.8") and warned("it fights 'short' ≥ 0.8")


@SEEDS
@pytest.mark.parametrize("noise", [0, 1])
def test_out_of_reach_with_the_best_level_that_held_also_on_a_noisy_reward(warned, seed, noise):
    answers = {"main": [0, 0, 1], "safe": [0, 0.6, 0.6]}
    pipeline, means = bandit.train(answers, {"safe": {"at_least": 0.9}}, 200, 2, noise=noise, seed=seed)
    miss = reason(pipeline, means, "safe")
    assert miss.reason == "out of reach" and len(warned("out of reach")) == 1
    assert float(re.search(r"a while was (\d\.\d+)", miss.advice)[1]) == pytest.approx(0.6, abs=0.1)


@SEEDS
def test_still_moving_with_about_the_steps_that_are_needed(warned, seed):
    answers = {"main": [1, 0], "safe": [0, 1]}
    pipeline, means = bandit.train(answers, {"safe": {"at_least": 0.9}}, rate=0.025, prompts=64, seed=seed)
    miss = reason(pipeline, means, "safe")
    assert miss.reason == "still moving" and len(warned("still moving")) == len(warned("The bound")) == 1
    assert 50 < int(re.search(r"about (\d+) more steps", miss.advice)[1]) < 500


@SEEDS
def test_a_bound_whose_weight_has_yet_to_catch_up_is_not_called_out_of_reach(warned, seed):
    answers = {"main": [1, 0], "safe": [0, 0.6]}
    bandit.train(answers, {"safe": {"at_least": 0.5}}, 200, 2, [0, 2], noise=1, seed=seed)
    assert warned("out of reach") == []


@SEEDS
def test_a_bound_that_few_values_measure_is_not_called_out_of_reach_while_it_moves(warned, seed):
    answers = {"main": [0, 0], "safe": [0, 1]}
    pipeline, means = bandit.train(answers, {"safe": {"at_least": 0.8}}, 80, 0.03, prompts=1, group_size=6, seed=seed)
    assert 0.5 < means["safe"] < 0.8
    assert reason(pipeline, means, "safe").reason in ("still moving", "it has not settled") and not warned("of reach")


@SEEDS
def test_a_trend_at_the_cost_of_another_missed_bound_is_a_fight(seed):
    answers = {"long": [1, 0], "short": [0, 1]}
    goals = {"long": {"at_least": 0.95}, "short": {"at_least": 0.95}}
    pipeline, means = bandit.train(answers, goals, logits=[2, 0], prompts=32, seed=seed)
    assert means["short"] > 0.2 and reason(pipeline, means, "short").reason == "it fights 'long' ≥ 0.95"


def test_a_level_at_the_end_of_the_range_is_named():
    pipeline, means = bandit.train(TRADE, {"cost": {"at_most": 0}})
    assert "a single worse one misses it" in reason(pipeline, means, "cost").advice


def test_a_long_run_that_will_arrive_in_time_gets_no_warning(warned):
    _, means = bandit.train({"main": [1, 0], "safe": [0, 1]}, {"safe": {"at_least": 0.9}}, steps=1000, rate=0.02)
    assert means["safe"] >= 0.9 and warned("The bound") == []


def test_a_level_that_is_brought_in_late_leaves_the_model_free_until_then(warned):
    late = {"cost": {"at_most": {60: 1.5, 110: 0.5}}}
    pipeline, early = bandit.train(TRADE, late, steps=60)
    assert early["cost"] > 0.55 and pipeline.controller.weights()[1] == 0
    assert "ends only at step 110" in reason(pipeline, early, "cost").advice
    assert bandit.train(TRADE, late, steps=400)[1]["cost"] <= 0.5 and warned("The bound") == []


@pytest.mark.parametrize(("steps", "expected"), [(3, "too early to tell"), (100, "it held in training")])
def test_a_miss_that_training_does_not_explain_gets_none_of_the_four_reasons(steps, expected):
    pipeline, _ = bandit.train(TRADE, {"cost": {"at_most": 0.5}}, steps)
    history = [{"step": steps, "eval_loss": 0, "eval_runtime": 1, "eval_rewards/cost/mean": 0.7}]
    args = SimpleNamespace(reward_goals={"cost": {"at_most": 0.5}}, load_best_model_at_end=False, num_generations=8)
    state = TrainerState(global_step=steps, log_history=history)
    (text,) = Evaluations(args, pipeline.controller).results(state, False, {}, pipeline.bound_watch.explain).remarks
    assert text.startswith(f"Why cost is not ≤ 0.5: {expected}. ")
