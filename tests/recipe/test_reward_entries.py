import inspect
import json
import math
import pickle
from pathlib import Path

import pytest
from datasets import Dataset
from transformers import TrainerState

from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.recipe.settings import RewardEntry, load_rewards
from gd2po_trl.rewards.scorer import Scorer
from gd2po_trl.rewards.text import Rollouts
from tests.support import classifiers, processes, runs

SOURCE = """
calls = []

def scaled(completions, factor=1, **kwargs):
    return [factor * len(text) for text in completions]

class Constant:
    def __init__(self, value):
        self.value = value
    def __call__(self, completions, **kwargs):
        return [self.value] * len(completions)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    calls.append(solution_str)
    return {"score": float(solution_str == ground_truth), "size": len(solution_str), "index": extra_info["index"]}

async def slow_score(solution_str, ground_truth, **kwargs):
    return 1 / (len(solution_str) - 3)

async def judge(completions, **kwargs):
    calls.append(completions)
    return [{"size": len(text), "odd": len(text) % 2} for text in completions]

def by_column(completions, **kwargs):
    return {"size": [len(text) for text in completions], "none": [None] * len(completions)}
"""
ROWS = [{"prompt": "p", "ground_truth": "ab", "extra_info": {"index": index}} for index in (7, 8)]


@pytest.fixture(autouse=True)
def _reward_file():
    Path("beside").mkdir()
    Path("beside/mine.py").write_text(SOURCE)


def load(*entries):
    return load_rewards([RewardEntry(**e) if isinstance(e, dict) else e for e in entries], None, Path("beside"))


def scores(*entries, texts=("ab", "x")):
    return scores_of(load(*entries), texts)


def scores_of(funcs, texts=("ab", "x")):
    scored = Scorer(funcs).score(Rollouts.of_rows(ROWS, texts, [[1], [2]]), "step 1", TrainerState())
    return dict(zip(scored.names, scored.rewards.T.tolist(), strict=True))


def calls_of(reward):
    return inspect.unwrap(reward).__globals__["calls"]


def test_each_kind_of_entry():
    assert scores(
        "mine.py:scaled",
        "get_soft_overlong_punishment",
        {"name": "triple", "func": "mine.py:scaled", "args": {"factor": 3}},
        {"func": "mine.py:Constant", "args": {"value": 4}},
        "gd2po_trl.rewards.think_length_reward",
    ) == {
        "scaled": [2, 1],
        "soft_overlong_punishment_reward": [0, 0],
        "triple": [6, 3],
        "Constant": [4, 4],
        "think_length_reward": [0, 0],
    }


def test_verl_functions():
    assert scores("mine.py:compute_score", "mine.py:slow_score") == {"compute_score": [1, 0], "slow_score": [-1, -0.5]}
    assert scores({"func": "mine.py:compute_score", "keys": ["index", "size"]}) == {"index": [7, 8], "size": [2, 1]}
    assert len(calls_of(load("mine.py:scaled")[0])) == 4  # one call a rollout, in each of the two batches
    with pytest.raises(RewardError, match="'slow_score' raised ZeroDivisionError at step 1, for row 1"):
        scores("mine.py:slow_score", texts=("a", "abc"))


def test_a_dict_of_lists():
    result = scores({"name": "j", "func": "mine.py:by_column", "keys": ["size", "none"]})
    assert result["j_size"] == [2, 1] and all(map(math.isnan, result["j_none"]))


def test_one_async_call_a_step_serves_several_rewards_beside_two_models(model):
    judges = [{"name": name, "model": classifiers.save_classifier(Path(name))} for name in ("one", "two")]
    rewards = load({"func": "mine.py:judge", "keys": ["size", "odd"]}, *judges)
    extras = {"train_dataset": Dataset.from_dict({"prompt": list("abcd")}), "rollout_func": None}
    trainer = runs.train(model, rewards=rewards, trainer_options=extras, max_steps=2, max_completion_length=5)
    logged = trainer._logs["rewards"]
    assert list(logged) == ["size", "odd", "one", "two"] and len(calls_of(rewards[0])) == 2
    assert list(logged["odd"]) == [len(text) % 2 for text in trainer._logs["completion"]]
    assert runs.logged(trainer, "rewards/two/truncated") == [0, 0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("tool_corectness_reward", "Did you mean 'tool_correctness_reward'"),
        ("mine.py", "file.py:function"),
        ("other.py:f", "no reward file other.py"),
        ("mine.py:scale", "no function 'scale'. Did you mean 'scaled'"),
        ("no_such_package.f", "no module 'no_such_package'"),
        ("mine.py:Constant", "missing a required argument: 'value'"),
        ({"name": "x"}, "either `func` or `model`"),
        ({"func": "think_length_reward", "args": {"target_word": 3}}, "Did you mean 'target_words'"),
        ({"func": "think_length_reward", "args": {"target_words": 0}}, "above 0"),
        ({"model": "m", "args": {"max_lenght": 3}}, "Did you mean 'max_length'"),
        ({"func": "mine.py:judge", "keys": ["sise"]}, "Reward 'sise' failed at step 1.*Did you mean 'size'"),
        ({"func": "mine.py:scaled", "keys": ["a"]}, "needs a dict of scores"),
    ],
)
def test_mistakes(entry, message):
    with pytest.raises(UserError, match=message):
        scores(entry)


@pytest.mark.slow
def test_rewards_pickle_into_a_process_that_has_never_seen_their_file():
    rewards = load(
        {"func": "mine.py:scaled", "args": {"factor": 3}},
        {"func": "mine.py:Constant", "args": {"value": 4}},
        {"func": "mine.py:judge", "keys": ["size", "odd"]},
        "mine.py:compute_score",
        "mine.py:slow_score",
        "get_soft_overlong_punishment",
        {"model": classifiers.save_classifier(Path("classifier"))},
    )
    expected = scores_of(rewards)
    Path("rewards.pickle").write_bytes(pickle.dumps(rewards))
    script = "import json, pickle; from tests.recipe.test_reward_entries import calls_of, scores_of; "
    script += "rewards = pickle.load(open('rewards.pickle', 'rb')); "
    script += "print(json.dumps([scores_of(rewards), len(calls_of(rewards[2]))]))"
    scored, calls = json.loads(processes.run("-c", script).splitlines()[-1])
    assert scored == expected and calls == 1 + len(ROWS)  # `judge` once for both its keys
