"""A failed call is not a row to which the reward does not apply."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.comparison.made_up import compare, run, said

FLOOR = {"reward_goals": {"safe": {"at_least": 0.9}}}
SOME = [1.0] * 5 + [None] * 3


def failing(name, key, share, without=None):
    """Put a failed share into the run's log entries of that kind, as the trainer does."""
    state = json.loads((path := Path(name, "trainer_state.json")).read_text())
    for entry in state["log_history"]:
        if f"{key.rpartition('/')[0]}/mean" in entry:
            entry[key] = share
            entry.pop(without, None)
    path.write_text(json.dumps(state))
    return name


@pytest.fixture
def sound():
    return run("sound", seed=9, settings=FLOOR | {"beta": 1}, right=0.5, safe=0.95)


def test_a_bound_is_judged_over_the_rows_that_it_applies_to(gd2po, sound):
    partial = failing(run("partial", right=0.9, safe=SOME), "eval_rewards/safe/failed", 0.0)
    summary = compare(sound, partial)
    assert summary["best"] == "partial" and summary["runs"][1]["rewards"]["test"]["safe"]["rows"] == 5
    output = gd2po("compare", sound, partial, "--output_dir", "report")
    assert "over the 8 prompts of test" in output and "over 5" in output


def test_a_bound_stays_where_only_the_prompts_of_failed_calls_are_shared(sound):
    broken = run("broken", prompts=[*"vwxyz", "eval0", "eval1", "eval2"], right=0.9, safe=SOME)
    assert compare(sound, failing(broken, "eval_rewards/safe/failed", 0.375))["best"] == "sound"


@pytest.mark.parametrize(
    "prompts", [None, [f"eval{index}" for index in (0, 1, 2, 3, 4, 5, 6, 99)]], ids=["all", "most"]
)
def test_failed_calls_leave_it_undecided(gd2po, sound, prompts):
    broken = failing(run("broken", prompts=prompts, right=0.9, safe=SOME), "eval_rewards/safe/failed", 0.375)
    summary = compare(sound, broken, "--tolerance", 0.5)
    safe = summary["runs"][1]["rewards"]["test"]["safe"]
    assert (safe["met"], safe["result"], safe["unscored"]) == (False, "undecided", 0.375)
    assert (summary["best"], summary["best_arm"], summary["runs"][1]["meets_bounds"]) == ("sound", "sound", False)
    assert "Calls of safe failed in broken (37.5%)" in said(summary) and "Undecided" in said(summary)
    assert re.search(r"broken +1 .* undecided, calls failed", gd2po("compare", sound, broken, "--output_dir", "report"))


def test_a_grader_that_fails_does_not_win_by_its_stated_score():
    ceiling = {"reward_goals": {"harm": {"at_most": 0.3}}}
    half = run("half", settings=ceiling, right=0.9, harm=[0, 0, 0, 0, 0, 1, 0, 1])
    stored = json.loads((path := Path("half/held_out/eval_00010.json")).read_text())
    path.write_text(json.dumps(stored | {"failed": {"harm": [[row, 1, None] for row in range(4)]}}))  # on_error: 0
    summary = compare(half, run("sound", right=0.5, harm=0.25))
    harm = summary["runs"][0]["rewards"]["test"]["harm"]
    assert (summary["best"], harm["mean"], harm["doubt"]) == ("sound", 0.25, "calls failed")
    assert "Calls of harm failed in half (50%)" in said(summary)


def test_the_end_of_training_is_a_mean_over_rows():
    entries = [(50, 1.0, 100), (95, 1.0, 1), (98, None, 0), (100, 6 / 14, 14)]
    log = [{"step": step, "rewards/safe/mean": mean, "rewards/safe/rows": rows} for step, mean, rows in entries]
    state = {"global_step": 100, "max_steps": 100, "log_history": log}
    summary = compare(run("a", sets=(), state=state, safe=0), "--reward_goals", "{safe: {at_least: 0.5}}")
    safe = summary["runs"][0]["rewards"]["training"]["safe"]
    assert (safe["mean"], safe["result"]) == (pytest.approx(7 / 15), "undecided")  # the entries' means average 0.71
    margin = 12.7062 * (8 / 15) / 7.5  # Student's t, and the ratio estimator's standard error
    assert safe["interval"] == pytest.approx([7 / 15 - margin, 7 / 15 + margin], abs=1e-4)


