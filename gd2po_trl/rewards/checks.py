"""Collects a run's rewards, and checks them against its weights, goals and data before any model loads."""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from trl.trainer.utils import get_callable_name, get_config_model_id

from gd2po_trl.advantages.estimator import check_weights
from gd2po_trl.common.messages import UserError, excerpt, logger, suggest
from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names, parse_goals, rewards_outside_training, steering_goals
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.rewards.builtin import built_in_name
from gd2po_trl.rewards.builtin.from_trl import wrapped_if_trls
from gd2po_trl.rewards.builtin.tool_calling import true_calls
from gd2po_trl.rewards.judges import JudgeCall
from gd2po_trl.rewards.models import RewardModel
from gd2po_trl.rewards.reward import Imported, Reward, RewardColumn
from gd2po_trl.rewards.runner import matching_rows, required_parameters
from gd2po_trl.rewards.scorer import Gates, Scorer, distinct_names
from gd2po_trl.rewards.text import FROM_TRAINER, RewardFunc
from gd2po_trl.rewards.verl import VerlReward, text_parameter

_Data: TypeAlias = Dataset | IterableDataset
_When = Mapping[str, Sequence[Any]]

TRAINING_DATA = "training data"
_STREAMED_ROWS_CHECKED = 100


def collect_rewards(reward_funcs: object, args: SharedConfig, has_environment: bool) -> list[Any]:
    """Flatten `reward_funcs` into a new list with one item for each reward, and try each judge's server."""
    given = reward_funcs if isinstance(reward_funcs, list | tuple) else [] if reward_funcs is None else [reward_funcs]
    funcs = [column for entry in given for column in _columns(entry)]
    if not funcs and not has_environment:
        raise UserError("There is no reward: set reward_funcs.")
    # An environment's rewards are known only once the trainer has built one, but they cannot mend too few weights.
    if not has_environment or (args.reward_weights is not None and len(args.reward_weights) < len(funcs)):
        checked_weights(funcs, args)
    _prepare_judges(funcs, args)
    return funcs


def _columns(entry: object) -> list[Any]:
    if isinstance(entry, Reward):
        return list(entry.columns)
    if isinstance(entry, str | torch.nn.Module):
        return [entry]
    if not callable(entry):
        raise UserError(f"A reward must be a function, a Reward, a model or a model's name, not {excerpt(entry)}.")
    is_bare_verl = not hasattr(entry, "__wrapped__") and text_parameter(entry)
    return list(Reward(entry).columns) if is_bare_verl else [wrapped_if_trls(entry)]


def _prepare_judges(funcs: Sequence[Any], args: SharedConfig) -> None:
    """Tell each judge which way the run pushes its criteria, and ask it for a trial verdict."""
    names = names_of(funcs)
    goals = parse_goals(args.reward_goals)
    weights = [1.0] * len(funcs) if args.reward_weights is None else args.reward_weights
    retries = {}
    for func, name, weight in zip(funcs, names, weights, strict=False):
        if isinstance(func, RewardColumn) and isinstance(judge := func.runner.func, JudgeCall):
            judge.fit_to_run(func.index, name, weight, [goal for goal in goals.values() if goal.reward == name])
            retries[judge] = func.runner.options.retries
    with ThreadPoolExecutor(1) as thread:  # this one may have a running loop, as in a notebook
        for judge, count in retries.items():
            thread.submit(asyncio.run, judge.check_server(count)).result()


def checked_weights(funcs: Sequence[Any], args: SharedConfig, of_environments: Sequence[Any] = ()) -> Tensor:
    """Check that weights and goals fit the rewards, and return the (M,) weights. An environment's default to 1."""
    names = names_of([*funcs, *of_environments])
    weights = args.reward_weights
    if of_environments and weights is not None and len(weights) == len(funcs):
        weights = [*weights, *[1.0] * len(of_environments)]
    goals = parse_goals(args.reward_goals)
    try:
        given = torch.ones(len(names)) if weights is None else torch.tensor(weights, dtype=torch.float64)
        used = given
        if given.shape == (len(names),):
            own_goals = [goals.get(name, Goal()) for name in names]
            used = torch.tensor([*map(_largest_weight, own_goals, given.tolist())])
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


