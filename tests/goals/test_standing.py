import pytest

from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import GREEDY, NO_RANGE, ONLY_LOGGED, Limits, Measured, errors, standing

FLOOR, CEILING, BAND = parse_goals(
    {"floor": {"at_least": 10}, "ceiling": {"at_most": 10}, "band": {"at_least": 10, "at_most": 20}}
).values()


def around(mean, margin=1, prompts=100, is_exact=True, **more):
    return Limits(mean, (mean - margin, mean + margin), prompts, is_exact, **more)


@pytest.mark.parametrize(
    ("goal", "limits", "result", "gap"),
    [
        (FLOOR, around(12), "met", -2),
        (FLOOR, around(11), "met", -1),
        (FLOOR, around(10.5), "undecided, within the noise", -0.5),
        (FLOOR, around(9), "undecided, within the noise", 1),
        (FLOOR, around(8), "missed", 2),
        (CEILING, around(12), "missed", 2),
        (BAND, around(18), "met", -2),
        (BAND, around(19.5), "undecided, within the noise", -0.5),
        (BAND, around(23), "missed", 3),
        (FLOOR, Limits(None), "undecided, no values", None),
        (FLOOR, Limits(12, has_failures=True), "undecided, calls failed", -2),
        (FLOOR, Limits(12, has_failures=True, obstacle=NO_RANGE), "undecided, no range", -2),
        (FLOOR, around(12, is_exact=False, obstacle=ONLY_LOGGED), "undecided, only its mean is stored", -2),
        (FLOOR, around(8, is_exact=False, obstacle=ONLY_LOGGED), "missed", 2),
        (FLOOR, around(8, prompts=4, is_exact=False, obstacle=ONLY_LOGGED), "undecided, only its mean is stored", 2),
        (FLOOR, around(12, obstacle=GREEDY), "undecided, decoded greedily", -2),
        (FLOOR, around(8, obstacle=GREEDY), "missed", 2),
    ],
)
def test_an_interval_against_its_bounds(goal, limits, result, gap):
    assert (str(standing(goal, limits)), standing(goal, limits).gap) == (result, gap)


def test_only_the_limit_that_could_fail_a_bound_divides_the_error():
    cases = [(FLOOR, 12), (CEILING, 12), (BAND, 15), (BAND, 5), (BAND, 25)]
    found = [tuple(round(each, 4) for each in errors(goal, mean, 5, 0.95)) for goal, mean in cases]
    assert found == [(0.05, 0.01), (0.01, 0.05), (0.05, 0.05), (0.05, 0.01), (0.01, 0.05)]


def test_limits_are_read_back_from_a_log_entry():
    limits = around(12, is_exact=True)
    assert Measured.logged(limits.as_metrics("rewards/x"), "rewards/x").limits == limits
    by_student = Measured.logged(around(12, is_exact=False).as_metrics("rewards/x"), "rewards/x")  # as 8cfaecc logged
    assert str(standing(FLOOR, by_student.limits)) == "undecided, no range"


def test_a_tolerance_is_a_share_of_the_level():
    assert [bound.level for bound in BAND.loosened(0.1).bounds] == [9, 22]


def test_no_value_is_rounded_to_its_level():
    (goal,) = parse_goals({"cost": {"at_most": 0.05}}).values()
    shown = [goal.show(value) for value in (0.05004, 0.049996, 0.05, 0.0312, 12345.6)]
    assert shown == ["0.05004", "0.049996", "0.05", "0.0312", "12346"]
