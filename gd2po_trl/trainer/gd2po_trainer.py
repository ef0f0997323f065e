"""`GD2POTrainer`: its set-up, and the path of one generation batch from prompts to advantages."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback

from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.prompt_length import Processor, PromptLimit
from gd2po_trl.data.splits import Data
from gd2po_trl.formats import Stateful, digest
from gd2po_trl.packing.batches import Batch
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext
from gd2po_trl.pipeline.prompt_cursor import Row
from gd2po_trl.pipeline.refill import Refiller
from gd2po_trl.rewards.collecting import checked_weights, collect_rewards
from gd2po_trl.rewards.environments import environment_rewards
from gd2po_trl.rewards.replies import ReplyDecoder
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.scored_batch import ScoredBatch
from gd2po_trl.rewards.scorer import Scorer, distinct_names
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.scoped import replaced
from gd2po_trl.shared_config import is_plain_grpo
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.adapters.grpo import GRPOAdapter
from gd2po_trl.trainer.checkpoints.ranking import ModelRanking
from gd2po_trl.trainer.outputs.publishing import check_hub_access
from gd2po_trl.trainer.requirements import require_for_rewards, require_for_training
from gd2po_trl.trainer.stopping import sigterm


class GD2POTrainer(GRPOAdapter):
    """`GRPOTrainer` with GD²PO's advantages. It takes the same arguments, with a `GD2POConfig` for `args`.

    The advantages come from `compute_advantages`, and the loss is TRL's. A subclass may override that method, or any
    of TRL's hooks.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | Reward | str | Sequence[RewardFunc | Reward | str] | None = None,
        args: GD2POConfig | None = None,
        train_dataset: Data | None = None,
        eval_dataset: preflight.EvalData = None,
        processing_class: Processor | None = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., dict[str, Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        args = preflight.resolve_config(args, model, GD2POConfig)
        preflight.announce_estimator(args, self.compute_advantages)
        require_for_training(args, isinstance(model, str), isinstance(quantization_config, BitsAndBytesConfig))
        has_environment = environment_factory is not None
        funcs = collect_rewards(reward_funcs, args, has_environment)
        require_for_rewards(funcs)
        data_checks = preflight.DataChecks(args, funcs, has_environment, has_rollout_func=rollout_func is not None)
        eval_dataset = preflight.with_gaps_filled(train_dataset, eval_dataset)
        data_checks.check_columns(train_dataset, eval_dataset)
        self._prompt_limit = PromptLimit.for_model(model, processing_class, args, tools, can_cut=rollout_func is None)
        train_dataset, eval_dataset = data_checks.fit_prompts(train_dataset, eval_dataset, self._prompt_limit)
        if args.push_to_hub and args.process_index == 0:
            check_hub_access(args)

        count = len(funcs)
        # TRL takes no weights for an environment's rewards.
        with replaced(args, reward_weights=None) if has_environment else nullcontext():
            super().__init__(
                model,
                reward_funcs=funcs,
                args=args,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                reward_processing_classes=reward_processing_classes,
                callbacks=callbacks,
                optimizers=optimizers,
                quantization_config=quantization_config,
                peft_config=peft_config,
                tools=tools,
                rollout_func=rollout_func,
                environment_factory=environment_factory,
            )
        if has_environment:
            self._add_environment_rewards(count)
        self.reward_func_names = distinct_names(self.reward_func_names)
        decoder = ReplyDecoder(getattr(self.processing_class, "tokenizer", self.processing_class), bool(self.tools))
        self._scorer = Scorer([], self._prompt_limit.opening_of_replies, getattr(self, "async_loop", None), decoder)
        self._scorer.is_stopping = sigterm.has_arrived
        # Looked up at each call, since a script may assign the method to a trainer.
        self._pipeline = AdvantagePipeline(
            args,
            self.reward_func_names,
            lambda *a, **k: self.compute_advantages(*a, **k),
            preflight.smallest_set(self.eval_dataset),
        )
        self.reward_weights = self._pipeline.controller.with_stated_weights(self.reward_weights)
        self.reward_weights = self._pipeline.maximized_weights(self._batch_context())
        self._refiller = Refiller(args, self._pipeline)
        self._ranking = ModelRanking(args, self._pipeline.controller)
        stateful: dict[str, Stateful] = {
            **self._pipeline.stateful_parts,
            "conflict_log": self._pipeline.conflict_log,
            "reward_failures": self._scorer.failures,
            "refill": self._refiller,
        }
        self._attach_grpo_parts(stateful, data_checks.fingerprint)

    def _add_environment_rewards(self, count: int) -> None:
        """After the first `count` rewards, TRL has put one for each kind of environment. Ours may have several keys."""

        def run(coroutine: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(coroutine, self.async_loop).result()

        kinds = self._environment_kinds()
        added = environment_rewards(kinds, self.reward_func_names[:count], self.args, self.train_dataset, run)
        added.sort(key=lambda column: bool(column.runner.keys))  # `reward_weights` counts single numbers first
        self.reward_weights = checked_weights(self.reward_funcs[:count], self.args, added)
        self.reward_funcs[count:] = added
        self.reward_func_names[count:] = [column.__name__ for column in added]
        self.reward_processing_classes[count:] = [None] * len(added)

    def compute_advantages(
        self, rewards: Tensor, num_generations: int, reward_weights: Tensor, lengths: Tensor
    ) -> AdvantageResult | Tensor:
        """The advantages of one generation batch. Override it to try another estimator; docs/development.md has DARA.

        Every process calls it with the whole batch, on the CPU, and must get the same result. All arguments but the
        first are passed by name.

        Args:
            rewards: (N, M) in float64, in consecutive groups of `num_generations`. NaN is a missing reward.
            reward_weights: (M,) in float64. These two are as `reward_goals` has gated and set them.
            lengths: (N,) tokens that count in the loss, before `mask_truncated_completions` takes any out.

        Returns:
            N advantages, or the result of `gd2po_trl.compute_advantages` where the metrics should tell of a filter.
            A rollout whose advantage is 0 is skipped in the update.

        Example:
            class Clipped(GD2POTrainer):
                def compute_advantages(self, rewards, **batch):
                    return super().compute_advantages(rewards, **batch).advantages.clamp(-2, 2)
        """
        return self._pipeline.configured_advantages(rewards, num_generations, reward_weights, lengths)

    def _make_batch(self, rows: list[Row], refill_pool: ScoredBatch | None) -> Batch:
        """One generation batch, from this process's prompts to the rollouts and advantages that the update takes.

        With refill, the rollouts are replayed, and `refill_pool` is all that they were selected from.
        """
        context = self._batch_context()
        self.reward_weights = self._pipeline.maximized_weights(context)  # TRL logs `reward` with these
        batch, scored = self._sample_and_score(rows)
        result = self._pipeline.run(scored, context, refill_pool)
        if not self._keeps_trls_advantages:
            self._replace_advantages(batch, result.advantages)
        self._log_batch_result(result, replaces_reward_metrics=bool(refill_pool) or not self._keeps_trls_advantages)
        if context.is_training:
            self._note_for_the_update(batch, rollouts_sampled=len((refill_pool or scored).rewards))
        else:
            prompts = gather_object([digest(row.get("prompt")) for row in rows])
            self._record.add_held_out(prompts, scored.rewards, context.group_size)
        return batch

    def _make_refilled_batch(self) -> Batch:
        """With `refill_rounds`: sample and score in rounds, select the live groups, and `_make_batch` of those."""
        return self._replay(self._refiller.fill(self._prompt_source, self._sample_round, self._batch_context()))

    def _batch_context(self) -> BatchContext:
        is_training = self.model.training
        group_size = self.num_generations if is_training else self.num_generations_eval
        return BatchContext(group_size, self.state.global_step, self.reward_weights, is_training, self.state.max_steps)

    @property
    def _keeps_trls_advantages(self) -> bool:
        """Plain GRPO keeps TRL's own numbers, which differ from ours by their rounding alone."""
        is_overridden = getattr(self.compute_advantages, "__func__", None) is not GD2POTrainer.compute_advantages
        return is_plain_grpo(self.args) and not (is_overridden or self._pipeline.controller.goals)