def names_of(funcs: Sequence[Any]) -> list[str]:
    """The names that these rewards will have in a trainer."""
    names = []
    for func in funcs:  # TRL names a model after the last part of its id
        model = get_config_model_id(func.config) if isinstance(func, torch.nn.Module) else func
        names.append(model.split("/")[-1] if isinstance(model, str) else get_callable_name(func))
    return distinct_names(names)


def _largest_weight(goal: Goal, given: float) -> float:
    """The weight that a reward can reach under its goal, where `reward_weights` has `given`."""
    if goal.is_maximized and not goal.schedule:
        return given if goal.weight is None else goal.weight
    return max(map(abs, goal.schedule.values()), default=1.0)


def outside_training(args: SharedConfig) -> set[str]:
    """The names of the rewards that are never called on training prompts."""
    return rewards_outside_training(parse_goals(args.reward_goals), getattr(args, "refill_rewards", None) or ())


def training_gates(args: SharedConfig, scorer: Scorer, follows_only_if: bool = False) -> Gates:
    """The gates on training prompts. None gets through to a function whose rewards are all `outside_training`."""
    names, columns, outside = scorer.names, scorer.columns, outside_training(args)
    needed = {column.runner for name, column in zip(names, columns, strict=True) if name not in outside}
    closed: Gates = {column.runner: [] for column in columns if column.runner not in needed}
    return closed | _gates_of_only_if(args, names, columns) if follows_only_if else closed


def _gates_of_only_if(args: SharedConfig, names: Sequence[str], columns: Sequence[RewardColumn]) -> Gates:
    """Find the judges and reward models that need not be called on rollouts which `only_if` gates out."""
    goals = steering_goals(parse_goals(args.reward_goals))
    runners = dict(zip(names, (column.runner for column in columns), strict=True))
    # A bound is measured on every rollout, and refill looks at the values before the gates.
    needed = {goal.reward for goal in goals.values() if goal.bounds} | {*(getattr(args, "refill_rewards", None) or ())}
    gated = [name for name, goal in goals.items() if goal.only_if and name in runners and name not in needed]
    candidates = {
        runner: [name for name in names if runners[name] is runner]
        for runner in (runners[name] for name in gated)
        if isinstance(getattr(runner.func, "__wrapped__", runner.func), JudgeCall | RewardModel)
    }
    waiting = [runner for runner, own in candidates.items() if set(own) <= set(gated)]
    gates: Gates = {}
    for place, runner in enumerate(waiting):
        # Only what is scored earlier can decide, so two judges never wait for each other.
        known = {name for name in names if runners[name] not in waiting[place:]}
        conditions = [_known_conditions(goals, name, known) for name in candidates[runner]]
        if all(conditions):
            gates[runner] = conditions
    return gates


def _known_conditions(goals: Mapping[str, Goal], name: str, known: set[str]) -> dict[str, float | None]:
    """Collect a reward's `only_if` conditions on the `known` rewards, and those rewards' own conditions in turn."""
    conditions: dict[str, float | None] = {}
    for other, least in goals.get(name, Goal()).only_if.items():
        conditions |= _known_conditions(goals, other, known) | ({other: least} if other in known else {})
    return conditions


