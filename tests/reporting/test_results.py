from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.figure import Figure
from transformers import TrainerState

from gd2po_trl.evaluation.metrics import goal_metrics, goal_score
from gd2po_trl.evaluation.scores import write_scores
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.reporting.curves import plot_curves
from gd2po_trl.reporting.history import bounds_at_the_end, logged_bounds
from gd2po_trl.runs.stored_run import logged_evaluations
from gd2po_trl.trainer.evaluations import Evaluations
from tests.support import processes
from tests.support.scores import scores_of, verdict_on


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
        {"step": 1, "eval_a_runtime": 1, "eval_a_rewards/x/mean": 1},
        {"step": 1, "eval_b_runtime": 1, "eval_b_rewards/x/mean": 1, "eval_b_rewards/y/mean": 1},
    ]
    plot_curves(history, Path("curves.png"))
    colours = {(line.get_label(), line.get_color()) for axes in figures[0].axes[:2] for line in axes.lines}
    assert colours == {("held out a", "C1"), ("held out b", "C2")}


def test_the_plot_shows_each_bound_and_the_weights(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    history = [{"step": step, "rewards/x/mean": step, "gd2po/weight/x": -step} for step in (1, 2)]
    goals = parse_goals({"x": {"at_most": 1.5}})
    plot_curves(history, Path("curves.png"), goals, verdict_on({"at_most": 1.5}, [2] * 50, (0, 2)).results)
    reward, weights, _ = figures[0].axes
    assert (reward.get_title(), list(reward.lines[-1].get_ydata())) == ("x\n≤ 1.5: missed", [1.5, 1.5])
    assert (weights.get_title(), list(weights.lines[0].get_ydata())) == ("weights", [-1, -2])


def test_the_plot_shows_how_far_each_slice_is_inside_its_level_the_worst_first(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    goals = parse_goals({"x": {"at_least": 0.5, "per": "source"}})
    means = {"rewards/x/mean": 0.5, "bounds/x.per_source/a/mean": 1, "bounds/x.per_source/_b/mean": 0}
    history = [{"step": step, **means} for step in (1, 2)]
    plot_curves(history, Path("curves.png"), goals, bounds_at_the_end(goals, history, 2))
    panel = figures[0].axes[1]
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["_b", "a"]
    assert [list(line.get_ydata()) for line in panel.lines[:4]] == [[-0.5, -0.5], [], [0.5, 0.5], []]


def closing_rows(level, history, step, stored=None):
    """The closing table of a run that is resumed with this log, and with `stored` scores of its last evaluation."""
    args = SimpleNamespace(load_best_model_at_end=False, output_dir="out")
    evaluations = Evaluations(args, GoalController({"x": {"at_least": level}}, ["x"]))
    state = TrainerState(global_step=step, log_history=history)
    if stored:
        write_scores(Path("out", logged_evaluations(history)[-1].scores_file), {"": stored})
    evaluations.start_run("", Path("out/checkpoint-1"), state, lambda reward: False)
    return [row[1:] for row in evaluations.results(state, False, {}, lambda *_: "").table.rows]


def test_the_end_of_training_is_a_mean_over_rows_and_decides_nothing():
    history = [{"step": step, "rewards/x/mean": x, "rewards/x/rows": n} for step, x, n in ((99, 1, 1), (100, 0, 3))]
    assert closing_rows(0.1, history, 100) == [
        ["the end of training", "≥ 0.1", "0.25", "none", "", "undecided, not held out"]
    ]


@pytest.mark.parametrize(
    ("last", "cells"),
    [
        ({"mean": 1, "failed": 0.285}, ["1", "none", "(28.5% failed)"]),
        ({"failed": 1}, ["none", "none", "(100% failed)"]),
    ],
)
def test_no_earlier_evaluation_stands_in_for_one_whose_calls_failed(last, cells):
    history = [
        {"step": step, "eval_runtime": 1, **{f"eval_rewards/x/{key}": value for key, value in values.items()}}
        for step, values in ((1, {"mean": 1}), (2, last))
    ]
    assert closing_rows(0.9, history, 2) == [
        ["held out, step 2", "≥ 0.9", *cells, "undecided, only its mean is stored"]
    ]


def test_an_evaluation_of_an_earlier_step_shows_nothing_about_the_model():
    history = [{"step": 8, "eval_runtime": 1, "eval_rewards/x/mean": 1}]
    results = [closing_rows(0.9, history, step, scores_of([1] * 99))[0][-1] for step in (8, 9)]
    assert results == ["met", "undecided, of an earlier step"]


def test_limits_in_a_log_are_never_read_back():
    logged = {
        "mean": 1,
        "mean_by_prompt": 1,
        "lower_limit": 0.95,
        "upper_limit": 1,
        "prompts": 99,
        "limits_are_exact": 1,
    }
    history = [{"step": 8, "eval_runtime": 1, **{f"eval_rewards/x/{key}": value for key, value in logged.items()}}]
    assert closing_rows(0.9, history, 8)[0][-1] == "undecided, only its mean is stored"


def test_gaps_and_the_ranking_of_models():
    controller = GoalController({"b": {"at_least": 0.9}, "c": {"at_least": 100, "at_most": 600}}, list("abc"))
    controller.update(torch.tensor([[0, 0, 400], [0, 0.5, 500], [0, 1, 600]], dtype=torch.float64))

    def results(b, c, failed=0):
        return logged_bounds(controller.goals, {"rewards/b/mean": b, "rewards/b/failed": failed, "rewards/c/mean": c})

    assert goal_metrics(results(0.8, 550), is_held_out=False) == pytest.approx(
        {"gd2po/goal_gap/b": 0.1, "gd2po/goal_gap/c": -50, "gd2po/goals_met": 0.5}
    )
    best_first = [(5, 0.9, 600), (4, 1, 200), (-900, 1, 200), (99, 0.9, 610), (99, 0.8, 500), (99, 0.8, 610)]
    best_first += [(99, 1, 200, 0.4), (99, None, 200, 1)]  # its grader has failed
    scores = [goal_score(controller, results(*bounded), total) for total, *bounded in best_first]
    assert scores == sorted(set(scores), reverse=True) and scores[3:] == pytest.approx([-0.1, -0.2, -0.3, -0.4, -1])
