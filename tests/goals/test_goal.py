from gd2po_trl.goals.goal import Goal


def test_a_tolerance_is_a_share_of_the_level():
    assert Goal.of_levels({"at_least": 10, "at_most": 20}).loosened(0.1).levels == {"at_least": 9, "at_most": 22}


def test_no_value_is_rounded_to_its_level():
    shown = map(Goal.of_levels({"at_most": 0.05}).show, (0.05004, 0.049996, 0.05, 0.0312, 12345.6))
    assert list(shown) == ["0.05004", "0.049996", "0.05", "0.0312", "12346"]
