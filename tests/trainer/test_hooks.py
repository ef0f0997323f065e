"""A subclass's override of one of TRL's hooks decides what is trained on."""

import pytest
import torch

from gd2po_trl import GD2POTrainer
from gd2po_trl.common.messages import UserError
from gd2po_trl.rewards import Reward
from tests.support import runs
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

pytestmark = pytest.mark.slow


def reversed_second(b, member, **_):
    return [1 - value for value in runs.second(b, member)]


class Reversing(GD2POTrainer):
    def _calculate_rewards(self, *args):
        first, second = super()._calculate_rewards(*args).T
        return torch.stack([first, 1 - second], dim=1)


class ScoringItself(GD2POTrainer):
    def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
        return torch.tensor([[row["a"][row["member"]], 1 - row["b"][row["member"]]] for row in inputs])


@pytest.mark.parametrize(
    ("subclass", "settings"),
    [
        (Reversing, {}),
        (Reversing, {"refill_rounds": 1, "reward_goals": {"second": {"at_least": 0.7}}}),
        (ScoringItself, {}),
    ],
)
def test_a_change_to_the_rewards_counts_like_a_changed_reward(model, subclass, settings):
    groups = (MIXED, AGREEING, OPPOSED, FLAT, OPPOSED, MIXED, AGREEING, MIXED)
    renamed = Reward(reversed_second, "second")
    expected = runs.train(model, groups, [runs.first, renamed], output_dir="expected", **settings)
    actual = runs.train(model, groups, trainer_class=subclass, **settings)
    assert runs.relative_error(actual.gradients[0], expected.gradients[0]) < 1e-5
    for key in ("rewards/second/mean", "gd2po/conflict_rate"):
        assert runs.logged(actual, key) == pytest.approx(runs.logged(expected, key))


def test_with_refill_an_override_may_generate_and_ask_for_log_probabilities(model):
    scored, trained = [], []

    class WithBaseline(GD2POTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
            scored.extend(completion_ids_list)
            self._generate(prompts)
            ids = torch.tensor([[5, 6, 7]], device=self.args.device)
            with torch.no_grad():
                logps, _, _ = self._get_per_token_logps_and_entropies(self.model, ids, torch.ones_like(ids), 2)
            return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list) + logps.sum()

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            rows = zip(batch["completion_ids"], batch["completion_mask"].bool(), strict=True)
            trained.extend(ids[mask].tolist() for ids, mask in rows)
            return batch

    runs.sampling(model, trainer_class=WithBaseline, refill_rounds=1, max_steps=1).train()
    assert trained == scored


def test_a_forgotten_return_is_named(model):
    class Forgetful(GD2POTrainer):
        def _calculate_rewards(self, *args):
            super()._calculate_rewards(*args)

    with pytest.raises(UserError, match="_calculate_rewards must return a tensor of rewards, not None"):
        runs.train(model, trainer_class=Forgetful)


def test_rewards_of_the_wrong_shape_are_refused_and_the_last_step_is_saved(model, warned):
    class LosingOne(GD2POTrainer):
        def _calculate_rewards(self, *args):
            return super()._calculate_rewards(*args)[:, self.state.global_step :]

    with pytest.raises(UserError, match=r"must have the shape \(16, 2\).* not \(16, 1\)"):
        runs.train(model, trainer_class=LosingOne, max_steps=2)
    assert warned("Step 1 is saved")
