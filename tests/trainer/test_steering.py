"""A stopped run goes on with other goals, or at another learning rate."""

import pytest
import torch

from tests.support import runs

pytestmark = pytest.mark.slow

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def resumed(model, step=2, **settings):
    trainer = runs.make(model, **SAVING | settings)
    trainer.train(f"out/checkpoint-{step}")
    return trainer


def test_another_learning_rate_takes_effect_at_the_schedules_place_and_lasts(model, warned):
    schedule = {"lr_scheduler_type": "cosine", "warmup_steps": 3, "max_steps": 6}
    rates = runs.logged(runs.train(model, learning_rate=0.01, **SAVING | schedule), "learning_rate")
    expected = pytest.approx(rates[:2] + [3 * rate for rate in rates[2:]])
    assert runs.logged(resumed(model, learning_rate=0.03, **schedule), "learning_rate") == expected
    assert runs.logged(resumed(model, 4, learning_rate=0.03, **schedule), "learning_rate") == expected
    assert warned("learning_rate") == [
        "From checkpoint-2 on, these changes take effect: learning_rate was 0.01 and is now 0.03."
    ]


def test_a_finished_run_that_is_extended_wastes_no_step_at_the_rate_0(model):
    runs.train(model, lr_scheduler_type="linear", **SAVING)
    extended = resumed(model, 4, lr_scheduler_type="linear", max_steps=8, learning_rate=0.08)
    assert runs.logged(extended, "learning_rate")[4:] == pytest.approx([0.04, 0.03, 0.02, 0.01])


def test_the_weights_move_by_the_new_rate(model):
    options = {"optim": "sgd", "max_steps": 3}
    stopped = runs.weights(runs.train(model, **SAVING | options | {"max_steps": 2}))
    slow, fast = (runs.weights(resumed(model, learning_rate=rate, **options)) - stopped for rate in (0.01, 0.05))
    assert slow.abs().max() > 1e-5
    torch.testing.assert_close(fast, 5 * slow, atol=1e-6, rtol=1e-3)


@pytest.mark.usefixtures("bounds_do_not_wait")
def test_other_goals_take_effect_with_one_line_and_a_bound_that_stays_keeps_its_state(model, warned):
    first = runs.train(model, reward_goals={"second": {"at_least": 0.9}}, **SAVING)
    pulled = runs.logged(first, "gd2po/weight/second")
    assert min(pulled) > 1

    tighter = runs.logged(resumed(model, reward_goals={"second": {"at_least": 2}}), "gd2po/weight/second")
    assert tighter[:2] == pulled[:2] and tighter[2] > pulled[2]
    (line,) = warned("reward_goals")
    assert line.startswith("From checkpoint-2 on, these changes take effect: reward_goals was")

    swapped = resumed(model, reward_goals={"first": {"at_most": 0}})
    assert runs.logged(swapped, "gd2po/weight/second")[2:] == [1, 1]
    assert max(runs.logged(swapped, "gd2po/weight/first")[2:]) < 0
    assert list(swapped._pipeline.controller.bound_states) == [("first", "at_most")]


def test_a_run_without_goals_can_be_given_some(model, warned):
    runs.train(model, **SAVING)
    trainer = resumed(model, reward_goals={"second": {"at_most": 0}}, learning_rate=0.02)
    assert max(runs.logged(trainer, "gd2po/weight/second")) < 0
    (line,) = warned(" was ")
    assert "learning_rate was" in line and "reward_goals was None" in line


def test_a_run_stopped_on_a_levels_schedule_equals_an_unbroken_one(model, warned):
    goals = {"reward_goals": {"second": {"at_most": {1: 9, 3: -2}}}}
    unbroken = runs.train(model, **SAVING, **goals)
    weights = runs.logged(unbroken, "gd2po/weight/second")
    assert weights[:3] == [0, 0, 0] and weights[3] < 0
    assert runs.weights(resumed(model, **goals)).equal(runs.weights(unbroken)) and warned("take effect") == []
