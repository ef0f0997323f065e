"""The async trainer's rollout loop, without a server. tests/vllm/test_async.py trains with a real one."""

import asyncio
import json
import pickle
import queue
import random
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl.trainer.async_grpo_trainer import RolloutGroup, RolloutQueueDataset, TrainingSequence

from gd2po_trl import AsyncGD2POConfig, AsyncGD2POTrainer, compute_advantages
from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.goals.columns import RunningScales
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.pipeline.advantage_pipeline import Window
from gd2po_trl.rewards import Judge, Reward, RewardModel
from gd2po_trl.rewards.failures import FailureWatch
from gd2po_trl.trainer.adapters import rollout_loop
from gd2po_trl.trainer.asynchronous.reports import GroupLog, SamplesOnly
from gd2po_trl.trainer.asynchronous.rewards import rewards_for_the_loop
from tests.support import classifiers, judge_server, runs, tiny
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED


def first(a, **_):
    return a


def second(b, **_):
    return b


def sequence(length):
    """Two tokens of a prompt, and `length` of a completion."""
    size = 2 + length
    tops = np.zeros((size, 1))
    return TrainingSequence(np.full(size, 9), (np.arange(size) >= 2) * 1, np.zeros(size), None, tops, tops, "")


class Harness:
    """The loop as the rollout process builds it, and the trainer's end of its queue."""

    def __init__(self, rewards=(first, second), loop=None, environment=None, loop_options=None, **settings):
        self.args = AsyncGD2POConfig("out", num_generations=4, **settings)
        funcs = pickle.loads(pickle.dumps(rewards_for_the_loop(list(rewards), self.args, environment, None, False)))
        self.version, self.buffer, self.count = SimpleNamespace(value=1), queue.Queue(), 0
        shared = {"token_allowance": None, "heartbeat_value": None, "failed_event": threading.Event()}
        shared |= {"exception_info_queue": queue.Queue(), "metrics_queue": queue.Queue(), **(loop_options or {})}
        data = Dataset.from_dict({"prompt": [[]]})
        self.loop = (loop or AsyncGD2POTrainer.loop_cls)(
            self.args, "model", data, funcs, tiny.tokenizer(), [tiny.END], self.buffer, self.version, **shared
        )
        self.window = Window(self.args, self.loop.reward_func_names, FailureWatch())
        self.log = GroupLog(self.args, self.window)
        self.queue = SamplesOnly(self.buffer, self.log.receive, lambda: None)

    def group(self, rewards, lengths=(3, 3, 3, 3), **changes):
        sequences = [[sequence(n)] for n in lengths]
        self.count += 1
        values = {
            "prompts": [[{"role": "user", "content": "Hello"}]] * 4,
            "reward_kwargs": {"a": list(rewards[0]), "b": list(rewards[1]), "data_source": ["made up"] * 4},
            "completions": [[{"role": "assistant", "content": str(member)}] for member in range(4)],
            "completions_ids": [[9] * n for n in lengths],
            "completions_sequences": sequences,
            "tool_call_counts": [0] * 4,
            "tool_failure_counts": [0] * 4,
            "model_version": 1,
            "group_id": self.count,
            "row_index": 0,
            "env_rewards": [],
            "rollout_rewards": [None] * 4,
        }
        return RolloutGroup(**values | changes)

    def score(self, group):
        """The advantage of each member, or None for one that is not queued."""
        samples = asyncio.run(self.loop._score_group(group if isinstance(group, RolloutGroup) else self.group(group)))
        self.buffer.put(0)
        assert self.queue.get() == 0
        queued = {int(sample.completion[0]["content"]): sample.advantage for sample in samples}
        return [queued.get(member) for member in range(4)]


def random_groups(count):
    rng = random.Random(0)
    for _ in range(count):
        rewards = [[rng.choice([0, 1, 1, None]) for _ in range(4)], [rng.choice([0.5, rng.random()]) for _ in range(4)]]
        yield rng.choice([rewards, rewards, rewards, FLAT]), [rng.randint(1, 9) for _ in range(4)]