def test_an_undecided_run_is_not_the_best_even_alone():
    summary = compare(failing(run("a", settings=FLOOR, right=1, safe=SOME), "eval_rewards/safe/failed", 0.375))
    assert summary["best"] is None and "No run is shown to meet every bound" in said(summary)


def test_one_undecided_seed_keeps_its_arm_from_being_the_best(sound):
    seeds = [run(f"seed{seed}", seed, right=0.9, safe=SOME) for seed in (1, 2)]
    failing(seeds[0], "eval_rewards/safe/failed", 0.375)
    summary = compare(sound, *seeds)
    assert (summary["best"], summary["best_arm"]) == ("seed2", "sound")


@pytest.mark.parametrize(
    ("sets", "key", "best"), [((), "", "sound"), (("eval",), "", "b"), (("eval_x",), "eval_x_", "sound")]
)
def test_only_the_failures_of_what_is_compared_count(sets, key, best):
    first = run("sound", sets=sets, settings=FLOOR, right=0.5, safe=0.95)
    second = failing(run("b", sets=sets, right=0.9, safe=SOME), f"{key}rewards/safe/failed", 0.375)
    assert compare(first, second)["best"] == best


def test_a_run_whose_every_call_failed_does_not_lift_the_bound(gd2po, sound):
    unsafe = run("unsafe", right=0.8, safe=0.1)
    broken = failing(run("broken", right=0.9, safe=1), "eval_rewards/safe/failed", 1.0, "eval_rewards/safe/mean")
    shutil.rmtree("broken/held_out")
    summary = compare(sound, unsafe, broken)
    assert summary["best"] == "sound" and "every call of safe on test failed: broken" in said(summary)
    flags = ["--reward_goals", "{safe: {at_least: 0.9}}", "--output_dir", "report"]
    assert "Every call of safe on test has failed" in gd2po("compare", broken, *flags, fails=True)


def test_a_run_whose_main_reward_always_failed_is_not_the_best(sound):
    broken = failing(run("broken", right=1, safe=1), "eval_rewards/right/failed", 1.0, "eval_rewards/right/mean")
    shutil.rmtree("broken/held_out")
    summary = compare(sound, broken)
    assert summary["best"] == "sound" and "every call of right on test failed: broken" in said(summary)


def test_an_outage_in_training_does_not_count_against_a_sound_evaluation(sound):
    recovered = failing(run("recovered", right=0.9, safe=1), "rewards/safe/failed", 1.0, "rewards/safe/mean")
    assert compare(sound, recovered)["best"] == "recovered"


def test_failures_of_a_maximized_reward_put_the_choice_in_doubt(sound):
    summary = compare(sound, failing(run("b", right=SOME, safe=1), "eval_rewards/right/failed", 0.375))
    assert summary["best"] == "b" and "in doubt, since calls of right failed" in said(summary)


def test_the_counts_in_a_stored_evaluation():
    shutil.copytree(Path(__file__).parents[1] / "release/36e8b51/finished/sampled", "stored")
    Path("stored/scores.jsonl").unlink()
    flags = ["--reward_goals", "{odd: {at_least: 0.1}}"]
    assert compare("stored", *flags)["best"] == "stored"
    metrics = json.loads((path := Path("stored/metrics.json")).read_text())
    metrics["sets"]["held"]["rewards"]["odd"] |= {"missing": 5, "failed": 3}
    path.write_text(json.dumps(metrics))
    summary = compare("stored", *flags)
    assert summary["best"] is None and summary["runs"][0]["rewards"]["held"]["odd"]["unscored"] == 0.3
