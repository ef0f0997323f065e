"""SIGTERM, at any moment."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from datasets import Dataset
from transformers import TrainerCallback

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import RewardError
from gd2po_trl.rewards import Reward
from gd2po_trl.runs.checkpoints import resolve_checkpoint
from tests.support import processes, runs
from tests.support.runs import sampling

pytestmark = pytest.mark.slow

STEPS = 5  # more than an epoch in every case
# Each case takes one from each list, and every entry is in some case.
DATA = [{}, {"streaming": True}, {"streaming": True, "shuffle_dataset": False}, {"shuffle_dataset": False}]
BATCHES = [
    {"gradient_accumulation_steps": 2},
    {"per_device_train_batch_size": 8},
    {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "steps_per_generation": 1},
    {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "num_iterations": 2},
]
BEST = {"load_best_model_at_end": True, "save_total_limit": 1, "metric_for_best_model": "reward"}
EVALUATING_AND_SAVING = [
    {"save_strategy": "no", "eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
    {"save_steps": 3, "eval_strategy": "epoch"},
    {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, **BEST},
    {"save_strategy": "epoch", "eval_strategy": "epoch", **BEST},
    {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "reward"},
    {"save_strategy": "no"},
]
FURTHER_STATE = [
    {"lr_scheduler_type": "linear"},
    {"reward_goals": {"total": {"at_most": 5}, "parity": {"weight": {0: 1, 5: 2}}}},
    {"reward_goals": {"total": {"at_least": 4, "at_most": 5, "only_if": "parity"}}, "conflict_filter": "none"},
    {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2},
    {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef": 0.1},
    {"adapter": True, "log_completions": True, "num_completions_to_print": 0},
]


def matrix(count=6):
    rng = random.Random(0)
    columns = [
        rng.sample((part * count)[:count], count) for part in (DATA, BATCHES, EVALUATING_AND_SAVING, FURTHER_STATE)
    ]
    return [{key: value for part in parts for key, value in part.items()} for parts in zip(*columns, strict=True)]


class Terminate(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        signal.raise_signal(signal.SIGTERM)


def evaluations(trainer):
    return {entry["step"]: entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry}


@pytest.mark.parametrize("options", matrix(), ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items()))
def test_a_run_that_is_stopped_at_every_step_equals_an_unbroken_one(model, warned, options):
    held_out = Dataset.from_dict({"prompt": ["held out"]})
    options = {"max_steps": STEPS, "resume_from_checkpoint": True, "eval_dataset": held_out, **options}
    unbroken = sampling(model, output_dir="unbroken", **options)
    start = runs.weights(unbroken).clone()
    unbroken.train()
    for step in range(1, STEPS + 1):
        trainer = sampling(model, **options | ({"eval_on_start": False} if step > 1 else {}))
        trainer.add_callback(Terminate)
        if step == STEPS:
            trainer.train()
            break
        with pytest.raises(SystemExit, match="143"):
            trainer.train()
        assert trainer.state.global_step == step and Path(f"out/checkpoint-{step}").is_dir()
    runs.assert_same_weights(runs.weights(trainer), runs.weights(unbroken), trainer.args.device.type == "cuda")
    assert (
        evaluations(trainer) == pytest.approx(evaluations(unbroken))
        and runs.relative_error(runs.weights(trainer), start) > 1e-3
    )
    assert [text for text in warned() if "Stopped by SIGTERM" not in text and " is off: " not in text] == []


def test_a_planned_checkpoint_at_the_end_of_an_epoch_comes_after_its_evaluation(model):
    options = {"eval_strategy": "epoch", "eval_dataset": Dataset.from_dict({"prompt": ["held out"]}), "max_steps": 4}
    unbroken, resumed = (sampling(model, gradient_accumulation_steps=2, output_dir=name, **options) for name in "ab")
    unbroken.train()
    resumed.train("a/checkpoint-3")
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), resumed.args.device.type == "cuda")


def test_a_signal_just_before_the_final_save_loses_nothing(gd2po, model, monkeypatch):
    save = GD2POTrainer.save_state
    monkeypatch.setattr(GD2POTrainer, "save_state", lambda self: signal.raise_signal(signal.SIGTERM) or save(self))
    previous = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the process would have died"))
    try:
        gd2po("train", "--config", processes.write_recipe(model))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert Path("out/model.safetensors").is_file()


def test_a_rewards_forked_worker_can_be_terminated(model):
    statuses = []

    def forking(**columns):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
        worker.start()
        worker.terminate()
        worker.join()
        statuses.append(worker.exitcode)
        return runs.first(**columns)

    assert runs.train(model, rewards=[forking], max_steps=2).state.global_step == 2
    assert statuses == [-signal.SIGTERM] * 2


@pytest.mark.parametrize(
    ("options", "saved_step"),
    [({"timeout": 60, "on_error": 0}, 2), ({}, 1), ({"on_error": 0}, 1)],
    ids=str,
)
def test_sigterm_to_all_processes_saves_and_blames_no_grader(model, warned, options, saved_step):
    trainers_process, bystanders = psutil.Process(), psutil.Process().children(True)

    def graded(trainer_state, **columns):
        if trainer_state.global_step == 1 and not Path("signalled").exists():
            Path("signalled").touch()
            program = subprocess.Popen(["sleep", "60"])
            job = [trainers_process, *(each for each in trainers_process.children(True) if each not in bystanders)]
            for process in sorted(job, key=lambda each: each.pid == os.getpid()):  # the sender last
                process.terminate()
            raise RuntimeError(f"the tests ended with {program.wait()}")
        return runs.total(**columns)

    settings = {"rewards": [runs.parity, Reward(graded, **options)], "max_steps": 3, "save_strategy": "no"}
    with pytest.raises(SystemExit, match="143"):
        sampling(model, **settings).train()
    assert resolve_checkpoint(True, "out", 1) == f"out/checkpoint-{saved_step}" and warned("graded") == []
    (resumed := sampling(model, **settings)).train(True)
    (unbroken := sampling(model, output_dir="unbroken", **settings)).train()
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), resumed.args.device.type == "cuda")


STUCK = """
def stuck(**kwargs):
    import signal, time
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    print("a launcher's echo is not a second signal", flush=True)
    time.sleep(1.1)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(600)
