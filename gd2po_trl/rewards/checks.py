"""Collects a run's rewards, and checks them against its weights, goals and data before any model loads."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from trl.trainer.utils import get_callable_name, get_config_model_id

from gd2po_trl.advantages.estimator import check_weights
from gd2po_trl.common.messages import UserError, excerpt, logger, suggest
from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names, parse_goals
from gd2po_trl.rewards.builtin.from_trl import wrapped_if_trls
from gd2po_trl.rewards.builtin.tool_calling import tool_correctness_reward, tool_format_reward, true_calls
from gd2po_trl.rewards.importing import Imported
from gd2po_trl.rewards.judges.judge import JudgeCall
from gd2po_trl.rewards.keywords import respelled_columns
from gd2po_trl.rewards.outputs import matching_rows
from gd2po_trl.rewards.reward import Reward, RewardColumn
from gd2po_trl.rewards.scorer import distinct_names
from gd2po_trl.rewards.text import FROM_TRAINER, RewardFunc
from gd2po_trl.rewards.verl import VerlReward, text_parameter

TRAINING_DATA = "training data"
_STREAMED_ROWS_CHECKED = 100


def collect_rewards(reward_funcs: object, args: SharedConfig, has_environment: bool) -> list[Any]:
    """`reward_funcs` as a new list with one item for each reward, once each judge's server has answered."""
    given = reward_funcs if isinstance(reward_funcs, list | tuple) else [] if reward_funcs is None else [reward_funcs]
    funcs = [column for entry in given for column in _columns(entry)]
    if not funcs and not has_environment:
        raise UserError("There is no reward: set reward_funcs.")
    if not has_environment:  # whose rewards are known only once the trainer has built one
        checked_weights(funcs, args)
    elif args.reward_weights is not None and len(args.reward_weights) < len(funcs):
        checked_weights(funcs, args)  # too few, whatever the environment adds
    _prepare_judges(funcs, args)
    return funcs


def _prepare_judges(funcs: Sequence[Any], args: SharedConfig) -> None:
    """Tell each judge which way the run pushes its criteria, and ask it for a trial verdict."""
    names = names_of(funcs)
    goals = parse_goals(args.reward_goals)
    weights = [1.0] * len(funcs) if args.reward_weights is None else args.reward_weights
    retries = {}
    for func, name, weight in zip(funcs, names, weights, strict=False):
        if isinstance(func, RewardColumn) and isinstance(judge := func.runner.func, JudgeCall):
            judge.refusal_scores.fit_to_run(
                func.index, name, weight, [goal for goal in goals.values() if goal.reward == name]
            )
            retries[judge] = func.runner.options.retries
    with ThreadPoolExecutor(1) as thread:  # this one may have a running loop, as in a notebook
        for judge, count in retries.items():
            thread.submit(asyncio.run, judge.check_server(count)).result()


def checked_weights(funcs: Sequence[Any], args: SharedConfig, of_environments: Sequence[Any] = ()) -> Tensor:
    """The (M,) `reward_weights`, once they and the goals fit the rewards. An environment's rewards need no weights."""
    names = names_of([*funcs, *of_environments])
    weights = args.reward_weights
    if of_environments and weights is not None and len(weights) == len(funcs):
        weights = [*weights, *[1.0] * len(of_environments)]
    goals = parse_goals(args.reward_goals)
    try:
        given = torch.ones(len(names)) if weights is None else torch.tensor(weights, dtype=torch.float64)
        used = given
        if given.shape == (len(names),):
            used = torch.tensor([_largest_weight(goals.get(n), w) for n, w in zip(names, given.tolist(), strict=True)])
        check_weights(used, len(names))
    except (TypeError, ValueError) as error:
        setting = f"reward_weights = {excerpt(args.reward_weights)}{' with reward_goals' if goals else ''}"
        raise UserError(f"{setting}: {error} The rewards: {list(names)}.") from None
    check_reward_names(goals, names)
    for name in getattr(args, "refill_rewards", None) or ():
        if name not in names:
            raise UserError(
                f"refill_rewards names {name!r}, which is no reward.{suggest(str(name), names)} The rewards: {names}."
            )
    return given.float()


def _columns(entry: object) -> list[Any]:
    if isinstance(entry, Reward):
        return list(entry.columns)
    if isinstance(entry, str | torch.nn.Module):
        return [entry]
    if not callable(entry):
        raise UserError(f"A reward must be a function, a Reward, a model or a model's name, not {excerpt(entry)}.")
    is_bare_verl = not hasattr(entry, "__wrapped__") and text_parameter(entry)
    return list(Reward(entry).columns) if is_bare_verl else [wrapped_if_trls(entry)]


def names_of(funcs: Sequence[Any]) -> list[str]:
    """The names that these rewards will have in a trainer."""
    return distinct_names([*map(_trls_name, funcs)])


def _trls_name(func: RewardFunc | str) -> str:
    if isinstance(func, torch.nn.Module):
        return get_config_model_id(func.config).split("/")[-1]
    return func.split("/")[-1] if isinstance(func, str) else get_callable_name(func)


def _largest_weight(goal: Goal | None, given: float) -> float:
    if goal is None or (goal.is_maximized and not goal.schedule):
        return given if goal is None or goal.weight is None else goal.weight
    return max(map(abs, goal.schedule.values()), default=1.0)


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
