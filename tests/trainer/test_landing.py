"""Landing in a real trainer: further steps, on chosen prompts, that stop and resume like any others."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from gd2po_trl.commands.main import main
from gd2po_trl.common.messages import UserError
from tests.support import processes, runs, verdicts
from tests.support.landing import COST, GOALS, make, rows

pytestmark = pytest.mark.slow


def calls(step):
    return [line.partition(" ")[2] for line in Path("calls").read_text().splitlines() if line.startswith(f"{step} ")]


class Snapshots(TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.weights, self.rates = trainer, [], []

    def on_pre_optimizer_step(self, *_, **__):
        self.rates.append(self.trainer.optimizer.param_groups[0]["lr"])

    def on_step_end(self, *_, **__):
        self.weights.append(runs.weights(self.trainer))


@pytest.mark.parametrize(
    "options",
    [{}, {"adapter": True}, {"streaming": True}, {"refill_rounds": 1}, {"max_steps": -1, "num_train_epochs": 0.08}],
    ids=str,
)
def test_a_round_trains_on_broken_prompts_and_only_a_part_of_it_is_kept(model, options):
    trainer = make(model, **options)
    trainer.add_callback(seen := Snapshots(trainer))
    trainer.train()
    assert seen.rates == pytest.approx([0.01, 0.005, 0.002, 0.002, 0.002])
    assert (
        runs.logged(trainer, "gd2po/landing_round") == [1] * 3 and runs.logged(trainer, "gd2po/weight/cost")[-1] <= -3
    )
    assert all(prompt[-1] in "789" for prompt in calls(3)[4:8] + calls(3)[12:16])
    assert len(calls(5)) == 100 and "held" not in Path("calls").read_text()
    kept = int(re.search(r"after 1 round, .* (\d+)% of the last", verdicts.card("out"))[1]) / 100
    before, after = seen.weights[1], seen.weights[4]
    assert 0.3 < kept < 0.9 and runs.relative_error(runs.weights(trainer) - before, kept * (after - before)) < 0.02
    assert not list(Path("out").glob("gd2po_landing*"))


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_stopped_landing_ends_with_the_same_weights(model, warned, stop):
    class Stop(TrainerCallback):
        def on_save(self, args, state, *_, **__):
            if state.global_step == stop:
                raise KeyboardInterrupt

    (unbroken := make(model, output_dir="unbroken")).train()
    (stopped := make(model)).add_callback(Stop())
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert warned(f"goes on from step {stop}")
    (resumed := make(model)).train(True)
    assert resumed.state.global_step == 5 and runs.weights(resumed).equal(runs.weights(unbroken))


def test_a_bound_that_is_amply_met_costs_one_probe_and_changes_no_weight(model):
    plain, landed = (make(model, reward_goals={"cost": {"at_most": 0.7}}, landing_rounds=rounds) for rounds in (0, 3))
    for trainer in (plain, landed):
        torch.manual_seed(0)
        trainer.train()
    assert runs.weights(plain).equal(runs.weights(landed)) and len(calls(2)) == 100 and landed.state.global_step == 2


def test_a_clear_miss_costs_half_of_a_probe(model):
    make(model, reward_goals={"cost": {"at_most": 0.1}}).train()
    assert len(calls(2)) == 50 + len(calls(1))  # and the first batch of the round


def write_recipe(model, **changes):
    settings = {
        "reward_funcs": ["my_rewards.py:small", "my_rewards.py:cost"],
        "reward_goals": GOALS,
        "require_goals": True,
    }
    settings |= {"dataset_name": "train.jsonl", "eval_datasets": {"held": "held.jsonl"}, "save_strategy": "steps"}
    for name in ("train", "held"):
        rows(name, 200).to_json(f"{name}.jsonl")
    return processes.write_recipe(
        model, COST, **settings | {"per_device_eval_batch_size": 100, "learning_rate": 1e-3} | changes
    )


def test_the_command_that_is_printed_lands_a_finished_run_that_missed(model, capsys):
    assert main(["train", "--config", write_recipe(model)]) == 3
    command = shlex.split(capsys.readouterr().out.partition("Next, correct the bounds by landing:")[2])
    assert main(command[1:]) == 0 and "Landing: after 1 round" in verdicts.card("out")


def test_the_command_after_a_later_verdict_has_the_flags_that_the_run_was_trained_with(model, capsys):
    own = ["--learning_rate", "0.0001", "--use_peft", "true", "--lora_target_modules", '["q_proj", "v_proj"]']
    assert main(["train", "--config", write_recipe(model), *own]) == 3
    assert main(["verify", "--config", "recipe.yaml", "--model", "out", "--output_dir", "later"]) == 3
    command = shlex.split(capsys.readouterr().out.rpartition("Next, correct the bounds by landing:")[2])
    assert command[:10] == ["gd2po", "train", "--config", "recipe.yaml", *own] and command[10] == "--output_dir"
    assert main(command[1:]) == 0 and "Landing: after 1 round" in verdicts.card("out")


def test_training_on_after_a_hopeless_landing_counts_its_steps(model, capsys):
    write_recipe(model, landing_rounds=3, reward_goals={"cost": {"at_most": 0.05}})
    Path("my_rewards.py").write_text(Path("my_rewards.py").read_text().replace("step < 5", "step < 99"))
    assert main(["train", "--config", "recipe.yaml", "--output_dir", "out"]) == 3
    command = capsys.readouterr().out.partition("Next, train on for as long again:")[2].split()
    step = verdicts.read("out/trainer_state.json")["global_step"]
    assert step > 4 and command[-2:] == ["--max_steps", str(step + 2)] and command.count("--output_dir") == 1


def test_it_is_the_default_with_require_goals_unless_the_best_checkpoint_is_loaded(model):
    assert main(["train", "--config", write_recipe(model, landing_rounds=None)]) == 0
    with pytest.raises(UserError, match="would undo the landing"):
        make(model, load_best_model_at_end=True, eval_strategy="steps", eval_steps=1)


@pytest.mark.parametrize("backend", ["ddp", *(pytest.param(f"zero{n}", marks=pytest.mark.deepspeed) for n in (2, 3))])
def test_two_processes_land_and_their_last_checkpoint_has_the_kept_weights(model, backend):
    write_recipe(model, landing_rounds=3, save_steps=2, learning_rate=1e-3)
    train = (backend, processes.ROOT / "train.py", "--config", "recipe.yaml")
    assert processes.launch(*train).count("Landing, round 1") == 1
    final, before, late = (load_file(f"out/{each}model.safetensors") for each in ("", "checkpoint-2/", "checkpoint-4/"))
    name = "lm_head.weight"
    assert 0 < (final[name] - before[name]).norm() < 1.4 * (late[name] - before[name]).norm()
    processes.launch(*train, "--resume_from_checkpoint", "true", "--logging_steps", 2)
    assert load_file("out/model.safetensors")[name].equal(final[name])


def test_a_landing_that_destroys_the_main_reward_leaves_the_weights_of_the_last_step(model):
    def skill(completion_ids, trainer_state, **_):
        return [ids[0] % 2 + 4.0 * (trainer_state.global_step < 5) for ids in completion_ids]

    def trained(rounds):
        trainer = make(model, landing_rounds=rounds, output_dir=f"out{rounds}")
        trainer.reward_funcs[0] = skill
        trainer.train()
        return trainer

    plain, landed = trained(0), trained(3)
    assert landed.state.global_step == 5 and "Landing is undone" in Path("out3/README.md").read_text(encoding="utf-8")
    assert all(map(torch.equal, plain.model.parameters(), landed.model.parameters()))


@pytest.mark.parametrize("adapter", [False, True])
def test_a_small_share_is_probed_with_its_own_weights(model, adapter):
    def cost(prompts, trainer_state, **_):
        """Too near its level until the round has ended, and then amply met, except with the first share."""
        if trainer_state.global_step == 5 and not (probed and probed[-1].equal(runs.weights(trainer))):
            probed.append(runs.weights(trainer))
        return [(trainer_state.global_step < 5 or len(probed) == 2) and prompt[-1] in "56789" for prompt in prompts]

    probed, trainer = [], make(model, adapter=adapter, reward_goals={"cost": {"at_most": 0.62}})
    trainer.reward_funcs[1] = cost
    trainer.add_callback(seen := Snapshots(trainer))
    trainer.train()
    kept = int(re.search(r"(\d+)% of the last", verdicts.card("out"))[1]) / 100
    before, change = seen.weights[1], seen.weights[4] - seen.weights[1]
    shares = [float((each - before) @ change / (change @ change)) for each in probed]
    assert shares == pytest.approx([1, kept / 2, kept], abs=0.01) and runs.weights(trainer).equal(probed[-1])
