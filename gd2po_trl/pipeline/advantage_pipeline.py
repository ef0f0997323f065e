"""`AdvantagePipeline`: from a `ScoredBatch` to a `BatchResult`. `Window` feeds it the async trainer's groups."""

import copy
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gd2po_trl.advantages.conflict_stats import ConflictStats, conflict_stats
from gd2po_trl.advantages.estimator import (
    AdvantageResult,
    compute_advantages,
    group_stage,
    grpo_advantages,
    normalize_within_groups,
    on_common_scale,
)
from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.common.files import Stateful, without_nan
from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import AsyncGD2POConfig, SharedConfig, estimator_options, is_plain_grpo
from gd2po_trl.goals.columns import GoalTable, RunningScales
from gd2po_trl.goals.controller import GoalController, HeldOutPrompts
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.misses import BoundWatch
from gd2po_trl.goals.slices import Slices
from gd2po_trl.pipeline.metrics import (
    GroupCounter,
    RewardWatch,
    TradeWatch,
    conflict_rows,
    controller_metrics,
    means_of,
    reward_metrics,
    source_rows,
)
from gd2po_trl.rewards.checks import outside_training
from gd2po_trl.rewards.scorer import TABLE_COLUMNS, ScoredBatch

_ROUNDING = 1e-9  # of sums that are equal on paper


class BatchContext(NamedTuple):
    """What the pipeline needs to know of the run at one batch."""

    group_size: int
    step: int  # optimizer steps done, for the goals' schedules
    reward_weights: Tensor  # (M,) those of the maximized rewards, which a callback may change
    is_training: bool = True  # only a training batch moves the goals' controller
    max_steps: int = 0  # of the run, to which the controller fits its gains


