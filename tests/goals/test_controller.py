import json
import math
import random

import numpy as np
import pytest
import torch

from gd2po_trl import compute_advantages
from gd2po_trl.common.messages import UserError
from gd2po_trl.evaluation.limits import Evidence
from gd2po_trl.goals.columns import RunningScales
from gd2po_trl.goals.controller import GoalController, margin_for
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.pipeline.metrics import TradeWatch
from tests.support import docs

NAN = math.nan


def batch(*columns):
    return torch.tensor(columns, dtype=torch.float64).T


def steps(goal, *batches, reward_weights=None, max_steps=0):
    """The second reward's weight after each of its batches."""
    controller = GoalController({"b": goal}, ["a", "b"], margin=0.1)
    return [
        controller.update(batch([0] * len(b), b), step, reward_weights, max_steps=max_steps)[1].item()
        for step, b in enumerate(batches)
    ]


def halves(low, high):
    return [low, high] * 49


def test_a_floor_by_hand():
    first = 3 / 5 + 0.1  # the mean is 3 short, and the spread about the level is √(3² + 4²)
    second = -1 / 5 + 0.1  # by the earlier batch's spread, and not by its own
    lasting = (first + second) / 2
    integrals = [0.24 * 0.25 * (first - 0.8 * (first - 0.3))]
    integrals.append(integrals[0] + 0.24 * 0.2575 * (second - 0.8 * max(lasting - 0.3, 0)))
    weights = steps({"at_least": 5, "weight": 1}, halves(-2, 6), halves(6, 6), max_steps=100)
    assert weights == pytest.approx([1 + integrals[0] + 5 * first, 1 + integrals[1] + 5 * second])


def test_a_ceiling_mirrors_a_floor_in_units_of_the_largest_maximized_weight():
    floor = steps({"at_least": 5}, [2, 4, 6], [1, 3, 5])
    ceiling = steps({"at_most": -5}, [-2, -4, -6], [-1, -3, -5], reward_weights=torch.tensor([-2, 9]))
    assert min(floor) > 0 and ceiling == pytest.approx([-2 * weight for weight in floor])


def test_it_aims_inside_a_level_but_never_past_the_middle_of_a_band():
    assert steps({"at_least": 5}, halves(4, 6))[0] > 0
    assert steps({"at_least": 5}, halves(4.2, 6.2)) == [0]
    assert steps({"at_least": 5, "at_most": 5.1}, *[halves(4.05, 6.05)] * 50) == pytest.approx([0] * 50, abs=1e-9)
    below, above = (steps({"at_least": 5, "at_most": 9}, values)[0] for values in ([2, 4, 6], [8, 10, 12]))
    assert below == pytest.approx(-above) and below > 0


def test_it_aims_at_most_halfway_to_the_best_value():
    controller = GoalController({"b": {"at_most": 0.02}}, ["b"], margin=1)
    controller.ranges = {"b": (0, 1)}
    assert controller.update(batch([1] + [0] * 124)).item() == 0 > controller.update(batch([1] + [0] * 79)).item()


@pytest.mark.parametrize(("shorter", "is_pulled"), [(12, True), (21, True), (90, False)])
def test_it_pulls_on_a_narrow_spread_for_as_long_as_a_verdict_would_not_pass(shorter, is_pulled):
    values = np.array([3.0] * shorter + [4.0] * (500 - shorter))
    controller = GoalController({"b": {"at_most": 4}}, ["b"])
    controller.ranges = {"b": (0, 12)}
    assert (Evidence(values, values, values, 0 * values, (0, 12)).limit(-1, 0.05) > 4) == is_pulled
    assert (controller.update(batch(values.tolist())).item() < 0) == is_pulled


def test_the_margin_is_what_a_verdict_needs():
    assert margin_for(100) == margin_for(None, share=0.2) == pytest.approx(0.3)
    assert margin_for() == margin_for(8) == margin_for(500) == margin_for(9000) == pytest.approx(0.1342, abs=1e-4)


@pytest.mark.parametrize(("level", "size"), [(0.05, 16), (0.01, 64), (0.01, 16)])
@pytest.mark.parametrize("factor", [0.1, 1.3])
def test_a_rare_cost_just_over_its_ceiling_raises_the_integral_and_one_far_under_lowers_it(level, size, factor):
    generator = torch.Generator().manual_seed(0)
    controller = GoalController({"b": {"at_most": level, "weight": 20}}, ["b"])
    for step in range(600):
        controller.update((torch.rand(size, 1, generator=generator) < factor * level).double(), step, max_steps=600)
    assert (controller.bound_states["b", "at_most"].integral > 20) == (factor > 1)


def test_the_gains_go_by_the_share_of_the_run_whatever_a_batch_lasts():
    def integral(batches, steps_a_batch):
        controller = GoalController({"b": {"at_least": 5}}, ["b"])
        for index in range(batches):
            controller.update(batch(halves(4, 6)), int(index * steps_a_batch), max_steps=int(batches * steps_a_batch))
        return controller.bound_states["b", "at_least"].integral

    assert [integral(*run) for run in ((40, 1), (100, 4), (100, 0.5))] == pytest.approx(
        [integral(400, 1)] * 3, rel=0.05
    )


def test_too_few_values_change_nothing_and_a_constant_gives_no_nan():
    before, *after = steps({"at_least": 5}, [NAN, NAN], [2, 4, 6], [NAN, 9], [NAN, NAN])
    assert before == 0 and after == [after[0]] * 3 and after[0] > 0
    assert steps({"at_least": 1}, *[[1, 1]] * 99) == [0] * 99
    assert steps({"at_least": 0.7}, [float(torch.tensor(0.7))] * 3) == [0]  # float32 rounds it down
    assert steps({"at_least": 1}, *[[0, 0]] * 900)[-1] == 50


