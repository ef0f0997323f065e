"""Tools and environments, from Python and from a recipe."""

import json
from pathlib import Path

import pytest
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

from gd2po_trl.common.messages import UserError
from tests.support import processes, runs, tiny

pytestmark = pytest.mark.slow


class Task:
    resets = 0

    def reset(self, level=0, **_):
        type(self).resets += 1
        self.scores = {"success": level, "cost": 10 * level}


class Plain(Task):
    def get_reward(self):
        return self.scores["cost"]


class Literal(Task):
    def get_reward(self):
        return {"success": self.scores["success"], "cost": self.scores["cost"]}


class Stored(Task):
    async def get_reward(self):
        return self.scores


class Declared(Task):
    reward_names = ("success", "bonus")

    def get_reward(self):
        return {"success": 5}


def train(model, factory, **options):
    rows = [{"prompt": [{"role": "user", "content": "x"}], "level": n, "environment": "ab"[n % 2]} for n in range(4)]
    extras = {"train_dataset": Dataset.from_list(rows), "environment_factory": factory, "rollout_func": None}
    extras["processing_class"] = tiny.tokenizer(qwen3_chat_template)
    trainer = runs.train(model, rewards=[runs.total], trainer_options=extras, max_completion_length=3, **options)
    return trainer, {name: runs.logged(trainer, f"rewards/{name}/mean")[0] for name in trainer.reward_func_names[1:]}


def test_a_single_number_takes_a_weight_and_no_extra_episode(model):
    trainer, means = train(model, Plain, reward_weights=[1, -2])
    assert (means, trainer.reward_weights.tolist(), Plain.resets) == ({"Plain": 15}, [1, -2], 16)
    with pytest.raises(UserError, match=r"2 rewards and 3 weights.*\['total', 'Plain'\]"):
        train(model, Plain, reward_weights=[1, 2, 3])


@pytest.mark.parametrize(
    ("factory", "options", "weights"),
    [
        (Literal, {}, [1, 1, 1]),
        (Stored, {"reward_weights": [1, 2, -1]}, [1, 2, -1]),
        (Stored, {"reward_goals": {"cost": {"at_most": 1}}}, [1, 1, 0]),
    ],
)
def test_named_values_take_weights_and_goals(model, factory, options, weights):
    trainer, means = train(model, factory, **options)
    assert (means, trainer.reward_weights.tolist()) == ({"success": 1.5, "cost": 15}, weights)


def test_environments_share_a_reward_of_one_name(model):
    assert train(model, {"a": Literal, "b": Declared})[1] == {"success": 3, "cost": 10, "bonus": None}


def test_values_that_nothing_has_announced_get_advice(model):
    with pytest.raises(UserError, match="reward_names"):
        train(model, Stored)


AGENT = '''
def add(x: int) -> int:
    """Adds one.

    Args:
        x: A number.
    """
    return x + 1

class Game:
    def reset(self, **kwargs):
        pass
    def get_reward(self):
        return {"won": 1, "moves": 3}
'''


def test_a_recipe_names_its_tools_its_environment_and_its_chat_template(gd2po, model):
    agent = {
        "tools": ["my_rewards.py:add"],
        "environment_factory": "my_rewards.py:Game",
        "chat_template": qwen3_chat_template,
    }
    recipe = processes.write_recipe(model, AGENT, chat_prompts=True, reward_goals={"moves": {"at_most": 2}}, **agent)
    assert "won  1.00  moves  3.00 (≤ 2, running 3, weight -" in gd2po("train", "--config", recipe)
    logs = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]
    assert logs["tools/call_frequency"] == 0 and Path("out/chat_template.jinja").read_text() == qwen3_chat_template
