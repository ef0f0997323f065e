"""Where a bounded reward gets the range that a PASS needs, and what happens without one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward, RewardModel, completion_length
from gd2po_trl.rewards.ranges import how_to_give_a_range
from tests.support import classifiers, runs
from tests.support.verdicts import read, write_recipe
from tests.verdict.test_trainer import make

pytestmark = pytest.mark.slow

FLOOR = {"x": {"at_least": 0.5}}


def returning(make_scores, **options):
    return Reward(lambda completions, **_: make_scores(len(completions)), "x", **options)


@pytest.mark.parametrize(
    ("reward", "verdict"),
    [
        (returning(lambda n: [True] * n), "pass"),
        (returning(lambda n: [True] * n, concurrency=2), "pass"),
        (returning(lambda n: np.ones(n, bool)), "pass"),
        (returning(lambda n: torch.ones(n) > 0), "pass"),
        (returning(lambda n: [None] + [True] * (n - 1)), "pass"),
        (returning(lambda n: [1] * n), "undecided"),
        (returning(lambda n: [1.0] + [True] * (n - 1)), "undecided"),
        (returning(lambda n: [7.5] * n, clip=(0, 1)), "pass"),
    ],
)
def test_only_the_type_bool_or_a_statement_gives_a_range(model, reward, verdict):
    assert make(model, FLOOR, rewards=[reward]).verify().verdict == verdict


def test_a_number_in_training_shows_that_later_bools_are_not_all(model, capsys):
    def x(prompts, **_):
        return [True if "held" in prompt else 10 for prompt in prompts]

    trainer = make(model, FLOOR, rewards=[x], eval_strategy="steps", eval_steps=2, save_strategy="no")
    trainer.train()
    assert "Reward(x, range=(LOW, HIGH))" in " ".join(capsys.readouterr().out.split())
    assert trainer.verify().bounds[0]["doubt"] == "no range" and runs.logged(trainer, "eval_gd2po/goals_met") == [0]


def test_clip_changes_what_is_trained_on_and_logged(model):
    def by_hand(b, member, **_):
        return [min(max(value, 0.15), 0.5) for value in runs.second(b, member)]

    clipped = runs.train(model, rewards=[runs.first, Reward(runs.second, clip=(0.15, 0.5))])
    expected = runs.train(model, rewards=[runs.first, by_hand], output_dir="by_hand")
    assert runs.logged(clipped, "rewards/second/mean") == runs.logged(expected, "rewards/by_hand/mean")
    assert runs.relative_error(clipped.gradients[0], expected.gradients[0]) < 1e-5


def test_require_goals_stops_at_the_first_batch_where_only_the_type_can_tell(model):
    trainer = make(model, FLOOR, rewards=[returning(lambda n: [1.0] * n)], require_goals=True)
    with pytest.raises(UserError, match=r"require_goals cannot work. x has no range.*range=\(LOW, HIGH\)"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_reward_model_is_refused_before_the_model_loads_and_passes_with_clip(command, model, tmp_path, monkeypatch):
    scorer = classifiers.save_classifier(tmp_path / "scorer")
    write_recipe(model, {"x": {"at_least": -40}}, reward_funcs=[{"name": "x", "model": scorer}], require_goals=True)
    with monkeypatch.context() as patch:
        patch.setattr("trl.GRPOTrainer.__init__", None)
        assert "clip: [LOW, HIGH]}" in command("train", "--config", "recipe.yaml", status=1)
        with pytest.raises(UserError, match=r"Reward\(RewardModel\(.*clip="):
            make(model, FLOOR, rewards=[RewardModel(scorer, name="x")], require_goals=True)
    command("train", "--config", "recipe.yaml", "--reward_funcs", f"[{{name: x, model: {scorer}, clip: [-50, 50]}}]")
    assert read("out/verdict.json")["verdict"] == "pass" and "Cut off: " in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("reward", "goal"),
    [
        (completion_length, {"at_most": 4}),
        (completion_length, {"at_most": 1000, "share": 0.99}),
        (completion_length, {"at_least": 2, "at_most": 5}),
        (Reward(completion_length, range=(0, 4096)), {"at_most": 600}),
        (Reward(runs.parity, "completion_length", range=(0, 9)), {"at_least": "start - 9"}),
        (Reward(lambda prompts, **_: [True] * len(prompts), "completion_length"), {"at_most": 1}),
    ],
)
def test_a_bound_that_cannot_be_missed_is_refused(model, reward, goal):
    with pytest.raises(UserError, match="cannot be missed"):
        make(model, {"completion_length": goal}, rewards=[reward]).train()


def test_a_ceiling_that_start_puts_past_the_token_limit_is_refused_before_the_first_step(model):
    goals = {"completion_length": {"at_most": "start * 1.5"}}
    trainer = make(model, goals, rewards=[completion_length], require_goals=True, start_prompts=16)
    with pytest.raises(UserError, match=r"start \* 1.5 = [\d.]+ cannot be missed"):
        trainer.train()
    assert trainer.state.global_step == 0


GAME = """
class Game:
    def reset(self, **_): pass
    def get_reward(self): return True
"""


def test_stored_episodes_keep_the_type_of_their_rewards(command, model):
    agent = {"environment_factory": "game.py:Game", "chat_template": qwen3_chat_template, "chat_prompts": True}
    write_recipe(
        model, {"Game": {"at_least": 0.5}}, reward_funcs=["my_rewards.py:letters"], max_eval_samples=8, **agent
    )
    Path("game.py").write_text(GAME)
    verify = ("verify", "--config", "recipe.yaml", "--output_dir", "v")
    command(*verify)
    assert "8 of 8 completions are already" in command(*verify)


@pytest.mark.parametrize("declared", [None, (0, 1)])
def test_a_score_on_error_outside_the_range_widens_it(model, declared):
    def x(prompts, **_):
        return [bool(1 / (not prompt.endswith("39"))) for prompt in prompts]

    reward = Reward(x, range=declared, concurrency=2, on_error=-5)
    (bound,) = make(model, {"x": {"at_least": 0.87}}, rewards=[reward]).verify().bounds
    assert bound["failed"] == 1 and bound["interval"][0] < bound["mean"] < 0.87 and bound["verdict"] == "undecided"


def test_the_advice_for_one_of_several_keys_leaves_the_entry_as_it_is():
    (_, cost) = Reward(lambda **_: None, "k", keys=["ok", "cost"]).columns
    assert how_to_give_a_range("k_cost", cost).endswith('beside its keys: range={"cost": (LOW, HIGH)}')
