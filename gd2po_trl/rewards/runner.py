"""`Runner`: calls one reward function on a batch, with its options, and reads the scores and logs that it returns."""

import asyncio
import copy
import inspect
import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.common.rows import other_spellings, prefill_of
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards import failures
from gd2po_trl.rewards.builtin import tool_calling
from gd2po_trl.rewards.failures import BadOutput, Tally, WorkerDied, call_guarded, retrying
from gd2po_trl.rewards.options import OnError, for_each_key
from gd2po_trl.rewards.text import FROM_TRAINER, ReplyDecoder, RewardFunc, ScoreList, encodable
from gd2po_trl.rewards.workers import Host, Worker, allow_files_for

_FLOAT32_MAX = 3.4e38
_WRITTEN_TEXTS = "written_texts"  # a keyword only for our own wrappers, which name it


@dataclass(frozen=True)
class CallOptions:
    """How a reward is called. `Reward` describes each option."""

    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    concurrency: int | None = None
    timeout: float | None = None
    retries: int = 0
    on_error: OnError = "raise"


@dataclass
class RewardLog:
    """What rewards have logged through TRL's keywords `log_extra` and `log_metric`."""

    columns: dict[str, list[Any]] = field(default_factory=dict)  # for the completions table
    metrics: list[tuple[str, float]] = field(default_factory=list)

    @property
    def hooks(self) -> dict[str, Any]:
        """The keywords `log_extra` and `log_metric`, as functions that write to this log."""

        def log_extra(column: str, values: Iterable[Any]) -> None:
            self.columns.setdefault(encodable(column), []).extend(map(encodable, values))

        def log_metric(name: str, value: float) -> None:
            self.metrics.append((encodable(name), value))

        return {"log_extra": log_extra, "log_metric": log_metric}

    def send_to(self, keywords: Mapping[str, Any]) -> None:
        """Replay this log into the `log_extra` and `log_metric` among a caller's `keywords`, if it has given them."""
        hooks = {**RewardLog().hooks, **keywords}
        for column in self.columns.items():
            hooks["log_extra"](*column)
        for metric in self.metrics:
            hooks["log_metric"](*metric)


class Results(NamedTuple):
    """What a reward has returned and logged, for one call or for a whole batch."""

    scores: list[ScoreList]  # one list for each key, or a single one
    log: RewardLog
    tally: Tally = Tally()
    failed_rows: Sequence[int] = ()  # their scores come from `on_error`


