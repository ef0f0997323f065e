"""Every logged mean is over rows, and a failed call never lets a bound count as met."""

import json
from pathlib import Path

import pytest
from datasets import Dataset

from gd2po_trl import GD2POTrainer
from gd2po_trl.rewards import Reward
from tests.support import runs

pytestmark = pytest.mark.slow

# In batches of four rows: one value of 1, and then three batches of which the last is short.
VALUES = [1, None, None, None, 0, 0, 1, 0, 1, 1, 0, 0, 0, 1]
TRUE_MEAN = 5 / 11


def value(x, **_):
    return [each if each is None else bool(each) for each in x]


def rows(values, name="prompt", **columns):
    return Dataset.from_dict({"prompt": [f"{name} {n}" for n in range(len(values))], "x": values, **columns})


def make(model, reward, train, held_out=None, **settings):
    options = {"train_dataset": train, "eval_dataset": held_out}
    sizes = {"num_generations_eval": 1, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 1}
    goals = {"value": {"at_least": 0.5}}
    return runs.make(
        model, rewards=[reward, runs.total], trainer_options=options, reward_goals=goals, **sizes | settings
    )


def card(trainer):
    trainer.create_model_card()
    return Path("out/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_evaluations_means_are_over_its_rows(model, is_streamed):
    held_out = rows(VALUES, data_source=["a"] * 13 + ["b"])
    held_out = held_out.to_iterable_dataset() if is_streamed else held_out
    trainer = make(
        model, value, rows([1, 0], "trained", data_source=["c", "c"]), held_out, eval_strategy="steps", eval_steps=1
    )
    trainer.train()
    (entry,) = (entry for entry in trainer.state.log_history if "eval_goals" in entry)
    assert (entry["eval_rewards/value/mean"], entry["eval_rewards/value/rows"]) == (pytest.approx(TRUE_MEAN), 11)
    assert entry["eval_goals"] < 0 and entry["eval_gd2po/goals_met"] == 0
    shares = {key: share for key, share in entry.items() if key.endswith("/share")}
    assert shares == pytest.approx({"eval_sources/a/share": 13 / 14, "eval_sources/b/share": 1 / 14})
    assert entry["eval_sources/a/rewards/value"] == pytest.approx(4 / 10)
    lengths = runs.fixed_rollouts()([f"prompt {n}" for n in range(14)], trainer)["completion_ids"]
    assert entry["eval_completions/mean_length"] == pytest.approx(sum(map(len, lengths)) / 14)
    assert "| 0.455 | \\[0.2, 0.729\\] | 11 | undecided, within the noise |" in card(trainer)
    assert len(json.loads(Path("out/held_out/eval_00001.json").read_text())["sets"][""]["rows"]) == 14


def test_a_training_entry_of_several_steps_is_over_their_rows(model):
    trainer = make(model, value, rows([1, None, 0, 0]), per_device_train_batch_size=8, max_steps=2, logging_steps=2)
    trainer.train()
    assert runs.logged(trainer, "rewards/value/mean") == pytest.approx([1 / 3])


def test_failed_calls_leave_a_bound_undecided(model):
    def fails_on_zero(x, **_):
        return [1 / each for each in x]

    reward = Reward(fails_on_zero, "value", on_error="missing", concurrency=1, range=(0, 1))
    trainer = make(model, reward, rows([1, 1], "trained"), rows([1, 1, 1, 0, 1]), eval_strategy="steps", eval_steps=1)
    trainer.train()
    (entry,) = (entry for entry in trainer.state.log_history if "eval_goals" in entry)
    assert (entry["eval_rewards/value/mean"], entry["eval_rewards/value/failed"]) == (1, pytest.approx(0.2))
    assert entry["eval_goals"] < 0 and entry["eval_gd2po/goals_met"] == 0
    assert "| 1 | \\[0.343, 1\\] | 5 (1 failed) | undecided, calls failed |" in card(trainer)


def test_a_gap_that_a_subclass_fills_is_failed_but_not_unscored(model):
    class Filling(GD2POTrainer):
        def _calculate_rewards(self, *args):
            return super()._calculate_rewards(*args).nan_to_num(0.0)

    reward = Reward(lambda x, **_: [1 / each for each in x], "value", on_error="missing", concurrency=1, range=(0, 1))
    metrics = make(model, reward, rows([1, 1], "trained"), rows([1, 1, 1, 0, 1]), trainer_class=Filling).evaluate()
    assert [metrics[f"eval_rewards/value/{key}"] for key in ("mean", "failed", "unscored")] == pytest.approx(
        [0.8, 0.2, 0]
    )
    assert metrics["eval_rewards/value/upper_limit"] == 1  # the call that failed may have been a good one


def test_a_best_score_at_a_step_that_is_not_saved_blocks_no_later_checkpoint(model):
    def by_step(completions, trainer_state, **_):
        return [[0, 9, 2, 0, 5, 0, 3][trainer_state.global_step]] * len(completions)

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2, "max_steps": 6}
    options |= {"load_best_model_at_end": True, "save_total_limit": 1, "gradient_accumulation_steps": 1}
    trainer = runs.train(model, rewards=[by_step], trainer_options={"eval_dataset": rows([1])}, **options)
    assert trainer.state.best_model_checkpoint == "out/checkpoint-4"
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-4"]
