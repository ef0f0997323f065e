"""The one way to call a reward: on some rows, many at once, within a time, again, or with failures let pass."""

import asyncio
import copy
import inspect
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tenacity

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards.guard import GivenUp, Raised, RewardGuard, watching_ctrl_c
from gd2po_trl.rewards.outputs import (
    FLOAT32_MAX,
    BadOutput,
    Outcome,
    RewardLog,
    as_plain_data,
    for_rows,
    matching_rows,
    metrics_of,
    read_scores,
)
from gd2po_trl.rewards.text import RewardFunc, Scores
from gd2po_trl.rewards.verl import noting_row
from gd2po_trl.rewards.workers.pool import Host, Worker, WorkerDied, allow_files_for, marker, timed_out

Calls = list[tuple[list[int], Outcome | Exception]]  # each call's rows, and how it ended
OnError = str | float | Mapping[str, float]

MOST_AT_ONCE = 1024
_CLEAN_UP_SECONDS = 1.0  # for an async call that has been cancelled


@dataclass(frozen=True)
class CallOptions:
    """How a reward is called. `Reward` describes each option."""

    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    concurrency: int | None = None
    timeout: float | None = None
    retries: int = 0
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        has_timeout = (
            isinstance(self.timeout, int | float) and not isinstance(self.timeout, bool) and 0 < self.timeout < math.inf
        )
        stated_scores = self.on_error.values() if isinstance(self.on_error, Mapping) else [self.on_error]
        checks = {
            "concurrency": (
                self.concurrency is None or (type(self.concurrency) is int and 0 < self.concurrency <= MOST_AT_ONCE),
                f"a whole number from 1 to {MOST_AT_ONCE}",
            ),
            "timeout": (self.timeout is None or has_timeout, "a number of seconds above 0"),
            "retries": (type(self.retries) is int and self.retries >= 0, "a whole number of 0 or more"),
            "on_error": (
                self.on_error in ("raise", "missing") or all(map(_is_score, stated_scores)),
                "'raise' or 'missing', a finite number, or such a number for each of `keys`",
            ),
        }
        for name, (is_valid, allowed) in checks.items():
            if not is_valid:
                raise UserError(f"{name} must be {allowed}, not {excerpt(getattr(self, name))}.")

    def failure_scores(self, keys: Sequence[str] | None) -> Scores:
        """What a failed call scores: one value for each of `keys`, or a single one. None is missing."""
        if not isinstance(self.on_error, Mapping):
            return [None if isinstance(self.on_error, str) else float(self.on_error)] * len(keys or [""])
        if not keys:
            raise UserError("on_error is a mapping, but the reward has no `keys`. Give one number.")
        if set(self.on_error) != set(keys):
            raise UserError(f"on_error must give a score for each of {list(keys)}, not for {list(self.on_error)}.")
        return [float(self.on_error[key]) for key in keys]


