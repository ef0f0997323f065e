"""A reward that exits, is cancelled or never answers."""

import asyncio
import sys
from pathlib import Path

import pytest

from gd2po_trl.common.messages import RewardError
from gd2po_trl.rewards import Reward
from tests.support import processes, runs
from tests.support.scoring import score


def exits(completions, **_):
    sys.exit(0)


async def exits_on_the_loop(completions, **_):
    sys.exit(0)


async def exits_in_its_own_task(completions, **_):
    return await asyncio.gather(*map(exits_on_the_loop, completions))


async def is_cancelled(completions, **_):
    (task := asyncio.create_task(asyncio.sleep(9))).cancel()
    await task


@pytest.mark.parametrize("func", [exits, exits_on_the_loop, exits_in_its_own_task, is_cancelled])
def test_an_exit_or_a_cancellation_is_a_failure_like_any_other(model, func):
    assert score(Reward(func, on_error="missing"), ["a", "b"]) == {func.__name__: [None, None]}
    with pytest.raises(RewardError, match=rf"'{func.__name__}' raised .* step 1: .*(status 0|cancelled)"):
        runs.sampling(model, rewards=[runs.total, func]).train()


def test_no_report_is_made_of_a_reward_that_never_answered(gd2po, model):
    Path("dead.py").write_text("def dead(**_):\n    raise ConnectionError('no route')\n")
    entries = ["my_rewards.py:letters", {"func": "dead.py:dead", "on_error": "missing"}]
    recipe = processes.write_recipe(model, reward_funcs=entries)
    error = gd2po("diagnose", "--config", recipe, "--output_dir", "report", fails=True)
    assert "'dead' has failed for all 32 rollouts. The cause: ConnectionError: no route" in error