class WeightedResult(NamedTuple):
    """The estimator's result for a batch of P groups, and the weights that gave it."""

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
        self.controller.held_out_prompts = held_out_prompts or {}
        self.controller.ranges = ranges or {}
        self.controller.has_constant_rate = args.lr_scheduler_type in ("constant", "constant_with_warmup")
        self.bound_watch = BoundWatch(self.controller)
        self.conflict_log = GroupCounter()
        self._scales = RunningScales(self.controller.column_called)
        self._labels = list(names)  # of the columns that the estimator has been given
        self._trade_watch = TradeWatch()
        self._reward_watch = RewardWatch()
        self._sources: dict[bool, list[str]] = {True: [], False: []}  # those logged so far, by whether in training

    @property
    def stateful_parts(self) -> dict[str, Stateful]:
        """The parts whose state training batches change, by their keys in a checkpoint."""
        return {
            "goals": self.controller,
            "start": self.controller.starts,
            "main_skill": self.controller.main_skill,
            "landing": self.controller.landing,
            "reward_scales": self._scales,
            "bound_watch": self.bound_watch,
            "goal_watch": self._trade_watch,
            "reward_watch": self._reward_watch,
        }

    def run(self, batch: ScoredBatch, context: BatchContext, refill_pool: ScoredBatch | None = None) -> BatchResult:
        """Estimate the advantages of `batch`, and describe it.

        Where refill has selected `batch`, `refill_pool` is all that it chose from. The goals and the rewards' metrics
        go by that, since the selection is biased.
        """
        return self.describe(batch, context, self.estimate(batch, context, refill_pool), refill_pool)

    def estimate(self, batch: ScoredBatch, context: BatchContext, pool: ScoredBatch | None = None) -> WeightedResult:
        """Update the Lagrange multipliers, gate and weight the rewards, and compute the advantages."""
        size = context.group_size
        unbiased = pool or batch
        self.controller.names = batch.names  # a callback may swap a reward
        maximized = self.maximized_weights(context)
        if context.is_training:
            updated = self._update(unbiased, context)
            if self.controller.landing.corrected is None:
                self.bound_watch.observe(updated, size, context.step, context.max_steps)
                self._trade_watch.observe(batch.names, unbiased.rewards, maximized.tolist())

        table, rewards, weights = self._with_goals(batch, context)
        self._labels = table.labels
        result = unscaled = self._unscaled(batch, context)
        if weights.any() or not self.controller.goals:  # otherwise every bound is met, and nothing is maximized
            returned = self._estimator(rewards, num_generations=size, reward_weights=weights, lengths=batch.lengths)
            result = table.by_reward(_checked_result(returned, rewards, size, weights))

        if context.is_training:
            unbiased_result = self._unscaled(pool, context) if pool else result
            gated = [name for name, goal in self.controller.goals.items() if goal.only_if]
            uncalled = outside_training(self._args)
            self._reward_watch.observe(batch.names, maximized, unbiased.rewards, unbiased_result, gated, uncalled)
        return WeightedResult(result, table.weights_by_reward(weights), self._live_groups(batch, unscaled, size))

    def describe(
        self, batch: ScoredBatch, context: BatchContext, estimate: WeightedResult, pool: ScoredBatch | None = None
    ) -> BatchResult:
        """Make the metrics of a batch, and its columns of the completions table."""
        result = estimate.result
        unbiased = pool or batch
        unbiased_result = self._unscaled(pool, context) if pool else result
        groups = torch.arange(len(result.keep)) // context.group_size
        columns: dict[str, list[Any]] = {"kept": result.keep.tolist(), "snr": result.snr.tolist()}
        columns["group"] = (groups + self.conflict_log.groups_logged).tolist()
        self.conflict_log.groups_logged += len(groups) // context.group_size

        conflicts = conflict_stats(result, groups)
        metrics = {f"gd2po/{name}": value for name, value in conflicts.scalars(batch.names).items()}
        if self._args.conflict_filter == "snr":
            metrics["gd2po/snr_threshold"] = result.snr_threshold
        if self.controller.goals:
            weights = zip(batch.names, estimate.weights.tolist(), strict=True)
            metrics |= {f"gd2po/weight/{name}": weight for name, weight in weights}

        of_rewards, per_row = reward_metrics(unbiased, self.maximized_weights(context), unbiased_result.flat)
        if any(unbiased.sources):
            per_row |= source_rows(unbiased, unbiased_result, self._sources[context.is_training], context.is_training)
            columns["data_source"] = batch.sources
        taken = (*TABLE_COLUMNS, *batch.names)
        columns |= {name: list(each) for name, each in batch.slices.items() if name not in taken}
        if context.is_training:  # an evaluation measures the further goals on its whole set
            table = self.controller.table(unbiased.rewards, unbiased.slices, context.step)
            of_columns = self.controller.column_weights(table, context.step, context.reward_weights)
            of_bounds, bound_rows = controller_metrics(table, of_columns, self.bound_watch.running_means())
            metrics |= of_bounds | {"gd2po/live_group_fraction": float(estimate.live.double().mean())}
            per_row |= bound_rows
        metrics |= {name: mean for name, mean in means_of(per_row).items() if name not in of_rewards}
        if pool is None:  # with refill, these two are of the selected rollouts
            per_row |= {f"gd2po/{name}": values for name, values in conflict_rows(result).items()}
        return BatchResult(result.advantages, of_rewards, metrics, per_row, columns, conflicts)

    def preview_live_groups(self, sampled: ScoredBatch, context: BatchContext) -> Tensor:
        """(P,) which groups would have a gradient if `sampled` were the next training batch. It changes no state."""
        with replaced(self, controller=copy.deepcopy(self.controller), _scales=copy.deepcopy(self._scales)):
            self.controller.names = sampled.names
            self._update(sampled, context)
            return self._live_groups(sampled, self._unscaled(sampled, context), context.group_size)

    def maximized_weights(self, context: BatchContext) -> Tensor:
        """The (M,) weights of the logged `reward`: each schedule at this step, and 0 for a bounded reward."""
        if not self.controller.goals:
            return context.reward_weights
        return self.controller.maximized_weights(context.step, context.reward_weights).float()

    def configured_advantages(
        self, rewards: Tensor, num_generations: int, reward_weights: Tensor, lengths: Tensor
    ) -> AdvantageResult:
        """The estimator that the config states: plain GRPO, or GD²PO with a running scale for each bounded reward."""
        has_our_columns = rewards.shape[-1] == len(self._labels)  # a subclass may have added or joined some
        scales = self._scales.of(self._labels) if has_our_columns else None
        options = asdict(estimator_options(self._args))
        result = compute_advantages(rewards, num_generations, reward_weights, lengths, reward_scales=scales, **options)
        if not is_plain_grpo(self._args):
            return result
        summed = grpo_advantages(rewards, num_generations, reward_weights, self._args.scale_rewards)
        return replace(result, advantages=summed)

    def _update(self, batch: ScoredBatch, context: BatchContext) -> GoalTable:
        """Move the controller and the running scales by one training batch, and return its columns."""
        size = context.group_size
        self.controller.starts.fill_in(batch.names, *by_prompt(batch, size))
        table = self.controller.table(batch.rewards, batch.slices, context.step)
        maximized = self.maximized_weights(context)
        if any(goal.bounds for goal in self.controller.goals.values()) and maximized.any():
            self.controller.main_skill.observe(batch.names, self.controller.gate(batch.rewards), maximized, size)
        self.controller.move(table, context.step, maximized, context.max_steps)
        self._scales.update(table, size)
        return table

    def _with_goals(self, batch: ScoredBatch, context: BatchContext) -> tuple[GoalTable, Tensor, Tensor]:
        """The batch's columns, their (N, K) values for the estimator, and their (K,) weights."""
        table = self.controller.table(batch.rewards, batch.slices, context.step)
        weights = self.controller.column_weights(table, context.step, context.reward_weights)
        values = self.controller.credited_values(table, context.step)
        bounded = torch.tensor([bool(column.goal.bounds) for column in table.columns])
        if is_plain_grpo(self._args) and bounded.any():
            values = on_common_scale(values, context.group_size, weights, bounded)
        return table, values, weights

    def _unscaled(self, batch: ScoredBatch, context: BatchContext) -> AdvantageResult:
        """The advantages after the filter, before anything is scaled over the batch."""
        size = context.group_size
        table, rewards, weights = self._with_goals(batch, context)
        result = group_stage(rewards, size, weights, estimator_options(self._args), self._scales.of(table.labels))
        if is_plain_grpo(self._args):
            result = replace(result, advantages=grpo_advantages(rewards, size, weights, "none"))
        return table.by_reward(result)

    def _live_groups(self, batch: ScoredBatch, unscaled: AdvantageResult, size: int) -> Tensor:
        """(P,) whether a group has a gradient, and with `refill_rewards`, whether one of those varies in it as well."""
        has_gradient = (unscaled.advantages.abs() > _ROUNDING) & (batch.lengths > 0)
        has_gradient[list(batch.masked)] = False
        live = has_gradient.view(-1, size).any(1)
        if getattr(self._args, "refill_rounds", 0) and (names := self._args.refill_rewards):
            deciding = batch.rewards[:, [name in names for name in batch.names]]
            live &= normalize_within_groups(deciding, size).view(len(live), -1).any(1)
        return live


