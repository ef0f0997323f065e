"""Collects the rewards that a run is given, and checks them with their weights and goals before any model loads."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import get_callable_name, get_config_model_id

from gd2po_trl.advantages.estimator import check_weights
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_reward_names, parse_goals
from gd2po_trl.messages import UserError, excerpt, suggest
from gd2po_trl.rewards.from_trl import wrapped_if_trls
from gd2po_trl.rewards.judge import JudgeCall
from gd2po_trl.rewards.reward import Reward, RewardColumn
from gd2po_trl.rewards.scorer import distinct_names
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.rewards.verl import text_parameter
from gd2po_trl.shared_config import SharedConfig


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
