"""The one way to call a reward: on some rows, many at once, within a time, again, or with failures as missing."""

import asyncio
import copy
import inspect
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tenacity

from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.calls import Outcome, RewardLog, call_with_notes, for_rows, matching_rows
from gd2po_trl.rewards.exits import exits_as_errors
from gd2po_trl.rewards.outputs import BadOutput, read_scores
from gd2po_trl.rewards.types import RewardFunc, Scores
from gd2po_trl.rewards.verl import noting_row
from gd2po_trl.rewards.workers import Host, Workers

Calls = list[tuple[list[int], Outcome | Exception]]  # each call's rows, and how it ended

MOST_AT_ONCE = 1024


class GivenUp(Exception):
    """A failure that another try would not mend."""


@dataclass(frozen=True)
class CallOptions:
    """How a reward is called. `Reward` describes each option."""

    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    concurrency: int | None = None
    timeout: float | None = None
    retries: int = 0
    on_error: str = "raise"

    def __post_init__(self) -> None:
        has_timeout = (
            isinstance(self.timeout, int | float) and not isinstance(self.timeout, bool) and 0 < self.timeout < math.inf
        )
        checks = {
            "concurrency": (
                self.concurrency is None or (type(self.concurrency) is int and 0 < self.concurrency <= MOST_AT_ONCE),
                f"a whole number from 1 to {MOST_AT_ONCE}",
            ),
            "timeout": (self.timeout is None or has_timeout, "a number of seconds above 0"),
            "retries": (type(self.retries) is int and self.retries >= 0, "a whole number of 0 or more"),
            "on_error": (self.on_error in ("raise", "missing"), "'raise' or 'missing'"),
        }
        for name, (is_valid, allowed) in checks.items():
            if not is_valid:
                raise UserError(f"{name} must be {allowed}, not {excerpt(getattr(self, name))}.")


class Tally(NamedTuple):
    """How many rollouts a reward was asked about, for how many it failed, and the last cause."""

    asked: int = 0
    failed: int = 0
    cause: str = ""


class Results(NamedTuple):
    """What a reward has made of one batch."""

    scores: list[Scores]  # one list for each key, or a single one
    log: RewardLog
    tally: Tally
    failed_rows: Sequence[int] = ()  # those whose scores are missing because their call has failed


class Runner:
    """Calls one function on a batch, as its `options` say: through `run_async` where it `is_async`, else `run`.

    A new way to call a reward is a field of `CallOptions`, and a few lines here.
    """

    def __init__(self, func: RewardFunc, keys: Sequence[str] | None, options: CallOptions, func_is_async: bool) -> None:
        self.func = func
        self.keys = keys
        self.options = options
        self._is_pooled = not func_is_async and bool(options.concurrency or options.timeout)
        self.is_async = func_is_async or self._is_pooled
        self._host: Host | None = None
        self._workers: Workers | None = None  # only in the host

    def run(self, kwargs: dict[str, Any]) -> Results:
        """Call a plain function on this thread, once for all the rows that its `when` selects."""

        def attempt() -> Outcome:
            return self._checked(call_with_notes(self.func, for_rows(kwargs, rows)), rows)

        if not (rows := matching_rows(self.options.when, kwargs, len(kwargs["completions"]))):
            return self._results(kwargs, [])
        outcome: Outcome | Exception
        try:
            outcome = tenacity.Retrying(**self._retrying)(attempt) if self.options.retries else attempt()
        except Exception as error:
            outcome = self._tolerated(error)
        return self._results(kwargs, [(rows, outcome)])

    async def run_async(self, kwargs: dict[str, Any]) -> Results:
        """Call an async function on this loop, or a plain one in worker processes."""
        rows = matching_rows(self.options.when, kwargs, len(kwargs["completions"]))
        if not (self._is_pooled and rows):
            return self._results(kwargs, await self._call_all(kwargs, rows))
        sent = dict(kwargs)
        if "environments" not in inspect.signature(self.func).parameters:
            sent.pop("environments", None)  # they rarely pickle
        if state := copy.copy(sent.get("trainer_state")):
            state.log_history = state.log_history[-1:]  # or all of it travels with every call
            sent["trainer_state"] = state
        self.start_workers()
        assert self._host is not None
        return self._results(kwargs, await self._host.run(sent, rows))

    def start_workers(self) -> None:
        """Fork the process that holds the workers, if this reward has any. No other thread may be at work."""
        if self._is_pooled and self._host is None:
            self._host = Host(self._call_in_host)

    def end_workers(self) -> None:
        if self._host is not None:
            self._host.close()
            self._host = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host": None, "_workers": None}

    def _call_in_host(self, kwargs: dict[str, Any], rows: list[int]) -> Calls:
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
        timeout = self.options.timeout
        if self._is_pooled:
            self._workers = self._workers or Workers(self.func, self.options.concurrency or 1)
            return self._checked(await self._workers.call(kwargs, slot, timeout), rows)
        log = RewardLog()
        try:
            async with asyncio.timeout(timeout) as deadline:
                with exits_as_errors(asyncio.current_task()):
                    output = await self.func(**kwargs | log.hooks)
        except TimeoutError:
            if deadline.expired():
                raise TimeoutError(f"no result within its timeout of {timeout:g} s") from None
            raise
        return self._checked(Outcome(output, log), rows)

    @property
    def _retrying(self) -> dict[str, Any]:
        return {
            "stop": tenacity.stop_after_attempt(1 + self.options.retries),
            "wait": tenacity.wait_exponential(0.25, max=8),
            "retry": tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not isinstance(e, GivenUp)),
            "reraise": True,
        }

    def _checked(self, outcome: Outcome, rows: list[int]) -> Outcome:
        """Read the output within the attempt, so that a result that is no score is a failure of its call."""
        return outcome._replace(output=read_scores(outcome.output, self.keys, rows))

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
                is_ours = isinstance(outcome, GivenUp | BadOutput | UserError)
                cause = str(outcome) if is_ours else f"{type(outcome).__name__}: {outcome}"
                continue
            logged = [log.columns.setdefault(name, [None] * count) for name in outcome.log.columns]
            for whole, part in zip([*scores, *logged], [*outcome.output, *outcome.log.columns.values()], strict=True):
                for row, value in zip(rows, part, strict=False):
                    whole[row] = value
        made = {id(outcome): outcome for _, outcome in calls if isinstance(outcome, Outcome)}  # equal calls share one
        log.metrics = [metric for outcome in made.values() for metric in outcome.log.metrics]
        return Results(scores, log, Tally(sum(len(rows) for rows, _ in calls), len(failed), cause), failed)
