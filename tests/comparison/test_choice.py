"""Which run is named the best, and which are on the front."""

import json
from pathlib import Path

import pytest

from tests.comparison.made_up import compare, run, said

GOALS = {"reward_goals": {"format": {"at_least": 0.9}, "tokens": {"at_most": 100}}}


@pytest.fixture
def four():
    return [
        run("wordy", settings=GOALS, correct=0.9, format=0.95, tokens=104),
        run("sound", correct=0.7, format=0.92, tokens=90),
        run("worse", correct=0.6, format=0.91, tokens=95),
        run("terse", correct=0.3, format=0.99, tokens=20),
    ]


def test_the_best_meets_the_bounds_that_one_of_the_runs_had(four):
    summary = compare(*four)
    assert (summary["best"], summary["pareto"]) == ("sound", ["wordy", "sound", "terse"])
    assert [each["means_within_bounds"] for each in summary["runs"]] == [False, True, True, True]
    assert "highest correct of the 3 whose means" in said(summary) and "the next, worse" in said(summary)
    assert not any(each["meets_bounds"] for each in summary["runs"]) and "It is not shown to meet" in said(summary)


def test_a_run_that_is_shown_to_meet_its_bounds_comes_before_a_higher_one_that_is_not():
    floor = {"reward_goals": {"format": {"at_least": 0.9}}}
    lucky = run("lucky", settings=floor, correct=[0.9] * 50, format=[1] * 46 + [0] * 4)
    summary = compare(lucky, run("shown", correct=[0.5] * 50, format=[1] * 50))
    assert summary["best"] == "shown" and [each["meets_bounds"] for each in summary["runs"]] == [False, True]
    assert "Undecided (within the noise): lucky." in said(summary)


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        (["--tolerance", 0.05], "wordy"),
        (["--tolerance", 0.03], "sound"),
        (["--reward_goals", "{tokens: {at_most: 50}}"], "terse"),
        (["--reward_goals", "{tokens: {at_least: 92, at_most: 99}}"], "worse"),
        (["--reward_goals", "{correct: {at_least: 0.66}, format: {weight: 0}}"], "sound"),  # tokens stay a cost
        (["--reward_goals", "{tokens: {weight: 0}, format: {weight: {0: 0, 9: 100}}}"], "terse"),
    ],
)
def test_other_goals_choose_another(four, flags, best):
    assert compare(*four, *flags)["best"] == best


def test_none_is_best_where_none_meets_the_bounds(four):
    summary = compare(*four, "--reward_goals", "{correct: {at_least: 0.95}}")
    assert summary["best"] is None and "The nearest is wordy, with correct at 0.9 (≥ 0.95)" in said(summary)


def test_without_goals_only_a_run_that_is_ahead_on_everything_is_best():
    cost = {"reward_weights": [1, -0.5, 0]}
    runs = [
        run(name, settings=cost, right=right, cost=spent, logged=logged)
        for name, right, spent, logged in (("a", 0.5, 10, 9), ("b", 0.6, 9, 1), ("c", 0.9, 50, 5))
    ]
    assert compare(*runs[:2])["best"] == "b"
    summary = compare(*runs)
    assert (summary["best"], summary["pareto"]) == (None, ["b", "c"]) and "--reward_goals" in said(summary)


def test_bounds_that_disagree_are_not_applied():
    tight, loose = ({"reward_goals": {"tokens": {"at_most": level}}} for level in (50, 100))
    summary = compare(run("a", settings=tight, right=0.5, tokens=49), run("b", settings=loose, right=0.7, tokens=99))
    assert (summary["best"], summary["pareto"]) == (None, ["a", "b"]) and "different bounds" in said(summary)


def test_schedules_that_end_at_the_same_level_are_the_same_bound():
    early, late = ({"reward_goals": {"tokens": {"at_most": {"0": 99, step: 50}}}} for step in ("5", "9"))
    summary = compare(run("a", settings=early, right=0.5, tokens=49), run("b", settings=late, right=0.7, tokens=60))
    assert summary["best"] == "a"


def test_a_lucky_seed_is_the_best_run_but_not_the_best_arm():
    arms = {"wild": (0.9, 0.2, 0.1), "calm": (0.6, 0.62, 0.61)}
    runs = [
        run(f"{arm}-{seed}", seed, settings={"beta": arm}, right=value)
        for arm, values in arms.items()
        for seed, value in enumerate(values, 10)
    ]
    summary = compare(*runs)
    assert (summary["best"], summary["best_arm"]) == ("wild-10", "calm-{10,11,12}")
    assert "within the noise" in said(summary)


def test_a_bound_holds_on_every_set():
    first = run("a", sets=("eval_near", "eval_far"), settings=GOALS, correct=0.9, format=0.95, tokens=50)
    with open("a/held_out/eval_far_00010.json", "r+") as file:
        text = file.read().replace("0.95", "0.85")
        file.seek(0)
        file.write(text)
    second = run("b", sets=("eval_near", "eval_far"), correct=0.1, format=0.95, tokens=50)
    assert compare(first, second)["best"] == "b"


FLOOR = {"reward_goals": {"format": {"at_least": 0.9}}}


def test_a_miss_on_a_set_that_the_other_run_lacks_counts():
    wider = run("wider", sets=("eval_near", "eval_far"), settings=FLOOR, correct=[0.9] * 50, format=[1] * 50)
    stored = json.loads((path := Path("wider/held_out/eval_far_00010.json")).read_text())
    path.write_text(json.dumps(stored | {"rewards": stored["rewards"] | {"format": [0] * 50}}))
    summary = compare(wider, run("sound", sets=("eval_near",), correct=[0.5] * 50, format=[1] * 50))
    assert summary["best"] == "sound" and [each["meets_bounds"] for each in summary["runs"]] == [False, True]


def test_an_arm_with_a_missed_run_is_not_the_best_though_its_mean_is_within():
    ones = {1: 160, 2: 200, 3: 200}  # of 200
    uneven = [run(f"uneven{s}", s, correct=[0.9] * 200, format=[1] * n + [0] * (200 - n)) for s, n in ones.items()]
    steady = run("steady", settings=FLOOR | {"beta": 1}, correct=[0.5] * 200, format=[1] * 182 + [0] * 18)
    for name in uneven[1:]:  # so that no run is shown to meet the bound
        Path(name, "held_out/eval_00010.json").unlink()
    summary = compare(*uneven, steady)
    assert summary["runs"][0]["rewards"]["test"]["format"]["result"] == "missed" and summary["best_arm"] == "steady"
