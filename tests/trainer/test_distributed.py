"""Two real processes under each back end, against one process with the speed-ups off.

FSDP runs on GPUs only, with one process each, so on a machine with one GPU it has one process.
"""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from gd2po_trl.rewards import RewardModel
from gd2po_trl.runs.checkpoints import defect
from gd2po_trl.runs.hashes import hash_model
from tests.support import classifiers, processes, runs, verdicts
from tests.support.distributed_worker import SCENARIOS, run_scenario

pytestmark = pytest.mark.slow

needs_deepspeed = [pytest.mark.deepspeed, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs that extra")]
ZERO2, ZERO3, OFFLOAD = (pytest.param(name, marks=needs_deepspeed) for name in ("zero2", "zero3", "zero3_offload"))
FSDP2 = pytest.param("fsdp2", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="FSDP needs a GPU"))


def saved_weights(folder):
    (path,) = Path(folder).glob("*.safetensors")
    return torch.cat([value.flatten() for name, value in sorted(load_file(path).items())])


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name in SCENARIOS:
        run_scenario(name, model, folder, 1, skip_dropped_rollouts=False, share_prompts=False, use_cpu=True)
    return folder


@pytest.mark.parametrize("backend", ["ddp", ZERO2, ZERO3, OFFLOAD, FSDP2])
def test_two_processes_train_like_one(model, alone, tmp_path, backend):
    """A launch costs more than all of these runs, so one serves them all."""
    classifier = classifiers.save_classifier(tmp_path / "judge")
    processes.launch(backend, "-m", "tests.support.distributed_worker", model, classifier, tmp_path, backend)
    for name in SCENARIOS:
        expected, actual = (json.loads((folder / name / "record.json").read_text()) for folder in (alone, tmp_path))
        assert actual["advantages"] == pytest.approx(expected["advantages"], abs=1e-6), name
        for ours, theirs in zip(actual["history"][:2], expected["history"][:2], strict=True):
            keys = {key for key in theirs if key.startswith(("gd2po/", "bounds/", "reward", "grad_norm", "loss"))}
            keys -= {"gd2po/tokens_saved", "gd2po/update_tokens"}
            assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, abs=1e-4), name
        torch.testing.assert_close(saved_weights(tmp_path / name), saved_weights(alone / name), atol=1e-5, rtol=0)

    merged, expected = (saved_weights(folder / "merged") for folder in (tmp_path, alone))
    torch.testing.assert_close(merged, expected, atol=1e-5, rtol=0)
    scores, expected = (json.loads((f / "goals/held_out/eval_00002.json").read_text()) for f in (tmp_path, alone))
    assert scores == expected
    assert json.loads((tmp_path / "held_out.json").read_text())["eval_rewards/first/mean"] == pytest.approx(1.25 / 3)
    means = sorted(map(fmean, scores["sets"][""]["values"]["first"]))
    assert means == [0.25, 0.5, 0.5]  # without the repeat that fills a batch
    verdict, expected = (json.loads((run / "verdict/verdict.json").read_text()) for run in (tmp_path, alone))
    assert verdict == expected and verdict["bounds"][0]["prompts"] == 3

    # All the live rollouts were sampled on the first process.
    tokens = json.loads((tmp_path / "one_process_all_dropped" / "record.json").read_text())["tokens_by_process"]
    assert min(tokens) > 0.4 * max(tokens)

    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "group_spans_processes")
    assert not trained.lm_head.weight.allclose(AutoModelForCausalLM.from_pretrained(model).lm_head.weight, atol=1e-3)
    scored = json.loads((tmp_path / "reward_model.json").read_text())
    direct = RewardModel(classifier)(scored["prompts"], scored["completions"])
    assert scored["in_training"] == pytest.approx(direct, abs=1e-4)
    if backend == "ddp":
        assert_streams_are_read_as_by_one_process_whatever_their_shards()
        assert Path("waited_1.txt").read_text() == "merged"  # for longer than the process group's timeout


def assert_streams_are_read_as_by_one_process_whatever_their_shards():
    results = json.loads(Path("streams.json").read_text())
    for shards in ("1", "4"):
        assert results[shards]["batches"] == [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4, 5, 5]]
        held_out = results[shards]["held_out"]
        assert (held_out["eval_rewards/number/mean"], held_out["eval_rewards/number/rows"]) == (3, 14)
        scores = json.loads(Path(f"shards_{shards}/held_out/eval_00002.json").read_text())
        assert sorted(map(fmean, scores["sets"][""]["values"]["number"])) == list(range(7))


