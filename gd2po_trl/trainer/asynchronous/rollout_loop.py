"""TRL's rollout loop, with our rewards and GD²PO's advantages. It runs in the rollout process."""

import asyncio
import copy
import logging
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
from transformers import TrainerState
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup, RolloutSample
from trl.trainer.utils import redact_secrets

from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.messages import RewardError, UserError, logger
from gd2po_trl.rewards.calls import Outcome
from gd2po_trl.rewards.guard import with_traceback
from gd2po_trl.rewards.reward_set import RewardSet
from gd2po_trl.rewards.types import Rollout
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer.asynchronous.reports import GroupReport, sealed
from gd2po_trl.trainer.asynchronous.reward_funcs import EPISODE, FromEpisode
from gd2po_trl.trainer.asynchronous.window import Window
from gd2po_trl.trainer.reward_metrics import weighted_totals

MOST_GROUPS_WITHOUT_SIGNAL = 1000  # in a row


class GD2PORolloutLoop(AsyncRolloutLoop):
    """TRL's hooks work as in its own loop. `compute_advantages` gives GD²PO's, and a rollout with 0 is left out."""

    def __init__(
        self,
        config: AsyncGD2POConfig,
        *args: Any,
        opening: str = "",
        window_state: dict[str, Any] | None = None,
        first_step: int = 0,
        first_version: int = 1,
        max_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        self._logs_completions = config.log_completions
        config = copy.copy(config)
        config.log_completions = False  # TRL would print them from here, raw. The trainer logs them
        super().__init__(config, *args, **kwargs)
        self._rewards = RewardSet(self.reward_funcs, opening=opening)
        self._rewards.failures.rollouts_a_batch = config.window_groups * config.num_generations
        self._window = Window(config, self._rewards.names, self._rewards.failures)
        self._window.state = TrainerState(max_steps=max_steps)
        if window_state:
            self._window.load_state_dict(window_state)
        self._first_step, self._first_version = first_step, first_version
        self._scored: dict[int, tuple[torch.Tensor, Outcome]] = {}  # by group, ahead of its turn
        self._advantages, self._has_sent_an_error = np.zeros(0), False
        self._warnings = BufferingHandler(capacity=1000)
        self._warnings.setLevel(logging.WARNING)
        # TRL's own limit is the size of the data, which a few prompts meet by chance and a stream never does.
        self._max_dropped_groups = None

    def _run(self) -> None:
        if parent := multiprocessing.parent_process():
            multiprocessing.current_process().daemon = False  # or a reward could have no worker processes
            for number in (signal.SIGTERM, signal.SIGINT):  # the trainer gets them too, and says when to stop
                signal.signal(number, lambda *_: None)
        self._rewards.start_workers()
        if parent:
            threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
        logger.addHandler(self._warnings)
        try:
            super()._run()
        finally:
            logger.removeHandler(self._warnings)
            self._rewards.end_workers()
            if parent and not self._has_sent_an_error:  # or this process waits for the trainer to read what is left
                self.rollout_buffer.cancel_join_thread()
                self._metrics_queue.cancel_join_thread()

    def compute_advantages(self, group: RolloutGroup) -> np.ndarray:
        """GD²PO's advantages of `group`, whose `rewards` are the weighted sums. An override may change them."""
        return self._advantages

    async def _score_group(self, group: RolloutGroup) -> list[RolloutSample]:
        try:
            advantages = await self._estimate(group)
        except (RewardError, UserError) as error:
            kind = UserError if isinstance(error, UserError) else RewardError
            self._put_in_buffer(sealed(kind(with_traceback(error) if error.__cause__ else str(error))))
            self._has_sent_an_error = True
            self._stop_event.set()
            return []
        samples = await self._as_samples(group, advantages)
        totals = (
            total
            for total, advantage, sequences in zip(group.rewards, advantages, group.completions_sequences, strict=True)
            for _ in sequences
            if advantage
        )
        return [replace(each, metrics={"reward_trained": float(t)}) for each, t in zip(samples, totals, strict=True)]

    async def _estimate(self, group: RolloutGroup) -> np.ndarray:
        window = self._window
        syncs = max(self.model_version - self._first_version, 0)
        window.state.global_step = self._first_step + syncs * self.config.weight_sync_steps
        if group.group_id not in self._scored:
            await self._score_with_those_waiting(group)
        rewards, log = self._scored.pop(group.group_id)
        lengths = [sum(sum(each.completion_mask) for each in sequences) for sequences in group.completions_sequences]
        estimate = window.add(rewards, torch.tensor(lengths))
        group.rewards = weighted_totals(rewards, window.reward_weights).numpy()
        self._advantages = estimate.result.advantages.numpy().copy()
        advantages = np.asarray(self.compute_advantages(group), dtype=float)
        if advantages.shape != (len(rewards),) or not np.isfinite(advantages).all():
            raise UserError(f"compute_advantages must return {len(rewards)} finite advantages, not {advantages}.")
        estimate = estimate._replace(result=replace(estimate.result, advantages=torch.from_numpy(advantages)))

        columns = {"prompt": group.prompts, "completion": group.completions, **log.columns}
        columns = {name: redact_secrets(values) for name, values in columns.items() if self._logs_completions}
        source = group.reward_kwargs.get("data_source", [None])[0]
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        report = GroupReport(rewards, estimate, source, columns, log.metrics, warnings, window.state_dict())
        self._put_in_buffer(sealed(report))
        if not advantages.any() and self._dropped_in_a_row + 1 >= MOST_GROUPS_WITHOUT_SIGNAL:
            raise UserError(
                f"The last {MOST_GROUPS_WITHOUT_SIGNAL} groups had no signal, so there is nothing to train on. Either "
                "no reward varies within a group, or the filter drops every rollout: gd2po diagnose --config tells."
            )
        return advantages

    async def _score_with_those_waiting(self, group: RolloutGroup) -> None:
        """One group at a time would leave a judge's or a grader's concurrency unused."""
        waiting = [self._groups_to_score.get_nowait() for _ in range(self._groups_to_score.qsize())]
        for each in waiting:
            self._groups_to_score.put_nowait(each)
        groups, log, state = [group, *filter(None, waiting)], Outcome(), self._window.state
        rollouts = [rollout for each in groups for rollout in self._rollouts_of(each)]
        when = f"step {state.global_step + 1}"
        rewards, failed = await asyncio.to_thread(self._rewards.score_at_once, rollouts, when, state, log)
        log.metrics += [(f"rewards/{name}/failed", share) for name, share in failed.items()]
        size = len(group.completions)
        for index, each in enumerate(groups):
            rows = slice(index * size, (index + 1) * size)
            columns = {name: values[rows] for name, values in log.columns.items() if len(values) == len(rollouts)}
            self._scored[each.group_id] = rewards[rows].double(), Outcome(None, columns, log.metrics)

    def _rollouts_of(self, group: RolloutGroup) -> list[Rollout]:
        has_episodes = any(isinstance(func, FromEpisode) for func in self.reward_funcs)
        rollouts = []
        for index, prompt in enumerate(group.prompts):
            row = {name: values[index] for name, values in group.reward_kwargs.items()} | {"prompt": prompt}
            if has_episodes:
                of_environment = (group.env_rewards and group.env_rewards[index]) or (None, None)
                row[EPISODE] = (*of_environment, group.rollout_rewards[index])
            rollouts.append(Rollout(row, group.completions[index], group.completions_ids[index]))
        return rollouts

    async def _as_samples(self, group: RolloutGroup, advantages: np.ndarray) -> list[RolloutSample]:
        """Through TRL's method, which drops a group of equal sums. So it is shown sums that differ, and logs none."""

        async def unequal(_: RolloutGroup) -> np.ndarray:
            return np.arange(len(advantages), dtype=float)[None]

        kept: list[list[Any]] = [
            each if advantage else [] for each, advantage in zip(group.completions_sequences, advantages, strict=True)
        ]
        rates: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        stand_ins = {"_calculate_rewards": unequal, "compute_advantages": lambda _: advantages}
        with replaced(self, **stand_ins, reward_func_names=["rank"], _rates=rates):  # nothing else runs meanwhile
            samples = await super()._score_group(replace(group, completions_sequences=kept))
        for name, (total, count) in rates.items():
            if name.startswith(("completions/", "tools/")):
                self._rates[name] = [self._rates[name][0] + total, self._rates[name][1] + count]
        return samples


def _exit_with(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
