"""`AdvantagePipeline`: from a `ScoredBatch` to a `BatchResult`, for both trainers and for refill."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import ConflictStats
from gd2po_trl.advantages.estimator import (
    AdvantageResult,
    compute_advantages,
    group_stage,
    grpo_advantages,
    normalize_within_groups,
    on_common_scale,
)
from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.common.files import Stateful
from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.config import SharedConfig, estimator_options, is_plain_grpo
from gd2po_trl.goals.columns import GoalTable, RunningScales
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.misses import BoundWatch
from gd2po_trl.goals.multiplier import HeldOutPrompts, Margins
from gd2po_trl.goals.trade_watch import TradeWatch
from gd2po_trl.pipeline.metrics import (
    ConflictLog,
    SourceLog,
    conflict_rows,
    further_goal_metrics,
    further_goal_rows,
    means_of,
    reward_metrics,
    reward_rows,
)
from gd2po_trl.pipeline.reward_watch import RewardWatch
from gd2po_trl.rewards.scorer import TABLE_COLUMNS, ScoredBatch

_ROUNDING = 1e-9  # of sums that are equal on paper


class BatchContext(NamedTuple):
    """What the pipeline needs to know of the run at one batch."""

    group_size: int
    step: int  # optimizer steps done, for the goals' schedules
    reward_weights: Tensor  # (M,) those of the maximized rewards, which a callback may change
    is_training: bool = True  # only a training batch moves the goals' controller
    max_steps: int = 0  # of the run, to which the controller fits its gains


class Estimate(NamedTuple):
    """The advantages of a batch of P groups, and the weights that gave them."""

    result: AdvantageResult
    weights: Tensor  # (M,) with the bounds' multipliers
    live: Tensor  # (P,) whether a group has a gradient


@dataclass(frozen=True)
class BatchResult:
    """The advantages of one batch, and all that is logged about it."""

    advantages: Tensor  # (N,)
    reward_metrics: dict[str, float]  # under the names that TRL logs too
    metrics: dict[str, float]  # our own
    per_row: dict[str, Tensor]  # the values of which some of those are the means, for a log entry of several batches
    columns: dict[str, list[Any]]  # for the completions table, one value a rollout
    conflicts: ConflictStats  # for wandb's charts


class AdvantagePipeline:
    """Applies the goals and the estimator to scored batches. Every process runs it alike, on the whole batch.

    Args:
        names: The rewards.
        estimator: Takes the arguments of `GD2POTrainer.compute_advantages`. By default it is the one that `args` state.
        held_out_prompts: The sizes of the evaluation sets and their slices, which set how far inside a level to aim.
        ranges: Of the rewards that have one, which does so too.
    """

    def __init__(
        self,
        args: SharedConfig,
        names: Sequence[str],
        estimator: Callable[..., Any] | None = None,
        held_out_prompts: HeldOutPrompts | None = None,
        ranges: Mapping[str, Range | None] | None = None,
    ) -> None:
        goals: Any = args.reward_goals  # the config has parsed any text
        self._args = args
        self._estimator = estimator or self.configured_advantages
        self.controller = GoalController(goals, names)
        self.controller.margins = Margins(None, held_out_prompts or {}, _rate_stays_high(args), ranges or {})
        self.bound_watch = BoundWatch(self.controller)
        self._scales = RunningScales(self.controller.column_called)
        self._labels = list(names)  # of the columns that the estimator has been given
        self._trade_watch = TradeWatch()
        self._reward_watch = RewardWatch()
        self._source_log = SourceLog()
        self.conflict_log = ConflictLog(args)

    @property
    def stateful_parts(self) -> dict[str, Stateful]:
        """What `estimate` learns from training batches, by its keys in a checkpoint."""
        return {
            "goals": self.controller,
            "start": self.controller.starts,
            "reward_scales": self._scales,
            "bound_watch": self.bound_watch,
            "goal_watch": self._trade_watch,
            "reward_watch": self._reward_watch,
        }

    def configured_advantages(
        self, rewards: Tensor, num_generations: int, reward_weights: Tensor, lengths: Tensor
    ) -> AdvantageResult:
        """The estimator that the config states. It divides each bounded reward by its running scale."""
        has_our_columns = rewards.shape[-1] == len(self._labels)  # a subclass may have added or joined some
        scales = self._scales.of(self._labels) if has_our_columns else None
        return configured_advantages(self._args, rewards, num_generations, reward_weights, lengths, scales)

    def run(self, batch: ScoredBatch, context: BatchContext, refill_pool: ScoredBatch | None = None) -> BatchResult:
        """Estimate the advantages of `batch`, and describe it.

        Where refill has selected `batch`, `refill_pool` is all that it chose from. The goals and the rewards' metrics
        go by that, since the selection is biased.
        """
        return self.describe(batch, context, self.estimate(batch, context, refill_pool), refill_pool)

    def estimate(self, batch: ScoredBatch, context: BatchContext, refill_pool: ScoredBatch | None = None) -> Estimate:
        """The first half of `run`: update the Lagrange multipliers, gate and weight the rewards, and estimate."""
        size = context.group_size
        unbiased = refill_pool or batch
        self.controller.names = batch.names  # a callback may swap a reward
        maximized = self.maximized_weights(context)
        if context.is_training:
            table = self._update(self.controller, self._scales, unbiased, context)
            self.bound_watch.observe(table, size, context.step, context.max_steps)
            self._trade_watch.observe(batch.names, unbiased.rewards, maximized.tolist())

        table, rewards, weights = self._with_goals(self.controller, batch, context)
        self._labels = table.labels
        if weights.any() or not self.controller.goals:
            returned = self._estimator(rewards, num_generations=size, reward_weights=weights, lengths=batch.lengths)
            result = table.by_reward(checked_result(returned, rewards, size, weights))
        else:  # every bound is met, and nothing is maximized
            result = self._group_stage(batch, context)

        if context.is_training:
            unbiased_result = self._group_stage(refill_pool, context) if refill_pool else result
            gated = [name for name, goal in self.controller.goals.items() if goal.only_if]
            self._reward_watch.observe(batch.names, maximized, unbiased.rewards, unbiased_result, gated)
        live = live_groups(self._args, batch, self._group_stage(batch, context), size)
        return Estimate(result, table.weights_by_reward(weights), live)

    def describe(
        self, batch: ScoredBatch, context: BatchContext, estimate: Estimate, refill_pool: ScoredBatch | None = None
    ) -> BatchResult:
        """The second half of `run`: the metrics and the table's columns."""
        unbiased = refill_pool or batch
        unbiased_result = self._group_stage(refill_pool, context) if refill_pool else estimate.result
        conflicts, metrics, columns = self.conflict_log.record(estimate.result, context.group_size, batch.names)
        if self.controller.goals:
            weights = zip(batch.names, estimate.weights.tolist(), strict=True)
            metrics |= {f"gd2po/weight/{name}": weight for name, weight in weights}
        maximized = self.maximized_weights(context)
        per_row = reward_rows(unbiased, maximized)
        if any(unbiased.sources):
            per_row |= self._source_log.per_row(unbiased, unbiased_result, context.is_training)
            columns["data_source"] = batch.sources
        columns |= {
            name: list(each) for name, each in batch.slices.items() if name not in (*TABLE_COLUMNS, *batch.names)
        }
        if context.is_training:  # an evaluation measures the further goals on its whole set
            table = self.controller.table(unbiased.rewards, unbiased.slices, context.step)
            of_columns = self.controller.column_weights(table, context.step, context.reward_weights)
            running_means = self.bound_watch.running_means()
            per_row |= further_goal_rows(table)
            metrics |= further_goal_metrics(table, of_columns, running_means)
            metrics["gd2po/live_group_fraction"] = float(estimate.live.double().mean())
            metrics |= {
                f"gd2po/running_mean/{name}": mean for name, mean in running_means.items() if name in batch.names
            }
        of_rewards = reward_metrics(unbiased, maximized, unbiased_result.flat)
        metrics |= {name: mean for name, mean in means_of(per_row).items() if name not in of_rewards}
        if refill_pool is None:  # with refill, these two are of the selected rollouts
            shares = conflict_rows(estimate.result)
            per_row |= {f"gd2po/{name}": values for name, values in shares.items()}
        return BatchResult(estimate.result.advantages, of_rewards, metrics, per_row, columns, conflicts)

    def preview_live_groups(self, sampled: ScoredBatch, context: BatchContext) -> Tensor:
        """(P,) which groups would have a gradient if `sampled` were the next training batch. It changes no state."""
        controller = copy.deepcopy(self.controller)
        controller.names = sampled.names
        scales = copy.deepcopy(self._scales)
        self._update(controller, scales, sampled, context)
        table, rewards, weights = self._with_goals(controller, sampled, context)
        unscaled = unscaled_advantages(self._args, rewards, context.group_size, weights, scales.of(table.labels))
        return live_groups(self._args, sampled, unscaled, context.group_size)

    def maximized_weights(self, context: BatchContext) -> Tensor:
        """The (M,) weights of the logged `reward`: each schedule at this step, and 0 for a bounded reward."""
        if not self.controller.goals:
            return context.reward_weights
        return self.controller.maximized_weights(context.step, context.reward_weights).float()

    def _update(
        self, controller: GoalController, scales: RunningScales, batch: ScoredBatch, context: BatchContext
    ) -> GoalTable:
        """Move `controller` and `scales` by one training batch, and return its columns."""
        size = context.group_size
        of_prompts = {column: names[::size] for column, names in batch.slices.items()}
        controller.starts.fill_in(batch.names, batch.rewards.reshape(-1, size, len(batch.names)), of_prompts)
        table = controller.table(batch.rewards, batch.slices, context.step)
        controller.move(table, context.step, self.maximized_weights(context), context.max_steps)
        scales.update(table.labels, table.gated, size, [column.pace for column in table.columns])
        return table

    def _with_goals(
        self, controller: GoalController, batch: ScoredBatch, context: BatchContext
    ) -> tuple[GoalTable, Tensor, Tensor]:
        """The batch's columns, their (N, K) values for the estimator, and their (K,) weights."""
        table = controller.table(batch.rewards, batch.slices, context.step)
        weights = controller.column_weights(table, context.step, context.reward_weights)
        bounded = torch.tensor([bool(column.goal.bounds) for column in table.columns])
        if is_plain_grpo(self._args) and bounded.any():
            return table, on_common_scale(table.gated, context.group_size, weights, bounded), weights
        return table, table.gated, weights

    def _group_stage(self, batch: ScoredBatch, context: BatchContext) -> AdvantageResult:
        table, rewards, weights = self._with_goals(self.controller, batch, context)
        scales = self._scales.of(table.labels)
        return table.by_reward(unscaled_advantages(self._args, rewards, context.group_size, weights, scales))


