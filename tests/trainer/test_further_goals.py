"""Lists of entries, `share`, `per` and `start` in a real trainer, and in the commands."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from gd2po_trl import GD2POTrainer
from gd2po_trl.commands.main import main
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward
from tests.support import processes, runs, verdicts
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED
from tests.trainer.test_goals import EACH_METHOD

pytestmark = pytest.mark.slow

GOALS = {
    "parity": [{}, {"at_least": "start + 0.5", "per": "source"}],
    "total": [{"at_most": "start * 0.7"}, {"at_most": 5, "share": 0.9}],
}


def with_sources(sources, groups=runs.GROUPS):
    return runs.dataset(groups).add_column("source", list(sources))


def prompts(count, sources="ab", name="prompt"):
    return Dataset.from_list([{"prompt": f"{name} {n}", "source": sources[n % len(sources)]} for n in range(count)])


def sampling(model, data=None, held_out=None, trainer_class=GD2POTrainer, rewards=(runs.parity, runs.total), **options):
    extras = {"train_dataset": prompts(12) if data is None else data, "rollout_func": None, "eval_dataset": held_out}
    settings = {"reward_goals": GOALS, "start_prompts": 16, "max_completion_length": 4, "max_steps": 4}
    settings |= {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 32, "shuffle_dataset": True}
    return runs.make(model, rewards=rewards, trainer_class=trainer_class, trainer_options=extras, **settings | options)


@EACH_METHOD
def test_share_equals_a_reward_of_0_and_1_by_hand(model, method):
    def within(b, member, **_):
        return [value <= 0.2 for value in runs.second(b, member)]

    shared = runs.train(model, reward_goals={"second": {"at_most": 0.2, "share": 0.9}}, max_steps=3, **method)
    goals = {"within": {"at_least": 0.9}}
    rewards = [runs.first, Reward(within, range=(0, 1))]
    by_hand = runs.train(model, rewards=rewards, reward_goals=goals, max_steps=3, output_dir="b", **method)
    assert runs.logged(shared, "bounds/second.share/weight") == runs.logged(by_hand, "gd2po/weight/within")
    assert runs.logged(shared, "gd2po/weight/second") == [-each for each in runs.logged(by_hand, "gd2po/weight/within")]
    assert runs.logged(shared, "bounds/second.share/mean") == [0.5625] * 3
    assert torch.equal(runs.weights(shared), runs.weights(by_hand))


@EACH_METHOD
def test_per_with_one_value_equals_the_plain_bound(model, method):
    groups = (MIXED, AGREEING, ([1, 0, 1, 0], [None, 1, 0, 1]), MIXED)
    extras = {"train_dataset": with_sources("aaaa", groups), "eval_dataset": with_sources("a" * 40, groups * 10)}
    goals = ({"second": {"at_least": 0.6, "only_if": "first", **per}} for per in ({}, {"per": "source"}))
    plain, sliced = (
        runs.train(model, reward_goals=each, max_steps=3, trainer_options=extras, output_dir=f"{n}", **method)
        for n, each in enumerate(goals)
    )
    assert torch.equal(runs.weights(sliced), runs.weights(plain))
    for name in ("weight/second", "goals_met", "conflict_rate", "signal_kept/second"):
        assert runs.logged(sliced, f"gd2po/{name}") == runs.logged(plain, f"gd2po/{name}") != []


@pytest.mark.parametrize("streams", [False, True])
def test_a_resumed_run_equals_an_unbroken_one_and_does_not_measure_start_again(model, streams):
    calls = []

    def total(completion_ids, trainer_state, **_):
        calls.append(trainer_state.global_step)
        return runs.total(completion_ids)

    def trainer(output_dir):
        data, held_out = prompts(12), prompts(9, "abc", "held out")
        data, held_out = (each.to_iterable_dataset() if streams else each for each in (data, held_out))
        saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
        return sampling(model, data, held_out, rewards=[runs.parity, total], output_dir=output_dir, **saving)

    unbroken = trainer("a")
    unbroken.train()
    assert calls.count(0) > 2
    calls.clear()
    shutil.move("a/checkpoint-2", "checkpoint-2")
    resumed = trainer("b")
    resumed.train("checkpoint-2")
    assert calls == [2, 3, 4, 4]
    assert torch.equal(runs.weights(resumed), runs.weights(unbroken))
    ours, theirs = (
        {k: v for e in t.state.log_history for k, v in e.items() if "bounds/" in k} for t in (resumed, unbroken)
    )
    assert ours == theirs and "eval_bounds/parity.start_per_source/c/start" in ours
    assert resumed.verify() == unbroken.verify()


def test_start_is_the_mean_before_training_for_each_slice_and_set(model):
    extras = {"train_dataset": with_sources("aaba"), "eval_dataset": with_sources("ab", (FLAT, AGREEING))}
    goals = {"second": [{"at_most": "start * 0.5"}, {"at_least": "start - 0.4", "per": "source"}]}
    trainer = runs.train(model, reward_goals=goals, trainer_options=extras, per_device_eval_batch_size=8)
    labels = ("start", "start_per_source/a", "start_per_source/b")
    starts = [runs.logged(trainer, f"bounds/second.{label}/start")[0] for label in labels]
    assert starts == pytest.approx([0.4375, 1.25 / 3, 0.5])
    levels = {entry["slice"]: entry["level"] for entry in trainer.verify(samples=4).bounds}
    assert levels == pytest.approx({None: 0.1375, "a": -0.1, "b": -0.15})
    later = trainer.verify(with_sources("z", [OPPOSED]), samples=4).bounds
    assert {entry["slice"]: entry["start"] for entry in later} == {None: 0.5, "z": 0.5, "a": None, "b": None}


def test_a_resumed_run_may_change_a_level_but_cannot_go_back_for_a_start(model):
    saving = {"save_strategy": "steps", "save_steps": 1}
    sampling(model, reward_goals={"total": {"at_most": "start"}}, max_steps=1, **saving).train()
    with pytest.raises(UserError, match="has not measured that start"):
        sampling(model, max_steps=2, **saving).train(True)
    steered = sampling(
        model, reward_goals={"total": {"at_most": "start * 0.5"}, "parity": {"at_least": "start"}}, max_steps=2
    )
    steered.train(True)
    first, second = runs.logged(steered, "bounds/total.start/start")
    assert first == second and len(runs.logged(steered, "bounds/parity.start/start")) == 1


@pytest.mark.parametrize("change", ["nothing", "decoding", "reward"])
def test_a_start_of_another_measure_is_sampled_anew_after_any_resume(model, change, warned):
    settings = {"reward_goals": {"total": {"at_most": "start + 15"}}, "save_strategy": "steps", "save_steps": 1}
    settings["rewards"] = (runs.parity, Reward(runs.total, range=(0, 20)))
    sampling(model, held_out=prompts(32, "a", "held out"), max_steps=1, **settings).train()
    settings |= {
        "decoding": {"max_completion_length": 2},
        "reward": {"rewards": (runs.parity, Reward(partial(runs.total, scale=2), range=(0, 20)))},
    }.get(change, {})
    for steps in (2, 3):
        resumed = sampling(model, held_out=prompts(32, "a", "held out"), max_steps=steps, **settings)
        resumed.train(True)
        untrained = sampling(model, held_out=prompts(32, "a", "held out"), output_dir="untrained", **settings)
        expected = untrained.verify(samples=untrained.num_generations_eval).means["test"]["total"]
        assert resumed.verify().bounds[0]["start"] == pytest.approx(expected)
    assert bool(warned("before training anew")) == (change != "nothing")


def test_the_running_share_starts_afresh_at_another_level(model):
    for steps, most in ((1, 999), (2, -1)):
        goals = {"total": {"at_most": most, "share": 0.5}}
        trainer = sampling(model, reward_goals=goals, max_steps=steps, save_strategy="steps", save_steps=1)
        trainer.train(steps > 1)
    assert runs.logged(trainer, "bounds/total.share/running_mean") == [1, 0]


def test_compare_keeps_a_miss_that_the_shared_prompts_lack_and_names_what_is_not_judged(model, gd2po):
    def safe(source, **_):
        return [each == "a" for each in source]

    held_out = prompts(80, name="held out")
    settings = {"rewards": (runs.parity, safe), "reward_goals": {"safe": {"at_least": 0.8, "per": "source"}}}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2, "num_generations_eval": 1}
    for name, data in (("whole", held_out), ("part", held_out.select(range(0, 80, 2)))):
        sampling(model, held_out=data, output_dir=name, **settings).train()
    output = " ".join(gd2po("compare", "whole", "part", "--output_dir", "compared").split())
    whole, _ = json.loads(Path("compared/summary.json").read_text())["runs"]
    assert not whole["meets_bounds"] and not whole["means_within_bounds"]
    assert "Nothing is shown of source 'b' in part" in output


def test_refill_and_a_subclass_see_the_slices(model):
    shapes = []

    class Own(GD2POTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions([{**row, "prompt": f"{row['prompt']}!"} for row in inputs])

        def compute_advantages(self, rewards, **batch):
            shapes.append((rewards.size(1), len(batch["reward_weights"])))
            return super().compute_advantages(rewards, **batch)

    groups = (FLAT, MIXED, AGREEING, OPPOSED)
    extras = {"train_dataset": with_sources("abcc", groups), "eval_dataset": with_sources("abcc", groups)}
    options = {"refill_rounds": 1, "gradient_accumulation_steps": 2, "trainer_class": Own, "log_completions": True}
    goals = {"second": {"at_least": "start + 0.1", "per": "source"}}
    trainer = runs.train(model, reward_goals=goals, trainer_options=extras, **options)
    assert shapes == [(4, 4)] and list(trainer._logs["extra"]["source"]) == [*"ccccbbbb"]
    assert runs.logged(trainer, "bounds/second.start_per_source/a/mean") == [pytest.approx(0.3)]  # though not selected
    assert trainer.evaluate()["eval_bounds/second.start_per_source/b/start"] == pytest.approx(0.5)


def test_bad_slices_are_refused_before_the_model_loads_or_else_with_the_last_step_saved(model):
    with pytest.raises(UserError, match="no column of the evaluation data"):
        sampling("no/such-model", held_out=runs.dataset())
    with pytest.raises(UserError, match="Row 3 of the training data has no value"):
        sampling("no/such-model", prompts(12, ["a", "b", None]))
    with pytest.raises(UserError, match="over 1,000 different values"):
        sampling("no/such-model", prompts(1500, range(1500)).to_iterable_dataset())
    with pytest.raises(UserError, match=r"has 4 different prompts for source 'b'.* needs 29"):
        goals = {"total": {"at_most": 9, "share": 0.9, "per": "source"}}
        sampling(model, held_out=prompts(50, "a" * 9 + "b"), reward_goals=goals, require_goals=True)
    stream = prompts(3000, ["a"] * 2002 + [None]).to_iterable_dataset()
    sizes = {"per_device_train_batch_size": 2000, "gradient_accumulation_steps": 1, "num_generations": 2}
    goals = {"total": {"at_most": 9, "per": "source"}}
    with pytest.raises(UserError, match="A row of the training data has no value"):
        sampling(model, stream, reward_goals=goals, shuffle_dataset=False, max_completion_length=1, **sizes).train()
    assert Path("out/checkpoint-2").is_dir()


def test_the_best_checkpoint_goes_by_the_slices(model):
    def safe(source, trainer_state, **_):  # the mean is within the bound at every step, and each slice only at step 2
        return [each == "a" or trainer_state.global_step == 2 for each in source]

    def rising(source, trainer_state, **_):
        return [trainer_state.global_step] * len(source)

    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"reward_goals": {"safe": {"at_least": 0.5, "per": "source"}}, "load_best_model_at_end": True}
    trainer = sampling(model, held_out=prompts(40, "aaab"), rewards=[rising, safe], num_generations_eval=1, **options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-2")
    assert runs.logged(trainer, "eval_gd2po/goals_met") == [0.5, 1, 0.5]
    assert runs.logged(trainer, "eval_gd2po/goal_gap/safe.per_source") == [0.5, -0.5, 0.5]


HOSTILE = "<script>$x$ [bold]|\x1b[2J"
GRADER = """
def safe(source, trainer_state, **kwargs):
    return [float(each == "plain" or not trainer_state.global_step) for each in source]
