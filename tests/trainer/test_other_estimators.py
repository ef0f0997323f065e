"""`GD2POTrainer.compute_advantages` as an extension point, with the example of the docs."""

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import UserError
from tests.support import docs, runs
from tests.support.runs import AGREEING, MIXED

pytestmark = pytest.mark.slow

RARE = [([0, 0, 0, 0], [1, 0, 0, 0])] * 3 + [([1, 0, 0, 0], [0, 1, 0, 0])]  # the first reward varies in 1 group of 4
GRPO = {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}


@pytest.fixture
def dara():
    return docs.run_example("method.md", "class DARATrainer")["DARATrainer"]


def test_dara_by_hand(model, dara):
    trainer = runs.train(model, RARE, trainer_class=dara, advantage_normalization="none")
    # A is 1.5 for the one and −0.5 for the zeros, and the rare reward's 1.5 is doubled: √(1 / ¼).
    assert list(trainer._logs["advantages"]) == pytest.approx([1.5, -0.5, -0.5, -0.5] * 3 + [2.5, 1, -1, -1], abs=1e-4)
    assert runs.logged(trainer, "gd2po/conflict_rate") == [2 / 16] and runs.logged(trainer, "gd2po/keep_fraction") == [
        1
    ]


def test_dara_is_gdpo_where_all_rewards_vary_alike(model, dara):
    groups = (MIXED, AGREEING, MIXED, ([1, None, 0, 0], [0, None, 1, None]))
    ours, gdpo = runs.train(model, groups, trainer_class=dara), runs.train(model, groups, conflict_filter="none")
    assert list(ours._logs["advantages"]) == pytest.approx(list(gdpo._logs["advantages"]), abs=1e-12)


def test_dara_keeps_the_speed_ups_evaluation_and_resumption(model, dara):
    options = {"groups": RARE, "trainer_class": dara, "max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    options |= {"steps_per_generation": 4, "gradient_accumulation_steps": 2}
    fast = runs.train(model, **options)
    slow = runs.train(model, output_dir="slow", skip_dropped_rollouts=False, share_prompts=False, **options)
    assert runs.relative_error(torch.cat(fast.gradients), torch.cat(slow.gradients)) < 1e-4
    assert min(runs.logged(fast, "gd2po/tokens_saved")) > 0.3
    resumed = runs.make(model, output_dir="resumed", **options)
    resumed.train("out/checkpoint-1")
    runs.assert_same_weights(runs.weights(resumed), runs.weights(fast), fast.args.device.type == "cuda")
    assert resumed.evaluate(runs.dataset(RARE))["eval_gd2po/conflict_rate"] == 2 / 16


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
def test_an_override_counts_under_plain_grpo_too(model, scale_rewards):
    class Halved(GD2POTrainer):
        def compute_advantages(self, rewards, **batch):
            return super().compute_advantages(rewards, **batch).advantages / 2

    common = {"groups": (MIXED, AGREEING, MIXED, ([1, None, 0, 0], [0, None, 1, None])), "reward_weights": [1, -2]}
    ours = runs.train(model, trainer_class=Halved, scale_rewards=scale_rewards, **GRPO, **common)
    plain = {"config_class": GRPOConfig, "use_cpu": not torch.cuda.is_available(), "scale_rewards": scale_rewards}
    theirs = runs.train(model, trainer_class=GRPOTrainer, **plain, **common)
    assert [2 * value for value in ours._logs["advantages"]] == pytest.approx(
        list(theirs._logs["advantages"]), abs=1e-5
    )


def test_a_method_that_is_set_on_the_object_is_used_and_checked(model):
    trainer = runs.make(model)
    trainer.compute_advantages = lambda rewards, **_: None
    with pytest.raises(UserError, match="a tensor of 16 advantages, not None"):
        trainer.train()


def test_resuming_with_another_estimator_is_named(model, dara, warned):
    runs.train(model, trainer_class=dara, save_strategy="steps")
    runs.make(model, max_steps=2).train(True)
    assert warned("estimator was 'DARATrainer.compute_advantages' and is now 'GD2POTrainer.compute_advantages'")