def _rate_stays_high(args: SharedConfig) -> bool:
    return args.lr_scheduler_type in ("constant", "constant_with_warmup")


def configured_advantages(
    args: SharedConfig,
    rewards: Tensor,
    num_generations: int,
    reward_weights: Tensor,
    lengths: Tensor,
    scales: Tensor | None = None,
) -> AdvantageResult:
    """GD²PO's advantages with the options in `args`, or plain GRPO's where those ask for it."""
    options = asdict(estimator_options(args))
    result = compute_advantages(rewards, num_generations, reward_weights, lengths, reward_scales=scales, **options)
    if not is_plain_grpo(args):
        return result
    return replace(result, advantages=grpo_advantages(rewards, num_generations, reward_weights, args.scale_rewards))


def unscaled_advantages(
    args: SharedConfig, rewards: Tensor, size: int, weights: Tensor, scales: Tensor | None
) -> AdvantageResult:
    """The advantages after the filter, before anything is scaled over the batch."""
    result = group_stage(rewards, size, weights, estimator_options(args), scales)
    return (
        replace(result, advantages=grpo_advantages(rewards, size, weights, "none")) if is_plain_grpo(args) else result
    )


def live_groups(args: SharedConfig, batch: ScoredBatch, unscaled: AdvantageResult, size: int) -> Tensor:
    """(P,) whether a group has a gradient, and with `refill_rewards`, whether one of those varies in it as well."""
    has_gradient = (unscaled.advantages.abs() > _ROUNDING) & (batch.lengths > 0)
    has_gradient[list(batch.masked)] = False
    live = has_gradient.view(-1, size).any(1)
    if getattr(args, "refill_rounds", 0) and (names := args.refill_rewards):
        deciding = batch.rewards[:, [name in names for name in batch.names]]
        live &= normalize_within_groups(deciding, size).view(len(live), -1).any(1)
    return live


