from pathlib import Path

import pytest
from matplotlib.figure import Figure

from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import Limits
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import standings
from tests.support import processes


def test_the_card_and_the_table_describe_the_best_model_where_that_is_saved(gd2po, model):
    peaking = "\ndef peak(completions, trainer_state, **_):\n"
    peaking += "    return [[1, 2, 9, 3][trainer_state.global_step]] * len(completions)\n"
    recipe = processes.write_recipe(
        model,
        peaking,
        reward_funcs=["my_rewards.py:peak"],
        max_steps=3,
        test_split_size=2,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="reward",
    )
    output = gd2po("train", "--config", recipe)
    assert "after (step 2)" in output and "+8.00" in output
    assert "| eval_rewards/peak/mean | 9 | 2 |" in Path("out/README.md").read_text(encoding="utf-8")


def test_an_evaluation_set_has_one_colour_in_every_panel(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    history = [
        {"step": 1, "eval_a_rewards/x/mean": 1},
        {"step": 1, "eval_b_rewards/x/mean": 1, "eval_b_rewards/y/mean": 1},
    ]
    plot_curves(history, Path("curves.png"))
    colours = {(line.get_label(), line.get_color()) for axes in figures[0].axes[:2] for line in axes.lines}
    assert colours == {("held out a", "C1"), ("held out b", "C2")}


def test_the_plot_shows_each_bound_and_the_weights(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    history = [{"step": step, "rewards/x/mean": step, "gd2po/weight/x": -step} for step in (1, 2)]
    goals = parse_goals({"x": {"at_most": 1.5}})
    plot_curves(history, Path("curves.png"), goals, [("x", "met"), ("x", "missed")])
    reward, weights, _ = figures[0].axes
    assert (reward.get_title(), list(reward.lines[-1].get_ydata())) == ("x\n≤ 1.5: missed", [1.5, 1.5])
    assert (weights.get_title(), list(weights.lines[0].get_ydata())) == ("weights", [-1, -2])


def test_the_end_of_training_can_miss_a_bound_but_not_meet_it():
    history = [{"step": step, "rewards/x/mean": step, "rewards/x/std": 2, "rewards/x/rows": 400} for step in (10, 20)]
    within, beyond = (standings(parse_goals({"x": {"at_least": level}}), history, 20, 4)[0] for level in (15, 25))
    assert within.cells() == ("x", "≥ 15", "training, from step 11", "20", "none", "undecided, not held out")
    assert beyond.cells()[-2:] == ("[19.7, 20.3]", "missed")


@pytest.mark.parametrize(
    ("last", "cells"),
    [
        (
            {"mean": 1, "failed": 0.285},
            ("1, 28.5% failed", "none", "undecided, calls failed"),
        ),  # as the releases have logged it
        ({"mean": None, "failed": 1, "unscored": 1}, ("none, 100% failed", "none", "undecided, calls failed")),
        ({"mean": 1, "std": 0}, ("1", "none", "undecided, only its mean is stored")),
    ],
)
def test_failures_in_the_last_evaluation_decide_and_no_earlier_one_stands_in(last, cells):
    history = [
        {"step": step, "eval_runtime": 1, **{f"eval_rewards/x/{key}": value for key, value in values.items()}}
        for step, values in ((1, {"mean": 1}), (2, last))
    ]
    (standing,) = standings(parse_goals({"x": {"at_least": 0.9}}), history, 2, 4)
    assert standing.cells()[2:] == ("held out, step 2", *cells)


def test_the_end_of_training_is_a_mean_over_rows():
    history = [
        {"step": 99, "rewards/x/mean": 1, "rewards/x/rows": 1},
        {"step": 100, "rewards/x/mean": 0, "rewards/x/rows": 3},
    ]
    (standing,) = standings(parse_goals({"x": {"at_least": 0.5}}), history, 100, 4)
    assert standing.cells()[3] == "0.25"


def test_an_evaluation_of_an_earlier_step_shows_nothing_about_the_model():
    logged = {"rewards/x/mean": 1, **Limits(1, (0.95, 1), 99, is_exact=True).as_metrics("rewards/x")}
    history = [{"step": 8, **{f"eval_{key}": value for key, value in logged.items()}}]
    goals = parse_goals({"x": {"at_least": 0.9}})
    assert [standings(goals, history, step, 4)[0].cells()[-1] for step in (8, 9)] == [
        "met",
        "undecided, of an earlier step",
    ]
