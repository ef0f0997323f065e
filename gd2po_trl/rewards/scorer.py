"""`Scorer`: from rollouts to a `ScoredBatch`. Both trainers and all commands score through it."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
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
from gd2po_trl.rewards.failures import BadOutput, FailureWatch, Tally, explained, for_another_process, guard_loop
from gd2po_trl.rewards.ranges import range_of
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import Results, RewardLog, Runner
from gd2po_trl.rewards.text import ReplyDecoder, RewardFunc, Rollouts, ScoreList

# By runner, its rewards' `only_if` conditions. It is called on a rollout that meets all those of any one mapping,
# and so never if there is none.
Gates = dict[Runner, Sequence[Mapping[str, float | None]]]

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
    failed_rows: dict[str, list[int]] = field(default_factory=dict)  # by reward, the rollouts whose call has failed
    masked: Sequence[int] = ()  # the rollouts that `mask_truncated_completions` takes out of the loss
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
        for name, rows in self.failed_rows.items():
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
        """Replace the rewards, as when a callback has changed a trainer's `reward_funcs`."""
        self.columns = [RewardColumn.of(func) for func in funcs]
        self.names = list(names)

    def score(self, rollouts: Rollouts, when: str, state: TrainerState, is_training: bool = False) -> ScoredBatch:
        """Call each reward once on `rollouts`. `when` is for messages, such as "step 3"."""
        with closing(self.begin(rollouts, when, state)) as scoring:
            return scoring.finish(is_training)

    def begin(self, rollouts: Rollouts, when: str, state: TrainerState) -> "Scoring":
        """Start the async rewards on `rollouts`. The caller must finish the scoring, and close it."""
        keywords = {**rollouts.columns, "trainer_state": state, "prompts": rollouts.prompts}
        keywords |= {"completions": rollouts.completions, "completion_ids": rollouts.completion_ids}
        return Scoring(self, keywords, when)

    def range_of(self, name: str, func: Any, longest_completion: float | None) -> Range | None:
        """A reward's declared or known range, or 0 to 1 if it has returned nothing but `bool`."""
        return range_of(func, longest_completion, default=ZERO_TO_ONE if self.returns_bool.get(name) else None)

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

    A reward with `only_if` waits for those that its conditions name. An error is held back until `finish`, or the
    other processes would wait for this one forever. This process has the batch's rows from `first_row` on.
    """

    def __init__(self, scorer: Scorer, keywords: dict[str, Any], when: str, first_row: int = 0) -> None:
        scorer.has_failed = False
        scorer.start_workers()
        self.keywords = keywords  # as TRL gives them to a reward
        self._count = len(keywords["completions"])
        self._scorer = scorer
        self._columns = dict(zip(scorer.names, scorer.columns, strict=True))
        self._gates = scorer.gates
        self._when = when
        self._first_row = first_row
        self._errors: list[Exception] = []
        self._futures: dict[Runner, Future[Results]] = {column.runner: Future() for column in scorer.columns}
        for runner in [*(each for each in self._futures if each not in self._gates), *self._gates]:  # conditions first
            if runner.is_async:
                self._futures[runner] = asyncio.run_coroutine_threadsafe(self._run_async(runner), scorer.loop)

    def results(self, runner: Runner) -> Results:
        """Return one function's results: call it now if it is plain, and wait for it if it is async."""
        future = self._futures[runner]
        if not future.done():
            for condition in self._conditions(runner).values():
                self.results(condition.runner)
            if not runner.is_async:
                future.set_result(self._run(runner))
        return future.result()

    async def results_async(self, runner: Runner) -> Results:
        """Wait for one function's results, on an event loop."""
        return await asyncio.wrap_future(self._futures[runner])

    def finish(self, is_training: bool) -> ScoredBatch:
        """Return this process's batch, or raise the first error of any process. All of them have to call."""
        log = RewardLog()
        for runner in sorted(self._futures, key=lambda runner: runner.is_async):  # the plain ones run meanwhile
            log.columns |= self.results(runner).log.columns
            log.metrics += self.results(runner).log.metrics
        self._scorer.has_failed = True  # unless the next step returns
        failed = self._check_with_all_processes(is_training)
        self._scorer.has_failed = False

        lengths = torch.tensor([len(ids) for ids in self.keywords["completion_ids"]])
        sources = self.keywords.get("data_source") or [None] * self._count
        rewards = self._matrix(self._scorer.columns).float().double()  # rounded as TRL rounds them
        failed_rows = {name: list(self.results(column.runner).failed_rows) for name, column in self._columns.items()}
        return ScoredBatch(self._scorer.names, rewards, lengths, sources, failed, log, failed_rows)

    def close(self) -> None:
        """End the async rewards that are still running, as after Ctrl-C."""
        for future in self._futures.values():
            future.cancel()

    def _check_with_all_processes(self, is_training: bool) -> dict[str, float]:
        """Raise any process's error, or else count all their answers and return each reward's failed share."""
        scorer = self._scorer
        answers = {name: self._checked_answers(name) for name in self._columns}
        is_bool = {name: all(isinstance(score, bool) for score in each) for name, each in answers.items() if each}
        tallies = {name: self.results(column.runner).tally for name, column in self._columns.items()}
        if scorer.is_stopping() and any(tally.failed for tally in tallies.values()):
            # The signal may have ended a reward's own processes, and the policy must not learn from that.
            self._errors.append(RewardError(f"A reward's call failed at {self._when}, after SIGTERM."))
        reports = gather_object([([*map(for_another_process, self._errors[:1])], is_bool, tallies)])
        if errors := self._errors or [error for of_process, _, _ in reports for error in of_process]:
            raise errors[0]
        for name, flag in (item for _, flags, _ in reports for item in flags.items()):
            scorer.returns_bool[name] = flag and scorer.returns_bool.get(name, True)
        shares = {}
        for name, column in self._columns.items():
            total = sum((of_process[name] for _, _, of_process in reports), Tally())
            if total.asked and column.runner.options.on_error != "raise":
                shares[name] = total.failed / total.asked
                scorer.failures.observe(name, total, column.failure_score, self._when, is_training)
        return shares

    def _checked_answers(self, name: str) -> list[float]:
        """Return the scores that a reward has itself given, and hold back an error if one is outside its range."""
        column = self._columns[name]
        results = self.results(column.runner)
        scores, failed = enumerate(results.scores[column.index]), set(results.failed_rows)
        answers = {row: score for row, score in scores if not (score is None or math.isnan(score) or row in failed)}
        for row, score in answers.items():
            if (ends := column.declared_range) and not self._errors and not is_in_range(score, ends):
                advice = f"Its declared range is [{ends[0]:g}, {ends[1]:g}]: mend the reward, widen that, or use clip."
                self._hold_back(BadOutput(f"{score:.7g}", advice, row), name)
        return list(answers.values())

    def _run(self, runner: Runner) -> Results:
        try:
            return runner.run(*self._arguments(runner))
        except Exception as error:
            return self._stand_in_results(error, runner)

    async def _run_async(self, runner: Runner) -> Results:
        try:
            for condition in self._conditions(runner).values():
                await self.results_async(condition.runner)
            return await runner.run_async(*self._arguments(runner))
        except Exception as error:
            return self._stand_in_results(error, runner)

    def _conditions(self, runner: Runner) -> dict[str, RewardColumn]:
        """The rewards that decide on which rows `runner` is called, by name."""
        return {name: self._columns[name] for only_if in self._gates.get(runner, ()) for name in only_if}

    def _arguments(self, runner: Runner) -> tuple[dict[str, Any], set[int]]:
        """The keywords for `runner`, and the rows that its conditions gate out. Those must have been scored."""
        keywords = runner.keywords(self.keywords, self._scorer.opening, self._scorer.decoder)
        if not (conditions := self._conditions(runner)):
            return keywords, set(range(self._count) if runner in self._gates else ())
        values = self._matrix(conditions.values())
        holds = torch.stack([conditions_hold(each, list(conditions), values) for each in self._gates[runner]])
        return keywords, set((~holds.any(0)).nonzero()[:, 0].tolist())

    def _matrix(self, columns: Iterable[RewardColumn]) -> Tensor:
        """(N, len(columns)) scores in float64, with NaN for a missing one."""
        scores = np.array([self.results(each.runner).scores[each.index] for each in columns], dtype=float)
        return torch.from_numpy(scores).view(-1, self._count).T

    def _hold_back(self, error: Exception, name: str) -> None:
        self._errors.append(explained(error, name, self._when, self.keywords["prompts"], self._first_row))

    def _stand_in_results(self, error: Exception, runner: Runner) -> Results:
        self._hold_back(error, next(name for name, column in self._columns.items() if column.runner is runner))
        return Results([[0.0] * self._count for _ in runner.failure_scores], RewardLog())


