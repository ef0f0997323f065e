"""What real trainers and evaluations leave, read back."""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl import GD2POTrainer
from tests.comparison.made_up import compare, gap, said
from tests.support import processes, runs

pytestmark = pytest.mark.slow

HELD_OUT = Dataset.from_dict({"prompt": [f"held out {number}" for number in range(7)]})
EVALUATED = {"eval_dataset": HELD_OUT, "eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 28}


def logged(trainer, key):
    return runs.logged(trainer, key)[-1]


class Halved(GD2POTrainer):
    def compute_advantages(self, rewards, **batch):
        return super().compute_advantages(rewards, **batch).advantages / 2


@pytest.mark.draws_curves
def test_a_run_from_python_leaves_its_curves_and_its_later_evaluation(model):
    trainer = runs.sampling(model, save_strategy="no")
    trainer.evaluate(HELD_OUT.take(2))
    assert not list(Path("out").iterdir())  # it may still hold another run
    trainer.train()
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG") and not compare("out")["held_out"]
    trainer.evaluate(HELD_OUT.take(2))
    assert compare("out")["runs"][0]["rewards"]["test"]["total"]["mean"] == pytest.approx(
        logged(trainer, "eval_rewards/total/mean")
    )
    assert "held out" not in Path("out/held_out/eval_00002.json").read_text()


def test_a_final_evaluation_on_other_prompts_is_a_set_of_its_own(model):
    trainer = runs.sampling(model, **EVALUATED | {"eval_steps": 2})
    trainer.train()
    trainer.evaluate(HELD_OUT.take(3))
    summary = compare("out/checkpoint-1", "out")
    assert "no evaluation yet: out/checkpoint-1" in said(summary)
    means = {name: each["total"]["mean"] for name, each in summary["runs"][0]["rewards"].items()}
    assert means == pytest.approx(
        dict(zip(["test", "test 2"], runs.logged(trainer, "eval_rewards/total/mean"), strict=True))
    )


def test_seeds_a_subclass_and_plain_trl(model):
    for seed in (1, 2):
        runs.sampling(model, output_dir=f"ours{seed}", seed=seed, conflict_filter="none", **EVALUATED).train()
    runs.sampling(model, output_dir="halved", trainer_class=Halved, conflict_filter="none", **EVALUATED).train()
    options = {"config_class": GRPOConfig, "use_cpu": True, "trainer_class": GRPOTrainer, "learning_rate": 0.5}
    (plain := runs.sampling(model, output_dir="plain", **options, **EVALUATED)).train()

    summary = compare("ours1", "plain", "halved", "ours2")
    ours, trls, halved = summary["arms"]
    assert ours["runs"] == ["ours1", "ours2"] and halved["settings"]["estimator"] == "Halved.compute_advantages"
    assert {"trainer": "GRPOTrainer", "learning_rate": 0.5}.items() <= trls["settings"].items()
    assert set(ours["settings"]) == {"trainer", "estimator", "learning_rate", "multi_objective_aggregation"}
    mean, margin = logged(plain, "eval_rewards/total/mean"), 2.4469 * logged(plain, "eval_rewards/total/std") / 7**0.5
    assert trls["rewards"]["test"]["total"]["interval"] == pytest.approx([mean - margin, mean + margin], rel=1e-3)
    assert "The held-out prompts of plain are not recorded" in said(summary)
    assert trls["cost"]["generated_tokens"] == 4 * sum(runs.logged(plain, "completions/mean_length"))
    assert trls["cost"]["update_tokens"] == logged(plain, "num_tokens")


@pytest.mark.parametrize(
    "changes", [{"logging_steps": 2}, {"refill_rounds": 2}, {"steps_per_generation": 2, "num_iterations": 2}], ids=str
)
def test_the_cost_is_what_was_generated_and_computed_also_across_a_stop(model, changes):
    lengths = []

    def counted(completion_ids, prompts, **_):
        lengths.extend(map(len, completion_ids))
        return [
            float(sum(ids) % 7 * (prompt < "prompt 3")) for ids, prompt in zip(completion_ids, prompts, strict=True)
        ]

    options = {"rewards": [counted], "max_steps": 5, "save_steps": 2, **changes}
    passes = runs.count_passes(runs.sampling(model, **options))
    computed = sum(width for (_, width), in_update in passes if in_update and width > 2)  # 2 is a placeholder
    expected = {"generated_tokens": sum(lengths), "update_tokens": computed}
    assert compare("out")["runs"][0]["cost"] == {**expected, "seconds": ANY}
    runs.sampling(model, **options).train("out/checkpoint-2")
    assert compare("out")["runs"][0]["cost"] == {**expected, "seconds": ANY}


def test_checkpoints_the_best_model_and_several_sets(model):
    sets = {"eval_dataset": {"near": HELD_OUT, "a/far": HELD_OUT.take(1)}, "max_steps": 3}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "near_runtime", "greater_is_better": True}
    trainer = runs.sampling(model, **EVALUATED | sets | worst)
    trainer.train()
    summary = compare("out", *(f"out/checkpoint-{step}" for step in (1, 2, 3)))
    near = [each["rewards"]["near"]["total"]["mean"] for each in summary["runs"]]
    assert near[1:] == pytest.approx(runs.logged(trainer, "eval_near_rewards/total/mean"))
    assert near[0] == near[trainer.state.best_global_step] and "a/far" in summary["runs"][0]["rewards"]
    assert [each["settings"]["checkpoint"] for each in summary["arms"]] == ["final", 1, 2, 3]


def test_evaluations_bring_their_runs_settings_and_are_paired_by_prompt(gd2po, model):
    goals = {"reward_goals": {"small": {"at_least": -9}}}
    recipe = processes.write_recipe(model, eval_datasets={"held": "prompts.jsonl"}, **goals)
    for seed in (1, 2):
        gd2po("train", "--config", recipe, "--seed", seed, "--output_dir", f"run{seed}")
        gd2po("eval", "rewards", "--config", recipe, "--model", f"run{seed}", "--output_dir", f"eval{seed}")
    cost = compare("run1")["runs"][0]["cost"]
    shutil.rmtree("run1")
    gd2po("eval", "rewards", "--config", recipe, "--output_dir", "base", "--samples", 2, "--limit", 7)

    summary = compare("eval1", "eval2")
    assert [each["arm"] for each in summary["arms"]] == ["eval{1,2}"] and summary["runs"][0]["cost"] == cost
    reported = json.loads(Path("eval1/metrics.json").read_text())["sets"]["held"]["rewards"]["letters"]
    assert summary["runs"][0]["rewards"]["held"]["letters"]["interval"] == pytest.approx(reported["interval"])
    summary = compare("base", "eval1")
    assert gap(summary, "letters")["paired_by"] == "prompt" and summary["bounds"] == goals["reward_goals"]
    assert {key for each in summary["arms"] for key in each["settings"]} < {
        "training run",
        "decoding",
        "samples",
        "evaluation's generation",
        "model",
    }
    assert "the 7 prompts that they share" in said(summary) and "not made alike" in said(summary)
    Path("base/scores.json").write_text(Path("base/scores.json").read_text()[:-99])
    assert "scores.json is damaged" in gd2po("compare", "base", "--output_dir", "report", fails=True)
