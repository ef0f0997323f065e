"""Checks that the data has what the rewards will read."""

import inspect
from collections.abc import Sequence
from functools import partial
from itertools import islice

import torch
from datasets import Dataset, IterableDataset
from trl.trainer.utils import get_callable_name

from gd2po_trl.messages import UserError, suggest
from gd2po_trl.rewards.adapters import Adapter
from gd2po_trl.rewards.guard import Guarded
from gd2po_trl.rewards.tool_calling import tool_correctness_reward, tool_format_reward, true_calls
from gd2po_trl.rewards.types import RewardFunc

FROM_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_STREAMED_ROWS_CHECKED = 100


def _signature(func: RewardFunc) -> inspect.Signature:
    """Of what is really called. A user's wrapper may fill in or hide arguments of the function that it names."""
    while isinstance(func, Adapter | Guarded):
        func = func.__wrapped__
    return inspect.signature(func, follow_wrapped=False)


def required_arguments(func: RewardFunc) -> list[str]:
    try:
        parameters = _signature(func).parameters.values()
    except (TypeError, ValueError):  # written in C
        return []
    return [p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def check_reward_columns(
    funcs: Sequence[RewardFunc | str],
    dataset: Dataset | IterableDataset,
    columns: Sequence[str],
    label: str,
    columns_are_complete: bool = True,
) -> None:
    for column in ("prompts", "completions"):
        if column in columns:
            raise UserError(f"The {label} has a column {column!r}, the name of a reward's own argument. Rename it.")
    functions = [func for func in funcs if not isinstance(func, str | torch.nn.Module)]
    for func in functions if columns_are_complete else []:
        _check_takes_everything(func, [*FROM_TRAINER, *(set(columns) - {"prompt", "completion"})])
        for name in required_arguments(func):
            if name not in FROM_TRAINER and (name not in columns or name in ("prompt", "completion")):
                raise UserError(
                    f"Reward {get_callable_name(func)!r} takes {name!r}, which is neither one of {FROM_TRAINER} nor "
                    f"a further column of the {label}. Its columns: {list(columns)}."
                    + suggest(name, {*columns, *FROM_TRAINER} - {name})
                )
    if "ground_truth" in columns and any(map(_reads_tool_calls, functions)):
        _check_ground_truths(dataset, label)


def _check_takes_everything(func: RewardFunc, given: Sequence[str]) -> None:
    try:
        _signature(func).bind_partial(**dict.fromkeys(given))
    except ValueError:  # written in C
        pass
    except TypeError as error:
        raise UserError(
            f"Reward {get_callable_name(func)!r} {error}. A reward is called with keywords for the completions, "
            "every column of the data and more, so add **kwargs to it."
        ) from None


def _reads_tool_calls(func: RewardFunc) -> bool:
    while isinstance(func, partial | Adapter | Guarded):
        func = func.func if isinstance(func, partial) else func.__wrapped__
    return func is tool_correctness_reward or func is tool_format_reward


def _check_ground_truths(dataset: Dataset | IterableDataset, label: str) -> None:
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        truths = dataset["ground_truth"]
    else:
        truths = [row["ground_truth"] for row in islice(dataset, _STREAMED_ROWS_CHECKED)]
    for number, truth in enumerate(truths, start=1):
        try:
            if truth is not None:
                true_calls(truth)
        except UserError as error:
            raise UserError(f"Row {number} of the {label}: {error}") from None
