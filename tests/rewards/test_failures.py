"""Rewards that fail, or that teach nothing."""

import math
from pathlib import Path

import numpy
import pytest
import torch
from transformers import TrainerCallback

from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.pipeline.metrics import PATIENCE
from gd2po_trl.rewards import Reward
from gd2po_trl.rewards.scorer import distinct_names
from tests.support import processes, runs
from tests.support.runs import AGREEING, OPPOSED
from tests.support.scoring import score

pytestmark = pytest.mark.slow

ONE_GROUP = {"gradient_accumulation_steps": 1}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ([0, 1, math.inf, 1], "an infinite value .* at step 1, for row 2 .*prompt 'p'"),
        ([0, 1, 0, 1e300], "an infinite value .* row 3"),
        ([0, "1", 0, 1], "'1' at step 1, for row 1"),
        ([{"a": 1}] * 4, "{'a': 1} at step 1, for row 0"),
        ([0, 1], "2 values at step 1. It must return a list of 4"),
        (None, "None at step 1"),
        (torch.tensor(1.0), "tensor"),
        ("good", "'good' at step 1"),
    ],
)
def test_bad_output_names_the_reward_and_the_step(output, message):
    with pytest.raises(UserError, match=f"Reward 'judge' returned {message}"):
        score(Reward(lambda **_: output, "judge"), "abcd")


@pytest.mark.parametrize("output", [torch.tensor([1, 0, 0, 1]), numpy.array([1, 0, 0, 1]), (True, False, 0, 1.0)])
def test_other_sequences_of_numbers_are_fine(output):
    assert score(Reward(lambda **_: output, "judge"), "abcd") == {"judge": [1, 0, 0, 1]}


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_keeps_its_cause(model, is_async):
    def judge(**_):
        raise KeyError("lost")

    async def async_judge(**_):
        judge()

    with pytest.raises(RewardError, match="judge' raised KeyError at step 1: 'lost'") as caught:
        runs.train(model, rewards=[async_judge if is_async else judge])
    assert isinstance(caught.value.__cause__, KeyError)


def test_no_report_is_made_of_a_reward_that_never_answered(gd2po, model):
    Path("dead.py").write_text("def dead(**_):\n    raise ConnectionError('no route')\n")
    entries = ["my_rewards.py:letters", {"func": "dead.py:dead", "on_error": "missing"}]
    recipe = processes.write_recipe(model, reward_funcs=entries)
    error = gd2po("diagnose", "--config", recipe, "--output_dir", "report", fails=True)
    assert "'dead' has failed for all 32 rollouts. The cause: ConnectionError: no route" in error


def test_idle_rewards_get_one_warning_each(model, warned):
    def absent(completions, **_):
        return [None] * len(completions)

    def constant(completions, **_):
        return [0.3] * len(completions)

    options = {"groups": [AGREEING], "rewards": [runs.first, absent, constant], **ONE_GROUP}
    runs.train(model, max_steps=PATIENCE - 1, output_dir="short", **options)
    assert warned() == []
    runs.train(model, max_steps=2 * PATIENCE + 1, **options)
    assert len(warned()) == 2 and warned("'absent' has been None") and warned("'constant' has not varied")


def test_lasting_total_conflict_gives_zeros_and_one_warning(model, warned):
    trainer = runs.train(model, [OPPOSED], max_steps=PATIENCE + 2, **ONE_GROUP)
    assert list(trainer._logs["advantages"]) == [0] * 4 and runs.weights(trainer).isfinite().all()
    assert len(warned()) == len(warned("the filter has dropped them all")) == 1


def test_names_never_collide():
    assert distinct_names(["a", "a", "a_1", "snr", "<lambda>"]) == ["a_2", "a_3", "a_1", "snr_1", "<lambda>"]


def test_a_callback_can_tune_or_swap_a_reward_and_it_stays_guarded(model):
    class Scaled:
        factor = 1

        def __call__(self, **columns):
            return [self.factor * value for value in runs.first(**columns)]

    class Curriculum(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.reward_funcs[0].factor *= 4
            if state.global_step == 2:
                trainer.reward_funcs = [lambda **_: 1 / 0]

    trainer = runs.make(model, [AGREEING], rewards=[scaled := Scaled()], max_steps=3, **ONE_GROUP)
    trainer.add_callback(Curriculum)
    assert trainer.reward_funcs[0](a=[[5]], member=[0]) == [5]
    assert isinstance(trainer.reward_funcs[0], Scaled) and trainer.reward_funcs.index(scaled) == 0
    with pytest.raises(RewardError, match="'Scaled' raised ZeroDivisionError at step 3"):
        trainer.train()
    assert runs.logged(trainer, "rewards/Scaled/mean") == [0.25, 1] and scaled.factor == 16


def test_a_resumed_run_goes_on_counting_idle_batches_and_groups(model, warned):
    options = {"groups": [OPPOSED], "save_strategy": "steps", **ONE_GROUP}
    runs.train(model, max_steps=PATIENCE - 1, output_dir="short", **options)
    resumed = runs.make(model, max_steps=PATIENCE, **options)
    resumed.train(True)
    assert len(warned("dropped them all")) == 1 and list(resumed._logs["extra"]["group"]) == [PATIENCE - 1] * 4
