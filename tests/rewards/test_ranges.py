from functools import wraps

import pytest
import trl.rewards

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Judge, Reward, tool_format_reward
from gd2po_trl.rewards.ranges import range_of


def ranges(reward):
    return [range_of(column, 64) for column in reward.columns]


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("tool_correctness_reward", {}, (-3, 3)),
        ("think_length_reward", {"target_words": 5}, (0, 1)),
        ("completion_length", {}, (0, 64)),
        ("think_format_reward", {}, (0, 1)),
        ("get_soft_overlong_punishment", {}, (-1, 0)),
        ("get_repetition_penalty_reward", {"max_penalty": -0.5}, (-0.5, 0)),
    ],
)
def test_built_in_rewards_know_their_ranges(name, args, expected):
    assert ranges(Reward(name, args=args)) == [expected]


def test_a_judge_knows_its_range():
    judges = (
        Judge("model", {"a": "Good?"}, base_url="http://127.0.0.1:9/v1", on_refusal=each) for each in ("worst", -1)
    )
    assert [ranges(judge) for judge in judges] == [[(0, 1)], [(-1, 1)]]


@pytest.mark.parametrize("built_in", [tool_format_reward, trl.rewards.think_format_reward])
def test_a_users_wrapper_may_change_the_values_so_it_has_no_range(built_in):
    @wraps(built_in)
    def doubled(**kwargs):
        return [2 * score for score in built_in(**kwargs)]

    assert ranges(Reward(doubled)) == [None]


def test_a_range_is_for_all_keys_or_for_some():
    def both(completions, **_):
        return [{"a": 1, "b": 2} for _ in completions]

    assert ranges(Reward(both, keys=["a", "b"], range=[0, 5])) == [(0, 5), (0, 5)]
    assert ranges(Reward(both, keys=["a", "b"], range={"b": (1, 2)})) == [None, (1, 2)]
    for wrong in ({"c": (0, 1)}, 5, "01", (0, 1, 2), (0, float("inf")), (1, 1), (0, "1")):
        with pytest.raises(UserError, match="'both': range"):
            Reward(both, keys=["a", "b"], range=wrong)
    assert ranges(Reward(both, keys=["a", "b"], range={"a": (0, 1)}, clip={"b": (3, 4)})) == [(0, 1), (3, 4)]
    with pytest.raises(UserError, match="only one of `range` and `clip`"):
        Reward(both, keys=["a", "b"], range=(0, 1), clip={"b": (3, 4)})
