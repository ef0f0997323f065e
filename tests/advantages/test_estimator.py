import json
import math
import random
import statistics
from pathlib import Path

import pytest
import torch

from gd2po_trl import compute_advantages
from gd2po_trl.advantages.estimator import batch_stage, group_stage
from gd2po_trl.advantages.options import EstimatorOptions

NAN = math.nan
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REFERENCE = [json.loads(line) for line in (Path(__file__).parents[1] / "reference/advantages.jsonl").open()]
WORKED = torch.tensor([[1, 0.9], [1, 0.1], [0, 0.2], [0, 0.8], [1, 0.5], [0, 0.1], [0, 0.2], [0, 0.2]])
SEEDS = pytest.mark.parametrize("seed", range(25))


def random_batch(seed, missing=0.1):
    """Binary, coarse and continuous rewards, so that there are ties and flat groups."""
    rng = random.Random(seed)
    size, groups, count = rng.randint(2, 7), rng.randint(2, 6), rng.randint(2, 4)
    kinds = [rng.choice([lambda: rng.randint(0, 1), lambda: rng.randint(0, 3) * 0.3, rng.random]) for _ in range(count)]
    rewards = [[NAN if rng.random() < missing else kind() for kind in kinds] for _ in range(size * groups)]
    weights = [rng.choice([1, 1, 0.5, -2]) for _ in kinds]
    lengths = [rng.randint(0, 30) for _ in rewards]
    return torch.tensor(rewards, dtype=torch.float64), size, torch.tensor(weights).double(), torch.tensor(lengths)


def naive(rewards, size, weights, lengths, conflict_filter, query_reweighting, drop_flat_groups):
    """The method, one number at a time."""
    values, keeps = [], []
    for start in range(0, len(rewards), size):
        group, signals = rewards[start : start + size], []
        for row in group:
            signals.append([])
            for column, (value, weight) in enumerate(zip(row, weights, strict=True)):
                peers = [other[column] for other in group if not math.isnan(other[column])]
                usable = len(peers) > 1 and abs(value - statistics.mean(peers)) > 2**-23 * max(map(abs, peers))
                signals[-1].append(
                    weight * (value - statistics.mean(peers)) / (statistics.stdev(peers) + 1e-6) if usable else 0
                )
        scored = [not all(map(math.isnan, row)) for row in group]
        keep = []
        for has_reward, s in zip(scored, signals, strict=True):
            weak = abs(sum(s)) / (sum(map(abs, s)) + 1e-8) < 0.8
            dropped = min(s) < 0 < max(s) and {"none": False, "hard": True, "snr": weak}[conflict_filter]
            keep.append(has_reward and not dropped and not (drop_flat_groups and not any(map(any, signals))))
        kappa = sum(keep) / max(sum(scored), 1) if query_reweighting else 1
        values += [kappa * kept * sum(s) for kept, s in zip(keep, signals, strict=True)]
        keeps += keep
    mass = [kept * length for kept, length in zip(keeps, lengths, strict=True)]
    if sum(mass) < 2:
        return [0] * len(values)
    mean = sum(u * a for u, a in zip(mass, values, strict=True)) / sum(mass)
    variance = sum(u * (a - mean) ** 2 for u, a in zip(mass, values, strict=True)) / (sum(mass) - 1)
    return [kept * (a - mean) / math.sqrt(variance + 1e-8) for kept, a in zip(keeps, values, strict=True)]


