import pytest

from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import standing

FLOOR, CEILING, BAND = parse_goals(
    {"floor": {"at_least": 10}, "ceiling": {"at_most": 10}, "band": {"at_least": 10, "at_most": 20}}
).values()


@pytest.mark.parametrize(
    ("goal", "mean", "word", "gap"),
    [
        (FLOOR, 12, "met", -2),
        (FLOOR, 10, "met", 0),
        (FLOOR, 9, "missed", 1),
        (CEILING, 12, "missed", 2),
        (BAND, 19, "met", -1),
        (BAND, 23, "missed", 3),
        (FLOOR, None, "missed", None),
    ],
)
def test_a_mean_against_its_bounds(goal, mean, word, gap):
    assert (standing(goal, mean).word, standing(goal, mean).gap) == (word, gap)


def test_a_tolerance_is_a_share_of_the_level():
    assert [standing(FLOOR, mean, tolerance=0.1).is_met for mean in (9.1, 8.9)] == [True, False]


def test_an_interval_across_a_bound_is_within_the_noise():
    intervals = [(9, 13), (10.5, 11.5), (11, 21), None]
    assert [standing(BAND, 11, each).is_within_noise for each in intervals] == [True, False, True, False]
