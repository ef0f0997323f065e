"""Checks that the data has what the rewards will read."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from trl.trainer.utils import get_callable_name

from gd2po_trl.messages import UserError, excerpt, logger, suggest
from gd2po_trl.rewards.calls import matching_rows
from gd2po_trl.rewards.importing import Imported
from gd2po_trl.rewards.judge import JudgeCall
from gd2po_trl.rewards.keywords import respelled_columns
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.tool_calling import tool_correctness_reward, tool_format_reward, true_calls
from gd2po_trl.rewards.types import FROM_TRAINER, RewardFunc
from gd2po_trl.rewards.verl import VerlReward

TRAINING_DATA = "training data"
_STREAMED_ROWS_CHECKED = 100


def _function_of(func: RewardFunc) -> RewardFunc:
    """What is really called. A user's own wrapper stays on, since it may fill in or hide arguments."""
    called = RewardColumn.of(func).runner.func
    return called.__wrapped__ if isinstance(called, Imported) else called


def _signature(func: RewardFunc) -> inspect.Signature:
    return inspect.signature(_function_of(func), follow_wrapped=False)


def _required_arguments(func: RewardFunc) -> list[str]:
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
    """Refuse data whose `columns` do not fit the rewards' parameters. `label` names the data in a message."""
    for column in ("prompts", "completions"):
        if column in columns:
            raise UserError(f"The {label} has a column {column!r}, the name of a reward's own argument. Rename it.")
    functions = [func for func in funcs if not isinstance(func, str | torch.nn.Module)]
    for func in functions if columns_are_complete else []:
        _check_takes_everything(func, [*FROM_TRAINER, *(set(columns) - {"prompt", "completion"})])
        if not _applies(func, dataset, columns, label):
            continue
        readable = [*columns, *_spellings(func, columns)]
        for name in _required_columns(func, readable):
            if name not in FROM_TRAINER and (name not in readable or name in ("prompt", "completion")):
                raise UserError(
                    f"Reward {get_callable_name(func)!r} takes {name!r}, which is neither one of {FROM_TRAINER} nor "
                    f"a further column of the {label}. Its columns: {list(columns)}."
                    + suggest(name, {*columns, *FROM_TRAINER} - {name})
                )
    for func in filter(_reads_tool_calls, functions):
        if (truth := _spellings(func, columns).get("ground_truth", "ground_truth")) in columns:
            _check_ground_truths(dataset, truth, _when(func, columns), label)


def _required_columns(func: RewardFunc, columns: Sequence[str]) -> list[str]:
    called = _function_of(func)
    if isinstance(called, VerlReward):
        return called.required_columns(columns)
    return [*_required_arguments(func), *(called.reads if isinstance(called, JudgeCall) else ())]


def _spellings(func: RewardFunc, columns: Sequence[str]) -> dict[str, str]:
    return respelled_columns(RewardColumn.of(func).runner, columns)


def _when(func: RewardFunc, columns: Sequence[str]) -> Mapping[str, Sequence[Any]]:
    """The reward's `when`, with its columns as the data spells them."""
    spellings = _spellings(func, columns)
    return {spellings.get(name, name): values for name, values in RewardColumn.of(func).runner.options.when.items()}


def _applies(func: RewardFunc, dataset: Dataset | IterableDataset, columns: Sequence[str], label: str) -> bool:
    """Whether some row is known to match the reward's `when`. In the training data, one has to."""
    if not (when := _when(func, columns)):
        return True
    cells, count = _cells(dataset, [name for name in when if name in columns])
    if (found := bool(matching_rows(when, cells, count))) or label != TRAINING_DATA:
        return found
    if absent := [name for name in when if name not in columns]:
        if not isinstance(dataset, Dataset) and dataset.column_names is None:  # a later row may have it
            return False
        raise UserError(
            f"Reward {get_callable_name(func)!r} has a `when` on {absent[0]!r}, which is no column of the {label}. Its "
            f"columns: {list(columns)}.{suggest(absent[0], columns)}"
        )
    if count == getattr(dataset, "num_rows", None):
        seen = {name: sorted(set(map(str, values)))[:20] for name, values in cells.items()}
        logger.warning(
            f"Reward {get_callable_name(func)!r} applies to no row: its `when` is {dict(when)}, and the {label} has "
            f"{excerpt(seen, 400)}."
        )
    return False


def _cells(dataset: Dataset | IterableDataset, names: list[str]) -> tuple[dict[str, list[Any]], int]:
    """Whole columns, or their first rows where the data is made as it is read."""
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        return dataset.select_columns(names)[:] if names else {}, len(dataset)
    rows = list(islice(dataset, _STREAMED_ROWS_CHECKED))
    return {name: [row.get(name) for row in rows] for name in names}, len(rows)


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
    func = _function_of(func)
    while isinstance(func, partial):
        func = func.func
    return func is tool_correctness_reward or func is tool_format_reward


def _check_ground_truths(
    dataset: Dataset | IterableDataset, column: str, when: Mapping[str, Sequence[Any]], label: str
) -> None:
    cells, count = _cells(dataset, [name for name in dict.fromkeys([column, *when]) if name in next(iter(dataset))])
    for row in matching_rows(when, cells, count):
        try:
            if (truth := cells[column][row]) is not None:
                true_calls(truth)
        except UserError as error:
            raise UserError(f"Row {row + 1} of the {label}: {error}") from None
