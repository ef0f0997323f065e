"""`GD2POTrainer`: where the method meets TRL. The maths is in `advantages.py`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gd2po_trl import preflight
from gd2po_trl.advantages import AdvantageResult, compute_advantages
from gd2po_trl.config import ESTIMATOR_FIELDS, GD2POConfig
from gd2po_trl.data.prompt_length import PromptLimit
from gd2po_trl.packing.batches import loss_mask
from gd2po_trl.packing.trainer import PackingTrainer
from gd2po_trl.reporting.trainer import ReportingTrainer
from gd2po_trl.rewards.guard import RewardGuard
from gd2po_trl.rewards.names import distinct_names
from gd2po_trl.rewards.watch import RewardWatch
from gd2po_trl.runs.publishing import PublishingTrainer, check_hub_access
from gd2po_trl.runs.resuming import ResumingTrainer
from gd2po_trl.scoped import replaced


class GD2POTrainer(ReportingTrainer, PublishingTrainer, ResumingTrainer, PackingTrainer):
    """`GRPOTrainer` with GD²PO's advantages. It takes the same arguments, with a `GD2POConfig` for `args`.

    The method is two overrides. `_calculate_rewards` keeps the reward matrix that TRL has gathered, and
    `_generate_and_score_completions` replaces TRL's advantages with those computed from it. The loss is TRL's.
    `_tokenize_prompts` holds prompts to `max_prompt_length`. Each base class says what it overrides in turn.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GD2POConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., dict[str, Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        args = preflight.resolve_config(args, model)
        reward_funcs = preflight.check_rewards(reward_funcs, args, has_environment=environment_factory is not None)
        data_checks = preflight.DataChecks(args, reward_funcs, environment_factory, rollout_func)
        data_checks.check_columns(train_dataset, eval_dataset)
        self._prompt_limit = PromptLimit.for_model(model, processing_class, args, tools, can_cut=rollout_func is None)
        train_dataset, eval_dataset = data_checks.fit_prompts(train_dataset, eval_dataset, self._prompt_limit)
        if args.push_to_hub and args.process_index == 0:
            check_hub_access(args)

        super().__init__(
            model,
            reward_funcs=reward_funcs,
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
        self.reward_func_names: list[str] = distinct_names(self.reward_func_names)
        self._reward_watch = RewardWatch(self.reward_func_names, self.reward_weights.tolist())
        preflight.warn_about_rounded_updates(self)

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], Any, dict[str, Any]]:
        prompt_ids, images, fields = super()._tokenize_prompts(prompts)
        if images is None:
            prompt_ids, fields = self._prompt_limit.cut(prompt_ids, fields)
        return prompt_ids, images, fields

    def _calculate_rewards(
        self, inputs: list[dict[str, Any]], prompts: list[Any], completions: list[Any], completion_ids_list: list[Any]
    ) -> Tensor:
        when = f"step {self.state.global_step + 1}" if self.model.training else "evaluation"
        guard = RewardGuard(self.reward_func_names, prompts, when, self.accelerator.process_index * len(prompts))
        with replaced(self, reward_funcs=guard.wrap(self.reward_funcs)):
            rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        guard.raise_on_every_process(rewards)
        self._rewards = rewards.detach().cpu().double()  # (N, M), of all processes
        return rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        mode = "train" if self.model.training else "eval"
        group_size = self.num_generations if mode == "train" else self.num_generations_eval
        lengths = self.accelerator.gather(loss_mask(batch).sum(1)).cpu()  # (N,)
        options = {name: getattr(self.args, name) for name in ESTIMATOR_FIELDS}
        is_plain_grpo = self.args.multi_objective_aggregation == "sum_then_normalize"
        if is_plain_grpo:
            options["drop_flat_groups"] = False
        result = compute_advantages(self._rewards, group_size, self.reward_weights, lengths, **options)

        if not is_plain_grpo:
            local = result.advantages.view(self.accelerator.num_processes, -1)[self.accelerator.process_index]
            batch["advantages"] = local.to(batch["advantages"].dtype).to(batch["advantages"].device)
            self._replace_logged_advantages(result, mode)
        self._record_conflicts(result, group_size, mode)
        if mode == "train":
            self._reward_watch.observe(self._rewards, result)
        return batch

    def _replace_logged_advantages(self, result: AdvantageResult, mode: str) -> None:
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(result.advantages))):
            logged.pop()
        logged.extend(result.advantages.tolist())
        # When it normalizes each reward, TRL takes this share from the batch's std instead of the groups'.
        self._metrics[mode]["frac_reward_zero_std"][-1] = float(result.flat.double().mean())