def as_matrix(groups):
    return torch.tensor(
        [[torch.nan if v is None else v for v in pair] for (a, b), _ in groups for pair in zip(a, b, strict=True)]
    ).double()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conflict_filter": "hard", "advantage_normalization": "rollout"},
        {"conflict_filter": "none", "advantage_normalization": "none", "reward_weights": [2.0, -1.0]},
        {"target_keep_fraction": 0.9, "drop_flat_groups": True},
        {"reward_goals": {"second": {"at_least": 0.6, "only_if": "first"}}, "target_keep_fraction": 0.8},
    ],
    ids=str,
)
def test_group_by_group_the_advantages_are_those_of_compute_advantages(options):
    harness, groups = Harness(window_groups=5, **options), list(random_groups(24))
    options = dict(options)
    controller = GoalController(options.pop("reward_goals", None), ["first", "second"])
    scales = RunningScales(controller.column_called)
    given, live = torch.tensor(options.pop("reward_weights", [1.0, 1.0])), 0
    for count, (rewards, lengths) in enumerate(groups, 1):
        window = groups[:count][-5:]
        if count % 5 == 0:
            controller.main_skill.observe(
                controller.names, controller.gate(as_matrix(window)), controller.maximized_weights(0, given), 4
            )
        weights = controller.weights(0, given) if count % 5 else controller.update(as_matrix(window), 0, given)
        if count % 5 == 0:
            scales.update(controller.table(as_matrix(window), {}, 0), 4)
        options["reward_scales"] = scales.of(controller.names)
        values = controller.credited_values(controller.table(as_matrix(window), {}, 0), 0)
        batch = (values, 4, weights, [n for _, each in window for n in each])
        expected = compute_advantages(*batch, **options).advantages[-4:].tolist()
        is_live = compute_advantages(*batch, **options | {"advantage_normalization": "none"}).advantages[-4:].any()
        live += bool(is_live)
        assert harness.score(harness.group(rewards, lengths)) == pytest.approx(
            [a if a and is_live else None for a in expected]
        )
    assert 8 < live < 24


def test_a_group_with_equal_sums_and_a_signal_is_kept():
    harness = Harness(conflict_filter="none", reward_weights=[1, 2])
    advantages = harness.score(([2, 0, 0, 0], [0, 1, 1, 1]))
    assert advantages[0] < 0 < advantages[1]


def test_dropped_rollouts_and_dead_groups_never_enter_the_queue():
    harness = Harness()
    assert [advantage is not None for advantage in harness.score(MIXED)] == [True, False, True, False]
    assert harness.score(OPPOSED) == harness.score(FLAT) == [None] * 4


def test_the_metrics_have_the_names_and_values_of_the_ordinary_trainer(model):
    goals = {"second": {"at_least": 0.6, "weight": 1}}  # so that it counts before the first window is full too
    options = {"reward_goals": goals, "conflict_filter": "none"}
    data = runs.dataset().add_column("data_source", ["made up"] * 4)
    theirs = runs.train(model, trainer_options={"train_dataset": data}, **options).state.log_history[0]
    harness = Harness(window_groups=4, **options)
    for group in runs.GROUPS:
        harness.score(group)
    ours = harness.log.flush(0)
    keys = {key for key in theirs if key.startswith(("gd2po/", "reward", "sources/", "frac_"))}
    keys -= {"gd2po/tokens_saved", "gd2po/generated_tokens", "gd2po/update_tokens"}
    assert ours.keys() == keys
    keys = {
        key for key in keys if not key.startswith(("gd2po/weight", "gd2po/conflict_snr", "gd2po/live"))
    }  # of the weights
    assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, abs=1e-6)
    assert not [name for name in harness.loop._rates if "reward" in name or "zero_std" in name]


def test_the_window_goes_on_from_its_saved_state():
    options = {"window_groups": 4, "reward_goals": {"second": {"at_least": 0.6}}}
    unbroken, groups = Harness(**options), list(random_groups(14))
    for group in groups[:6]:
        unbroken.score(unbroken.group(*group))
    state = json.loads(json.dumps(unbroken.window.state_dict(), allow_nan=False))
    resumed, afresh = Harness(loop_options={"window_state": state}, **options), Harness(**options)
    expected, actual, other = ([h.score(h.group(*g)) for g in groups[6:]] for h in (unbroken, resumed, afresh))
    assert actual == expected != other


