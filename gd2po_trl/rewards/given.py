"""Checks the rewards that a run is given, with their weights and goals, before any model loads."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from trl.trainer.utils import get_callable_name, get_config_model_id

from gd2po_trl.advantages.estimator import check_weights
from gd2po_trl.goals.language import Goal, check_reward_names, parse_goals
from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.adapters import layers
from gd2po_trl.rewards.judge import JudgeCall
from gd2po_trl.rewards.reward import Reward
from gd2po_trl.rewards.reward_set import distinct_names
from gd2po_trl.rewards.types import RewardFunc
from gd2po_trl.rewards.verl import text_parameter
from gd2po_trl.shared_config import SharedConfig


def check_rewards(reward_funcs: object, args: SharedConfig, has_environment: bool) -> list[Any]:
    """One entry for each reward, in a list of our own, since TRL changes the one that it is given."""
    given = reward_funcs if isinstance(reward_funcs, list | tuple) else [] if reward_funcs is None else [reward_funcs]
    funcs = [column for entry in given for column in _columns(entry)]
    if not funcs and not has_environment:
        raise UserError("There is no reward: set reward_funcs.")
    if not has_environment:  # whose rewards are known only once the trainer has built one
        check_weights_and_goals(distinct_names([*map(_trls_name, funcs)]), args.reward_weights, args)
    elif args.reward_weights is not None and len(args.reward_weights) < len(funcs):
        check_weights_and_goals([*map(_trls_name, funcs)], args.reward_weights, args)
    judges = {id(layer): layer for func in funcs for layer in layers(func) if type(layer) is JudgeCall}
    with ThreadPoolExecutor(1) as thread:  # this one may have a running loop, as in a notebook
        for judge in judges.values():
            thread.submit(asyncio.run, judge.check_server()).result()
    return funcs


def check_weights_and_goals(names: Sequence[str], weights: Sequence[float] | None, args: SharedConfig) -> None:
    goals = parse_goals(args.reward_goals)
    try:
        given = torch.ones(len(names)) if weights is None else torch.tensor(weights, dtype=torch.float64)
        if given.shape == (len(names),):
            given = torch.tensor([_largest_weight(goals.get(n), w) for n, w in zip(names, given.tolist(), strict=True)])
        check_weights(given, len(names))
    except (TypeError, ValueError) as error:
        setting = f"reward_weights = {excerpt(args.reward_weights)}{' with reward_goals' * bool(goals)}"
        raise UserError(f"{setting}: {error} The rewards: {list(names)}.") from None
    check_reward_names(goals, names)


def _columns(entry: object) -> list[Any]:
    if isinstance(entry, Reward):
        return list(entry.columns)
    if isinstance(entry, str | torch.nn.Module):
        return [entry]
    if not callable(entry):
        raise UserError(f"A reward must be a function, a Reward, a model or a model's name, not {excerpt(entry)}.")
    is_bare_verl = not hasattr(entry, "__wrapped__") and text_parameter(entry)
    return list(Reward(entry).columns) if is_bare_verl else [entry]


def _trls_name(func: RewardFunc | str) -> str:
    if isinstance(func, torch.nn.Module):
        return get_config_model_id(func.config).split("/")[-1]
    return func.split("/")[-1] if isinstance(func, str) else get_callable_name(func)


def _largest_weight(goal: Goal | None, given: float) -> float:
    if goal is None or not (goal.bounds or goal.schedule):
        return given if goal is None or goal.weight is None else goal.weight
    return max(map(abs, goal.schedule.values()), default=1.0)
