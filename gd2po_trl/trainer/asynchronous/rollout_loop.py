"""TRL's rollout loop, with our scorer and GD²PO's advantages. It runs in its own process, so rewards must pickle."""

import asyncio
import copy
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState
from trl.trainer.async_grpo_trainer import RolloutGroup
from trl.trainer.utils import get_callable_name, redact_secrets

from gd2po_trl.advantages.estimator import weighted_totals
from gd2po_trl.common import user_code
from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.pipeline.advantage_pipeline import Window, by_prompt
from gd2po_trl.pipeline.metrics import failure_rows
from gd2po_trl.pipeline.prompts import choose_start_rows
from gd2po_trl.rewards.checks import checked_weights, closed_gates, collect_rewards, find_gates
from gd2po_trl.rewards.environments import EnvironmentKind, FinishedEpisode, environment_rewards
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.origin import Origin
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.runner import RewardLog
from gd2po_trl.rewards.scorer import ScoredBatch, Scorer
from gd2po_trl.rewards.text import ReplyDecoder, RewardFunc, Rollouts
from gd2po_trl.trainer.adapters.async_grpo import RolloutLoopAdapter
from gd2po_trl.trainer.asynchronous.reports import GroupReport

# Columns that the rollout loop adds for the rewards.
EPISODE = "finished_episode"
ROLLOUT_REWARD = "own_rollout_reward"


class GD2PORolloutLoop(RolloutLoopAdapter):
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
        self._scorer = Scorer(self.reward_funcs, opening, decoder=ReplyDecoder(self.tokenizer, bool(self.tools)))
        self._scorer.failures.rollouts_a_batch = config.window_groups * config.num_generations
        self.reward_func_names = self._scorer.names
        self._window = Window(config, self._scorer.names, self._scorer.failures, max_steps)
        if window_state:
            self._window.load_state_dict(window_state)
        controller = self._window.pipeline.controller
        self._slice_reader = SliceReader(controller.goals)
        if controller.starts.is_due:
            self._start_rows = choose_start_rows(self.dataset, controller.goals, config.start_prompts, config.seed)
        self._start_groups: dict[int, ScoredBatch] = {}  # by their place among those rows
        given = (config, self._scorer.names, self._scorer.columns)
        self._scorer.gates = closed_gates(*given) | ({} if self._reads_raw_rewards else find_gates(*given))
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

    def _measure(self, place: int, group: RolloutGroup, rewards: np.ndarray) -> None:
        """Keep the group of the start row at `place`, and with the last of them, measure `start`."""
        self._start_groups[place] = self._as_scored_batch(group, rewards)
        if len(self._start_groups) == len(self._start_rows):
            scored = ScoredBatch.join([each for _, each in sorted(self._start_groups.items())])
            groups, slices = by_prompt(scored, self.config.num_generations)
            drawn_for = [each.drawn_for for each in self._start_rows]
            self._window.pipeline.controller.starts.measure(scored.names, groups, slices, drawn_for)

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

    async def _rewards_of(self, group: RolloutGroup) -> np.ndarray:
        """Score `group`, as (M, G). Waiting groups are scored with it, or a judge's concurrency would go unused."""
        if group.group_id not in self._scored_ahead:
            groups = [group, *self._waiting_groups()]
            state = TrainerState(global_step=self._trainer_step, max_steps=self._max_steps)
            when = f"step {state.global_step + 1}"
            rollouts = _rollouts_of(groups, with_episodes=any(map(_reads_episodes, self.reward_funcs)))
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

    @contextmanager
    def _around_the_loop(self) -> Iterator[bool]:
        if parent := multiprocessing.parent_process():
            multiprocessing.current_process().daemon = False  # or a reward could have no worker processes
            for number in (signal.SIGTERM, signal.SIGINT):  # the trainer gets them too, and says when to stop
                signal.signal(number, lambda *_: None)
        self._scorer.start_workers()
        if parent:
            threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
        logger.addHandler(self._warnings)
        try:
            yield parent is not None
        finally:
            logger.removeHandler(self._warnings)
            self._scorer.end_workers()


def _rollouts_of(groups: list[RolloutGroup], with_episodes: bool) -> Rollouts:
    rows = []
    for group in groups:
        for index, prompt in enumerate(group.prompts):
            row = {name: values[index] for name, values in group.reward_kwargs.items()} | {"prompt": prompt}
            if with_episodes:
                episode = (group.env_rewards and group.env_rewards[index]) or (None, None)
                row |= {EPISODE: FinishedEpisode(*episode), ROLLOUT_REWARD: group.rollout_rewards[index]}
            rows.append(row)
    completions = [completion for group in groups for completion in group.completions]
    return Rollouts.of_rows(rows, completions, [ids for group in groups for ids in group.completions_ids])


def _exit_with(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)


def rewards_for_the_loop(
    given: object, args: AsyncGD2POConfig, environment_factory: Any, dataset: Data | None, has_own_rollouts: bool
) -> list[RewardFunc]:
    """Collect the loop's rewards: the `given` ones, then the environments', then that of a subclass's rollouts."""
    factories = environment_factory if isinstance(environment_factory, dict) else {None: environment_factory}
    kinds = [EnvironmentKind.of_factory(name, factory) for name, factory in factories.items() if factory]
    has_more = has_own_rollouts or any(hasattr(kind.cls, "get_reward") for kind in kinds)
    funcs = [_for_the_rollout_process(func) for func in collect_rewards(given, args, has_environment=has_more)]
    own = Reward(_rollout_reward, "rollout").columns if has_own_rollouts else []
    names = [*map(get_callable_name, [*funcs, *own])]
    of_episode = [*environment_rewards(kinds, names, args, dataset or (), finished_column=EPISODE), *own]
    for column in of_episode:
        column.origin = Origin(column.__name__)  # as checkpoints of this trainer record it
    checked_weights(funcs, args, of_episode)
    return Rewards([*funcs, *of_episode])


def _for_the_rollout_process(func: Any) -> RewardFunc:
    if isinstance(func, torch.nn.Module):
        raise UserError("A bare model cannot work as a reward of the async trainer. Give its name, or a RewardModel.")
    func = RewardModel(func, input_format="trl") if isinstance(func, str) else func
    try:
        pickle.dumps(func)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"Reward {get_callable_name(func)!r} cannot be sent to the async trainer's rollout process: "
            f"{first_line(error)}. Use a function or a class at the top level of a file, not a lambda or a closure."
        ) from None
    return func


def _rollout_reward(**columns: Any) -> list[Any]:
    """What a subclass's own `generate_one` has put in `Rollout.reward`."""
    return columns[ROLLOUT_REWARD]


def _reads_episodes(func: RewardFunc) -> bool:
    """Whether a reward needs the column `EPISODE` or `ROLLOUT_REWARD`. If none does, the loop leaves both out."""
    called = getattr(func, "__wrapped__", None)
    return called is _rollout_reward or getattr(called, "finished_column", None) == EPISODE


class Rewards(list[RewardFunc]):
    """A list of rewards that pickles with the user's files, and as bytes.

    Otherwise torch would put a reward model's weights in shared memory.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (user_code.imported_files(), pickle.dumps(list(self)))


def _unpickle(files: dict[str, Path], funcs: bytes) -> Rewards:
    user_code.import_files(files)
    return Rewards(pickle.loads(funcs))