def checked_result(returned: object, rewards: Tensor, num_generations: int, weights: Tensor) -> AdvantageResult:
    """Check what `compute_advantages` has returned, and bring it to the CPU. Bare advantages count as unfiltered."""
    advantages = returned.advantages if isinstance(returned, AdvantageResult) else returned
    if not isinstance(advantages, Tensor) or advantages.shape != (len(rewards),):
        given = f"the shape {tuple(advantages.shape)}" if isinstance(advantages, Tensor) else excerpt(advantages)
        raise UserError(f"compute_advantages must return a tensor of {len(rewards)} advantages, not {given}.")
    if not advantages.isfinite().all():
        rollout = int((~advantages.isfinite()).nonzero()[0])
        raise UserError(
            f"compute_advantages returned {float(advantages[rollout])} for rollout {rollout}, whose rewards are "
            f"{rewards[rollout].tolist()}. NaN there stands for a missing reward."
        )
    if not isinstance(returned, AdvantageResult):
        unfiltered = group_stage(rewards, num_generations, weights, replace(DEFAULTS, snr_threshold=0.0))
        returned = replace(unfiltered, advantages=advantages, keep=unfiltered.keep | (advantages.cpu() != 0))
    for name in ("keep", "conflict", "scored", "flat"):
        flags = getattr(returned, name)
        if not isinstance(flags, Tensor) or flags.dtype != torch.bool or flags.shape != advantages.shape:
            raise UserError(f"compute_advantages must return {name} as a boolean tensor of {len(rewards)} values.")
    on_cpu = {name: tensor.detach().cpu() for name, tensor in returned.per_rollout().items()}
    on_cpu["advantages"] = torch.where(on_cpu["keep"], on_cpu["advantages"], 0.0)
    return AdvantageResult(**on_cpu, snr_threshold=returned.snr_threshold)
