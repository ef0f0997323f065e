"""In training, a judge or a reward model is not called where `only_if` gates its score out."""

import asyncio

import pytest
import torch

from gd2po_trl import GD2POTrainer
from gd2po_trl.rewards import Judge, Reward, RewardModel
from tests.support import classifiers, runs
from tests.support.judge_server import MODEL

pytestmark = pytest.mark.slow

GATED = {"only_if": "first"}
OPEN, ALL = 7, 16  # rollouts of a batch


class Ungated(GD2POTrainer):
    """It might change the condition, so it gets every score."""

    def _calculate_rewards(self, *args):
        return super()._calculate_rewards(*args)


async def slow_first(a, member, **_):
    await asyncio.sleep(0.05)
    return runs.first(a, member)


@pytest.fixture
def train(model, server):
    def run(goals, criteria=("clear",), condition=runs.first, others=(), **options):
        judge = Judge(MODEL, dict.fromkeys(criteria, "Is it?"), base_url=server.url)
        folder = options.get("trainer_class", GD2POTrainer).__name__
        trainer = runs.make(
            model, rewards=[*others, judge, condition], reward_goals=goals, output_dir=folder, **options
        )
        server.requests.clear()
        trainer.train()
        return trainer, len(server.requests)

    return run


@pytest.mark.parametrize("condition", [runs.first, Reward(slow_first, "first")], ids=["plain", "async"])
def test_the_update_and_the_evaluation_stay_the_same(train, condition):
    spared, calls = train({"judge_clear": GATED}, condition=condition)
    full, all_calls = train({"judge_clear": GATED}, condition=condition, trainer_class=Ungated)
    assert (calls, all_calls) == (OPEN, ALL) and torch.equal(runs.weights(spared), runs.weights(full))
    assert runs.logged(spared, "rewards/judge_clear/rows") == [OPEN]
    ours, theirs = (each.evaluate(runs.dataset()) for each in (spared, full))
    assert ours["eval_rewards/judge_clear/mean"] == theirs["eval_rewards/judge_clear/mean"]
    assert ours["eval_rewards/judge_clear/rows"] == ALL


@pytest.mark.parametrize(
    ("goals", "options", "calls"),
    [
        ({"judge_clear": {**GATED, "at_least": 0.5}}, {}, ALL),
        ({"judge_clear": [GATED, {"at_least": 0.5, "share": 0.5}]}, {}, ALL),
        ({"judge_clear": GATED}, {"criteria": ["clear", "kind"]}, ALL),
        ({"judge_clear": GATED, "judge_kind": {"only_if": "judge_clear"}}, {"criteria": ["clear", "kind"]}, OPEN),
        ({"judge_clear": {"only_if": {"first": 2}}}, {}, 0),
    ],
)
def test_it_is_called_wherever_something_needs_its_value(train, goals, options, calls):
    assert train(goals, **options)[1] == calls


def test_a_reward_model_waits_for_a_judge_that_waits_for_its_own_condition(train, tmp_path):
    goals = {"judge_clear": GATED, "style": {"only_if": {"judge_clear": 0.5}}}
    others = [Reward(RewardModel(classifiers.save_classifier(tmp_path / "style")), "style")]
    spared, _ = train(goals, others=others)
    full, _ = train(goals, others=others, trainer_class=Ungated)
    clear, style = (torch.tensor(spared._logs["rewards"][name]) for name in ("judge_clear", "style"))
    assert torch.equal(~style.isnan(), clear >= 0.5) and 1 < (clear >= 0.5).sum() < OPEN
    assert list(spared._logs["advantages"]) == pytest.approx(list(full._logs["advantages"]), abs=1e-3)