class RewardStandIns:
    """Functions for TRL's `_calculate_rewards` to call in place of the scorer's rewards, during one batch.

    TRL's method thus stays in charge of the keywords, of bare reward models, of profiling and of gathering.
    """

    def __init__(self, scorer: Scorer, when: str, first_row: int) -> None:
        self._scorer = scorer
        self._when = when
        self._first_row = first_row
        self._scorings: list[Scoring] = []
        scorer.start_workers()  # on this thread, and before any other is at work

    def function(self, index: int) -> RewardFunc:
        """The stand-in for the scorer's reward at `index`."""
        column = self._scorer.columns[index]

        def scores(**keywords: Any) -> ScoreList:
            return self._scoring(keywords).results(column.runner).scores[column.index]

        async def scores_async(**keywords: Any) -> ScoreList:
            return (await self._scoring(keywords).results_async(column.runner)).scores[column.index]

        return scores_async if column.runner.is_async else scores

    def finish(self, is_training: bool) -> list[ScoredBatch]:
        """Raise the first error of any process, hand TRL what the rewards have logged, and return what was scored."""
        batches = []
        for scoring in self._scorings:
            scored = scoring.finish(is_training)
            scored.log.send_to(scoring.keywords)
            batches.append(replace(scored, log=RewardLog()))
        return batches

    def close(self) -> None:
        for scoring in self._scorings:
            scoring.close()

    def _scoring(self, keywords: dict[str, Any]) -> Scoring:
        """Start all rewards at the first call with a list of completions.

        TRL has one list a batch. A mixin that comes between us and TRL may have it score several.
        """
        if not self._scorings or self._scorings[-1].keywords["completions"] is not keywords["completions"]:
            self._scorings.append(Scoring(self._scorer, keywords, self._when, self._first_row))
        return self._scorings[-1]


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