"""


def test_with_a_stuck_reward_the_first_signal_is_announced_and_the_second_exits(model):
    recipe = processes.write_recipe(model, STUCK, reward_funcs=["my_rewards.py:stuck"])
    output = processes.run(processes.ROOT / "train.py", "--config", recipe, status=143)
    places = [output.index(text) for text in ("saving after the current step", "echo", "SIGTERM again")]
    assert places == sorted(places)


def test_save_only_model_resumes_with_a_warning(model, warned):
    trainer = sampling(model, save_only_model=True, max_steps=3)
    trainer.add_callback(Terminate)
    with pytest.raises(SystemExit):
        trainer.train()
    Path("out/checkpoint-1/gd2po_checkpoint.json").rename("manifest.json")  # first as plain TRL leaves it
    for count in (1, 2):
        resumed = sampling(model, save_only_model=True, max_steps=3, output_dir=f"resumed{count}")
        resumed.add_callback(recorder := runs.Recorder())
        resumed.train("out/checkpoint-1")
        assert len(recorder.gradients) == 2 and len(warned("saved with save_only_model")) == count
        Path("out/checkpoint-1/gd2po_checkpoint.json").write_text(Path("manifest.json").read_text())
    assert json.loads(Path("manifest.json").read_text())["complete"]


@pytest.mark.parametrize("options", matrix()[::2], ids=range(3))
def test_a_reward_that_fails_at_every_step_and_evaluation_costs_nothing(model, options):
    seen = set()

    def total(prompts, trainer_state, **columns):
        moment = (trainer_state.global_step, prompts[0])
        if fails and moment not in seen and trainer_state.global_step:
            seen.add(moment)
            raise ConnectionError(random.random())
        return runs.total(**columns)

    def make(**more):
        extras = {
            "max_steps": 4,
            "resume_from_checkpoint": True,
            "eval_dataset": Dataset.from_dict({"prompt": ["held out"]}),
        }
        return sampling(model, rewards=[runs.parity, total], **extras | options | {"eval_on_start": False} | more)

    fails = False
    (unbroken := make(output_dir="unbroken")).train()
    fails = True
    for _ in range(20):
        try:
            (trainer := make()).train()
            break
        except RewardError:
            assert resolve_checkpoint(True, "out", 1) == f"out/checkpoint-{trainer.state.global_step}"
    runs.assert_same_weights(runs.weights(trainer), runs.weights(unbroken), trainer.args.device.type == "cuda")
    assert len(seen) >= 3 and evaluations(trainer) == pytest.approx(evaluations(unbroken))
