"""Conflict statistics of a batch of rollouts, for both the trainer's metrics and the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from gd2po_trl.advantages.estimator import AdvantageResult, group_stage
from gd2po_trl.advantages.options import EstimatorOptions

SNR_BINS = 20
_ROLLOUTS_AT_ONCE = 32_768  # so that the steps in between take little memory


@dataclass(frozen=True)
class ConflictStats:
    """How often the rewards of a batch conflict, and how much the filter keeps.

    Shares are of the scored rollouts, or of the groups that have one. They are NaN where there is nothing to count.
    """

    conflict_rate: float
    keep_fraction: float
    mean_query_weight: float
    conflict_snr: float
    flat_group_fraction: float
    pair_conflict_rate: Tensor  # (M, M)
    signal_kept: Tensor  # (M,) the share of each reward's Σ|s| that is on kept rollouts
    snr_histogram: Tensor  # (SNR_BINS,) counts of the conflicting rollouts, over [0, 1]

    def scalars(self, reward_names: Sequence[str]) -> dict[str, float]:
        """The statistics by metric name, without those that this batch leaves undefined."""
        named = {name: value for name, value in vars(self).items() if not isinstance(value, Tensor)}
        for (i, first), (j, second) in combinations(enumerate(reward_names), 2):
            named[f"pair_conflict_rate/{first}_vs_{second}"] = float(self.pair_conflict_rate[i, j])
        for name, share in zip(reward_names, self.signal_kept.tolist(), strict=True):
            named[f"signal_kept/{name}"] = share
        return {name: value for name, value in named.items() if not math.isnan(value)}


def conflict_stats(result: AdvantageResult, groups: Tensor) -> ConflictStats:
    """Compute the conflict statistics of `result`. `groups` is (N,): each rollout's group, numbered from 0."""
    num_scored = result.scored.sum().double()
    scored_in_group = torch.bincount(groups, weights=result.scored.double())[groups]
    group_share = result.scored / scored_in_group.clamp(min=1)  # sums to 1 in each group, whatever its size
    opposed = (result.signals > 0).double().T @ (result.signals < 0).double()  # (M, M)
    magnitudes = result.signals.abs().double()
    conflict_snr = result.snr[result.conflict].double()
    return ConflictStats(
        conflict_rate=float(result.conflict.sum() / num_scored),
        keep_fraction=float(result.keep.sum() / num_scored),
        mean_query_weight=float((result.query_weights * group_share).sum() / group_share.sum()),
        conflict_snr=float(conflict_snr.mean()),
        flat_group_fraction=float((result.flat * group_share).sum() / group_share.sum()),
        pair_conflict_rate=(opposed + opposed.T) / num_scored,
        signal_kept=magnitudes[result.keep].sum(0) / magnitudes.sum(0),
        snr_histogram=torch.histc(conflict_snr, bins=SNR_BINS, min=0, max=1),
    )


def keep_fraction_by_threshold(result: AdvantageResult, thresholds: Tensor) -> Tensor:
    """The share of the scored rollouts that the SNR filter would keep at each of `thresholds`."""
    dropped = torch.searchsorted(result.snr[result.conflict].double().sort().values, thresholds.double())
    return 1 - dropped / result.scored.sum().double()


def filter_uneven_groups(
    rewards: Tensor,
    groups: Tensor,
    weights: Sequence[float],
    conflict_filter: str,
    snr_threshold: float,
    scales: Tensor | None = None,
) -> AdvantageResult:
    """Run `group_stage` on rollouts in any order and in groups of any size. The result keeps their order."""
    sizes = torch.bincount(groups)[groups]
    by_group = groups.argsort(stable=True)
    order = by_group[sizes[by_group].argsort(stable=True)]
    distinct_sizes, counts = sizes[order].unique_consecutive(return_counts=True)
    options = EstimatorOptions(conflict_filter, snr_threshold)
    reward_weights = torch.tensor(weights, dtype=torch.float64)
    joined: dict[str, Tensor] = {}
    for size, of_size in zip(distinct_sizes.tolist(), order.split(counts.tolist()), strict=True):
        for rows in of_size.split(size * (_ROLLOUTS_AT_ONCE // size + 1)):
            part = group_stage(rewards[rows].double(), size, reward_weights, options, scales)
            for name, values in part.per_rollout().items():
                if name not in joined:
                    joined[name] = values.new_empty(len(groups), *values.shape[1:])
                joined[name][rows] = values
    return AdvantageResult(**joined, snr_threshold=snr_threshold)


@dataclass(frozen=True)
class Chance:
    """The conflict rates of independent rewards: those expected if each reward's signs were shuffled in each group."""

    conflict_rate: float
    pair_conflict_rate: Tensor  # (M, M)
    pair_error: Tensor  # (M, M) the standard deviation of a pair's rate over such shuffles


def conflicts_by_chance(result: AdvantageResult, groups: Tensor) -> Chance:
    """Compute the chance conflict rates for the signs in `result`, in closed form."""

    def group_sums(flags: Tensor) -> Tensor:
        zeros = torch.zeros(int(groups.max()) + 1, flags.size(1), dtype=torch.float64)
        return zeros.index_add(0, groups, flags.double())

    sizes = group_sums(result.scored[:, None])  # (P, 1)
    up, down = (group_sums(flags) / sizes.clamp(min=1) for flags in (result.signals > 0, result.signals < 0))  # (P, M)
    no_conflict = (1 - up).prod(1) + (1 - down).prod(1) - (1 - up - down).prod(1)
    opposed = (sizes * up).T @ down
    # The variance of a sum over a random permutation (Hoeffding, 1951), from the products of centred indicators.
    weight = sizes**2 / (sizes - 1).clamp(min=1)
    up_variance, down_variance = up * (1 - up), down * (1 - down)
    joint = up * down
    crossed = (weight * up_variance).T @ down_variance
    variance = crossed + crossed.T + 2 * (weight * joint).T @ joint
    total = sizes.sum()
    conflict_rate = float(((1 - no_conflict) * sizes[:, 0]).sum() / total)
    return Chance(conflict_rate, (opposed + opposed.T) / total, variance.sqrt() / total)
