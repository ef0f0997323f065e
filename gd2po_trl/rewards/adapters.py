"""Gives other kinds of scoring function TRL's signature: one list of numbers for a list of completions."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from trl.trainer.utils import get_callable_name, is_async_callable

from gd2po_trl.credentials import redact
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.text import completion_text

Reward = Callable[..., Any]

_VERL_COLUMNS = ("data_source", "ground_truth", "extra_info")


def named(func: Reward, name: str, origin: dict[str, Any]) -> Reward:
    """`func` under `name`. TRL would look through a `partial` for the name."""
    wrapper = _then(func, lambda output: output)
    wrapper.__name__ = name
    vars(wrapper)["origin"] = origin
    return wrapper


def describe_reward(func: Any) -> str:
    """Where a reward comes from and its arguments, without credentials, for checkpoints and the model card."""
    origin = getattr(func, "origin", None)
    if not isinstance(origin, dict):
        source = getattr(getattr(func, "config", None), "name_or_path", None) or get_callable_name(func)
        origin = {"source": source, "args": func.keywords if isinstance(func, partial) else {}}
    args = redact(dict(origin["args"]))
    shown = ", ".join(f"{key}={value!r}" for key, value in args.items() if _is_plain(value))
    return f"{origin['source']}({shown})" if shown else str(origin["source"])


def _is_plain(value: Any) -> bool:
    """An object's repr may hold an address, which changes from run to run, or a credential."""
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def is_verl_function(func: Reward) -> bool:
    return "solution_str" in inspect.signature(func).parameters


def from_verl(compute_score: Reward, takes_all_scores: bool) -> Reward:
    """A reward from verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`.

    Where that returns a dict, the reward is its "score", as in verl, unless `takes_all_scores`.
    """
    parameters = inspect.signature(compute_score).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    wanted = [name for name in _VERL_COLUMNS if name in parameters or takes_any]

    def score(row: int, completion: Any, columns: dict[str, Any]) -> Any:
        values = {name: columns[name][row] if name in columns else None for name in wanted}
        return compute_score(solution_str=completion_text(completion), **values)

    def chosen(result: Any) -> Any:
        return _pick(result, "score") if isinstance(result, Mapping) and not takes_all_scores else result

    def call(completions: Sequence[Any], **columns: Any) -> list[Any]:
        results = []
        for row, completion in enumerate(completions):
            with _noting_row(row):
                results.append(chosen(score(row, completion, columns)))
        return results

    async def call_async(completions: Sequence[Any], **columns: Any) -> list[Any]:
        async def score_row(row: int, completion: Any) -> Any:
            with _noting_row(row):
                return chosen(await score(row, completion, columns))

        return await asyncio.gather(*(score_row(row, completion) for row, completion in enumerate(completions)))

    return call_async if is_async_callable(compute_score) else call


@contextmanager
def _noting_row(row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"for row {row} of this process's batch")
        raise


def split_scores(func: Reward, keys: Sequence[str]) -> list[Reward]:
    """One reward for each of `keys`, from one call a batch of `func`, which gives a dict a row or a dict of lists."""
    last: dict[str, Any] = {}

    def once(start: Reward, kwargs: dict[str, Any]) -> Any:
        if last.get("completions") is not kwargs["completions"]:  # TRL hands each reward the same list
            last.update(output=start(**kwargs), completions=kwargs["completions"])
        return last["output"]

    def shared(**kwargs: Any) -> Any:
        return once(func, kwargs)

    async def shared_async(**kwargs: Any) -> Any:
        return await once(lambda **given: asyncio.ensure_future(func(**given)), kwargs)

    def column(key: str, output: Any) -> Any:
        if isinstance(output, Mapping) or not isinstance(output, Sequence):
            return _pick(output, key)
        return [None if scores is None else _pick(scores, key) for scores in output]

    source = shared_async if is_async_callable(func) else shared
    vars(source)["__wrapped__"] = func
    return [_then(source, partial(column, key)) for key in keys]


def _pick(scores: Any, key: str) -> Any:
    if not isinstance(scores, Mapping):
        raise UserError(f"`keys` needs a dict of scores, but the function gave {excerpt(scores)}.")
    if key not in scores:
        found = [str(name) for name in scores]
        raise UserError(f"its scores have no {key!r}, only {found}.{suggest(key, found)} `keys` chooses among them.")
    return scores[key]


def _then(func: Reward, finish: Callable[[Any], Any]) -> Reward:
    def call(**kwargs: Any) -> Any:
        return finish(func(**kwargs))

    async def call_async(**kwargs: Any) -> Any:
        return finish(await func(**kwargs))

    wrapper = call_async if is_async_callable(func) else call
    vars(wrapper)["__wrapped__"] = func  # so that its signature is that of `func`
    return wrapper
