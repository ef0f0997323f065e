"""`Scorer`: from rollouts to a `ScoredBatch`. Both trainers and all commands score through it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerState
from trl.trainer.utils import get_callable_name, start_event_loop_in_daemon

from gd2po_trl.common.messages import RewardError, UserError
from gd2po_trl.goals.columns import conditions_hold
from gd2po_trl.goals.goal import ZERO_TO_ONE, Range, is_in_range
from gd2po_trl.goals.slices import Slices
from gd2po_trl.rewards.failures import FailureWatch, explained, for_another_process
from gd2po_trl.rewards.guard import guard_loop
from gd2po_trl.rewards.keywords import Gates, keywords_for
from gd2po_trl.rewards.outputs import BadOutput, RewardLog
from gd2po_trl.rewards.ranges import range_of, with_score_on_error
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import Results, Runner, Tally
from gd2po_trl.rewards.text import ReplyDecoder, RewardFunc, Rollouts, Scores

TABLE_COLUMNS = ("step", "prompt", "completion", "advantage", "kept", "snr", "group")


@dataclass(frozen=True)
class ScoredBatch:
    """N rollouts with M rewards each, on the CPU. The rollouts of a prompt are consecutive."""

    names: list[str]  # (M,)
    rewards: Tensor  # (N, M) in float64, with NaN for a missing reward
    lengths: Tensor  # (N,) the tokens that the model has generated, without the results of tools
    sources: list[object]  # (N,) each rollout's `data_source`, or None
    failed: dict[str, float] = field(default_factory=dict)  # where `on_error` lets it pass, each reward's failed share
    log: RewardLog = field(default_factory=RewardLog)
    # By reward, the rollouts whose score is missing because the call failed, and not because the reward does not apply.
    failed_rows: dict[str, list[int]] = field(default_factory=dict)
    masked: Sequence[int] = ()  # the rollouts that `mask_truncated_completions` takes out of the loss
    rows_scored_on_error: dict[str, list[int]] = field(default_factory=dict)  # failed too, and have a stated score
    slices: Slices = field(default_factory=dict)  # for the goals with `per`

    def __post_init__(self) -> None:
        if self.rewards.shape != (shape := (len(self.lengths), len(self.names))):
            raise UserError(
                f"The rewards must have the shape {shape}, a row for each rollout of all processes and a column for "
                f"each of {self.names}; not {tuple(self.rewards.shape)}."
            )
        for row, column in self.rewards.isinf().nonzero()[:1].tolist():
            raise UserError(f"Reward {self.names[column]!r} is infinite for row {row} of the batch.")

    @property
    def failures(self) -> Tensor:
        """(N, M): whether each call has failed, with or without a stated score."""
        flags = torch.zeros(self.rewards.shape, dtype=torch.bool)
        for name, rows in (*self.failed_rows.items(), *self.rows_scored_on_error.items()):
            flags[rows, self.names.index(name)] = True
        return flags

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """The rollouts of all `batches` as one, without their failures and logs."""
        starts = accumulate((len(batch.lengths) for batch in batches), initial=0)
        return cls(
            batches[0].names,
            torch.cat([batch.rewards for batch in batches]),
            torch.cat([batch.lengths for batch in batches]),
            [source for batch in batches for source in batch.sources],
            masked=[start + row for start, batch in zip(starts, batches, strict=False) for row in batch.masked],
            slices={
                column: [name for batch in batches for name in batch.slices[column]] for column in batches[0].slices
            },
        )


class Scorer:
    """Scores batches of rollouts with a run's rewards, and keeps count of their failures.

    Args:
        funcs: The rewards, as `collect_rewards` gives them.
        opening: What the chat template has written of each reply.
        loop: For the async rewards. One serves all batches, since a reward may keep a client that is bound to it.
        decoder: Gives the text of the replies that TRL has parsed into messages.
    """

    def __init__(
        self,
        funcs: Sequence[RewardFunc],
        opening: str = "",
        loop: asyncio.AbstractEventLoop | None = None,
        decoder: ReplyDecoder | None = None,
    ) -> None:
        self.opening = opening
        self.decoder = decoder or ReplyDecoder()
        self.failures = FailureWatch()
        self.has_failed = False  # whether all processes are raising a reward's error together, so that they can save
        self.is_stopping: Callable[[], bool] = lambda: False  # whether this process has received SIGTERM
        self.gates: Gates = {}  # a trainer sets them for its training batches
        self.returns_bool: dict[str, bool] = {}  # by reward that has answered, whether every answer was a bool
        self._loop = loop
        self.use(funcs, distinct_names([get_callable_name(func) for func in funcs]))

    def use(self, funcs: Sequence[RewardFunc], names: Sequence[str]) -> None:
        """Score with these rewards from now on: a callback may swap a trainer's."""
        self.columns = [RewardColumn.of(func) for func in funcs]
        self.names = list(names)

    def score(self, rollouts: Rollouts, when: str, state: TrainerState, is_training: bool = False) -> ScoredBatch:
        """Call each reward once on `rollouts`. `when` is for messages, such as "step 3"."""
        scoring = self.start(rollouts, when, state)
        try:
            return scoring.finish(is_training)
        finally:
            scoring.cancel()

    def start(self, rollouts: Rollouts, when: str, state: TrainerState, first_row: int = 0) -> "Scoring":
        """Begin a batch whose scores the caller takes one by one. This process has its rows from `first_row` on."""
        self.has_failed = False
        self.start_workers()
        return Scoring(self, rollouts, when, state, first_row)

    def range_of(self, name: str, func: Any, longest_completion: float | None) -> Range | None:
        """A reward's declared or known range, or 0 to 1 if it has returned nothing but `bool`."""
        by_type = ZERO_TO_ONE if self.returns_bool.get(name) else None
        return range_of(func, longest_completion) or with_score_on_error(func, by_type)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The event loop of the async rewards, which runs on a thread of its own."""
        if self._loop is None:
            _, self._loop, is_ready = start_event_loop_in_daemon(name="gd2po-rewards")
            is_ready.wait()
        guard_loop(self._loop)
        return self._loop

    def start_workers(self) -> None:
        for column in self.columns:
            column.runner.start_workers()

    def end_workers(self) -> None:
        for column in self.columns:
            column.runner.end_workers()


class Scoring:
    """One batch while it is being scored. The async rewards start at once, and a plain one when it is asked for.

    A gated reward waits for those that its conditions name.

    An error is held back until `finish`, or the other processes would wait for this one forever.
    """

    def __init__(self, scorer: Scorer, rollouts: Rollouts, when: str, state: TrainerState, first_row: int) -> None:
        self.rollouts = rollouts
        self._scorer = scorer
        self._when = when
        self._first_row = first_row
        self._keywords: dict[str, Any] = {**rollouts.as_keywords(), "trainer_state": state}
        self._errors: list[Exception] = []
        self._results: dict[Runner, Results] = {}
        self._gates = scorer.gates
        self._futures: dict[Runner, Future[Results]] = {column.runner: Future() for column in scorer.columns}
        for runner in [*(each for each in self._futures if each not in self._gates), *self._gates]:  # conditions first
            if runner.is_async:
                self._futures[runner] = asyncio.run_coroutine_threadsafe(self._run_async(runner), scorer.loop)

    def scores(self, index: int) -> Scores:
        """The scores of the reward at `index`, for which this waits if it is async."""
        column = self._scorer.columns[index]
        if (runner := column.runner) not in self._results:
            for condition in self._conditions(runner).values():
                self.scores(condition)
            if not runner.is_async:
                self._futures[runner].set_result(self._run(runner))
            self._results[runner] = self._futures[runner].result()
        return self._results[runner].scores[column.index]

    async def scores_async(self, index: int) -> Scores:
        """`scores` of an async reward, for a caller on an event loop."""
        await asyncio.wrap_future(self._futures[self._scorer.columns[index].runner])
        return self.scores(index)

    def finish(self, is_training: bool) -> ScoredBatch:
        """This process's batch, or the first error of any process. All of them have to call."""
        scorer = self._scorer
        places = range(len(scorer.columns))
        for index in sorted(places, key=lambda index: scorer.columns[index].runner.is_async):
            self._check_range(index)
        if scorer.is_stopping() and any(results.tally.failed for results in self._results.values()):
            # The signal may have ended a reward's own processes, and the policy must not learn from that.
            self._errors.append(RewardError(f"A reward's call failed at {self._when}, after SIGTERM."))
        scorer.has_failed = True  # unless neither of the next two steps raises
        reports = gather_object([([*map(for_another_process, self._errors[:1])], self._which_are_bool())])
        if errors := self._errors or [error for of_process, _ in reports for error in of_process]:
            raise errors[0]
        for name, is_bool in (item for _, types in reports for item in types.items()):
            scorer.returns_bool[name] = is_bool and scorer.returns_bool.get(name, True)
        tallies = {
            name: self._results[column.runner].tally._replace(failure_score=column.runner.failure_scores[column.index])
            for name, column in zip(scorer.names, scorer.columns, strict=True)
            if column.runner.options.on_error != "raise"
        }
        failed = scorer.failures.observe(tallies, self._when, is_training)
        scorer.has_failed = False

        log = RewardLog()
        for results in self._results.values():
            log.columns |= results.log.columns
            log.metrics += results.log.metrics
        columns = [[torch.nan if score is None else score for score in self.scores(index)] for index in places]
        lengths = torch.tensor([len(ids) for ids in self.rollouts.completion_ids])
        rewards = torch.tensor(columns, dtype=torch.float32).view(-1, len(lengths)).T  # rounded as TRL rounds them
        sources = self.rollouts.columns.get("data_source") or [None] * len(lengths)
        named = {name: self._results[column.runner] for name, column in zip(scorer.names, scorer.columns, strict=True)}
        failed_rows = {name: list(results.failed_rows) for name, results in named.items()}
        stated = {name: list(results.rows_scored_on_error) for name, results in named.items()}
        return ScoredBatch(
            scorer.names, rewards.double(), lengths, sources, failed, log, failed_rows, rows_scored_on_error=stated
        )

    def _answers(self, index: int) -> dict[int, float]:
        """By row, the scores that the reward at `index` has itself returned, without those that `on_error` states."""
        scores = enumerate(self.scores(index))
        stated = set(self._results[self._scorer.columns[index].runner].rows_scored_on_error)
        return {row: score for row, score in scores if not (score is None or math.isnan(score) or row in stated)}

    def _which_are_bool(self) -> dict[str, bool]:
        answers = {name: self._answers(index).values() for index, name in enumerate(self._scorer.names)}
        return {name: all(isinstance(score, bool) for score in scores) for name, scores in answers.items() if scores}

    def _check_range(self, index: int) -> None:
        """Wait for the scores of the reward at `index`, and hold back an error if one is outside its declared range."""
        answers = self._answers(index)
        if self._errors or not (ends := self._scorer.columns[index].declared_range):
            return
        for row, score in answers.items():
            if not is_in_range(score, ends):
                advice = f"Its declared range is [{ends[0]:g}, {ends[1]:g}]: mend the reward, widen that, or use clip."
                self._hold_back(BadOutput(f"{score:.7g}", advice, row), self._scorer.names[index])
                return

    def cancel(self) -> None:
        """End the async rewards that are still running, as after Ctrl-C."""
        for future in self._futures.values():
            future.cancel()

    def _run(self, runner: Runner) -> Results:
        try:
            return runner.run(self._keywords_for(runner), self._gated_out(runner))
        except Exception as error:
            return self._stand_in_results(error, runner)

    async def _run_async(self, runner: Runner) -> Results:
        try:
            for condition in self._conditions(runner).values():
                await asyncio.wrap_future(self._futures[self._scorer.columns[condition].runner])
            return await runner.run_async(self._keywords_for(runner), self._gated_out(runner))
        except Exception as error:
            return self._stand_in_results(error, runner)

    def _conditions(self, runner: Runner) -> dict[str, int]:
        """The index of each reward that decides on which rows `runner` is called."""
        return {name: self._scorer.names.index(name) for only_if in self._gates.get(runner, ()) for name in only_if}

    def _gated_out(self, runner: Runner) -> set[int]:
        """The rows on which `runner` is not called. Its conditions must have been scored."""
        if not (conditions := self._conditions(runner)):
            return set()
        columns = (self._scorer.columns[index] for index in conditions.values())
        scores = [self._futures[column.runner].result().scores[column.index] for column in columns]
        values = torch.from_numpy(np.array(scores, dtype=float)).T
        is_needed = torch.stack([conditions_hold(each, list(conditions), values) for each in self._gates[runner]]).any(
            0
        )
        return set((~is_needed).nonzero()[:, 0].tolist())

    def _keywords_for(self, runner: Runner) -> dict[str, Any]:
        return keywords_for(runner, self._keywords, self._scorer.opening, self._scorer.decoder)

    def _hold_back(self, error: Exception, name: str) -> None:
        self._errors.append(explained(error, name, self._when, self.rollouts.prompts, self._first_row))

    def _stand_in_results(self, error: Exception, runner: Runner) -> Results:
        self._hold_back(error, self._scorer.names[[column.runner for column in self._scorer.columns].index(runner)])
        zeros: Scores = [0.0] * len(self.rollouts.prompts)
        return Results([zeros] * len(runner.keys or [None]), RewardLog(), Tally())


def distinct_names(names: Sequence[str]) -> list[str]:
    """Put a number after each reward name that is repeated, or that the completions table uses itself."""
    counts = Counter([*names, *TABLE_COLUMNS])
    taken = set(counts)
    result = []
    for name in names:
        if counts[name] > 1:
            numbered = (f"{name.strip('<>')}_{number}" for number in range(1, len(taken) + 2))
            name = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(name)
        result.append(name)
    return result