def by_prompt(batch: ScoredBatch, group_size: int) -> tuple[Tensor, Slices]:
    """The rewards of `batch` as (P, G, M), and the slices of its P prompts."""
    slices = {column: names[::group_size] for column, names in batch.slices.items()}
    return batch.rewards.reshape(-1, group_size, len(batch.names)), slices


def _checked_result(returned: object, rewards: Tensor, num_generations: int, weights: Tensor) -> AdvantageResult:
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
    result = returned.map(lambda tensor: tensor.detach().cpu())
    return replace(result, advantages=torch.where(result.keep, result.advantages, 0.0))


class Window:
    """The `window_groups` most recent groups, which stand for a batch in the async trainer.

    A group's advantages are those that it would get as the last of that batch. The goals' controller takes one step
    each time that the window has been replaced whole. The scorer's count of `failures` is saved with the window.
    """

    def __init__(self, args: AsyncGD2POConfig, names: Sequence[str], failures: Stateful, max_steps: int = 0) -> None:
        self._args = args
        self._max_steps = max_steps
        self.names = list(names)
        self.pipeline = AdvantagePipeline(args, self.names)
        given = args.reward_weights or []  # an episode's rewards need none
        weights = torch.tensor([*given, *[1.0] * (len(names) - len(given))], dtype=torch.float32)
        self._stated_weights = self.pipeline.controller.with_stated_weights(weights)
        self._groups: deque[ScoredBatch] = deque(maxlen=args.window_groups)
        self._count = 0
        self._parts = {**self.pipeline.stateful_parts, "reward_failures": failures}

    def context(self, step: int, is_training: bool = True) -> BatchContext:
        return BatchContext(self._args.num_generations, step, self._stated_weights, is_training, self._max_steps)

    def reward_weights(self, step: int) -> Tensor:
        """The (M,) weights of the maximized rewards."""
        return self.pipeline.maximized_weights(self.context(step))

    def add(self, group: ScoredBatch, step: int) -> WeightedResult:
        """Move the window on by `group`, and return the estimate of that group alone."""
        self._groups.append(group)
        self._count += 1
        is_replaced = self._count % self._args.window_groups == 0
        context = self.context(step, is_training=is_replaced)  # only a training batch moves the controller
        result, weights, live = self.pipeline.estimate(ScoredBatch.join(self._groups), context)
        own = result.map(lambda values: values[-len(group.rewards) :].clone())
        if not live[-1]:  # the batch's mean would give it a small advantage, which is not worth a pass
            own.advantages.zero_()
        return WeightedResult(own, weights, live[-1:])

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {"rewards": [without_nan(row) for row in group.rewards.tolist()], "lengths": group.lengths.tolist()}
            | ({"slices": {column: names[0] for column, names in group.slices.items()}} if group.slices else {})
            for group in self._groups
        ]
        own = {"rewards": self.names, "count": self._count, "groups": groups}
        return own | {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in state:  # an earlier release had fewer parts
                part.load_state_dict(state[name])
        self._count = state["count"]
        self._groups.clear()
        columns = {goal.per for goal in self.pipeline.controller.goals.values() if goal.per}
        for group in state["groups"] if state["rewards"] == self.names else ():
            size = len(group["lengths"])
            slices = {column: [name] * size for column, name in group.get("slices", {}).items()}
            if size == self._args.num_generations and slices.keys() == columns:
                values = [[math.nan if value is None else value for value in row] for row in group["rewards"]]
                rewards = torch.tensor(values, dtype=torch.float64)
                lengths = torch.tensor(group["lengths"])
                self._groups.append(ScoredBatch(self.names, rewards, lengths, [None] * size, slices=slices))