def test_a_schedule_and_the_rewards_follow_the_trainers_step():
    goals = {"second": {"weight": {10: 0, 20: 1}}}
    harness = Harness(reward_goals=goals, weight_sync_steps=2, loop_options={"first_step": 10, "first_version": 7})
    harness.version.value = 9
    harness.score(AGREEING)
    assert harness.log.flush(0)["gd2po/weight/second"] == pytest.approx(0.4)


def sizes_of_calls(completions, log_extra, log_metric, **_):
    log_extra("size", [len(completions)] * len(completions))
    log_metric("asked", len(completions))
    return [0] * len(completions)


def test_waiting_groups_are_scored_in_one_call_and_logged_for_diagnose(gd2po):
    harness = Harness([first, second, sizes_of_calls], log_completions=True)
    Path("out").mkdir(exist_ok=True)
    groups = [harness.group(rewards) for rewards in (MIXED, AGREEING, OPPOSED)]
    for group in groups[1:]:
        harness.loop._groups_to_score.put_nowait(group)
    alone = Harness()
    assert harness.score(groups[0]) == alone.score(MIXED)
    assert [harness.score(harness.loop._groups_to_score.get_nowait()) for _ in range(2)] == [
        alone.score(AGREEING),
        [None] * 4,
    ]
    assert harness.log.flush(1)["asked"] == 12
    assert "12 rollouts in 3 groups of 4" in gd2po("diagnose", "out", "--output_dir", "report")


def test_a_judge_a_reward_model_and_a_pooled_grader(server, tmp_path):
    judge = Judge(judge_server.MODEL, {"clear": "Is it clear?", "kind": "Is it kind?"}, base_url=server.url)
    rewards = [judge, RewardModel(classifiers.save_classifier(tmp_path / "model")), Reward(first, timeout=30)]
    harness = Harness(rewards)
    try:
        harness.score(AGREEING)
    finally:
        harness.loop._scorer.end_workers()
    metrics = harness.log.flush(0)
    assert metrics["rewards/first/mean"] == 0.25
    assert all(metrics[f"rewards/{name}/std"] > 0 for name in ("judge_clear", "judge_kind", "model"))


class Game:
    reward_names = ("won", "moves")

    def get_reward(self):
        raise AssertionError("the loop is given what it has returned")


def test_an_environments_named_rewards_have_weights():
    harness = Harness([first], environment=Game, reward_weights=[0, 1, -1], advantage_normalization="none")
    episodes = [(Game, {"won": int(n < 2), "moves": 5 if n < 2 else 9}) for n in range(4)]
    assert harness.score(harness.group(FLAT, env_rewards=episodes)) == pytest.approx(
        [3**0.5] * 2 + [-(3**0.5)] * 2, 1e-4
    )


def test_trls_hook_changes_the_advantages():
    class OnlyPraise(AsyncGD2POTrainer.loop_cls):
        def compute_advantages(self, group):
            assert group.rewards.tolist() == pytest.approx([1.5, 0.1, 0.2, 0.2])
            return np.maximum(super().compute_advantages(group), 0)

    assert [advantage is not None for advantage in Harness(loop=OnlyPraise).score(AGREEING)] == [True] + [False] * 3


def test_trls_hook_changes_the_rewards():
    class Reversing(AsyncGD2POTrainer.loop_cls):
        async def _calculate_rewards(self, group):
            rewards = await super()._calculate_rewards(group)
            rewards[self.reward_func_names.index("second")] *= -1
            return rewards

    harness = Harness(loop=Reversing)
    assert harness.score(OPPOSED) == Harness().score((OPPOSED[0], [-value for value in OPPOSED[1]])) != [None] * 4
    assert harness.log.flush(0)["rewards/second/mean"] == -0.5


def test_a_group_of_equal_advantages_is_trained_on():
    class AllAlike(AsyncGD2POTrainer.loop_cls):
        def compute_advantages(self, group):
            return np.ones(4)

    assert Harness(loop=AllAlike).score(FLAT) == [1] * 4


def broken(a, **_):
    return [1 / value for value in a]


def test_an_error_in_a_reward_reaches_the_trainer_and_stops_the_loop():
    harness = Harness([broken])
    with pytest.raises(RewardError, match=r"(?s)Reward 'broken' raised ZeroDivisionError at step 1.*in broken"):
        harness.score(MIXED)
    assert harness.loop._stop_event.is_set() and harness.queue.has_failed


