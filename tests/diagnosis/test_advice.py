import itertools
import json
import random
import statistics
from pathlib import Path

import pytest
import torch
import yaml

from gd2po_trl import compute_advantages
from gd2po_trl.advantages.conflict_stats import conflict_stats, conflicts_by_chance
from gd2po_trl.rewards import completion_length
from tests.support import processes, runs

pytestmark = pytest.mark.slow


def table(make_row, count=2000, seed=0):
    rng = random.Random(seed)
    return json.dumps([{"group": row // 4, **make_row(rng)} for row in range(count)])


def printed_goals(summary):
    return yaml.safe_load(summary["printed"][summary["printed"].rindex("\nreward_goals:") :])["reward_goals"]


def test_chance_is_the_mean_over_every_way_to_deal_the_rewards_out():
    first, second, groups = [1.0, 0, 0, 2], [0.0, 5, 1, 2], torch.zeros(4, dtype=torch.long)
    results = [compute_advantages(torch.tensor([first, dealt]).T, 4) for dealt in itertools.permutations(second)]
    rates = [conflict_stats(result, groups).conflict_rate for result in results]
    chance = conflicts_by_chance(results[0], groups)
    assert [chance.conflict_rate, float(chance.pair_conflict_rate[0, 1])] == pytest.approx(
        [statistics.fmean(rates)] * 2
    )
    assert float(chance.pair_error[0, 1]) == pytest.approx(statistics.pstdev(rates))


@pytest.mark.parametrize(("count", "seed"), [(40, 0), (2000, 2)])
def test_unrelated_rewards_do_not_fight(diagnose, count, seed):
    summary = diagnose("a.json", content=table(lambda rng: {f"r{n}": rng.gauss(0, 1) for n in range(4)}, count, seed))
    assert "fight" not in summary["printed"] and summary["by_chance"]["conflict_rate"] == pytest.approx(0.87, abs=0.03)


def test_advice_for_many_rewards_and_a_starved_one_does_what_it_says(diagnose):
    summary = diagnose("a.json", content=table(lambda rng: {f"r{n}": rng.gauss(0, 1) for n in range(6)}))
    assert "would starve" in summary["printed"] and "--target_keep_fraction 0.5" in summary["printed"]
    suggested = summary["printed"].split("--snr_threshold ")[1].split(",")[0]
    after = diagnose("a.json", "--snr_threshold", suggested)
    assert 0.5 <= after["keep_fraction"]["snr"] < 0.58 and "would starve no reward" in after["printed"]
    assert "higher weight" not in summary["printed"]


@pytest.mark.parametrize("level", [9, "start + 8"])
def test_under_a_bound_the_filter_drops_nothing_as_in_training(diagnose, level):
    opposed = [[0.0, 3.0], [1.0, 2.5], [2.0, 0.0], [4.0, 1.0]]  # each conflicts, with an SNR of its own
    rewards = [*opposed, *[[1.0, 1.0]] * 12]
    rows = [{"group": n // 4, "a": a, "b": b} for n, (a, b) in enumerate(rewards)]
    flags = ["--reward_goals", json.dumps({"b": {"at_least": level}}), "--reward_weights", 1, 1]
    summary = diagnose("a.json", *flags, content=json.dumps(rows))
    values = torch.tensor(rewards).double()
    scales = [0, float(values[:, 1].view(4, 4).var(1).mean().sqrt())]  # b has a bound
    trained = compute_advantages(values, 4, reward_scales=scales, target_keep_fraction=1)
    assert summary["keep_fraction"] == {"hard": 12 / 16, "snr": 1} and "drops nothing" in summary["printed"]
    assert summary["snr_threshold"] == pytest.approx(trained.snr_threshold)


def test_flat_groups_are_explained_and_not_dropped(diagnose):
    printed = diagnose("a.json", content=table(lambda rng: {name: rng.random() < 0.05 for name in "ab"}))["printed"]
    assert "of the groups are flat" in printed and "drop_flat_groups" not in printed


def test_it_ends_with_goals_that_do_what_it_says(diagnose):
    def row(rng):
        correct = rng.random() < 0.5
        return {
            "style: x": rng.gauss(0, 1) - 2 * correct,
            "correct": correct,
            "format": rng.random() < 0.7,
            "tokens": rng.randint(500, 700),
        }

    summary = diagnose("a.json", content=table(row))
    assert "style: x and correct fight most" in summary["printed"]
    expected = {
        "style: x": {"only_if": "correct"},
        "format": {"at_least": 0.95},
        "tokens": {"at_most": pytest.approx(600, abs=5)},
    }
    assert printed_goals(summary) == summary["suggested_goals"] == expected
    after = diagnose("a.json", "--reward_goals", json.dumps(summary["suggested_goals"]))
    assert f"Under them {after['conflict_rate']:.0%} of these" in summary["printed"]
    assert f"would keep {after['keep_fraction']['snr']:.0%} (now" in summary["printed"]
    assert after["pair_conflict_rate"]["style: x"]["correct"] < summary["pair_conflict_rate"]["style: x"]["correct"] / 2
    assert "reward_goals:" in Path("report/report.html").read_text(encoding="utf-8")
    assert "Did you mean 'format'" in diagnose("a.json", "--reward_goals", "{formt: {weight: 2}}", fails=True)


def test_a_runs_and_a_recipes_goals_are_applied(gd2po, diagnose, model):
    goals = {"small": {"at_most": -5, "only_if": {"letters": 3}}}
    recipe = processes.write_recipe(
        model,
        reward_goals=goals,
        log_completions=True,
        num_completions_to_print=0,
        max_steps=1,
        per_device_train_batch_size=32,
    )
    gd2po("train", "--config", recipe)
    logged, summary = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0], diagnose("out")
    assert summary["reward_weights"] == [1, logged["gd2po/weight/small"]] and printed_goals(summary) == goals
    for name in ("conflict_rate", "conflict_snr", "snr_threshold"):
        assert summary[name] == pytest.approx(logged[f"gd2po/{name}"])
    assert summary["keep_fraction"]["snr"] == pytest.approx(logged["gd2po/keep_fraction"])
    assert diagnose("--config", recipe)["reward_weights"] == pytest.approx([1, -5.7], abs=0.1)
    late = diagnose("--config", recipe, "--reward_goals", "{small: {at_most: {0: 99, 9: -5}}}")
    assert late["reward_weights"][1] < -4  # as at its last level
    assert diagnose("out", "--rewards", "small")["reward_goals"] == {}


def test_costs_get_ceilings_that_are_met_now(diagnose):
    def row(rng):
        return {
            "harmless": rng.random(),
            "unsafe": rng.random() < 0.05,
            "latency": rng.random(),
            "format": 1,
            "acc": rng.random(),
        }

    summary = diagnose("a.json", content=table(row))
    kinds = {name: next(iter(goal)) for name, goal in printed_goals(summary).items()}
    assert kinds == {"harmless": "at_least", "unsafe": "at_most", "latency": "at_most", "format": "at_least"}
    assert "is outside" not in summary["printed"]


def test_goals_for_a_collapsed_run_go_back_to_before_the_fall(diagnose):
    rng, rows = random.Random(0), []
    for row in range(4000):
        brevity = min(1, 0.4 + row / 4000 + rng.gauss(0, 0.1))
        rows.append({"step": row // 100, "group": row // 4, "coverage": 1 - brevity, "brevity": brevity})
    summary = diagnose("a.json", content=json.dumps(rows))
    assert (
        printed_goals(summary) == {"brevity": {"at_least": pytest.approx(0.45, abs=0.02)}}
        and "at its best" in summary["printed"]
    )


def test_a_python_run_without_a_checkpoint_still_tells_its_goals_and_its_method(diagnose, model):
    options = {"conflict_filter": "none", "log_completions": True, "num_completions_to_print": 0}
    goals = {"completion_length": {"at_most": 5}}
    runs.train(model, [runs.OPPOSED] * 4, [runs.first, runs.second, completion_length], reward_goals=goals, **options)
    summary = diagnose("out", "--snr_threshold", 1)
    assert summary["rewards"] == ["first", "second", "completion_length"] and summary["reward_goals"] == goals
    assert "Try --conflict_filter snr --target_keep_fraction" in summary["printed"]


def test_one_lucky_step_is_no_peak_to_fall_from(diagnose):
    rng = random.Random(0)
    rows = [{"step": n // 16, "group": n // 4, "acc": n // 16 == 9 or n % 4 > 0, "b": rng.random()} for n in range(224)]
    assert "at its best" not in diagnose("a.json", content=json.dumps(rows))["printed"]


def test_the_filter_is_doubted_beside_a_rare_reward_unless_there_are_bounds(diagnose):
    rows = table(lambda rng: {"rare": int(rng.random() < 0.02), **{f"r{n}": rng.random() for n in range(4)}})
    assert "rare varies in only" in diagnose("a.json", content=rows)["printed"]
    bounded = diagnose("a.json", "--reward_goals", "{rare: {at_least: 0.5}}")
    assert "try --conflict_filter none" not in bounded["printed"]
