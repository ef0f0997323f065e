"""A run whose maximized reward falls goes back once to earlier weights, and otherwise stops on a collapse."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import TrainerCallback

from gd2po_trl.commands.main import main
from tests.support import landing, processes, runs, verdicts

pytestmark = pytest.mark.slow

# It is lost in steps 6 to 11, so the last weights that are kept are those of step 5. The bound goes on pulling.
REWARDS = """
def skill(prompts, trainer_state, **_):
    return [not 5 <= trainer_state.global_step < {regained} and n % 2 == 0 for n in range(len(prompts))]

def odd(completion_ids, **_):
    return [ids[0] % 2 == 1 for ids in completion_ids]
"""
SETTINGS = {"max_steps": 13, "reward_goals": {"odd": {"at_most": 0.3}}, "landing_rounds": 1, "learning_rate": 1e-3}


def write_recipe(model, regained, **changes):
    landing.rows("train", 100).to_json("train.jsonl")
    data = {"dataset_name": "train.jsonl", "eval_datasets": {"held": "held.jsonl"}, "per_device_eval_batch_size": 64}
    landing.rows("held", 64).to_json("held.jsonl")
    rewards = {"reward_funcs": ["my_rewards.py:skill", "my_rewards.py:odd"], "per_device_train_batch_size": 32}
    sampling = {"max_completion_length": 2, "save_strategy": "steps", "save_steps": 1}
    settings = SETTINGS | data | rewards | sampling | changes
    return processes.write_recipe(model, REWARDS.format(regained=regained), **settings)


def make(model, skill=None, **options):
    exec(REWARDS.format(regained=11), functions := {})
    batch = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1}
    return landing.make(model, rewards=[skill or functions["skill"], functions["odd"]], **SETTINGS | batch | options)


def saved(step):
    return load_file(f"out/checkpoint-{step}/model.safetensors")["lm_head.weight"]


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def stop_at(step, trainer):
    trainer.add_callback(Stop(step))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()


@pytest.mark.parametrize("backend", ["ddp", pytest.param("zero3", marks=pytest.mark.deepspeed)])
def test_it_goes_back_to_the_last_good_weights_and_trains_on(model, backend):
    write_recipe(model, regained=11, per_device_train_batch_size=16)
    output = processes.launch(backend, processes.ROOT / "train.py", "--config", "recipe.yaml")
    assert saved(11).equal(saved(5)) and not saved(10).equal(saved(5))
    assert 0 < (saved(12) - saved(5)).norm() < (saved(12) - saved(10)).norm()
    assert "went back to the weights of step 5" in output and "went back to the weights" in verdicts.card("out")
    assert not list(Path("out").glob("gd2po_landing*"))


def test_the_momentum_of_a_fall_does_not_move_the_weights_that_it_went_back_to(model):
    trainer = make(model, save_strategy="steps", save_steps=1)
    estimate = trainer.compute_advantages

    def no_gradient_in_step_12(rewards, **batch):
        return 0 * rewards[:, 0] if trainer.state.global_step == 11 else estimate(rewards, **batch)

    trainer._pipeline._estimator = no_gradient_in_step_12
    stop_at(12, trainer)
    assert saved(12).equal(saved(5)) and not saved(10).equal(saved(5))


@pytest.mark.parametrize(("landing_rounds", "last_step"), [(0, 11), (3, 17)])
def test_it_stops_and_says_why_without_landing_or_the_second_time(model, warned, capsys, landing_rounds, last_step):
    recipe = write_recipe(model, regained=99, max_steps=40, landing_rounds=landing_rounds, require_goals=True)
    assert main(["train", "--config", recipe, "--save_steps", "100"]) == 3
    assert verdicts.read("out/trainer_state.json")["global_step"] == last_step
    assert warned(f"stopped at step {last_step}") and "given up its maximized" in verdicts.card("out")
    assert "--learning_rate 0.0002" in capsys.readouterr().out


@pytest.mark.parametrize(("stop", "options"), [(9, {"adapter": True}), (12, {"streaming": True})], ids=str)
def test_a_resumed_run_ends_with_the_same_weights(model, warned, stop, options):
    (unbroken := make(model, output_dir="unbroken", **options)).train()
    stop_at(stop, make(model, **options))
    (resumed := make(model, **options)).train(True)
    runs.assert_same_weights(runs.weights(resumed), runs.weights(unbroken), resumed.args.device.type == "cuda")
    assert len(warned("went back")) == 2


def test_only_the_latest_copy_is_kept_and_the_one_that_the_last_checkpoint_needs(model):
    stop_at(5, make(model, save_steps=4))  # with copies of steps 1, 3 and 5
    assert sorted(path.stem[-1] for path in Path("out").glob("gd2po_landing*")) == ["3", "5"]


@pytest.mark.parametrize(
    ("entries", "goes_back"), [([{}], True), ([{}, {"at_most": 0.9}], True), ([{}, {"at_least": 0.01}], False)]
)
def test_a_fall_that_leaves_a_signal_is_undone_unless_a_floor_allows_it(model, warned, entries, goes_back):
    def skill(prompts, trainer_state, **_):
        return [n % 2 * (1.0 if trainer_state.global_step < 5 else 0.1) for n in range(len(prompts))]

    make(model, skill, reward_goals=SETTINGS["reward_goals"] | {"skill": entries}, save_strategy="no").train()
    assert bool(warned("By step 11")) == goes_back and not warned("stopped at")


def test_it_stops_where_the_copy_is_gone(model, warned):
    stop_at(9, make(model))
    Path("out/gd2po_landing_5.safetensors").unlink()
    make(model).train(True)
    assert warned("stopped at step 11") and not warned("went back")
    assert "Train again with" in verdicts.card("out") and "Train longer" not in verdicts.card("out")


def test_repeating_the_command_of_a_collapsed_run_trains_nothing(model, warned):
    make(model, landing_rounds=0, save_steps=100).train()
    weights = saved(11)
    (again := make(model, landing_rounds=0, save_steps=100)).train(True)
    assert again.state.global_step == 11 and again.model.lm_head.weight.equal(weights)
    assert len(warned("stopped at step 11")) == 1 and "given up its maximized" in verdicts.card("out")