def test_a_reward_that_fails_on_one_process_ends_the_job(model):
    failing = "\ndef judge(completions, trainer_state, **kwargs):\n    import os\n"
    failing += "    return [1 / (1 - int(os.environ['RANK']) * trainer_state.global_step)] * len(completions)\n"
    recipe = processes.write_recipe(model, failing, reward_funcs=["my_rewards.py:judge"])
    output = processes.launch("ddp", processes.ROOT / "train.py", "--config", recipe, status=None)
    assert "gd2po: error: Reward 'judge' raised ZeroDivisionError at step 2" in output
    assert "Step 1 is saved" in output and defect(Path("out/checkpoint-1"), 2) is None
    assert 'my_rewards.py", line' in output


SIGNALLING = """
def signalling(completions, trainer_state, **kwargs):
    import os, signal
    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if is_last and os.environ.get("STOP_AT") == str(trainer_state.global_step):
        os.kill(os.getpid(), signal.SIGTERM)
    return [len(text) for text in completions]
"""
UNBROKEN_AND_THEN_STOPPED = """
import os, sys
from unittest import mock

from gd2po_trl import GD2POTrainer
from gd2po_trl.commands.main import main

with mock.patch.object(GD2POTrainer, "end"):  # which would close the process group
    assert main([*sys.argv[1:], "--output_dir", "unbroken"]) == 0
os.environ["STOP_AT"] = "4"
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("backend", ["ddp", ZERO3, FSDP2])
def test_sigterm_on_one_process_saves_and_the_run_resumes_exactly(model, backend):
    """The stop falls inside a generation batch of the second epoch, and a newer checkpoint is half written."""
    recipe = processes.write_recipe(
        model,
        SIGNALLING,
        reward_funcs=["my_rewards.py:letters", "my_rewards.py:signalling"],
        max_steps=8,
        per_device_train_batch_size=4,
        steps_per_generation=2,
        reward_goals={"signalling": {"at_most": 5}},
        beta=0.5,
        sync_ref_model=True,
        ref_model_sync_steps=2,
        resume_from_checkpoint=True,
    )
    Path("twice.py").write_text(UNBROKEN_AND_THEN_STOPPED)
    output = processes.launch(backend, "twice.py", "train", "--config", recipe, status=None)
    assert "Stopped by SIGTERM. Step 5 is saved" in output and not Path("out/model.safetensors").exists()

    shutil.copytree("out/checkpoint-5", "out/checkpoint-6")
    optimizer = sorted(Path("out/checkpoint-6").rglob("*optim*.*"))[-1]
    optimizer.write_bytes(optimizer.read_bytes()[:-100])
    output = processes.launch(backend, processes.ROOT / "train.py", "--config", recipe)
    assert "Passing over checkpoint-6" in output and "Resuming from out/checkpoint-5" in output
    runs.assert_same_weights(saved_weights("out"), saved_weights("unbroken"), on_gpu=backend == "fsdp2")
    assert runs.relative_error(saved_weights("out"), saved_weights("out/checkpoint-5")) > 1e-3


@pytest.mark.parametrize("backend", [ZERO3, FSDP2])
def test_a_sharded_run_resumes_at_another_learning_rate(model, backend):
    recipe = processes.write_recipe(model, max_steps=4, save_strategy="steps", save_steps=2, lr_scheduler_type="linear")
    command = (backend, processes.ROOT / "train.py", "--config", recipe, "--learning_rate")
    processes.launch(*command, 0.01)
    processes.launch(*command, 0.04, "--resume_from_checkpoint", "out/checkpoint-2")
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert [entry["learning_rate"] for entry in history[:4]] == pytest.approx([0.01, 0.0075, 0.02, 0.01])


@pytest.mark.parametrize("backend", ["ddp", ZERO3])
@pytest.mark.parametrize("merges", [True, False], ids=["merged", "adapter"])
def test_two_processes_give_a_verdict_on_the_saved_files(model, backend, merges):
    verdicts.write_recipe(model, use_peft=True, require_goals=True, merge_adapter=merges)
    output = processes.launch(backend, processes.ROOT / "train.py", "--config", "recipe.yaml")
    verdict = verdicts.read("out/verdict.json")
    assert verdict["key"]["model"]["files"] == hash_model(Path("out")) and verdict["bounds"][0]["prompts"] == 40
    assert ("as it loads" in output) == merges and verdict["before"] and verdict["earlier_verdicts"] == 0
