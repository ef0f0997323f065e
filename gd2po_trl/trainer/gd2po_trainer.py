"""`GD2POTrainer`: every seam into TRL, each handing over to one of the trainer's parts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback
from trl import GRPOTrainer

from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.advantages.watch import RewardWatch
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.prompt_length import Processor, PromptLimit
from gd2po_trl.data.splits import Data
from gd2po_trl.formats import digest
from gd2po_trl.messages import RewardError, UserError
from gd2po_trl.packing.batches import Batch, loss_mask
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.by_source import SourceLog
from gd2po_trl.reporting.conflict_log import ConflictLog
from gd2po_trl.rewards.given import check_rewards
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.rewards.types import Completion, Prompt, RewardFunc
from gd2po_trl.runs import checkpoints
from gd2po_trl.scoped import replaced
from gd2po_trl.shared_config import is_plain_grpo
from gd2po_trl.trainer import fsdp, packed_scoring, preflight
from gd2po_trl.trainer.completions_table import CompletionsTable
from gd2po_trl.trainer.environment_rewards import add_environment_rewards
from gd2po_trl.trainer.estimation import as_result, before_the_batch_stage, estimate, live_groups
from gd2po_trl.trainer.exact_resuming import ExactCheckpointer
from gd2po_trl.trainer.passes import Passes
from gd2po_trl.trainer.publishing import Publisher, check_hub_access
from gd2po_trl.trainer.refill.refiller import Refiller
from gd2po_trl.trainer.reward_metrics import reward_metrics
from gd2po_trl.trainer.run_record import RunRecord
from gd2po_trl.trainer.shared_overrides import SharedOverrides
from gd2po_trl.trainer.speed_ups import SpeedUps
from gd2po_trl.trainer.steering import Steering


class GD2POTrainer(SharedOverrides, GRPOTrainer):
    """`GRPOTrainer` with GD²PO's advantages. It takes the same arguments, with a `GD2POConfig` for `args`.

    The method is `compute_advantages`, whose result replaces TRL's advantages. The loss is TRL's. The other overrides
    wrap TRL's methods, in this order: scoring, the speed-ups, resumption, logging.
    """

    _tag_names = ["trl", "grpo", "gd2po"]  # noqa: RUF012
    _checkpointer: ExactCheckpointer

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
        args, has_environment = preflight.resolve_config(args, model, GD2POConfig), environment_factory is not None
        funcs = check_rewards(reward_funcs, args, has_environment)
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
        fsdp.check_torch_version(self)
        if has_environment:
            add_environment_rewards(self, count)
        self._reward_set = RewardSet(self.reward_funcs, self.reward_func_names, self._prompt_limit.opening_of_replies)
        self.reward_funcs: list[RewardFunc] = self._reward_set.funcs
        self.reward_func_names: list[str] = self._reward_set.names
        self._steering = Steering(self)
        self._refiller = Refiller(self, self._steering)
        self._reward_watch = RewardWatch()
        self._conflict_log = ConflictLog(args)
        self._source_log = SourceLog()
        self._table = CompletionsTable(self)
        self._speed_ups = SpeedUps(self)
        self._passes = Passes(self, self._speed_ups)

        stateful: dict[str, checkpoints.Stateful] = {
            "wandb": wandb_run.WandbRun(args),
            "conflict_log": self._conflict_log,
            "reward_watch": self._reward_watch,
            "reward_failures": self._reward_set.failures,
            "refill": self._refiller,
            "goals": self._steering.controller,
            "goal_watch": self._steering.watch,
        }
        self._checkpointer = ExactCheckpointer(self, self._reward_set, stateful, data_checks.fingerprint)
        self._publisher, self._record = Publisher(self), RunRecord(self)
        preflight.warn_about_settings(self)

    def compute_advantages(
        self, rewards: Tensor, num_generations: int, reward_weights: Tensor, lengths: Tensor
    ) -> AdvantageResult | Tensor:
        """The advantages of one generation batch. Override it to try another estimator; docs/development.md has DARA.

        Every process calls it with the whole batch, on the CPU, and must get the same result. All arguments but the
        first are passed by name.

        Args:
            rewards: (N, M) in float64, in consecutive groups of `num_generations`. NaN is a missing reward.
            reward_weights: (M,) in float64. These two are as `reward_goals` has gated and set them.
            lengths: (N,) tokens that count in the loss.

        Returns:
            N advantages, or the result of `gd2po_trl.compute_advantages` where the metrics should tell of a filter.
            A rollout whose advantage is 0 is skipped in the update.

        Example:
            class Clipped(GD2POTrainer):
                def compute_advantages(self, rewards, **batch):
                    return super().compute_advantages(rewards, **batch).advantages.clamp(-2, 2)
        """
        return estimate(self.args, rewards, num_generations, reward_weights, lengths)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _tokenize_prompts(self, prompts: list[Prompt]) -> tuple[list[list[int]], Any, dict[str, Any]]:
        prompt_ids, images, fields = super()._tokenize_prompts(prompts)
        if images is None:
            prompt_ids, fields = self._prompt_limit.cut(prompt_ids, fields)
        return prompt_ids, images, fields

    def _calculate_rewards(
        self,
        inputs: list[dict[str, Any]],
        prompts: list[Prompt],
        completions: list[Completion],
        completion_ids_list: list[list[int]],
    ) -> Tensor:
        self._reward_set.adopt(self.reward_funcs, self.reward_func_names)
        self._steering.begin_batch()
        call_rewards = partial(super()._calculate_rewards, inputs, prompts, completions, completion_ids_list)
        when = f"step {self.state.global_step + 1}" if self.model.training else "evaluation"
        loop, first_rollout = getattr(self, "async_loop", None), self.args.process_index * len(prompts)
        rewards, failed = self._reward_set.score_with(
            call_rewards, prompts, when, loop, first_rollout, self.model.training
        )
        for name, share in failed.items():
            self._metrics[self._mode][f"rewards/{name}/failed"].append(share)
        self._rewards = rewards.detach().cpu().double()  # (N, M), of all processes
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        inputs = self._refiller.result.rows if self._refiller.result else inputs
        with self._table.adding_rows(len(inputs) * self.accelerator.num_processes):
            batch = super()._generate_and_score_completions(inputs)
            self._estimate(batch, inputs)
        if self.model.training:
            self._passes.note_order(batch)
        return batch

    def _estimate(self, batch: Batch, inputs: list[dict[str, Any]]) -> None:
        size = self.num_generations if self.model.training else self.num_generations_eval
        lengths = self.accelerator.gather(loss_mask(batch).sum(1)).cpu()  # (N,)
        refilled, names = self._refiller.result, self.reward_func_names
        sampled = refilled.rewards if refilled else self._rewards  # those of the batch alone would be biased
        if self.model.training:
            self._steering.observe(sampled)
        rewards, weights = self._steering.for_estimator(self._rewards, size)
        returned: AdvantageResult | Tensor = torch.zeros(len(rewards))
        if weights.any() or not self._steering.goals:  # all are 0 where every bound is met, and nothing maximized
            returned = self.compute_advantages(rewards, num_generations=size, reward_weights=weights, lengths=lengths)
        result = of_sampled = as_result(returned, rewards, size, weights)

        # Plain GRPO keeps TRL's own numbers, which differ from ours by their rounding alone.
        is_overridden = getattr(self.compute_advantages, "__func__", None) is not GD2POTrainer.compute_advantages
        if is_overridden or self._steering.goals or not is_plain_grpo(self.args):
            self._replace_advantages(batch, result)
        report, metrics = self._conflict_log.record(result, size, names, self._mode), self._metrics[self._mode]
        report.metrics.update(self._steering.weight_metrics(weights))
        if refilled:
            gated, _ = self._steering.for_estimator(sampled, size)
            of_sampled = before_the_batch_stage(self.args, gated, size, weights)
            for name, value in reward_metrics(sampled, names, self.reward_weights, of_sampled.flat).items():
                metrics[name][-1] = value
        sources = gather_object([row.get("data_source") for row in inputs])
        if any(all_sources := refilled.sources if refilled else sources):
            report.metrics.update(self._source_log.metrics(all_sources, sampled, of_sampled, names))
            report.columns["data_source"] = sources
        if self.model.training:
            live = live_groups(self.args, rewards, size, weights, lengths)
            report.metrics["gd2po/live_group_fraction"] = float(live.double().mean())
            self._reward_watch.observe(names, self.reward_weights, sampled, of_sampled)
            self._passes.note_generated(round(metrics["completions/mean_length"][-1] * len(sampled)))
        else:
            self._record.add_held_out(gather_object([digest(row.get("prompt")) for row in inputs]), sampled, size)
        for name, value in report.metrics.items():
            metrics[name].append(value)
        for name, values in report.columns.items():
            self._logs["extra"][name].extend(values)

    def _replace_advantages(self, batch: Batch, result: AdvantageResult) -> None:
        local = result.advantages.reshape(self.accelerator.num_processes, -1)[self.accelerator.process_index]
        batch["advantages"] = local.to(batch["advantages"].dtype).to(batch["advantages"].device)
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(result.advantages))):
            logged.pop()
        logged.extend(result.advantages.tolist())
        # When it normalizes each reward, TRL takes this share from the batch's std instead of the groups'.
        self._metrics[self._mode]["frac_reward_zero_std"][-1] = float(result.flat.double().mean())

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        self._speed_ups.choose()  # its check runs the model, which must come before the resharding
        fsdp.reshard(self.model)
        return super()._generate(*args, **kwargs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        if not (prefill := self._speed_ups.choose().prefill):
            return super()._generate_single_turn(*args, **kwargs)
        model = self.accelerator.unwrap_model(self.model_wrapped)
        with replaced(model, generate=partial(prefill.generate, model, model.generate)):
            return super()._generate_single_turn(*args, **kwargs)

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        with self._passes.micro_step():
            return super().training_step(model, inputs, num_items_in_batch)

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        with ExitStack() as stack:
            if self.args.refill_rounds and self.model.training:
                self._speed_ups.choose()  # while no method is replaced
                # Around a subclass's method too, which may change the prompts or the batch.
                refill = partial(self._refiller.generate, self._generate_and_score_completions)
                stack.enter_context(replaced(self, _generate_and_score_completions=refill))
            inputs = super()._prepare_inputs(generation_batch)
        return self._passes.rows_for(inputs) if self.model.training else inputs

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        return self._passes.loss(model, partial(super().compute_loss, model, inputs, *args, **kwargs))

    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        given = (model, input_ids, attention_mask, logits_to_keep, batch_size)
        speed_ups, in_update = self._speed_ups, torch.is_grad_enabled()
        leaves_to_trl = speed_ups.leaves_to_trl if in_update else speed_ups.any_process_leaves_to_trl
        with ExitStack() as this_call:
            # Activation checkpointing runs the layers again in the backward pass, so the packed attention has to stay
            # until that ends, and only `training_step` tells when it does.
            scope = self._passes.until_backward_ends if in_update else this_call
            if scope is None or not speed_ups.choose().share or leaves_to_trl(kwargs, input_ids.size(1)):
                return super()._get_per_token_logps_and_entropies(*given, **kwargs)
            aux_rows = (self._passes.micro_batch_size or len(input_ids)) if kwargs.get("compute_aux_loss") else None
            scores = packed_scoring.score(self, speed_ups, *given, kwargs.get("sampling_mask"), aux_rows, scope)
        if in_update:
            self._passes.note_spared(scores.tokens_spared)
        return scores.log_probs, scores.entropies if kwargs.get("compute_entropy") else None, scores.aux_loss

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        self._speed_ups.forget()  # training may patch the model, and a method may have been set since an evaluation
        self._passes = Passes(self, self._speed_ups)
        try:
            yield
        except (RewardError, UserError):
            if self._reward_set.has_failed:
                self._checkpointer.save_last_step()
            raise
        finally:
            self._reward_set.has_failed = False
            self._reward_set.end_workers()

    def end(self) -> None:
        if self.use_vllm and self.vllm_mode == "colocate":  # it cannot shut down once the process groups are gone
            self.vllm_generation.llm.llm_engine.engine_core.shutdown()
        super().end()

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        self._checkpointer.sampler = super()._get_train_sampler(*args, **kwargs)
        return self._checkpointer.sampler

    def _start_run(self, checkpoint: str | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        position = self._checkpointer.place_in_data(checkpoint, *position)
        if self._checkpointer.has_another_measure:
            self._steering.rank_checkpoints_anew()
        return position

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        if not skip_scheduler:  # as it is for `eval_on_start`, before which there is no step to lose
            self._checkpointer.mark_boundary(before_evaluation=True)
        return super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)

    def evaluate(
        self,
        eval_dataset: preflight.EvalData | str = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        if self._table.evaluation is None:  # with several sets, transformers comes here again for each
            sets = self.eval_dataset if eval_dataset is None else eval_dataset
            self._steering.expect_sets(len(sets) if isinstance(sets, dict) and metric_key_prefix == "eval" else 0)
        with self._table.evaluating(metric_key_prefix), ExitStack() as afterwards:
            if not self.is_in_train:
                afterwards.callback(self._reward_set.end_workers)
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        if self._table.evaluation is None:
            self._record.update()
        return metrics

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._record.begin_evaluation()
        output = super().evaluation_loop(*args, **kwargs)
        if self._table.evaluation is not None:
            self._record.end_evaluation(self._table.evaluation, output.num_samples)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode = self._mode
        logs.update(self._steering.add_metrics(self._metrics[mode], is_held_out=mode == "eval"))
        set_prefix = "" if mode == "train" else f"{self._table.evaluation or 'eval'}_".removeprefix("eval_")
        if set_prefix:  # TRL would log every evaluation set under the same keys
            self._metrics[mode] = defaultdict(list, {set_prefix + k: v for k, v in self._metrics[mode].items()})
        with self._table.logging(), ExitStack() as stack:
            if wandb_run.is_logging(self.args) and self._conflict_log.charts_are_due(mode, set_prefix):
                names, step = self.reward_func_names, self.state.global_step
                stack.enter_context(self._conflict_log.sending_charts(mode, set_prefix, names, step))
            elif wandb_run.is_logging(self.args):
                # TRL looks here before it sends the completions table. The scalars go through a callback.
                stack.enter_context(replaced(self.args, report_to=[n for n in self.args.report_to if n != "wandb"]))
            super().log(logs, start_time)
