"""TRL's rollout loop, with our scorer and GD²PO's advantages. It runs in the async trainer's rollout process."""

import asyncio
import copy
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch
from transformers import TrainerState
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, RolloutGroup, RolloutSample
from trl.trainer.utils import redact_secrets

from gd2po_trl.advantages.estimator import weighted_totals
from gd2po_trl.common.messages import RewardError, UserError, logger
from gd2po_trl.common.scoped import replaced
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.pipeline.advantage_pipeline import Window, by_prompt
from gd2po_trl.pipeline.metrics import failure_rows
from gd2po_trl.pipeline.prompts import DrawnRow, choose_start_rows
from gd2po_trl.rewards.checks import training_gates
from gd2po_trl.rewards.failures import for_another_process
from gd2po_trl.rewards.runner import RewardLog
from gd2po_trl.rewards.scorer import ScoredBatch, Scorer
from gd2po_trl.rewards.text import ReplyDecoder
from gd2po_trl.trainer.asynchronous.reports import GroupReport
from gd2po_trl.trainer.asynchronous.rewards import rollouts_of

MOST_GROUPS_WITHOUT_SIGNAL = 1000  # in a row


class GD2PORolloutLoop(AsyncRolloutLoop):
    """TRL's rollout loop with GD²PO's advantages. Its hooks work as in TRL, and a rollout with 0 is left out."""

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
        # TRL's own limit is the size of the data, which a few prompts meet by chance and a stream never does.
        self._max_dropped_groups = None
        self._has_sent_an_error = False
        self._scorer = Scorer(self.reward_funcs, opening, decoder=ReplyDecoder(self.tokenizer, bool(self.tools)))
        self._scorer.failures.rollouts_a_batch = config.window_groups * config.num_generations
        self.reward_func_names = self._scorer.names
        self._window = Window(config, self._scorer.names, self._scorer.failures, max_steps)
        if window_state:
            self._window.load_state_dict(window_state)
        controller = self._window.pipeline.controller
        self._slice_reader = SliceReader(controller.goals)
        self._start_rows: list[DrawnRow] = []  # which measure `start`, before any group is trained on
        if controller.starts.is_due:
            self._start_rows = choose_start_rows(self.dataset, controller.goals, config.start_prompts, config.seed)
        self._start_groups: dict[int, ScoredBatch] = {}  # by their place among those rows
        self._awaits_start = False  # from when all those groups are being generated, until they are scored
        # A subclass may change the rewards, or read those that `only_if` gates out.
        hooks = (type(self)._calculate_rewards, type(self).compute_advantages)
        is_overridden = any(not hook.__module__.startswith("gd2po_trl.") for hook in hooks)
        self._scorer.gates = training_gates(config, self._scorer, follows_only_if=not is_overridden)
        self._first_step = first_step
        self._first_version = first_version
        self._max_steps = max_steps
        self._scored_ahead: dict[int, tuple[np.ndarray, RewardLog]] = {}  # by group
        self._advantages = np.zeros(0)
        self._warnings = BufferingHandler(capacity=1000)
        self._warnings.setLevel(logging.WARNING)

    def compute_advantages(self, group: RolloutGroup) -> np.ndarray:
        """GD²PO's advantages of `group`, whose `rewards` are the weighted sums. An override may change them."""
        return self._advantages

    def _run(self) -> None:
        if parent := multiprocessing.parent_process():
            multiprocessing.current_process().daemon = False  # or a reward could have no worker processes
            for number in (signal.SIGTERM, signal.SIGINT):  # the trainer gets them too, and says when to stop
                signal.signal(number, lambda *_: None)
        self._scorer.start_workers()
        if parent:
            threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
        logger.addHandler(self._warnings)
        try:
            super()._run()
        finally:
            if parent and self._has_sent_an_error:  # TRL drops whatever is unsent when this process ends
                self.rollout_buffer.close()
                self.rollout_buffer.join_thread()
            logger.removeHandler(self._warnings)
            self._scorer.end_workers()

    async def _score_group(self, group: RolloutGroup) -> list[RolloutSample]:
        try:
            rewards = await self._calculate_rewards(group)
            if group.group_id < 0:
                self._measure(-1 - group.group_id, group, rewards)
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

    def _report_on(self, group: RolloutGroup, rewards: np.ndarray) -> GroupReport:
        """Compute a group's advantages from its (M, G) rewards, and report them with all that the trainer logs."""
        step = self._trainer_step
        scored = self._as_scored_batch(group, rewards)
        estimate = self._window.add(scored, step)
        group.rewards = weighted_totals(scored.rewards, self._window.reward_weights(step)).numpy()
        self._advantages = estimate.result.advantages.numpy().copy()
        advantages = np.asarray(self.compute_advantages(group), dtype=float)
        if advantages.shape != group.rewards.shape or not np.isfinite(advantages).all():
            raise UserError(f"compute_advantages must return {len(group.rewards)} finite advantages, not {advantages}.")
        estimate = estimate._replace(result=replace(estimate.result, advantages=torch.from_numpy(advantages)))
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return GroupReport(scored, estimate, warnings, self._window.state_dict())

    @property
    def _trainer_step(self) -> int:
        """The trainer's optimizer step, inferred from the number of weight updates that it has sent."""
        syncs = max(self.model_version - self._first_version, 0)
        return self._first_step + syncs * self.config.weight_sync_steps

    async def _calculate_rewards(self, group: RolloutGroup) -> np.ndarray:
        """Score `group`, as (M, G). Waiting groups are scored with it, or a judge's concurrency would go unused."""
        if group.group_id not in self._scored_ahead:
            waiting = [self._groups_to_score.get_nowait() for _ in range(self._groups_to_score.qsize())]
            for each in waiting:  # they keep their turn
                self._groups_to_score.put_nowait(each)
            groups = [group, *filter(None, waiting)]
            state = TrainerState(global_step=self._trainer_step, max_steps=self._max_steps)
            when = f"step {state.global_step + 1}"
            rollouts = rollouts_of(groups, self.reward_funcs)
            scored = await asyncio.to_thread(self._scorer.score, rollouts, when, state, is_training=True)
            shares = [(key, float(rows.nanmean().nan_to_num())) for key, rows in failure_rows([scored]).items()]
            metrics = scored.log.metrics + shares
            whole = {name: values for name, values in scored.log.columns.items() if len(values) == len(scored.rewards)}
            size = len(group.completions)
            for index, each in enumerate(groups):
                rows = slice(index * size, (index + 1) * size)
                log = RewardLog({name: values[rows] for name, values in whole.items()}, metrics)
                self._scored_ahead[each.group_id] = scored.rewards[rows].T.numpy(), log
        return self._scored_ahead[group.group_id][0]

    def _as_scored_batch(self, group: RolloutGroup, rewards: np.ndarray) -> ScoredBatch:
        _, log = self._scored_ahead.pop(group.group_id, (None, RewardLog()))  # a subclass may have scored it itself
        columns = {"prompt": group.prompts, "completion": group.completions, **log.columns}
        columns = {name: redact_secrets(values) for name, values in columns.items() if self._logs_completions}
        lengths = [
            sum(int(np.sum(each.completion_mask)) for each in rollout) for rollout in group.completions_sequences
        ]
        row = {name: values[0] for name, values in group.reward_kwargs.items()} | {"prompt": group.prompts[0]}
        return ScoredBatch(
            self._scorer.names,
            torch.tensor(np.asarray(rewards, dtype=float).T),
            torch.tensor(lengths),
            group.reward_kwargs.get("data_source") or [None] * len(lengths),
            log=RewardLog(columns, log.metrics),
            slices=self._slice_reader.read([row] * len(lengths), "training data", is_whole=False),
        )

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

    # The groups that measure `start` have negative ids, and the trainer never hears of them: it counts the others.

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        rows = [each.row for each in self._start_rows]
        for place, row in enumerate(rows):
            self._awaits_start = place == len(rows) - 1  # TRL finishes a group that it has begun
            yield from [(-1 - place, 0, row)] * self.config.num_generations
        yield from super()._repeat_iterator()

    def _fits_token_allowance(self) -> bool:
        is_measuring = len(self._start_groups) < len(self._start_rows)
        return not self._awaits_start and (is_measuring or super()._fits_token_allowance())

    def _put_in_buffer(self, item: Any) -> None:
        if isinstance(item, int) and item < 0:
            self._dropped_in_a_row = 0
        else:
            super()._put_in_buffer(item)

    def _measure(self, place: int, group: RolloutGroup, rewards: np.ndarray) -> None:
        """Keep the group of the start row at `place`, and with the last of them, measure `start`."""
        self._start_groups[place] = self._as_scored_batch(group, rewards)
        if len(self._start_groups) == len(self._start_rows):
            self._awaits_start = False
            scored = ScoredBatch.join([each for _, each in sorted(self._start_groups.items())])
            groups, slices = by_prompt(scored, self.config.num_generations)
            drawn_for = [each.drawn_for for each in self._start_rows]
            self._window.pipeline.controller.starts.measure(scored.names, groups, slices, drawn_for)


def _exit_with(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
