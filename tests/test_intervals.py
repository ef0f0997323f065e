import pytest

from gd2po_trl.evaluation import intervals


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (5, 2.776), (6, 2.571), (31, 2.042)])
def test_students_interval(count, quantile):
    values = [1, -1] + [0] * (count - 2)
    assert intervals.mean(values).interval[1] == pytest.approx(quantile * (2 / (count - 1) / count) ** 0.5, rel=2e-3)


def test_a_reward_of_zeros_and_ones_gets_wilsons_interval():
    assert intervals.of_reward([1.0] * 3 + [0.0] * 5).interval == pytest.approx((0.1368, 0.6943), abs=1e-4)
    assert intervals.of_reward([0.0] * 8).interval == pytest.approx((0, 0.3244), abs=1e-4)
    assert intervals.of_reward([2.0] * 3 + [0.0] * 5).interval == pytest.approx((-0.1154, 1.6154), abs=1e-4)
    assert (intervals.of_reward([]), intervals.of_reward([0.5, 0.5])) == ((None, None), (0.5, (0.5, 0.5)))