def test_failures_are_judged_by_the_window_not_by_the_group(warned):
    harness = Harness([Reward(broken, on_error="missing"), second], window_groups=4)
    for _ in range(11):
        harness.score(MIXED)
    with pytest.raises(RewardError, match="has failed for over half"):
        harness.score(MIXED)


def test_a_restart_during_an_outage_keeps_the_count():
    rewards = [Reward(broken, on_error="missing"), second]
    stopped = Harness(rewards, window_groups=1)
    for _ in range(2):
        stopped.score(MIXED)
    with pytest.raises(RewardError, match="has failed for over half"):
        Harness(rewards, window_groups=1, loop_options={"window_state": stopped.window.state_dict()}).score(MIXED)


def test_data_without_any_signal_ends_with_a_message(monkeypatch):
    monkeypatch.setattr(rollout_loop, "MOST_GROUPS_WITHOUT_SIGNAL", 3)
    harness = Harness()
    harness.score(FLAT)
    harness.loop._dropped_in_a_row = 2  # TRL's loop counts them
    with pytest.raises(UserError, match="The last 3 groups had no signal"):
        harness.score(FLAT)


def test_start_is_measured_before_any_group_is_trained_on():
    harness = Harness(reward_goals={"second": {"at_least": "start + 0.1"}}, window_groups=1, start_prompts=16)
    work = harness.loop._repeat_iterator()
    ids = list(dict.fromkeys(next(work)[0] for _ in range(16 * 4)))
    assert len(ids) == 16 and not harness.loop._fits_token_allowance()
    for group_id in reversed(ids):
        assert harness.score(harness.group(AGREEING, group_id=group_id)) == [None] * 4
        harness.loop._put_in_buffer(group_id)  # as TRL does for a group without samples
    assert harness.buffer.empty() and next(work)[0] == 0 and not harness.loop._awaits_start
    harness.score(FLAT)
    metrics = harness.log.flush(1)
    assert (metrics["bounds/second.start/start"], metrics["gd2po/goal_gap/second.start"]) == pytest.approx((0.25, 0.05))
    options = {"window_state": json.loads(json.dumps(harness.window.state_dict()))}
    resumed = Harness(loop_options=options, reward_goals=harness.args.reward_goals)
    assert next(resumed.loop._repeat_iterator())[0] == 0


def test_per_with_one_value_equals_the_plain_bound():
    plain, sliced = (
        Harness(reward_goals={"second": {"at_least": 0.6, **per}}, window_groups=3)
        for per in ({}, {"per": "data_source"})
    )
    for rewards, lengths in random_groups(12):
        assert sliced.score(sliced.group(rewards, lengths)) == plain.score(plain.group(rewards, lengths))
    ours, theirs = sliced.log.flush(1), plain.log.flush(1)
    assert ours["bounds/second.per_data_source/made up/running_mean"] == theirs["gd2po/running_mean/second"]


def test_a_judge_is_not_called_where_its_condition_fails(server):
    judge = Judge(judge_server.MODEL, {"clear": "Is it?"}, base_url=server.url)
    harness = Harness([judge, first], reward_goals={"judge_clear": {"only_if": "first"}})
    server.requests.clear()
    harness.score(MIXED)
    assert len(server.requests) == 2


def test_reports_and_errors_keep_in_step_with_the_samples_although_trl_reads_ahead():
    buffer, received = queue.Queue(), []
    for group in range(3):
        buffer.put(pickle.dumps(f"report {group}"))
        for _ in range(2):
            buffer.put(mock.MagicMock(model_version=1, enqueued_at=None, metrics={}, input_ids=[9]))
        buffer.put(100 + group)  # a group without samples
    buffer.put(pickle.dumps(RewardError("the grader is down")))
    ours = SamplesOnly(buffer, received.append, lambda: None)
    dropped = set()
    samples = iter(RolloutQueueDataset(ours, lambda: 1, None, 9, defaultdict(list), dropped, SimpleNamespace()))
    counts = [next(samples) and len(received) for _ in range(6)]
    assert counts == [1, 1, 2, 2, 3, 3] and dropped == {100, 101, 102} and not ours.has_failed
    with pytest.raises(RewardError, match="the grader is down"):
        next(samples)
