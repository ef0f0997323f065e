import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl.common.messages import UserError
from gd2po_trl.runs.checkpoints import resolve_checkpoint
from tests.support import processes, runs
from tests.support.runs import parity, sampling

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {"num_iterations": 2, "gradient_accumulation_steps": 2, "adapter": True, "beta": 0.1},
        {"steps_per_generation": 3, "gradient_accumulation_steps": 4},
        {"steps_per_generation": 2, "streaming": True, "max_steps": 5},
    ],
    ids=str,
)
def test_resuming_from_any_step_ends_with_the_same_weights(model, options):
    options = {"max_steps": 8} | options  # into the second epoch or further
    unbroken = sampling(model, **options)
    start = runs.weights(unbroken).clone()
    unbroken.train()
    for step in range(1, options["max_steps"]):
        resumed = sampling(model, output_dir="resumed", save_strategy="no", **options)
        resumed.add_callback(recorder := runs.Recorder())
        resumed.train(f"out/checkpoint-{step}")
        # Starting over would give the same weights too, and so would learning nothing.
        assert len(recorder.gradients) == options["max_steps"] - step
        assert runs.relative_error(runs.weights(resumed), start) > 1e-3
        runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), resumed.args.device.type == "cuda")


def test_a_killed_command_goes_on_with_no_edit(model):
    killing = "\ndef killing(completions, trainer_state, **kwargs):\n    import os\n"
    killing += (
        "    if trainer_state.global_step == int(os.environ.get('KILL_AT', -1)):\n        os.kill(os.getpid(), 9)\n"
    )
    killing += "    return [len(text) for text in completions]\n"
    recipe = processes.write_recipe(
        model,
        killing,
        reward_funcs=["my_rewards.py:letters", "my_rewards.py:killing"],
        resume_from_checkpoint=True,
        steps_per_generation=2,
        max_steps=6,
        save_strategy="steps",
        save_steps=3,
    )
    processes.run(processes.ROOT / "train.py", "--config", recipe, env={"KILL_AT": "4"}, status=-signal.SIGKILL)
    command = ["train", "--config", recipe]
    (_, resumed), (_, unbroken) = processes.commands(command, [*command, "--output_dir", "unbroken"])
    assert "Resuming from out/checkpoint-3" in resumed and "starts afresh" in unbroken
    expected = load_file("unbroken/model.safetensors")
    assert all(value.equal(expected[name]) for name, value in load_file("out/model.safetensors").items())


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


DAMAGE = {
    "empty": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
    "cut weights": lambda folder: cut(folder / "model.safetensors"),
    "cut optimizer": lambda folder: cut(folder / "optimizer.pt"),
    "cut state": lambda folder: cut(folder / "trainer_state.json"),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "no optimizer": lambda folder: (folder / "optimizer.pt").unlink(),
    "no scheduler": lambda folder: (folder / "scheduler.pt").unlink(),
    "no random state": lambda folder: (folder / "rng_state.pth").unlink(),
}


@pytest.mark.parametrize("plain_trl", [False, True])
def test_a_half_written_checkpoint_is_passed_over(model, warned, plain_trl):
    classes = {"trainer_class": GRPOTrainer, "config_class": GRPOConfig, "use_cpu": True} if plain_trl else {}
    sampling(model, **classes).train()
    assert resolve_checkpoint(True, "out", 1) == "out/checkpoint-2"
    for count, (name, damage) in enumerate(DAMAGE.items(), start=1):
        damage(shutil.copytree(Path("out"), Path(name)) / "checkpoint-2")
        assert resolve_checkpoint(True, name, 1) == f"{name}/checkpoint-1"
        assert len(warned("Passing over checkpoint-2")) == count
        with pytest.raises(UserError, match="Cannot resume from"):
            resolve_checkpoint(f"{name}/checkpoint-2", name, 1)
        shutil.rmtree(f"{name}/checkpoint-1")
        with pytest.raises(UserError, match="has checkpoints, but none to resume from"):
            resolve_checkpoint(True, name, 1)


def test_a_checkpoint_of_plain_trl_resumes(model, warned):
    sampling(model, trainer_class=GRPOTrainer, config_class=GRPOConfig, use_cpu=True, steps_per_generation=3).train()
    trainer = sampling(model, max_steps=4, steps_per_generation=3)
    trainer.train(True)
    assert [entry["step"] for entry in trainer.state.log_history if "gd2po/keep_fraction" in entry] == [3, 4]
    assert len(warned("sampled anew")) == 1


def test_a_crash_while_saving_keeps_the_older_checkpoint(model, monkeypatch):
    trainer = sampling(model, save_total_limit=1)
    save = trainer._save_scaler
    monkeypatch.setattr(trainer, "_save_scaler", lambda folder: save(folder) if "checkpoint-1" in folder else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert resolve_checkpoint(True, "out", 1) == "out/checkpoint-1"


def test_other_settings_are_named(model, warned):
    sampling(model).train()
    sampling(model, max_steps=3).train(True)
    assert warned() == []
    sampling(model, max_steps=4, rewards=[parity], snr_threshold=0.5).train(True)
    (warning,) = warned()
    assert "snr_threshold was 0.8 and is now 0.5" in warning and "'total: total'] and is now ['parity" in warning


def test_a_newer_format_is_refused(model):
    sampling(model).train()
    manifest = Path("out/checkpoint-2/gd2po_checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match=r"format 3.*Upgrade"):
        resolve_checkpoint(True, "out", 1)


def test_sigterm_saves_even_with_saving_off_and_restores_the_handler(model):
    class Terminate(TrainerCallback):
        def on_step_begin(self, *_, **__):
            signal.raise_signal(signal.SIGTERM)

    handler, trainer = signal.getsignal(signal.SIGTERM), sampling(model, save_strategy="no", max_steps=5)
    trainer.add_callback(Terminate)
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert resolve_checkpoint(True, "out", 1) == "out/checkpoint-1" and signal.getsignal(signal.SIGTERM) == handler
