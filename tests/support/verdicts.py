"""A recipe whose verdict the test chooses."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from datasets import Dataset

from gd2po_trl.common import user_code
from tests.support import processes, runs

REWARDS = """
def sound(prompts, **kwargs):
    return [not prompt.endswith("0") for prompt in prompts]  # nine in ten

def flaky(prompts, **kwargs):
    return [bool(1 / (not prompt.endswith("0"))) for prompt in prompts]
"""
HOSTILE = "<script>alert(1)</script> \x1b[2J [bold]"
PASSES, FAILS, IS_OPEN = ({"sound": {"at_least": level}} for level in (0.7, 0.995, 0.89))
MISSES = {"sound": {"at_most": 0.5}}  # unlike FAILS, another model could pass it on so few prompts


def write_recipe(model, goals=PASSES, **changes):
    """A recipe whose bounded reward is 0.9 on 40 held-out prompts, whatever the model writes."""
    rows = ({"prompt": f"held out {HOSTILE if number == 0 else ''}{number}"} for number in range(40))
    Path("held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"reward_funcs": ["my_rewards.py:letters", "my_rewards.py:sound"], "reward_goals": goals}
    settings |= {"eval_datasets": {"held": "held.jsonl"}, "per_device_eval_batch_size": 16, "max_completion_length": 3}
    return processes.write_recipe(model, REWARDS, **settings | changes)


def read(path):
    return json.loads(Path(path).read_text())


def card(folder):
    return Path(folder, "README.md").read_text(encoding="utf-8")


HELD_OUT = Dataset.from_dict({"prompt": [f"held out {number}" for number in range(40)]})


def sound(prompts, **_):
    return [not prompt.endswith("0") for prompt in prompts]


def make(model, goals=PASSES, eval_dataset=HELD_OUT, **options):
    """The same from Python."""
    settings = {
        "rewards": [runs.parity, sound],
        "per_device_eval_batch_size": 16,
        "num_generations_eval": 1,
        "landing_rounds": 0,
    }
    return runs.sampling(model, eval_dataset=eval_dataset, reward_goals=goals, **settings | options)


@contextmanager
def as_in_a_new_process():
    """Forgets the user's files afterwards, so that the next command reads one that has been edited."""
    with mock.patch.dict(user_code._imported, clear=True), mock.patch.object(sys, "path", [*sys.path]):
        try:
            yield
        finally:
            for name in user_code.imported_files():
                sys.modules.pop(name, None)