"""


@pytest.mark.draws_curves
def test_every_command_shows_the_worst_slice_first_and_its_name_as_text(model, gd2po, capsys, warned):
    goals = {"safe": {"at_least": "start - 0.2", "per": "source"}, "letters": [{}, {"at_most": 9, "share": 0.5}]}
    settings = {
        "reward_funcs": ["my_rewards.py:letters", {"func": "my_rewards.py:safe", "range": [0, 1]}],
        "eval_datasets": {"held": "held.jsonl"},
    }
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "num_generations_eval": 1, "per_device_eval_batch_size": 64}
    settings |= {
        "start_prompts": 16,
        "log_completions": True,
        "num_completions_to_print": 0,
        "max_completion_length": 2,
    }
    recipe = processes.write_recipe(model, GRADER, reward_goals=goals, per_device_train_batch_size=24, **settings)
    prompts(6, ["plain", HOSTILE, "unseen"]).to_json("prompts.jsonl")
    prompts(60, ["plain", HOSTILE], "held out").to_json("held.jsonl")

    outputs = [gd2po("train", "--config", recipe)]
    assert (
        warned("No held-out prompt that is used has source 'unseen'")
        and not warned("Error")
        and Path("out/curves.png").is_file()
    )
    assert main(["verify", "--config", recipe, "--model", "out", "--output_dir", "verdict"]) == 3
    outputs.append(capsys.readouterr().out)
    outputs.append(gd2po("compare", "out", "verdict", "--output_dir", "compared"))
    outputs.append(gd2po("diagnose", "out", "--output_dir", "diagnosed"))
    for output in outputs:
        assert repr(HOSTILE) in output.partition("'plain'")[0] and "\x1b[2J" not in output
    assert "its start is not measured" in gd2po("eval", "rewards", "--config", recipe, "--output_dir", "greedy")
    for page in ("out/README.md", "verdict/verdict.html", "compared/report.html", "diagnosed/report.html"):
        assert "&lt;script&gt;" in (text := Path(page).read_text()) and "<script>" not in text

    expected = [(HOSTILE, 1, 0), ("unseen", None, None), ("plain", 1, 1), (None, None, 1)]
    verdict = verdicts.read("verdict/verdict.json")
    assert [(each["slice"], each["start"], each["mean"]) for each in verdict["bounds"]] == [expected[3], *expected[:3]]
    assert "'unseen': the data has this slice" in outputs[1]
    for run in json.loads(Path("compared/summary.json").read_text())["runs"]:
        found = {(each["slice"], each["start"], each["mean"]): each["result"] for each in run["further_bounds"]}
        assert [found[each] for each in expected if each[0] != "unseen"] == ["missed", "met", "met"] and not run[
            "means_within_bounds"
        ]
    worst = next(each for each in verdicts.read("diagnosed/summary.json")["outlook"]["bounds"] if each["slice"])
    assert (worst["level"], worst["mean"], worst["signal"]) == (0.8, 0, 0)
