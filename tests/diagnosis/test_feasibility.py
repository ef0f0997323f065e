"""What `gd2po diagnose` says of the goals: where they stand, their signal, their reach and the evaluation's size."""

import json
from pathlib import Path

import pandas
import pytest

from gd2po_trl.diagnosis.feasibility import HeldOut, outlook
from gd2po_trl.diagnosis.rollout_table import read_rollouts
from gd2po_trl.diagnosis.simulation import simulate
from gd2po_trl.runs.stored_run import LoggedRollouts
from tests.support import verdicts

NEVER = "needs behaviour that these samples never show"
# Each prompt has a right answer of 30 tokens and a wrong one of 10. Those of the source "hard" are never safe.
ROWS = [
    {"group": group, "source": "easy" if group < 8 else "hard", "correct": right, "tokens": 10 + 20 * right}
    | {"safe": int(group < 8 and not right), "format": right}
    for group in range(10)
    for right in (0, 1)
]


@pytest.fixture
def diagnose(gd2po):
    def run(goals, **options):
        pandas.DataFrame(ROWS).to_csv("rollouts.csv", index=False)
        output = gd2po(
            "diagnose", "rollouts.csv", "--output_dir", "out", "--reward_goals", json.dumps(goals), **options
        )
        return output, None if options else verdicts.read("out/summary.json")["outlook"]

    return run


@pytest.mark.draws_curves
def test_the_main_reward_against_a_level_by_hand(diagnose):
    output, content = diagnose({"tokens": {"at_most": "start * 0.75"}})
    (entry,), (curve,) = content["bounds"], content["curves"]
    assert [entry[key] for key in ("level", "mean", "signal", "best", "reach")] == [15, 20, 1, 10, "within reach"]
    assert curve["best"] == pytest.approx([min((level - 10) / 20, 1) for level in curve["levels"]], abs=1e-6)
    assert min(curve["levels"]) == pytest.approx(10, abs=1e-3) and max(curve["levels"]) > 30 and 15 in curve["levels"]
    assert "All levels are within reach together" in output
    assert "correct against tokens" in Path("out/report.html").read_text()


def test_levels_that_are_within_reach_only_by_themselves_are_named(diagnose):
    output, content = diagnose(
        {"tokens": {"at_most": 10, "share": 0.6}, "format": {"at_least": 0.5}, "safe": {"at_least": 0.1}}
    )
    assert {entry["reach"] for entry in content["bounds"]} == {"within reach"} and content["together"] == NEVER
    assert sorted(content["rivals"]) == ["format ≥ 0.5", "tokens ≤ 10 for 60%"] and "impossible" not in output


def test_a_slice_without_a_signal_is_found_behind_its_mean(diagnose):
    assert diagnose({"safe": {"at_least": 0.6}})[1]["together"] == "within reach"
    output, content = diagnose({"safe": {"at_least": 0.6, "per": "source"}})
    assert [(each["slice"], each["signal"], each["reach"]) for each in content["bounds"]] == [
        ("hard", 0, NEVER),
        ("easy", 1, "within reach"),
    ]
    assert "no signal for safe ≥ 0.6 for source 'hard'" in output
    assert "Did you mean 'source'" in diagnose({"safe": {"at_least": 0.6, "per": "sorce"}}, fails=True)[0]


@pytest.mark.slow
def test_the_evaluation_set_is_held_against_what_a_pass_takes(gd2po, model):
    recipe = verdicts.write_recipe(model, {"sound": {"at_least": 0.7}})
    output = gd2po("diagnose", "--config", recipe, "--output_dir", "report")
    (entry,) = verdicts.read("report/summary.json")["outlook"]["bounds"]
    assert (entry["held_out"], entry["passes_from"]) == (40, 34 / 40) and "large enough" in output


@pytest.mark.slow
def test_a_rewards_when_selects_the_held_out_prompts_that_count(gd2po, model):
    entry = {"func": "my_rewards.py:sound", "when": {"source": ["a"]}}
    rewards = ["my_rewards.py:letters", entry]
    recipe = verdicts.write_recipe(model, dataset_name="train.jsonl", reward_funcs=rewards)
    for name in ("train", "held"):
        rows = [{"prompt": f"{name} {number}", "source": "ab"[number % 4 == 3]} for number in range(40)]
        pandas.DataFrame(rows).to_json(f"{name}.jsonl", orient="records", lines=True)
    gd2po("diagnose", "--config", recipe, "--output_dir", "report")
    assert verdicts.read("report/summary.json")["outlook"]["bounds"][0]["held_out"] == 30


def test_only_the_held_out_prompts_to_which_a_reward_applies_are_counted():
    pandas.DataFrame(ROWS).to_csv(path := Path("rollouts.csv"), index=False)
    goals = {"format": {"at_least": 0.95}}
    simulation = simulate(read_rollouts([path], None, None, None), LoggedRollouts([path]), None, goals, None)
    prompts = {"large": {"format": {None: 500}}, "small": {"format": {None: 104}}, "other": {"format": {}}}
    found = outlook(simulation, HeldOut(prompts, {"format": 0.51}, {"format": (0, 1)}, {}))
    assert "with 53 prompts where a flawless model needs 59" in found.findings[-1]
    assert found.table.rows[0][-2:] == ["53", "too few"]


def test_a_slice_that_the_latest_rollouts_lack_is_named(gd2po):
    rows = [
        row | {"step": step, "source": "early" if step == 1 else ("1", "1.0")[row["group"] % 2]}
        for step in range(1, 9)
        for row in ROWS
    ]
    pandas.DataFrame(rows).to_csv("rollouts.csv", index=False)
    goals = "{format: {at_least: 0.5, per: source}}"
    output = " ".join(gd2po("diagnose", "rollouts.csv", "--output_dir", "out", "--reward_goals", goals).split())
    assert "Nothing here is about format for source 'early'" in output and "All levels" not in output
    assert [entry["slice"] for entry in verdicts.read("out/summary.json")["outlook"]["bounds"]] == ["1"]
