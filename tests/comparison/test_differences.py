"""Arms, pairing, and what counts as noise."""

import random

import pytest
from scipy import stats

from gd2po_trl.evaluation import intervals
from tests.comparison.made_up import compare, gap, run, said

BY_SEED = [0.2, 0.5, 0.8]


def arm(name, values, first_seed=1):
    return [run(f"{name}{s}", s, settings={"beta": name}, right=v) for s, v in enumerate(values, first_seed)]


def test_runs_that_differ_only_in_their_seed_are_one_arm():
    quiet = {"run_name": "x", "logging_steps": 7, "env": {"WANDB_NAME": "x"}}
    runs = [
        run("a1", 1, settings={"beta": 0, "top_p": 1, **quiet}, right=0.1),
        run("b1", 1, settings={"beta": 1, "top_p": 1}, right=0.2),
        run("a2", 2, settings={"beta": 0, "top_p": 1}, right=0.3),
        run("again", 2, settings={"beta": 0, "top_p": 1}, right=0.4),
    ]
    arms = compare(*runs)["arms"]
    assert [(each["arm"], each["settings"]) for each in arms] == [
        ("a{1,2}", {"beta": 0}),
        ("b1", {"beta": 1}),
        ("again", {"beta": 0}),
    ]
    assert arms[0]["rewards"]["test"]["right"]["interval"] == pytest.approx(stats.t.interval(0.95, 1, 0.2, 0.1))


def test_a_setting_that_one_lacks_is_named_when_nothing_else_differs():
    summary = compare(run("a", 1, settings={"x": 1}, right=0), run("b", 2, settings={"x": 1, "dtype": "half"}, right=1))
    assert [each["settings"] for each in summary["arms"]] == [{}, {"dtype": "half"}]


def test_pairing_by_seed_finds_what_the_spread_of_the_seeds_hides():
    higher = [0.25, 0.56, 0.84]
    paired = gap(compare(*arm("a", BY_SEED), *arm("b", higher)), "right")
    assert paired["interval"] == pytest.approx(tuple(stats.ttest_rel(higher, BY_SEED).confidence_interval()))
    assert (paired["paired_by"], paired["within_noise"]) == ("seed", False)
    summary = compare("a1", "a2", "a3", *arm("c", higher, first_seed=4))
    assert (gap(summary, "right")["paired_by"], gap(summary, "right")["within_noise"]) == (None, True)
    assert "Every difference of c{4,5,6} from a{1,2,3} is within the noise" in said(summary)


def test_a_lone_run_varies_as_the_seeds_of_the_other_arm_do():
    found = gap(compare(*arm("a", BY_SEED), *arm("b", [0.9])), "right")
    assert found["interval"] == pytest.approx(tuple(stats.ttest_ind([0.9], BY_SEED).confidence_interval()))


def test_single_runs_are_paired_by_prompt_in_any_order():
    rng = random.Random(0)
    before = [rng.gauss(0, 1) for _ in range(30)]
    after, prompts = [value + rng.gauss(0.1, 0.05) for value in before], [f"p{index}" for index in range(30)]
    summary = compare(run("a", prompts=prompts, right=before), run("b", prompts=prompts[::-1], right=after[::-1]))
    found = gap(summary, "right")
    assert found["interval"] == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert (found["paired_by"], found["within_noise"]) == ("prompt", False) and "one seed each" in said(summary)


def test_seeds_that_tie_are_no_surer_than_the_prompts():
    lower, higher = [1, 0, 0, 0, 0, 0, 1, 1], [0, 1, 1, 0, 0, 0, 1, 1]
    summary = compare(*arm("a", [lower, lower]), *arm("b", [higher, higher]))
    expected = stats.ttest_rel(higher, lower).confidence_interval()
    assert gap(summary, "right")["interval"] == pytest.approx(tuple(expected)) and gap(summary, "right")["within_noise"]
    assert summary["arms"][0]["rewards"]["test"]["right"]["interval"] == pytest.approx(intervals.share(lower).interval)
    assert compare(*arm("c", [lower, higher]))["arms"][0]["rewards"]["test"]["right"]["interval"] == [0, 1]


def test_two_prompts_that_agree_prove_nothing():
    assert gap(compare(run("a", right=[0, 0]), run("b", right=[1, 1])), "right")["within_noise"] is None


def test_newcombes_worked_example():
    first, second = intervals.share([1] * 56 + [0] * 14), intervals.share([1] * 48 + [0] * 32)
    assert intervals.difference(first, second).interval == pytest.approx((0.0524, 0.3339), abs=1e-4)
