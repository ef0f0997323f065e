import json
import math
import random

import pytest
import torch

from gd2po_trl import compute_advantages
from gd2po_trl.advantages import GoalController
from gd2po_trl.goals.ranking import goal_score
from gd2po_trl.goals.standing import Measured, goal_metrics
from gd2po_trl.goals.watch import BATCHES_AT_CAP, BATCHES_WITHOUT_PROGRESS, GoalWatch
from tests.support import docs

NAN = math.nan


def batch(*columns):
    return torch.tensor(columns, dtype=torch.float64).T


def steps(goal, *batches, reward_weights=None):
    """The second reward's weight after each of its batches."""
    controller = GoalController({"b": goal}, ["a", "b"])
    return [controller.update(batch([0] * len(b), b), 0, reward_weights)[1].item() for b in batches]


def test_a_floor_by_hand():
    # Each batch has the std 2, so the gaps are 0.5, 1 (clipped), −0.25 and −1, and held is 1.05, 1.15, 1.125 and 1.025.
    weights = steps({"at_least": 5}, [2, 4, 6], [-2, 0, 2], [3.5, 5.5, 7.5], [8, 10, 12], [3, 5, 7])
    assert weights == pytest.approx([3.05, 5.15, 0.125, 0, 1.025])


def test_a_ceiling_by_hand_in_units_of_the_largest_maximized_weight():
    assert steps({"at_most": 3}, [2, 4, 6], [1, 3, 5], reward_weights=torch.tensor([-2, 9])) == pytest.approx(
        [-6.1, -2.1]
    )


def test_a_band_pushes_towards_its_inside_and_a_weight_is_where_it_starts():
    assert steps({"at_least": 5, "at_most": 9}, [2, 4, 6], [5, 7, 9], [8, 10, 12]) == pytest.approx([3.05, 0, -2.85])
    assert steps({"at_most": 4, "weight": -3}, [2, 4, 6], reward_weights=torch.tensor([2, 1])) == pytest.approx([-3])


def test_too_few_values_change_nothing_and_a_constant_gives_no_nan():
    assert steps({"at_least": 5}, [NAN, NAN], [2, 4, 6], [NAN, 9], [NAN, NAN]) == pytest.approx([1, 3.05, 3.05, 3.05])
    assert steps({"at_least": 1}, [0, 0], [1, 1], [2, 2]) == pytest.approx([5.1, 1.1, 0])
    assert steps({"at_least": 0.7}, [float(torch.tensor(0.7))] * 3) == [1]  # float32 rounds it down
    assert steps({"at_least": 1}, *[[0, 0]] * 600, [2, 2])[-2:] == pytest.approx([50, 45.9])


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
    assert docs.run_example("goals.md", "GoalController")["weights"].tolist() == pytest.approx([1, -3.05])


def test_gaps_and_the_ranking_of_models():
    controller = GoalController({"b": {"at_least": 0.9}, "c": {"at_least": 100, "at_most": 600}}, list("abc"))
    controller.update(batch([0, 0, 0], [0, 0.5, 1], [400, 500, 600]))
    assert goal_metrics(controller.goals, {"rewards/b/mean": 0.8, "rewards/c/mean": 550}) == pytest.approx(
        {"gd2po/goal_gap/b": 0.1, "gd2po/goal_gap/c": -50, "gd2po/goals_met": 0.5}
    )
    best_first = [(5, 0.9, 600), (4, 1, 200), (-900, 1, 200), (99, 0.9, 610), (99, 0.8, 500), (99, 0.8, 610)]
    scores = [
        goal_score(controller, torch.ones(3), [dict(zip("abc", map(Measured, means), strict=True))])
        for means in best_first
    ]
    assert scores == sorted(set(scores), reverse=True) and scores[3:] == pytest.approx([-0.1, -0.2, -0.3])


def test_a_model_whose_grader_has_failed_ranks_below_one_that_meets_its_bound():
    controller = GoalController({"b": {"at_least": 0.9}}, list("ab"))
    best_first = [(0, Measured(0.9)), (9, Measured(1, unscored=0.3)), (9, Measured(None, unscored=1))]
    scores = [goal_score(controller, torch.ones(2), [{"a": Measured(a), "b": b}]) for a, b in best_first]
    assert scores == [1, -0.3, -1]


def watch(goals, batches):
    controller = GoalController(goals, ["a", "b"])
    watcher = GoalWatch(controller)
    for rewards in batches:
        controller.update(rewards)
        watcher.observe(rewards, controller.maximized_weights().tolist())
        watcher.load_state_dict(json.loads(json.dumps(watcher.state_dict())))


@pytest.mark.parametrize(("start", "count"), [(1, BATCHES_WITHOUT_PROGRESS + 2), (50, BATCHES_AT_CAP)])
def test_a_bound_out_of_reach_gets_one_warning_with_the_best_value(warned, start, count):
    goals = {"b": {"at_least": 9, "weight": start}}
    batches = [batch([0, 1], [0, 1]), batch([0, 1], [1, 2]), *[batch([0, 1], [0, 1])] * 300]
    watch(goals, batches[: count - 1])
    assert warned() == []
    watch(goals, batches)
    assert len(warned()) == len(warned("on 'b' seems out of reach")) == len(warned("the best batch had 1.5.")) == 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("falls", "saturates"), [(True, True), (True, False), (False, True)])
def test_only_a_fall_beside_a_saturated_reward_gets_the_warning(warned, seed, falls, saturates):
    generator = torch.Generator().manual_seed(seed)
    chances = [(0.6 - falls * min(0.55, step / 100), 0.5 + saturates * min(0.5, step / 80)) for step in range(150)]
    watch(
        None, [(torch.rand(16, 2, generator=generator) < torch.tensor(each)).double().repeat(2, 1) for each in chances]
    )
    assert len(warned()) == len(warned('reward_goals: {"a": {at_least: 0.')) == (falls and saturates)
