"""All that `AsyncGD2POTrainer` needs of the private methods and state of TRL's async trainer and its rollout loop."""

import pickle
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from requests import RequestException
from trl import AsyncGRPOTrainer
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup, RolloutSample

from gd2po_trl.common.messages import RewardError, UserError, first_line
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.common.scoped import replaced
from gd2po_trl.pipeline.advantage_pipeline import Window
from gd2po_trl.pipeline.prompts import DrawnRow
from gd2po_trl.rewards.failures import for_another_process
from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter
from gd2po_trl.trainer.asynchronous.reports import GroupReport
from gd2po_trl.trainer.asynchronous.server import Server
from gd2po_trl.trainer.checkpoints.run_settings import Resumed
from gd2po_trl.trainer.preflight import check_adapter_can_be_served

MOST_GROUPS_WITHOUT_SIGNAL = 1000  # in a row


class AsyncGRPOAdapter(TrainerAdapter, AsyncGRPOTrainer):
    """The trainer's side: tells the rollout process where the run stands, and cleans up after it."""

    _tag_names = ["trl", "async-grpo", "gd2po"]  # noqa: RUF012
    # Set by `AsyncGD2POTrainer`.
    _server: Server
    _window: Window
    _reply_opening: str

    @contextmanager
    def _around_training(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, UserError) as error:
            has_crashed = str(error).startswith("Rollout worker")  # as when the server has died
            # Only the first process hears of it, and saving needs them all.
            if self.args.world_size == 1 and (has_crashed or self.rollout_queue.has_failed):
                self._save_last_step()
            if has_crashed:
                cause = error.__cause__ or error
                raise RewardError(f"The rollout process has failed: {first_line(cause)}") from cause
            raise
        finally:
            with suppress(RequestException):
                for folder in Path(self._lora_dir).glob(f"{self._lora_name}-v*") if self.vllm_client else ():
                    self.vllm_client.unload_lora_adapter(folder.name)

    def _start_run(self, resumed: Resumed | None, max_steps: int, position: tuple[int, int]) -> tuple[int, int]:
        if self._lora_sync:
            check_adapter_can_be_served(self.model.active_peft_config)
        # vLLM refuses a name that it holds, as it does those of a run that was killed.
        self._lora_name = on_main_process(lambda: f"gd2po-{uuid.uuid4().hex[:8]}")
        if self.rollout_worker:
            shutil.rmtree(self._lora_dir, ignore_errors=True)
            self.rollout_worker._loop_kwargs |= {
                "lora_name": self._lora_name if self._lora_sync else None,
                "opening": self._reply_opening,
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
        """Act on SIGTERM while waiting for samples. Only a single process can, since saving needs them all."""
        if self.args.world_size == 1 and self.state.global_step:
            self._stop_if_asked(self.model_wrapped, None)


class RolloutLoopAdapter(AsyncRolloutLoop):
    """The rollout process's side: hands each finished group to `GD2PORolloutLoop`, and queues what comes back."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # TRL's own limit is the size of the data, which a few prompts meet by chance and a stream never does.
        self._max_dropped_groups = None
        self._has_sent_an_error = False
        self._awaits_start = False  # from when all its groups are being generated, until they are scored
        self._start_rows: list[DrawnRow] = []  # whose groups go to `_measure`, before any group is trained on
        self._start_groups_left = 0

    def _around_the_loop(self) -> AbstractContextManager[bool]:
        """Sets this process up, and gives whether it is a child of the trainer's."""
        raise NotImplementedError

    async def _rewards_of(self, group: RolloutGroup) -> np.ndarray:
        raise NotImplementedError

    def _report_on(self, group: RolloutGroup, rewards: np.ndarray) -> GroupReport:
        raise NotImplementedError

    def _measure(self, place: int, group: RolloutGroup, rewards: np.ndarray) -> None:
        raise NotImplementedError

    @property
    def _reads_raw_rewards(self) -> bool:
        """Whether a subclass may change the rewards, or read those that `only_if` gates out."""
        methods = (type(self)._calculate_rewards, type(self).compute_advantages)
        return any(not method.__module__.startswith("gd2po_trl.") for method in methods)

    # The groups that measure `start` have negative ids, and the trainer never hears of them: it counts the others.

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        rows = [each.row for each in self._start_rows]
        self._start_groups_left = len(rows)
        for place, row in enumerate(rows):
            self._awaits_start = place == len(rows) - 1  # TRL finishes a group that it has begun
            yield from [(-1 - place, 0, row)] * self.config.num_generations
        yield from super()._repeat_iterator()

    def _fits_token_allowance(self) -> bool:
        return not self._awaits_start and (self._start_groups_left > 0 or super()._fits_token_allowance())

    def _put_in_buffer(self, item: Any) -> None:
        if isinstance(item, int) and item < 0:
            self._dropped_in_a_row = 0
        else:
            super()._put_in_buffer(item)

    def _run(self) -> None:
        with self._around_the_loop() as is_a_child:
            try:
                super()._run()
            finally:
                if is_a_child and self._has_sent_an_error:  # TRL drops whatever is unsent when this process ends
                    self.rollout_buffer.close()
                    self.rollout_buffer.join_thread()

    async def _calculate_rewards(self, group: RolloutGroup) -> np.ndarray:
        return await self._rewards_of(group)

    def _waiting_groups(self) -> list[RolloutGroup]:
        """The groups whose turn to be scored comes next. They stay in TRL's queue."""
        waiting = [self._groups_to_score.get_nowait() for _ in range(self._groups_to_score.qsize())]
        for each in waiting:
            self._groups_to_score.put_nowait(each)
        return [*filter(None, waiting)]

    async def _score_group(self, group: RolloutGroup) -> list[RolloutSample]:
        try:
            rewards = await self._calculate_rewards(group)
            if group.group_id < 0:
                self._measure(-1 - group.group_id, group, rewards)
                self._start_groups_left -= 1
                self._awaits_start &= self._start_groups_left > 0
                return []
            report = self._report_on(group, rewards)
            # As bytes, or torch would send each tensor as a handle that dies with this process.
            self._put_in_buffer(pickle.dumps(report))
            advantages = report.estimate.result.advantages.numpy()
            if not advantages.any() and self._dropped_in_a_row + 1 >= MOST_GROUPS_WITHOUT_SIGNAL:
                raise UserError(
                    f"The last {MOST_GROUPS_WITHOUT_SIGNAL} groups had no signal, so there is nothing to train on. "
                    "Either no reward varies within a group, or the filter drops every rollout: gd2po diagnose "
                    "--config tells."
                )
        except (RewardError, UserError) as error:
            self._put_in_buffer(pickle.dumps(for_another_process(error)))
            self._has_sent_an_error = True
            self._stop_event.set()
            return []
        return await self._as_samples(group, advantages)

    async def _as_samples(self, group: RolloutGroup, advantages: np.ndarray) -> list[RolloutSample]:
        """The training samples of the rollouts whose advantage is not 0.

        TRL builds samples only inside its `_score_group`, which drops a group whose rewards have equal sums, although
        GD²PO may find a signal in it. So that method gets the advantages as its one reward, and a further, empty
        rollout with 0: then it drops just the groups whose advantages are all 0.
        """
        pairs = zip(group.completions_sequences, advantages, strict=True)
        kept: list[list[Any]] = [sequences if advantage else [] for sequences, advantage in pairs]
        padded = replace(
            group, prompts=[*group.prompts, []], completions=[*group.completions, []], completions_sequences=[*kept, []]
        )

        async def as_rewards(_: RolloutGroup) -> np.ndarray:
            return np.append(advantages, 0.0)[None]

        rates: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        stand_ins = {"_calculate_rewards": as_rewards, "compute_advantages": lambda group: group.rewards}
        with replaced(self, **stand_ins, reward_func_names=["advantage"], _rates=rates):  # nothing else runs meanwhile
            samples = await super()._score_group(padded)
        for name, (total, count) in rates.items():
            if name.startswith(("completions/", "tools/")):  # the rewards' own metrics come from the reports
                self._rates[name] = [self._rates[name][0] + total, self._rates[name][1] + count]
        totals = (total for total, sequences in zip(group.rewards, kept, strict=True) for _ in sequences)
        return [replace(each, metrics={"reward_trained": float(t)}) for each, t in zip(samples, totals, strict=True)]