def test_a_levels_schedule():
    (bound,) = parse_goals({"b": {"at_most": {"300": 100, 100: 500}}})["b"].bounds
    assert [bound.at(step).level for step in (0, 100, 150, 300, 999)] == [
        500,
        500,
        400,
        100,
        100,
    ] and bound.level == 100
    with pytest.raises(UserError, match="at_least 3 is above at_most 2 at step 0"):
        parse_goals({"b": {"at_least": 3, "at_most": {0: 2, 9: 4}}})
    with pytest.raises(UserError, match="at_most at step 9 must be a finite number"):
        parse_goals({"b": {"at_most": {0: 2, 9: "x"}}})


def test_a_released_state_is_carried_over_and_one_of_a_removed_bound_is_dropped():
    controller = GoalController({"b": {"at_least": 5}}, ["a", "b"])
    stored = {"bound": "at_least", "held": 7.0, "pull": 9.0, "scale": 2.0}
    controller.load_state_dict([{"reward": "b", **stored}, {"reward": "a", **stored}])
    assert controller.weights().tolist() == [1, 9] and len(controller.state_dict()) == 1
    assert controller.update(batch([0] * 98, halves(4.1, 6.1)), 80, max_steps=100)[1] == pytest.approx(7, abs=0.2)


def test_a_bounded_reward_keeps_its_sizes_across_groups():
    rewards = batch([0, 1, 0, 1], [0, 1, 0, 7])
    controller = GoalController({"b": {"at_most": 1}}, ["a", "b"])
    scales = RunningScales(controller.column_called)
    scales.update(controller.table(rewards, {}, 0), 2)
    assert scales.of("ab").tolist() == pytest.approx([0, math.sqrt((0.5 + 24.5) / 2)])
    each = compute_advantages(rewards, 2, reward_scales=scales.of("ab")).reward_advantages
    assert each[3] / each[1] == pytest.approx([1, 7])
    for _ in range(99):
        scales.update(controller.table(torch.zeros(4, 2), {}, 0), 2)
    assert float(scales.of("ab")[1]) == pytest.approx(math.sqrt(12.5) / 4)
    with pytest.raises(ValueError, match="reward_scales must be 2 finite numbers"):
        compute_advantages(rewards, 2, reward_scales=[1, -1])


def test_named_weights_and_schedules():
    controller = GoalController({"a": {"weight": -2}, "b": {"weight": {"200": 0.5, 100: 0}}}, ["a", "b", "c"])
    assert [controller.weights(step).tolist() for step in (0, 150, 999)] == [[-2, 0, 1], [-2, 0.25, 1], [-2, 0.5, 1]]


def test_conditions():
    goals = {"d": {"only_if": "c"}, "c": {"only_if": {"a": 0.7, "b": 0}}, "b": {"only_if": ["a"]}}
    rewards = batch([0.7, 0.5, 0, NAN, 1], [0, 1, 1, 1, -1], [1] * 5, [2] * 5).float()
    gated = GoalController(goals, list("abcd")).gate(rewards.double())
    assert (~gated.isnan()).T.int().tolist() == [[1, 1, 1, 0, 1], [1, 1, 0, 0, 1], [1, 0, 0, 0, 0], [1, 0, 0, 0, 0]]


@pytest.mark.parametrize("seed", range(15))
def test_rescaling_or_shifting_a_reward_with_its_bound_changes_nothing(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    factor, shift, level = rng.choice([0.1, 7, 600, -3]), rng.uniform(-50, 50), rng.uniform(0.3, 0.7)
    plain = GoalController({"b": {"at_least": level}}, ["a", "b"])
    moved = GoalController({"b": {"at_least" if factor > 0 else "at_most": factor * level + shift}}, ["a", "b"])
    for _ in range(10):
        rewards = torch.rand(16, 2, generator=generator, dtype=torch.float64)
        changed = rewards * torch.tensor([1, factor]) + torch.tensor([0, shift], dtype=torch.float64)
        expected, actual = (
            compute_advantages(values, 4, controller.update(values), target_keep_fraction=0.5).advantages
            for controller, values in ((plain, rewards), (moved, changed))
        )
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_the_state_survives_json_and_the_docs_example_runs():
    first, second = (GoalController({"b": {"at_least": 5, "at_most": 6}}, ["a", "b"]) for _ in range(2))
    first.update(batch([0, 0, 0], [1.1, 4, 6]))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.weights().equal(first.weights()) and second.weights()[1] > 1
    assert docs.run_example("method.md", "GoalController")["weights"].tolist() == pytest.approx([1, -3.3], abs=0.05)


def watch(batches):
    watcher = TradeWatch()
    for rewards in batches:
        watcher.observe(["a", "b"], rewards, [1, 1])
        watcher.load_state_dict(json.loads(json.dumps(watcher.state_dict())))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("falls", "saturates"), [(True, True), (True, False), (False, True)])
def test_only_a_fall_beside_a_saturated_reward_gets_the_warning(warned, seed, falls, saturates):
    generator = torch.Generator().manual_seed(seed)
    chances = [(0.6 - falls * min(0.55, step / 100), 0.5 + saturates * min(0.5, step / 80)) for step in range(150)]
    watch([(torch.rand(16, 2, generator=generator) < torch.tensor(each)).double().repeat(2, 1) for each in chances])
    assert len(warned()) == len(warned('reward_goals: {"a": {at_least: 0.')) == (falls and saturates)