def _is_score(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= FLOAT32_MAX


def _clipped(scores: Scores, ends: Range | None) -> Scores:
    if ends is None:
        return scores
    return [score if score is None or math.isnan(score) else min(max(score, ends[0]), ends[1]) for score in scores]


class Tally(NamedTuple):
    """How many rollouts a reward was asked about, for how many it failed, and the last cause."""

    asked: int = 0
    failed: int = 0
    cause: str = ""
    failure_score: float | None = None  # what `on_error` has given those rollouts


class Results(NamedTuple):
    """What a reward has made of one batch."""

    scores: list[Scores]  # one list for each key, or a single one
    log: RewardLog
    tally: Tally
    failed_rows: Sequence[int] = ()  # those whose scores are missing because their call has failed
    rows_scored_on_error: Sequence[int] = ()  # those whose call has failed, with the score that `on_error` states


class Runner:
    """Calls one function on a batch, as its `options` say: through `run_async` where it `is_async`, else `run`.

    A new way to call a reward is a field of `CallOptions`, and a few lines here.
    """

    def __init__(self, func: RewardFunc, keys: Sequence[str] | None, options: CallOptions, func_is_async: bool) -> None:
        self.clips: Sequence[Range | None] = [None] * len(keys or [""])  # one for each key
        self.func = func
        self.keys = keys
        self.options = options
        self.failure_scores = options.failure_scores(keys)
        self._is_pooled = not func_is_async and bool(options.concurrency or options.timeout)
        self.is_async = func_is_async or self._is_pooled
        self._host: Host | None = None
        self._workers: list[Worker] = []  # only in the host, one for each slot

    def run(self, kwargs: dict[str, Any], skipped: Container[int] = ()) -> Results:
        """Call a plain function on this thread, once for all the rows that its `when` selects, but the `skipped`."""

        def attempt() -> Outcome:
            with marker.marking(), watching_ctrl_c():
                return self._call_plain(for_rows(kwargs, rows), rows)

        if not (rows := self._rows(kwargs, skipped)):
            return self._results(kwargs, [])
        outcome: Outcome | Exception
        try:
            outcome = tenacity.Retrying(**self._retrying)(attempt) if self.options.retries else attempt()
        except Exception as error:
            outcome = self._tolerated(error)
        return self._results(kwargs, [(rows, outcome)])

    async def run_async(self, kwargs: dict[str, Any], skipped: Container[int] = ()) -> Results:
        """Call an async function on this loop, or a plain one in worker processes."""
        rows = self._rows(kwargs, skipped)
        if not (self._is_pooled and rows):
            return self._results(kwargs, await self._call_all(kwargs, rows))
        sent = dict(kwargs)
        if "environments" not in inspect.signature(self.func).parameters:
            sent.pop("environments", None)  # they rarely pickle
        if state := copy.copy(sent.get("trainer_state")):
            state.log_history = state.log_history[-1:]  # or all of it travels with every call
            sent["trainer_state"] = state
        host = self._host = self._host or Host(self._call_in_host)
        try:
            return self._results(kwargs, await host.call(sent, rows))
        except WorkerDied as error:  # the host itself, and all calls with it
            return self._results(kwargs, [(rows, self._tolerated(error))])

    def start_workers(self) -> None:
        """Fork the process that holds the workers, if this reward has any. No other thread may be at work."""
        if self._is_pooled:
            self._host = self._host or Host(self._call_in_host)
            self._host.start()

    def end_workers(self) -> None:
        if self._host is not None:
            self._host.end()
            self._host = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host": None, "_workers": []}

    def _rows(self, kwargs: dict[str, Any], skipped: Container[int]) -> list[int]:
        rows = matching_rows(self.options.when, kwargs, len(kwargs["completions"]))
        return [row for row in rows if row not in skipped]

    def _call_in_host(self, kwargs: dict[str, Any], rows: list[int]) -> Calls:
        if not self._workers:
            self._workers = [Worker(self._call_in_worker) for _ in range(self.options.concurrency or 1)]
            allow_files_for(len(self._workers))
        return asyncio.run(self._call_all(kwargs, rows))

    async def _call_all(self, kwargs: dict[str, Any], rows: list[int]) -> Calls:
        slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(self.options.concurrency or 1):
            slots.put_nowait(slot)
        parts = [[row] for row in rows] if self.options.concurrency or not rows else [rows]
        # A judge tells which calls are the same, and those are made once.
        identify = getattr(self.func, "identify_call", None)
        names = [identify(**for_rows(kwargs, part)) if identify else index for index, part in enumerate(parts)]
        distinct: dict[Hashable, list[int]] = dict(zip(reversed(names), reversed(parts), strict=True))
        tasks = {name: asyncio.create_task(self._call(kwargs, distinct[name], slots)) for name in dict.fromkeys(names)}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        return [(part, tasks[name].result()) for part, name in zip(parts, names, strict=True)]

    async def _call(self, kwargs: dict[str, Any], rows: list[int], slots: asyncio.Queue[int]) -> Outcome | Exception:
        slot = await slots.get()
        try:
            with noting_row(rows[0] if self.options.concurrency else None):
                return await tenacity.AsyncRetrying(**self._retrying)(self._attempt, for_rows(kwargs, rows), rows, slot)
        except Exception as error:
            return self._tolerated(error)
        finally:
            slots.put_nowait(slot)

    async def _attempt(self, kwargs: dict[str, Any], rows: list[int], slot: int) -> Outcome:
        if self._is_pooled:
            return await self._workers[slot].call(kwargs, rows, timeout=self.options.timeout)
        # In a task of its own, a reward that cancels itself or ignores its cancellation cannot do so to the batch.
        task = asyncio.create_task(self._call_async(kwargs, rows))
        try:
            await asyncio.wait([task], timeout=self.options.timeout)
        finally:
            is_late = task.cancel()
        if is_late:
            await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
            raise timed_out(self.options.timeout)
        with RewardGuard():
            outcome = task.result()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _call_plain(self, kwargs: dict[str, Any], rows: list[int]) -> Outcome:
        log = RewardLog()
        with RewardGuard():
            return self._checked(self.func(**kwargs | log.hooks), log, rows)

    def _call_in_worker(self, kwargs: dict[str, Any], rows: list[int]) -> Outcome:
        outcome = self._call_plain(kwargs, rows)
        with RewardGuard():
            outcome.log.columns = as_plain_data(outcome.log.columns)
            outcome.log.metrics = [(name, float(value)) for name, value in outcome.log.metrics]  # of no subclass
        return outcome

    async def _call_async(self, kwargs: dict[str, Any], rows: list[int]) -> Outcome | Exception:
        """Return an error and do not raise it, since nobody collects it from a call that has timed out."""
        log = RewardLog()
        try:
            with marker.marking(), RewardGuard():
                return self._checked(await self.func(**kwargs | log.hooks), log, rows)
        except Exception as error:
            return error

    @property
    def _retrying(self) -> dict[str, Any]:
        return {
            "stop": tenacity.stop_after_attempt(1 + self.options.retries),
            "wait": tenacity.wait_exponential(0.25, max=8),
            "retry": tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not isinstance(e, GivenUp)),
            "reraise": True,
        }

    def _checked(self, output: Any, log: RewardLog, rows: list[int]) -> Outcome:
        """Read the output within the attempt, so that a score or metric that is no number is a failure of its call."""
        scores = [*map(_clipped, read_scores(output, self.keys, rows), self.clips)]
        log.metrics = [(str(name), value if isinstance(value, float) else float(value)) for name, value in log.metrics]
        return Outcome(scores, log)

    def _tolerated(self, error: Exception) -> Exception:
        if self.options.on_error == "raise":
            raise error
        return error

    def _results(self, kwargs: dict[str, Any], calls: Calls) -> Results:
        """Put the calls together. A row that none of them has filled gets None, as a score and in a logged column."""
        count = len(kwargs["completions"])
        scores: list[Scores] = [[None] * count for _ in self.keys or [""]]
        log = RewardLog()
        failed: list[int] = []
        cause = ""
        for rows, outcome in calls:
            if isinstance(outcome, Exception):
                failed += rows
                is_ours = isinstance(outcome, Raised | WorkerDied | GivenUp | BadOutput | UserError)
                cause = str(outcome) if is_ours else f"{type(outcome).__name__}: {outcome}"
                for whole, score in zip(scores, self.failure_scores, strict=True):
                    for row in rows:
                        whole[row] = score
                continue
            logged = [log.columns.setdefault(name, [None] * count) for name in outcome.log.columns]
            for whole, part in zip([*scores, *logged], [*outcome.output, *outcome.log.columns.values()], strict=True):
                for row, value in zip(rows, part, strict=False):
                    whole[row] = value
        log.metrics = metrics_of((outcome for _, outcome in calls), getattr(self.func, "metrics_by_rollout", ()))
        tally = Tally(sum(len(rows) for rows, _ in calls), len(failed), cause)
        if self.options.on_error == "missing":
            return Results(scores, log, tally, failed_rows=failed)
        return Results(scores, log, tally, rows_scored_on_error=failed)
