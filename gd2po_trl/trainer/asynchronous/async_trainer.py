"""`AsyncGD2POTrainer`: the seams into TRL's async trainer."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from peft import PeftConfig
from requests import RequestException
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from trl import AsyncGRPOTrainer

from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.prompt_length import PromptLimit
from gd2po_trl.data.splits import Data
from gd2po_trl.main_process import on_main_process
from gd2po_trl.messages import RewardError, UserError, first_line
from gd2po_trl.reporting import wandb_run
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.runs.checkpoints import Stateful
from gd2po_trl.trainer import preflight
from gd2po_trl.trainer.asynchronous.group_log import GroupLog
from gd2po_trl.trainer.asynchronous.reports import SamplesOnly
from gd2po_trl.trainer.asynchronous.reward_funcs import collect_rewards
from gd2po_trl.trainer.asynchronous.rollout_loop import GD2PORolloutLoop
from gd2po_trl.trainer.asynchronous.server import Server
from gd2po_trl.trainer.asynchronous.window import Window
from gd2po_trl.trainer.publishing import Publisher, check_hub_access
from gd2po_trl.trainer.resuming import Checkpointer
from gd2po_trl.trainer.run_record import RunRecord
from gd2po_trl.trainer.shared_overrides import SharedOverrides


class AsyncGD2POTrainer(SharedOverrides, AsyncGRPOTrainer):
    """`AsyncGRPOTrainer` with GD²PO's advantages. It takes the same arguments, with an `AsyncGD2POConfig` for `args`.

    The method is in `loop_cls`. To use TRL's hooks, set that to a subclass of `AsyncGD2POTrainer.loop_cls`.
    """

    _tag_names = ["trl", "async-grpo", "gd2po"]  # noqa: RUF012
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
        has_own_rollouts = self.loop_cls.generate_one is not GD2PORolloutLoop.generate_one
        funcs = collect_rewards(reward_funcs, args, environment_factory, has_own_rollouts)
        checks = preflight.DataChecks(args, [*funcs], environment_factory is not None, has_own_rollouts)
        checks.check_columns(train_dataset, None)
        if train_dataset is not None and isinstance(next(iter(train_dataset)).get("prompt"), str):
            raise UserError("Plain-text prompts cannot work with the async trainer. Give each as a list of messages.")
        if args.push_to_hub and args.process_index == 0:
            check_hub_access(args)
        name = model if isinstance(model, str) else model.config.name_or_path
        self._server = Server(args, name, peft_config or next(iter(getattr(model, "peft_config", {}).values()), None))
        limit = PromptLimit.for_model(model, processing_class, args, tools, True, on_main_process(self._server.check))
        train_dataset, _ = checks.fit_prompts(train_dataset, None, limit)
        if train_dataset is not None and args.shuffle_dataset:
            train_dataset = train_dataset.shuffle(seed=args.seed)
        as_given = {"trainer": "async", "max_steps": args.max_steps}  # TRL turns epochs into a ceiling on the steps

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
        self._reward_set = RewardSet(funcs)
        self._window = Window(args, self._reward_set.names, self._reward_set.failures)
        self._group_log = GroupLog(self._window)
        if self.rollout_worker:
            self.rollout_queue = SamplesOnly(
                self.rollout_worker.rollout_buffer, self._group_log.receive, self._stop_while_waiting
            )
            self.rollout_worker._loop_kwargs["opening"] = limit.opening_of_replies
        parts: dict[str, Stateful] = {
            "wandb": wandb_run.WandbRun(args),
            "conflict_log": self._group_log.conflicts,
            "window": self._window,
        }
        self._checkpointer = Checkpointer(self, self._reward_set, parts, checks.fingerprint)
        self._publisher, self._record = Publisher(self, as_given), RunRecord(self)
        preflight.warn_about_settings(self)

    @property
    def reward_weights(self) -> Any:  # type: ignore[override]
        return self._window.reward_weights

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, UserError) as error:
            has_crashed = str(error).startswith("Rollout worker")  # as when the server has died
            # Only the first process hears of it, and saving needs them all.
            if self.args.world_size == 1 and (has_crashed or self.rollout_queue.has_failed):
                self._checkpointer.save_last_step()
            if has_crashed:
                cause = error.__cause__ or error
                raise RewardError(f"The rollout process has failed: {first_line(cause)}") from cause
            raise
        finally:
            self._unload_adapters()

    def _start_run(self, checkpoint: str | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        self._checkpointer.start(checkpoint)
        # vLLM refuses a name that it holds, as it does those of a run that was killed.
        self._lora_name = on_main_process(lambda: f"gd2po-{uuid.uuid4().hex[:8]}")
        if self.rollout_worker:
            shutil.rmtree(self._lora_dir, ignore_errors=True)
            self.rollout_worker._loop_kwargs |= {
                "lora_name": self._lora_name if self._lora_sync else None,
                "window_state": self._window.state_dict(),
                "first_step": self.state.global_step,
                "first_version": self.model_version + 1,
                "max_steps": max_steps,
            }
        return position

    def _sync_weight(self) -> None:
        try:
            super()._sync_weight()
        except RuntimeError as error:
            if "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in str(error):
                raise self._server.lacks("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1") from None
            raise
        except RequestException as error:
            raise UserError(f"The vLLM server at {self.args.vllm_server_base_url} no longer answers.") from error

    def _stop_while_waiting(self) -> None:
        """Samples are awaited between steps, so SIGTERM need not wait for a slow reward. Several processes must."""
        if self.args.world_size == 1 and self.state.global_step:
            self._checkpointer.stop_if_asked(self.model_wrapped, None)

    def _unload_adapters(self) -> None:
        with suppress(RequestException):
            for folder in Path(self._lora_dir).glob(f"{self._lora_name}-v*") if self.vllm_client else ():
                self.vllm_client.unload_lora_adapter(folder.name)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update(self._group_log.flush(self.state))
        super().log(logs, start_time)
        self._group_log.send_to_wandb(self.state.global_step)
