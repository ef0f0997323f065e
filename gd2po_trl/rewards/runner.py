"""Calls a reward as its entry says: on some rows, many at once, within a time, again, or with failures as missing."""

import asyncio
import copy
import inspect
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tenacity

from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.adapters import Adapter, by_rollout, pick
from gd2po_trl.rewards.calls import Outcome, call_with_notes, for_rows, log_outcomes, matching_rows
from gd2po_trl.rewards.exits import exits_as_errors
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.rewards.verl import noting_row
from gd2po_trl.rewards.workers import Host, Workers

Parts = list[tuple[list[int], Outcome | Exception]]  # each call's rows, and how it ended

MOST_AT_ONCE = 1024
_FLOAT32_MAX = 3.4e38


class GivenUp(Exception):
    """A failure that another try would not mend."""


@dataclass(frozen=True)
class CallOptions:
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


@dataclass
class Tally:
    """Of the last batch, by rollout."""

    asked: int = 0
    failed: int = 0
    cause: str = ""


class Runner(Adapter):
    """Returns one result for each rollout, or an awaitable of them where it `is_async`."""

    def __init__(self, func: RewardFunc, keys: Sequence[str] | None, options: CallOptions, func_is_async: bool) -> None:
        super().__init__(func)
        self.options, self.tally, self._keys = options, Tally(), keys
        self._is_pooled = not func_is_async and bool(options.concurrency or options.timeout)
        self.is_async = func_is_async or self._is_pooled
        self._host: Host | None = None
        self._workers: Workers | None = None  # only in the host

    def __call__(self, **kwargs: Any) -> Any:
        rows = matching_rows(self.options.when, kwargs, len(kwargs["completions"]))
        self.tally = Tally(asked=len(rows))
        if self.is_async:
            return self._run_at_once(kwargs, rows)
        return self._joined(kwargs, [(rows, self._run_here(kwargs, rows))] if rows else [])

    def start_workers(self) -> None:
        """Call between batches, while nothing else runs."""
        if self._is_pooled and self._host is None:
            self._host = Host(self._call_in_host)

    def close(self) -> None:
        if self._host is not None:
            self._host.close()
            self._host = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_host": None, "_workers": None}

    def _run_here(self, kwargs: dict[str, Any], rows: list[int]) -> Outcome | Exception:
        def attempt() -> Outcome:
            return self._checked(call_with_notes(self.__wrapped__, for_rows(kwargs, rows)), len(rows))

        try:
            return tenacity.Retrying(**self._retrying)(attempt)
        except Exception as error:
            return self._tolerated(error)

    async def _run_at_once(self, kwargs: dict[str, Any], rows: list[int]) -> list[Any]:
        if not (self._is_pooled and rows):
            return self._joined(kwargs, await self._call_all(kwargs, rows))
        sent = for_rows(kwargs, range(len(kwargs["completions"])))
        if "environments" not in inspect.signature(self.__wrapped__).parameters:
            sent.pop("environments", None)  # they rarely pickle
        if state := copy.copy(sent.get("trainer_state")):
            state.log_history, sent["trainer_state"] = state.log_history[-1:], state  # or all goes with every call
        self.start_workers()
        assert self._host is not None
        return self._joined(kwargs, await self._host.run(sent, rows))

    def _call_in_host(self, kwargs: dict[str, Any], rows: list[int]) -> Parts:
        return asyncio.run(self._call_all(kwargs, rows))

    async def _call_all(self, kwargs: dict[str, Any], rows: list[int]) -> Parts:
        slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(self.options.concurrency or 1):
            slots.put_nowait(slot)
        parts = [[row] for row in rows] if self.options.concurrency else [rows] * bool(rows)
        # A judge tells which calls are the same.
        identify = getattr(self.__wrapped__, "identify_call", None)
        names = [identify(**for_rows(kwargs, part)) if identify else index for index, part in enumerate(parts)]
        distinct: dict[Hashable, list[int]] = dict(zip(reversed(names), reversed(parts), strict=True))
        tasks = {name: asyncio.create_task(self._run(kwargs, distinct[name], slots)) for name in dict.fromkeys(names)}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        return [(part, tasks[name].result()) for part, name in zip(parts, names, strict=True)]

    async def _run(self, kwargs: dict[str, Any], rows: list[int], slots: asyncio.Queue[int]) -> Outcome | Exception:
        slot = await slots.get()
        try:
            with noting_row(rows[0] if self.options.concurrency else None):
                return await tenacity.AsyncRetrying(**self._retrying)(self._attempt, for_rows(kwargs, rows), slot)
        except Exception as error:
            return self._tolerated(error)
        finally:
            slots.put_nowait(slot)

    async def _attempt(self, kwargs: dict[str, Any], slot: int) -> Outcome:
        timeout, outcome = self.options.timeout, Outcome()
        if self._is_pooled:
            self._workers = self._workers or Workers(self.__wrapped__, self.options.concurrency or 1)
            outcome = await self._workers.call(kwargs, slot, timeout)
        else:
            try:
                async with asyncio.timeout(timeout) as deadline:
                    with exits_as_errors(asyncio.current_task()):
                        outcome.output = await self.__wrapped__(**kwargs | outcome.hooks)
            except TimeoutError:
                if deadline.expired():
                    raise TimeoutError(f"no result within its timeout of {timeout:g} s") from None
                raise
        return self._checked(outcome, len(kwargs["completions"]))

    @property
    def _retrying(self) -> dict[str, Any]:
        return {
            "stop": tenacity.stop_after_attempt(1 + self.options.retries),
            "wait": tenacity.wait_exponential(0.25, max=8),
            "retry": tenacity.retry_if_exception(lambda e: isinstance(e, Exception) and not isinstance(e, GivenUp)),
            "reraise": True,
        }

    def _checked(self, outcome: Outcome, count: int) -> Outcome:
        """A result that is no score is a failure of its call."""
        outcome.output = by_rollout(outcome.output, self._keys, count)
        for result in outcome.output:
            for score in [pick(result, key, self._keys) for key in self._keys] if self._keys else [result]:
                if not _is_score(score):
                    raise UserError(f"it returned {excerpt(score)}. A reward is a finite number, or None.")
        return outcome

    def _tolerated(self, error: Exception) -> Exception:
        if self.options.on_error == "raise":
            raise error
        return error

    def _joined(self, kwargs: dict[str, Any], parts: Parts) -> list[Any]:
        results: list[Any] = [None] * len(kwargs["completions"])
        for rows, outcome in parts:
            if isinstance(outcome, Exception):
                self.tally.failed += len(rows)
                is_ours = isinstance(outcome, GivenUp | UserError)
                self.tally.cause = str(outcome) if is_ours else f"{type(outcome).__name__}: {outcome}"
                continue
            for row, result in zip(rows, outcome.output, strict=True):
                results[row] = result
        log_outcomes(kwargs, [(rows, outcome) for rows, outcome in parts if isinstance(outcome, Outcome)])
        return results


def _is_score(value: Any) -> bool:
    try:
        return value is None or (not isinstance(value, str | bytes) and not abs(float(value)) > _FLOAT32_MAX)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