class Runner:
    """Calls one function on a batch, as its `options` say: through `run_async` where it `is_async`, else `run`.

    A new way to call a reward is a field of `CallOptions`, and a few lines here.
    """

    def __init__(self, func: RewardFunc, keys: Sequence[str] | None, options: CallOptions, func_is_async: bool) -> None:
        self.func = func
        self.keys = keys
        self.options = options
        stated = for_each_key("on_error", options.on_error, keys)
        self.failure_scores = [None if isinstance(score, str) else float(score) for score in stated]
        self.clips: Sequence[Range | None] = [None] * len(stated)
        self._is_pooled = not func_is_async and bool(options.concurrency or options.timeout)
        self.is_async = func_is_async or self._is_pooled
        self._host: Host | None = None
        self._workers: list[Worker] = []  # only in the host, one for each slot

    def keywords(self, given: dict[str, Any], opening: str, decoder: ReplyDecoder) -> dict[str, Any]:
        """Add what the function needs to TRL's keywords. `opening` is what the chat template writes of a new reply."""
        added = {name: given[column] for name, column in self.respelled_columns(given).items()}
        if isinstance(given["prompts"][0], str):
            return added | given
        openings = [opening if (prefill := prefill_of(prompt)) is None else prefill for prompt in given["prompts"]]
        if any(openings) and takes_any_keyword(self.func):
            added["reply_opening"] = openings
        texts = map(decoder.decode, given["completion_ids"])
        if decoder.is_needed and _WRITTEN_TEXTS in parameters_of(self.func):
            added[_WRITTEN_TEXTS] = list(texts)
        # Parsing changes the layout and the values that these rewards grade. With tools, the calls have the chat
        # template's own format, which they can read only from the parsed messages.
        elif decoder.is_needed and not decoder.has_tools and _is_tool_calling_reward(self.func):
            given = given | {"completions": [[{"role": "assistant", "content": text}] for text in texts]}
        return added | given

    def respelled_columns(self, columns: Collection[str]) -> dict[str, str]:
        """Map each name that the reward reads to its column, where `columns` spells it differently."""
        # A parameter with a default of its own is an option, which a column of a like name must not replace.
        optional = [name for name, each in parameters_of(self.func).items() if each.default is None]
        names = [*self.options.when, *required_parameters(self.func), *optional, *getattr(self.func, "reads", ())]
        return other_spellings(set(names) - {*FROM_TRAINER, _WRITTEN_TEXTS, "prompt", "completion"}, columns)

    def run(self, kwargs: dict[str, Any], skipped: Container[int] = ()) -> Results:
        """Call a plain function on this thread, once for all the rows that its `when` selects, but the `skipped`."""
        rows = self._rows(kwargs, skipped)
        attempt = retrying(self.options.retries, self._call_plain)
        try:
            calls = [(rows, attempt(_for_rows(kwargs, rows), rows))] if rows else []
        except Exception as error:
            calls = [(rows, self._failed(error, rows))]
        return self._joined(kwargs, calls)

    async def run_async(self, kwargs: dict[str, Any], skipped: Container[int] = ()) -> Results:
        """Call an async function on this loop, or a plain one in worker processes."""
        rows = self._rows(kwargs, skipped)
        if not (self._is_pooled and rows):
            return await self._call_all(kwargs, rows)
        sent = {name: value for name, value in kwargs.items() if name not in ("log_extra", "log_metric")}
        if "environments" not in parameters_of(self.func):
            sent.pop("environments", None)  # they rarely pickle
        if state := copy.copy(sent.get("trainer_state")):
            state.log_history = state.log_history[-1:]  # or all of it travels with every call
            sent["trainer_state"] = state
        host = self._host = self._host or Host(self._call_in_host)
        try:
            return await host.call(sent, rows)
        except WorkerDied as error:  # the host itself, and all calls with it
            return self._joined(kwargs, [(rows, self._failed(error, rows))])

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

    def _call_in_host(self, kwargs: dict[str, Any], rows: list[int]) -> Results:
        if not self._workers:
            self._workers = [Worker(self._call_plain) for _ in range(self.options.concurrency or 1)]
            allow_files_for(len(self._workers))
        return asyncio.run(self._call_all(kwargs, rows))

    async def _call_all(self, kwargs: dict[str, Any], rows: list[int]) -> Results:
        """Make one call for all `rows`, or with `concurrency` one for each, in so many slots."""
        slots: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(self.options.concurrency or 1):
            slots.put_nowait(slot)
        parts = [[row] for row in rows] if self.options.concurrency or not rows else [rows]
        # A judge tells which calls are the same, and those are made once.
        identify = getattr(self.func, "identify_call", None)
        names = [identify(**_for_rows(kwargs, part)) if identify else part[0] for part in parts]
        tasks: dict[object, asyncio.Task[Results]] = {}
        for name, part in zip(names, parts, strict=True):
            tasks[name] = tasks.get(name) or asyncio.create_task(self._call(kwargs, part, slots))
        try:
            await asyncio.gather(*tasks.values())
        finally:
            for task in tasks.values():
                task.cancel()
        return self._joined(kwargs, [(part, tasks[name].result()) for part, name in zip(parts, names, strict=True)])

    async def _call(self, kwargs: dict[str, Any], rows: list[int], slots: asyncio.Queue[int]) -> Results:
        slot = await slots.get()
        attempt = retrying(self.options.retries, self._workers[slot].call if self._is_pooled else self._call_async)
        try:
            with failures.noting_row(rows[0] if self.options.concurrency else None):
                return await attempt(_for_rows(kwargs, rows), rows, timeout=self.options.timeout)
        except Exception as error:
            return self._failed(error, rows)
        finally:
            slots.put_nowait(slot)

    def _call_plain(self, kwargs: dict[str, Any], rows: list[int]) -> Results:
        log = RewardLog()
        return call_guarded(lambda: self._read(self.func(**kwargs | log.hooks), log, rows))

    async def _call_async(self, kwargs: dict[str, Any], rows: list[int], timeout: float | None) -> Results:
        async def call() -> Any:
            return await self.func(**kwargs | log.hooks)

        log = RewardLog()
        task = await failures.finished_within(timeout, call())
        return call_guarded(lambda: self._read(task.result(), log, rows))

    def _read(self, output: Any, log: RewardLog, rows: list[int]) -> Results:
        """Convert a call's output and metrics to numbers. That is part of the call, so a bad value can be retried."""
        log.metrics = [(str(name), float(value)) for name, value in log.metrics]
        columns = zip(_score_columns(output, self.keys, len(rows)), self.clips, strict=True)
        scores = [[_as_score(*each, clip) for each in zip(column, rows, strict=True)] for column, clip in columns]
        if self._is_pooled:
            log.columns = _as_plain_data(log.columns)
        return Results(scores, log, Tally(len(rows)))

    def _failed(self, error: Exception, rows: list[int]) -> Results:
        """Apply `on_error` to a call that has failed."""
        if self.options.on_error == "raise":
            raise error
        scores = [[score] * len(rows) for score in self.failure_scores]
        return Results(scores, RewardLog(), Tally(len(rows), len(rows), str(failures.as_failure(error))))

    def _joined(self, kwargs: dict[str, Any], calls: list[tuple[list[int], Results]]) -> Results:
        """Put the calls' results in their rows of the batch. Other rows get None, as a score and in a logged column."""
        count = len(kwargs["completions"])
        scores: list[ScoreList] = [[None] * count for _ in self.failure_scores]
        log = RewardLog()
        seen = set()
        by_rollout = getattr(self.func, "metrics_by_rollout", ())  # other metrics count a shared call only once
        for rows, call in calls:
            logged = [log.columns.setdefault(name, [None] * count) for name in call.log.columns]
            for whole, part in zip([*scores, *logged], [*call.scores, *call.log.columns.values()], strict=True):
                for row, value in zip(rows, part, strict=False):
                    whole[row] = value
            log.metrics += [each for each in call.log.metrics if id(call) not in seen or each[0] in by_rollout]
            seen.add(id(call))
        failed_rows = [row for rows, call in calls if call.tally.failed for row in rows]
        return Results(scores, log, sum((call.tally for _, call in calls), Tally()), failed_rows)


