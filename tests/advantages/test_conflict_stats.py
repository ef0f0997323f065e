import math

import pytest
import torch

from gd2po_trl import compute_advantages
from gd2po_trl.advantages.conflict_stats import conflict_stats, filter_uneven_groups, keep_fraction_by_threshold


def test_statistics_by_hand():
    # Groups of two make every |s| the same: one group conflicts, one agrees, one is flat and one has no reward.
    rewards = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 0], [5, 5, 5], [5, 5, 5], *[[math.nan] * 3] * 2])
    stats = conflict_stats(compute_advantages(rewards, 2), torch.arange(8) // 2)
    assert stats.scalars("abc") == pytest.approx(
        {
            "conflict_rate": 1 / 3,
            "keep_fraction": 2 / 3,
            "mean_query_weight": 2 / 3,
            "conflict_snr": 1 / 3,
            "flat_group_fraction": 1 / 3,
            "pair_conflict_rate/a_vs_b": 1 / 3,
            "pair_conflict_rate/a_vs_c": 0,
            "pair_conflict_rate/b_vs_c": 1 / 3,
            "signal_kept/a": 0.5,
            "signal_kept/b": 0.5,
            "signal_kept/c": 0,
        }
    )
    assert stats.snr_histogram.tolist() == [0] * 6 + [2] + [0] * 13


def test_undefined_statistics_are_left_out():
    scalars = conflict_stats(compute_advantages(torch.ones(2, 2), 2), torch.tensor([0, 0])).scalars("ab")
    assert not {"conflict_snr", "signal_kept/a"} & scalars.keys() and scalars["conflict_rate"] == 0


def test_uneven_shuffled_groups_equal_each_group_alone():
    torch.manual_seed(0)
    groups = torch.arange(30).repeat_interleave(torch.randint(1, 7, (30,)))
    groups = groups[torch.randperm(len(groups))]
    rewards = torch.randn(len(groups), 3).double()
    result = filter_uneven_groups(rewards, groups, [1, 2, -1], "snr", 0.6)
    for group in range(30):
        rows = groups == group
        alone = compute_advantages(rewards[rows], int(rows.sum()), [1, 2, -1], snr_threshold=0.6)
        assert result.keep[rows].equal(alone.keep)
        torch.testing.assert_close(result.signals[rows], alone.signals)


def test_the_curve_is_what_each_threshold_keeps():
    rewards = torch.randn(400, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    thresholds = torch.tensor([0, 0.3, 0.8, 1], dtype=torch.float64)
    expected = [
        compute_advantages(rewards, 4, snr_threshold=t).keep.double().mean().item() for t in thresholds.tolist()
    ]
    assert keep_fraction_by_threshold(compute_advantages(rewards, 4), thresholds).tolist() == pytest.approx(expected)