@pytest.mark.parametrize("case", REFERENCE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_the_released_code(case, dtype):
    options = {key: value for key, value in case.items() if key not in ("rewards", "advantages")}
    result = compute_advantages(torch.tensor(case["rewards"], dtype=dtype, device=DEVICE), **options)
    assert (result.advantages.dtype, result.advantages.device.type) == (dtype, DEVICE)
    assert result.advantages.tolist() == pytest.approx(case["advantages"], abs=1e-4)


def test_worked_example():
    result = compute_advantages(WORKED, 4, lengths=[10, 20, 30, 40, 10, 10, 10, 10], conflict_filter="hard")
    expected = [0.8241, 0, -0.4580, 0, 2.3272, -0.8788, -0.4492, -0.4492]
    assert result.advantages.tolist() == pytest.approx(expected, abs=1e-4)
    assert result.keep.tolist() == [True, False, True, False, True, True, True, True]
    assert result.query_weights.tolist() == [0.5] * 4 + [1] * 4
    raw = compute_advantages(WORKED, 4, conflict_filter="hard", advantage_normalization="none").advantages
    assert raw.tolist() == pytest.approx([0.9229, 0, -0.8004, 0, 2.9434, -1.3660, -0.7887, -0.7887], abs=1e-4)


@SEEDS
@pytest.mark.parametrize("conflict_filter", ["snr", "hard", "none"])
def test_agrees_with_a_naive_loop(seed, conflict_filter):
    rewards, size, weights, lengths = random_batch(seed, missing=0.25)
    options = {"conflict_filter": conflict_filter, "query_reweighting": seed % 2, "drop_flat_groups": seed % 3 == 0}
    expected = naive(rewards.tolist(), size, weights.tolist(), lengths.tolist(), **options)
    actual = compute_advantages(rewards, size, weights, lengths, **options).advantages
    assert actual.tolist() == pytest.approx(expected, abs=1e-8)


@SEEDS
def test_order_of_groups_rollouts_and_rewards_does_not_matter(seed):
    rewards, size, weights, lengths = random_batch(seed)
    torch.manual_seed(seed)
    rows = torch.cat([group * size + torch.randperm(size) for group in torch.randperm(len(rewards) // size)])
    columns = torch.randperm(len(weights))
    shuffled = compute_advantages(rewards[rows][:, columns], size, weights[columns], lengths[rows])
    torch.testing.assert_close(
        shuffled.advantages, compute_advantages(rewards, size, weights, lengths).advantages[rows]
    )


@SEEDS
def test_threshold_zero_or_one_reward_drops_nothing(seed):
    rewards, size, weights, lengths = random_batch(seed, missing=0)
    assert compute_advantages(rewards, size, weights, lengths, snr_threshold=0).keep.all()
    assert compute_advantages(rewards[:, :1], size, conflict_filter="hard").keep.all()


@SEEDS
def test_a_weight_of_zero_is_the_same_as_no_such_reward(seed):
    rewards, size, weights, lengths = random_batch(seed, missing=0.4)
    weights[0] = 0
    without = compute_advantages(rewards[:, 1:], size, weights[1:], lengths)
    torch.testing.assert_close(compute_advantages(rewards, size, weights, lengths).advantages, without.advantages)


@pytest.mark.parametrize("size", [3, 6, 8, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_reward_conflicts_with_nothing(size, dtype):
    torch.manual_seed(size)
    constants = torch.cat([torch.tensor([0.3]), torch.rand(499)]).to(dtype).repeat_interleave(size)
    rewards = torch.stack([(torch.rand(500 * size) < 0.5).to(dtype), constants], dim=1)
    result = compute_advantages(rewards, size, conflict_filter="hard")
    assert result.keep.all() and not result.reward_advantages[:, 1].any()


def test_missing_rewards():
    rewards = torch.tensor([[1, NAN], [NAN, NAN], [0, 5], [1, NAN]])
    result = compute_advantages(rewards, 4, advantage_normalization="none")
    assert result.advantages.tolist() == pytest.approx([0.57735, 0, -1.15470, 0.57735], abs=1e-4)
    assert result.keep.tolist() == [True, False, True, True]
    assert result.query_weights.tolist() == [1] * 4


@pytest.mark.parametrize("rewards", [[[1.0, 0], [0, 1]], [[NAN, NAN], [NAN, NAN]]])
def test_nothing_kept_gives_zeros(rewards):
    result = compute_advantages(torch.tensor(rewards), 2)
    assert result.advantages.tolist() == result.query_weights.tolist() == [0, 0]


def test_a_negative_weight_turns_a_conflict_into_agreement():
    assert compute_advantages(torch.tensor([[1, 0], [0, 1]]), 2, [1, -1]).advantages.sign().tolist() == [1, -1]


def test_flat_groups_take_the_batch_mean_unless_dropped():
    rewards, lengths = torch.tensor([[1.0], [0], [2], [2]]), [9, 1, 1, 1]
    assert (compute_advantages(rewards, 2, lengths=lengths).advantages[2:] < 0).all()
    dropped = compute_advantages(rewards, 2, lengths=lengths, drop_flat_groups=True)
    assert dropped.advantages[2:].tolist() == [0, 0] and dropped.keep.tolist() == [True, True, False, False]


@pytest.mark.parametrize(("count", "hard", "snr"), [(2, 0.49, 0.55), (4, 0.12, 0.21), (8, 0.01, 0.05)])
def test_kept_share_of_independent_rewards(count, hard, snr):
    rewards = torch.randn(40_000, count, generator=torch.Generator().manual_seed(0))
    kept = [compute_advantages(rewards, 4, conflict_filter=name).keep.float().mean() for name in ("hard", "snr")]
    assert kept == pytest.approx([hard, snr], abs=0.015)


@SEEDS
@pytest.mark.parametrize("target", [0, 0.3, 0.7, 1])
def test_adaptive_threshold_is_the_highest_that_keeps_enough(seed, target):
    batch, options = random_batch(seed), {"drop_flat_groups": seed % 2 == 0}
    result = compute_advantages(*batch, target_keep_fraction=target, **options)

    def keep(threshold):
        return compute_advantages(*batch, snr_threshold=threshold, **options).keep

    candidates = [0.8, *(snr for snr in result.snr.tolist() if snr < 0.8)]
    has_signal = result.signals.any(1)
    enough = [t for t in candidates if int(keep(t)[has_signal].sum()) >= target * int(has_signal.sum()) - 1e-9]
    assert result.snr_threshold == max(enough, default=0)
    assert result.keep.equal(keep(result.snr_threshold))


def test_flat_groups_do_not_fill_the_keep_target():
    rewards = torch.tensor([[1.0, 0], [0, 1], *[[1, 1]] * 6])
    result = compute_advantages(rewards, 2, [2, 1], target_keep_fraction=0.5, advantage_normalization="none")
    assert result.snr_threshold == pytest.approx(1 / 3)
    assert result.advantages.tolist() == pytest.approx([0.5**0.5, -(0.5**0.5), *[0] * 6], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rewards": torch.tensor([[0, 1], [0, math.inf]]), "num_generations": 2},
            "Reward 1 is infinite for rollout 1",
        ),
        ({"rewards": torch.zeros(8)}, "shape"),
        ({"num_generations": 3}, "8 rollouts do not divide"),
        ({"weights": [1]}, "2 rewards and 1 weights"),
        ({"weights": [0, 0]}, "at least one not 0"),
        ({"weights": [1, NAN]}, "finite"),
        ({"lengths": [1] * 7}, "lengths must be 8"),
        ({"lengths": [-1] * 8}, "lengths must be 8"),
        ({"conflict_filter": "sign"}, "'snr', 'hard', 'none'"),
        ({"snr_threshold": 1.5}, "from 0 to 1"),
        ({"snr_threshold": NAN}, "from 0 to 1"),
        ({"advantage_normalization": "batch"}, "'token', 'rollout', 'none'"),
        ({"target_keep_fraction": 0.5, "conflict_filter": "hard"}, "needs conflict_filter 'snr'"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        compute_advantages(**{"rewards": WORKED, "num_generations": 4} | changes)


def test_reward_weights_is_another_name_for_weights():
    assert compute_advantages(WORKED, 4, reward_weights=[1, -2]).signals.equal(
        compute_advantages(WORKED, 4, [1, -2]).signals
    )
    with pytest.raises(ValueError, match="give one of them"):
        compute_advantages(WORKED, 4, [1, 1], reward_weights=[1, 1])


@SEEDS
def test_the_group_stage_needs_no_other_group_and_the_batch_stage_completes_it(seed):
    rewards, size, weights, lengths = random_batch(seed)
    groups = [group_stage(group, size, weights, EstimatorOptions()) for group in rewards.split(size)]
    advantages, keep = (torch.cat([getattr(group, name) for group in groups]) for name in ("advantages", "keep"))
    expected = naive(rewards.tolist(), size, weights.tolist(), lengths.tolist(), "snr", True, False)
    assert batch_stage(advantages, keep, lengths).tolist() == pytest.approx(expected, abs=1e-8)


def test_the_batch_stage_checks_its_shapes():
    assert batch_stage(torch.tensor([1.0, 3.0]), [True, True], [1, 1]).tolist() == pytest.approx(
        [-0.7071, 0.7071], abs=1e-4
    )
    with pytest.raises(ValueError, match=r"\(N,\), not \[\(2, 1\)"):
        batch_stage(torch.ones(2, 1), torch.ones(2, dtype=torch.bool), torch.ones(2))