def parameters_of(func: RewardFunc, follow_wrapped: bool = True) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(func, follow_wrapped=follow_wrapped).parameters
    except ValueError:  # written in C
        return {}


def required_parameters(func: RewardFunc, follow_wrapped: bool = True) -> list[str]:
    """The names of the parameters without a default that a keyword can fill."""
    parameters = parameters_of(func, follow_wrapped).values()
    return [p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def takes_any_keyword(func: RewardFunc) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_of(func).values())


def matching_rows(when: Mapping[str, Sequence[Any]], columns: Mapping[str, Any], count: int) -> list[int]:
    """The rows, of `count`, that satisfy `when`. Values also match by their text, since a CSV file has only text."""
    rows = list(range(count))
    for name, wanted in when.items():
        cells = columns.get(name) or [None] * count
        texts = {str(value).lower() if isinstance(value, bool) else str(value) for value in wanted}
        is_flag = any(isinstance(value, bool) for value in wanted)
        spelled = [str(cell).lower() if is_flag else str(cell) for cell in cells]
        rows = [row for row in rows if cells[row] in wanted or (cells[row] is not None and spelled[row] in texts)]
    return rows


def _for_rows(kwargs: dict[str, Any], rows: Sequence[int]) -> dict[str, Any]:
    """A batch's keywords, cut down to `rows`. For the whole batch they are the very same lists, as in TRL."""
    if len(rows) == len(kwargs["completions"]):
        return kwargs
    return {name: [value[row] for row in rows] if isinstance(value, list) else value for name, value in kwargs.items()}


def _is_tool_calling_reward(func: RewardFunc) -> bool:
    func = inspect.unwrap(func)
    return getattr(func.func if isinstance(func, partial) else func, "__module__", None) == tool_calling.__name__


def _score_columns(output: Any, keys: Sequence[str] | None, count: int) -> list[list[Any]]:
    """Arrange the `output` of a call on `count` rollouts as one list for each of `keys`, or as a single list."""
    if not keys:
        return [_as_list(output, count)]
    has_columns = isinstance(output, tuple) and all(isinstance(x, list) or getattr(x, "ndim", 0) for x in output)
    if has_columns or isinstance(output, Mapping):
        return [_as_list(pick(output, key, keys), count) for key in keys]
    by_rollout = _as_list(output, count)
    return [[pick(scores, key, keys) for scores in by_rollout] for key in keys]


def is_list(output: Any) -> bool:
    """Whether `output` holds one result a rollout, as a list, an array or a generator does."""
    is_one_value = isinstance(output, str | bytes | Mapping | set) or getattr(output, "ndim", 1) == 0
    return isinstance(output, Iterable) and not is_one_value


def pick(scores: Any, key: str, keys: Sequence[str]) -> Any:
    """Take the score `key` from a dict by its name, or from a tuple by its place in `keys`."""
    if scores is None:
        return None
    if isinstance(scores, tuple | list) and len(scores) >= len(keys):
        return scores[keys.index(key)]
    if not isinstance(scores, Mapping):
        raise UserError(
            f"`keys` needs a dict of scores or a tuple of {len(keys)}, but the function gave {excerpt(scores)}."
        )
    if key not in scores:
        found = [str(name) for name in scores]
        raise UserError(f"its scores have no {key!r}, only {found}.{suggest(key, found)} `keys` chooses among them.")
    return scores[key]


def _as_list(output: Any, count: int) -> list[Any]:
    advice = f"It must return a list of {count}: one number or None for each completion."
    if not is_list(output):
        raise BadOutput(excerpt(output), advice)
    values = list(islice(output, count + 1))  # a generator may have no end
    if len(values) != count:
        known = len(values) if len(values) < count else f"over {count}"
        raise BadOutput(f"{len(output) if isinstance(output, Sized) else known} values", advice)
    return values


def _as_score(value: Any, row: int, clip: Range | None) -> float | None:
    advice = "A reward is a finite number, or None where it does not apply"
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        score = None if value is None else float(value)
        if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
            score = bool(score)  # its type gives the reward a range
    except (TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, Mapping):
            advice += " (several need `keys`, or an environment's reward_names)"
        raise BadOutput(excerpt(value), f"{advice}.", row) from None
    if abs(score or 0) > _FLOAT32_MAX:
        raise BadOutput("an infinite value (in float32)", f"{advice}.", row)
    return score if clip is None or score is None or math.isnan(score) else min(max(score, clip[0]), clip[1])


def _as_plain_data(value: Any) -> Any:
    """Convert a logged value to Python's own types, which any process can unpickle. Other objects become text."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_data(item) for item in value]
    return _as_plain_data(value.tolist()) if hasattr(value, "tolist") else str(value)
