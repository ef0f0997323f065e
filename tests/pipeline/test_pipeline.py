"""From a `ScoredBatch` to a `BatchResult`, and refill's selection, without a trainer or a model."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from gd2po_trl import compute_advantages
from gd2po_trl.common.messages import UserError
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext
from gd2po_trl.pipeline.metrics import PATIENCE, RowMeans, failure_rows
from gd2po_trl.pipeline.refill import Refiller, Round, round_size
from gd2po_trl.rewards.checks import checked_weights
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.runs.migrations import read_current
from tests.support import runs
from tests.support.runs import AGREEING, FLAT, MIXED, OPPOSED

NAMES = ["first", "second"]
TRAINING = BatchContext(group_size=4, step=0, reward_weights=torch.ones(2))
FLOOR = {"second": {"at_least": 0.9}}


def scored(*groups, sources=None):
    rewards = torch.tensor([pair for group in groups for pair in zip(*group, strict=True)], dtype=torch.float64)
    return ScoredBatch(NAMES, rewards, torch.full([len(rewards)], 3), sources or [None] * len(rewards))


def pipeline(estimator=None, **settings):
    return AdvantagePipeline(runs.config(**settings), NAMES, estimator)


def state_of(pipeline):
    return json.dumps({name: part.state_dict() for name, part in pipeline.stateful_parts.items()})


@pytest.mark.parametrize(("side", "sign"), [("at_most", 1), ("at_least", -1)])
def test_silence_is_not_the_best_answer_while_a_bound_is_far_away(side, sign, bounds_do_not_wait):
    silent, brief, long = (0, sign * 0), (1, sign * 4), (1, sign * 12)
    batch = scored(tuple(zip(silent, brief, long, long, strict=True)))
    result = pipeline(reward_goals={"second": {side: sign * 4}}).run(batch, TRAINING)
    assert sign * result.metrics["gd2po/weight/second"] < -2 and all(result.columns["kept"])
    assert result.advantages[1] > result.advantages[0] > result.advantages[2]
    assert result.metrics["gd2po/running_mean/second"] == sign * 7  # the bound itself goes by the whole values


def test_a_bound_that_is_met_counts_every_value_in_full():
    seen = []

    def estimator(rewards, **batch):
        seen.append(rewards[:, 1].tolist())
        return rewards[:, 0]

    met = pipeline(estimator, reward_goals={"second": {"at_most": 4, "weight": -3}})
    assert met.run(scored(([1, 0, 1, 0], [0, 4, 4, 6])), TRAINING).metrics["gd2po/weight/second"] < 0
    assert seen == [[0, 4, 4, 6]]


def test_a_batch_by_hand():
    """Each reward is ±√3/2 in its group. They agree on two rollouts, so the sums ±√3 are weighted by a half."""
    result = pipeline(advantage_normalization="none").run(scored(([1, 1, 0, 0], [1, 0, 1, 0]), FLAT), TRAINING)
    assert result.advantages.tolist() == pytest.approx([3**0.5 / 2, 0, 0, -(3**0.5) / 2, 0, 0, 0, 0], abs=1e-3)
    assert result.columns["kept"][:4] == [True, False, False, True]
    assert result.columns["group"] == [0] * 4 + [1] * 4
    assert result.metrics["gd2po/conflict_rate"] == 2 / 8
    assert result.metrics["gd2po/live_group_fraction"] == result.reward_metrics["frac_reward_zero_std"] == 0.5
    assert result.reward_metrics["reward"] == pytest.approx(0.75 + 0.4)


def test_each_data_source_has_its_metrics():
    result = pipeline().run(scored(OPPOSED, AGREEING, sources=["x"] * 4 + ["y"] * 4), TRAINING)
    assert [result.metrics[f"sources/{source}/conflict_rate"] for source in "xy"] == [1, 0]
    assert [result.metrics[f"sources/{source}/rewards/first"] for source in "xy"] == [0.5, 0.25]


def test_only_a_training_batch_moves_the_controller():
    bounded, batch = pipeline(reward_goals=FLOOR), scored(MIXED, AGREEING)
    before = state_of(bounded)
    bounded.preview_live_groups(batch, TRAINING)
    assert bounded.run(batch, TRAINING._replace(is_training=False)).metrics["gd2po/weight/second"] == 0
    assert state_of(bounded) == before
    assert bounded.run(batch, TRAINING).metrics["gd2po/weight/second"] > 1


def test_the_goals_and_the_means_go_by_all_that_refill_has_sampled():
    selected, sampled = scored(AGREEING), scored(AGREEING, ([1] * 4, [5.0] * 4))
    result = pipeline(reward_goals=FLOOR).run(selected, TRAINING, sampled)
    assert result.reward_metrics["rewards/second/mean"] == pytest.approx((0.25 + 5) / 2)
    assert result.metrics["gd2po/weight/second"] < 1  # the selection alone is far below the floor
    assert len(result.advantages) == 4


def test_another_estimator_gets_the_gated_rewards():
    def gated_second(rewards, num_generations, reward_weights, lengths):
        return rewards[:, 1].nan_to_num(-1)

    result = pipeline(gated_second, reward_goals={"second": {"only_if": "first"}}).run(scored(MIXED), TRAINING)
    assert result.advantages.tolist() == pytest.approx([0.9, 0.1, -1, -1])


def test_the_adaptive_threshold_is_used_and_logged():
    metrics = pipeline(target_keep_fraction=0.75).run(scored(MIXED, AGREEING, MIXED, MIXED), TRAINING).metrics
    assert metrics["gd2po/snr_threshold"] == pytest.approx(0.0822, abs=1e-3)
    assert metrics["gd2po/keep_fraction"] == 13 / 16


def keeping_every_second(dtype):
    return replace(compute_advantages(scored(AGREEING).rewards, 4), keep=(torch.arange(4) % 2).to(dtype))


def test_another_estimators_filter_drops_rollouts():
    result = pipeline(lambda *_, **__: keeping_every_second(torch.bool)).run(scored(AGREEING), TRAINING)
    assert (result.advantages != 0).tolist() == [False, True] * 2 and result.metrics["gd2po/keep_fraction"] == 0.5


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.zeros(4, 2), r"a tensor of 4 advantages, not the shape \(4, 2\)"),
        (torch.tensor([0, math.nan] * 2), r"returned nan for rollout 1, whose rewards are \[1.0, 0.1"),
        (keeping_every_second(torch.long), "keep as a boolean tensor of 4"),
    ],
)
def test_another_estimators_wrong_result_is_named(returned, message):
    with pytest.raises(UserError, match=message):
        pipeline(lambda *_, **__: returned).run(scored(MIXED), TRAINING)


@pytest.mark.parametrize(
    ("rewards", "message"),
    [(torch.zeros(4, 3), r"must have the shape \(4, 2\)"), (torch.full((4, 2), math.inf), "'first' is infinite")],
)
def test_rewards_that_cannot_be_used_are_refused(rewards, message):
    with pytest.raises(UserError, match=message):
        ScoredBatch(NAMES, rewards, torch.ones(4), [None] * 4)


def test_a_warnings_streak_goes_on_from_a_released_checkpoint(warned):
    resumed = pipeline()
    text = "Reward 'second' has not varied within any group for 10 generation batches in a row, so it teaches nothing"
    manifest = Path("gd2po_checkpoint.json")
    manifest.write_text(json.dumps({"reward_watch": {"streaks": {text: PATIENCE - 1}, "said": []}}))
    resumed.stateful_parts["reward_watch"].load_state_dict(read_current(manifest)["reward_watch"])
    resumed.run(scored((MIXED[0], FLAT[1])), TRAINING)
    assert len(warned("'second' has not varied")) == 1


@pytest.mark.parametrize(("rounds", "selected"), [(1, [0, 5, 2, 3]), (3, [0, 5, 2, 8])])
def test_refill_puts_the_first_spare_live_groups_in_place_of_dead_ones(rounds, selected):
    groups = [AGREEING, FLAT, MIXED, OPPOSED, FLAT, MIXED, FLAT, OPPOSED, *[AGREEING] * 4]
    args = runs.config(refill_rounds=rounds)
    data = Dataset.from_dict({"number": list(range(len(groups)))}).to_iterable_dataset()

    def sample(rows):
        numbers = [row["number"] for row in rows]
        return Round(numbers, scored(*(groups[number] for number in numbers[::4])), metrics={})

    refilled = Refiller(args, AdvantagePipeline(args, NAMES)).fill(data, list, sample, TRAINING)
    assert refilled.rollouts == [row["number"] for row in refilled.rows] == [n for n in selected for _ in range(4)]
    assert torch.equal(refilled.rewards, scored(*(groups[number] for number in selected)).rewards)
    assert refilled.metrics["gd2po/refill_tokens"] == 3 * (len(refilled.sampled.rewards) - 16)


def test_a_round_is_sized_by_the_shortfall_and_the_share_so_far():
    assert round_size(64, 60, 64, 1) == 5  # 4 are short, and 92% are live
    assert round_size(64, 60, 128, 1) == 13 and round_size(64, 60, 128, 4) == 16
    assert round_size(64, 0, 64, 1) == 64


@pytest.mark.parametrize("value", [-1, 1.5, True, None])
def test_a_bad_number_of_rounds_is_refused(value):
    with pytest.raises(UserError, match="refill_rounds must be a whole number of 0 or more"):
        runs.config(refill_rounds=value)


@pytest.mark.parametrize(
    ("group", "weights", "options", "is_live"),
    [
        (OPPOSED, [1, 1], {"conflict_filter": "none"}, False),  # the two cancel
        (([2, 0, 0, 0], [0, 1, 1, 1]), [1, 2], {"conflict_filter": "none"}, True),  # equal sums
        (OPPOSED, [1, 0.5], {}, False),  # the sums differ, and the filter drops them all
        (OPPOSED, [1, 1], {"conflict_filter": "none", "multi_objective_aggregation": "sum_then_normalize"}, False),
    ],
)
def test_a_group_is_judged_after_the_filter(group, weights, options, is_live):
    context = TRAINING._replace(reward_weights=torch.tensor(weights))
    assert pipeline(**options).preview_live_groups(scored(group), context).tolist() == [is_live]


def test_the_rewards_that_are_named_decide_which_groups_are_live():
    all_right = ([1, 1, 1, 1], [0.1, 0.2, 0.3, 0.4])  # only a length penalty varies
    batch = scored(AGREEING, all_right, OPPOSED)
    assert pipeline(refill_rounds=1).preview_live_groups(batch, TRAINING).tolist() == [True, True, False]
    deciding = pipeline(refill_rounds=1, refill_rewards=["first"])
    assert deciding.preview_live_groups(batch, TRAINING).tolist() == [True, False, False]
    assert deciding.run(batch, TRAINING).metrics["gd2po/live_group_fraction"] == pytest.approx(1 / 3)


def test_an_unknown_reward_cannot_decide():
    with pytest.raises(UserError, match=r"refill_rewards names 'frist', which is no reward.*first"):
        checked_weights([runs.first], runs.config(refill_rounds=1, refill_rewards="frist"))


def test_the_repeats_that_fill_a_last_batch_count_in_no_mean():
    rows = RowMeans()
    for values in ([1.0, 0], [1, 1]):
        rows.add({"rewards/a/mean": torch.tensor(values)}, size=2)
    rows.keep_first(3)
    assert rows.metrics() == pytest.approx({"rewards/a/mean": 2 / 3, "rewards/a/rows": 3})


def test_the_repeats_that_fill_a_last_batch_count_as_no_failures():
    def of_a_process(values, failed):
        rewards = torch.tensor(values, dtype=torch.float64)[:, None]
        return ScoredBatch(["a"], rewards, torch.ones(2), [None] * 2, {"a": 0.5}, failed_rows={"a": failed})

    means = RowMeans()
    means.add_calls(failure_rows([of_a_process([1, math.nan], [1]), of_a_process([math.nan, 1], [])]))
    means.add_calls(failure_rows([of_a_process([1, 1], []), of_a_process([1, math.nan], [1])]))
    means.keep_first(6)
    assert means.metrics() == {"rewards/a/failed": 1 / 5, "rewards/a/unscored": 1 / 5}