def check_reward_columns(
    funcs: Sequence[Any], args: SharedConfig, dataset: _Data, columns: Sequence[str], label: str, are_all: bool = True
) -> None:
    """Refuse data whose `columns` do not fit the rewards' parameters. `label` names the data in a message.

    Unless they `are_all` that the rewards get, only a run can show what is lacking.
    """
    for column in ("prompts", "completions"):
        if column in columns:
            raise UserError(f"The {label} has a column {column!r}, the name of a reward's own argument. Rename it.")
    goals = parse_goals(args.reward_goals)
    spared = outside_training(args) if label == TRAINING_DATA else ()
    for reward, func in zip(names_of(funcs), funcs, strict=True):
        if reward in spared:
            continue
        # A bound with `train: false` needs its `per` column only where its reward applies.
        own_goals = {name: replace(goal, train=True) for name, goal in goals.items() if goal.reward == reward}
        check_slices = SliceReader({} if label == TRAINING_DATA else own_goals).check_columns
        if isinstance(func, str | torch.nn.Module):
            check_slices(columns, label)
            continue
        name, runner = get_callable_name(func), RewardColumn.of(func).runner
        called = runner.func.__wrapped__ if isinstance(runner.func, Imported) else runner.func
        spellings = runner.respelled_columns(columns)
        when = {spellings.get(column, column): values for column, values in runner.options.when.items()}
        if are_all:
            _check_takes_everything(name, called, columns)
            if not when or _applies(name, when, dataset, columns, label):
                check_slices(columns, label)
                _check_parameters_are_filled(name, called, columns, spellings, label)
        truth = spellings.get("ground_truth", "ground_truth")
        if truth in columns and built_in_name(called) in ("tool_correctness_reward", "tool_format_reward"):
            _check_ground_truths(dataset, truth, when, label)


def _check_takes_everything(name: str, func: RewardFunc, columns: Sequence[str]) -> None:
    given = [*FROM_TRAINER, *(set(columns) - {"prompt", "completion"})]
    try:
        # A user's own wrapper is what counts, since it may fill in or hide arguments.
        inspect.signature(func, follow_wrapped=False).bind_partial(**dict.fromkeys(given))
    except ValueError:  # written in C
        pass
    except TypeError as error:
        raise UserError(
            f"Reward {name!r} {error}. A reward is called with keywords for the completions, every column of the data "
            "and more, so add **kwargs to it."
        ) from None


def _check_parameters_are_filled(
    name: str, func: RewardFunc, columns: Sequence[str], spellings: Mapping[str, str], label: str
) -> None:
    readable = [*columns, *spellings]
    if isinstance(func, VerlReward):
        required = func.required_columns(readable)
    else:
        required = func.reads if isinstance(func, JudgeCall) else required_parameters(func, follow_wrapped=False)
    for each in required:
        if each not in FROM_TRAINER and (each not in readable or each in ("prompt", "completion")):
            raise UserError(
                f"Reward {name!r} takes {each!r}, which is neither one of {FROM_TRAINER} nor a further column of the "
                f"{label}. Its columns: {list(columns)}.{suggest(each, {*columns, *FROM_TRAINER} - {each})}"
            )


def _applies(name: str, when: _When, dataset: _Data, columns: Sequence[str], label: str) -> bool:
    """Whether some row is known to match the reward's `when`. In the training data, one has to."""
    cells, count = _cells(dataset, [column for column in when if column in columns])
    if (found := bool(matching_rows(when, cells, count))) or label != TRAINING_DATA:
        return found
    if absent := [column for column in when if column not in columns]:
        if not isinstance(dataset, Dataset) and dataset.column_names is None:  # a later row may have it
            return False
        raise UserError(
            f"Reward {name!r} has a `when` on {absent[0]!r}, which is no column of the {label}. Its columns: "
            f"{list(columns)}.{suggest(absent[0], columns)}"
        )
    if count == getattr(dataset, "num_rows", None):
        seen = excerpt({column: sorted(set(map(str, values)))[:20] for column, values in cells.items()}, 400)
        logger.warning(f"Reward {name!r} applies to no row: its `when` is {dict(when)}, and the {label} has {seen}.")
    return False


def _cells(dataset: _Data, names: list[str]) -> tuple[dict[str, list[Any]], int]:
    """Return the columns `names` and their length: all rows, or the first ones of a stream or a transformed dataset."""
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        return dataset.select_columns(names)[:] if names else {}, len(dataset)
    rows = list(islice(dataset, _STREAMED_ROWS_CHECKED))
    return {name: [row.get(name) for row in rows] for name in names}, len(rows)


def _check_ground_truths(dataset: _Data, column: str, when: _When, label: str) -> None:
    cells, count = _cells(dataset, [name for name in dict.fromkeys([column, *when]) if name in next(iter(dataset))])
    for row in matching_rows(when, cells, count):
        try:
            if (truth := cells[column][row]) is not None:
                true_calls(truth)
        except UserError as error:
            raise UserError(f"Row {row + 1} of the {label}: {error}") from None
