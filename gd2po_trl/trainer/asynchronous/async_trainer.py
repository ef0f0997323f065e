"""`AsyncGD2POTrainer`: its set-up and its log. The advantages are made in the rollout process, by its `loop_cls`."""

from collections.abc import Callable, Sequence
from typing import Any

from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback

from gd2po_trl.common.messages import UserError
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.data.tokens import PromptLimit, checked_for_prefills
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.pipeline.advantage_pipeline import Window
from gd2po_trl.rewards.checks import names_of
from gd2po_trl.rewards.failures import FailureWatch
from gd2po_trl.rewards.ranges import check_can_be_missed, range_of
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.text import RewardFunc
from gd2po_trl.shipping.hub import check_hub_access
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.adapters.async_grpo import AsyncGRPOAdapter
from gd2po_trl.trainer.adapters.rollout_loop import GD2PORolloutLoop
from gd2po_trl.trainer.asynchronous.reports import GroupLog, SamplesOnly
from gd2po_trl.trainer.asynchronous.rewards import rewards_for_the_loop
from gd2po_trl.trainer.asynchronous.server import Server, with_adapter


class AsyncGD2POTrainer(AsyncGRPOAdapter):
    """`AsyncGRPOTrainer` with GD²PO's advantages. It takes the same arguments, with an `AsyncGD2POConfig` for `args`.

    The advantages come from `loop_cls`. To use TRL's hooks, set that to a subclass of `AsyncGD2POTrainer.loop_cls`.
    """

    loop_cls = GD2PORolloutLoop

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | Reward | str | Sequence[RewardFunc | Reward | str] | None = None,
        args: AsyncGD2POConfig | None = None,
        train_dataset: Data | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        peft_config: PeftConfig | None = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        args = preflight.resolve_config(args, model, AsyncGD2POConfig)
        if not issubclass(self.loop_cls, GD2PORolloutLoop):
            raise UserError("loop_cls must be a subclass of AsyncGD2POTrainer.loop_cls, or the rewards are just added.")
        preflight.announce_estimator(args, self.loop_cls.compute_advantages)
        preflight.require_for_training(args, isinstance(model, str))
        has_own_rollouts = self.loop_cls.generate_one is not GD2PORolloutLoop.generate_one
        funcs = rewards_for_the_loop(reward_funcs, args, environment_factory, train_dataset, has_own_rollouts)
        preflight.require_for_rewards(funcs)
        names = names_of(funcs)
        # Each turn has its own budget, so the length of a rollout with tools has no end.
        longest = None if has_own_rollouts or tools or environment_factory else args.max_completion_length
        ranges = {name: range_of(func, longest) for name, func in zip(names, funcs, strict=True)}
        check_can_be_missed(parse_goals(args.reward_goals), ranges)
        self._data_checks = preflight.DataChecks(args, [*funcs], environment_factory is not None, has_own_rollouts)
        self._data_checks.check_columns(train_dataset, None)
        if train_dataset is not None and isinstance(next(iter(train_dataset)).get("prompt"), str):
            raise UserError("Plain-text prompts cannot work with the async trainer. Give each as a list of messages.")
        if train_dataset is not None and not has_own_rollouts:
            train_dataset = checked_for_prefills(train_dataset, "by the async trainer, only by the ordinary one")
        if args.push_to_hub and args.process_index == 0:
            check_hub_access(args)
        name = model if isinstance(model, str) else model.config.name_or_path
        self._server = Server(args, name, with_adapter(model, peft_config, args))
        limit = PromptLimit.for_model(model, processing_class, args, tools, True, on_main_process(self._server.check))
        train_dataset, _ = self._data_checks.fit_prompts(train_dataset, None, limit)
        if train_dataset is not None and args.shuffle_dataset:
            train_dataset = train_dataset.shuffle(seed=args.seed)
        max_steps = args.max_steps  # as given: TRL turns epochs into a ceiling on the steps

        try:
            super().__init__(
                model,
                funcs,
                args,
                train_dataset,
                processing_class,
                callbacks,
                optimizers,
                peft_config,
                tools,
                environment_factory,
            )
        except (AssertionError, ValueError, RuntimeError) as error:
            if args.device.type == "cpu" and "cuda" in str(error).lower():
                raise UserError("TRL's async trainer runs on a GPU only. On a CPU, use the ordinary one.") from error
            raise
        self.reward_funcs = funcs
        self.reward_func_names = names
        self._window = Window(args, self.reward_func_names, FailureWatch())
        self._pipeline = self._window.pipeline
        self._group_log = GroupLog(args, self._window)
        self._reply_opening = limit.opening_of_replies
        if self.rollout_worker:
            buffer = self.rollout_worker.rollout_buffer
            self.rollout_queue = SamplesOnly(buffer, self._group_log.receive, self._stop_while_waiting)
        self._attach_parts({"window": self._window}, trainer="async", max_steps=max_steps)

    @property
    def reward_weights(self) -> Tensor:  # type: ignore[override]
        """The weights of the maximized rewards at this step."""
        return self._window.reward_weights(self.state.global_step)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update(self._group_log.flush(self.state.global_step))
        super().log(logs, start_time)
        self._group_log.send_to_wandb(self.state.global_step)
