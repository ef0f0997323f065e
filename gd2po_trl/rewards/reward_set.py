"""The rewards of a run. Training, `eval rewards` and `diagnose` all score through one of these."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange
from transformers import TrainerState
from trl.trainer.utils import get_callable_name, get_config_model_id

from gd2po_trl.advantages.estimator import check_weights
from gd2po_trl.advantages.goals import Goal, check_reward_names, parse_goals
from gd2po_trl.config import GD2POConfig
from gd2po_trl.messages import UserError, excerpt
from gd2po_trl.rewards.adapters import Origin
from gd2po_trl.rewards.guard import BatchGuard, Guarded, guarded
from gd2po_trl.rewards.types import Prompt, RewardFunc, Rollout, as_columns

TABLE_COLUMNS = ("step", "prompt", "completion", "advantage", "kept", "snr", "group")
_ROLLOUTS_A_CALL = 64


class RewardSet:
    """Gives each reward a name of its own, and stands between it and whoever calls it."""

    def __init__(self, funcs: Sequence[RewardFunc], names: Sequence[str] | None = None, opening: str = "") -> None:
        """`opening` is what the chat template has written of each reply."""
        self._guard = BatchGuard(opening)
        self.names = distinct_names(names or [get_callable_name(func) for func in funcs])
        self.funcs = list(funcs)
        self.adopt(self.funcs, self.names)

    def adopt(self, funcs: list[RewardFunc], names: list[str]) -> None:
        """Makes these very lists its own, and guards what is new in them: a callback may swap a trainer's reward."""
        self.funcs, self.names = funcs, names
        for index, (func, name) in enumerate(zip(funcs, names, strict=True)):
            is_ours = isinstance(func, Guarded) and func.is_guarded_by(self._guard, name)
            if not is_ours and not isinstance(func, torch.nn.Module):  # TRL runs a bare model itself
                funcs[index] = guarded(func, name, self._guard)

    @property
    def origins(self) -> list[Origin]:
        return [Origin.of(func.__wrapped__ if isinstance(func, Guarded) else func) for func in self.funcs]

    def score_with(
        self, call_rewards: Callable[[], Tensor], prompts: Sequence[Prompt], when: str, first_rollout: int = 0
    ) -> Tensor:
        """What `call_rewards` makes of `funcs`: the (N, M) rewards of all processes, with NaN for a missing one."""
        with self._guard.watching(prompts, when, first_rollout):
            rewards = call_rewards()
            self._guard.raise_on_every_process(rewards, self.names)
        return rewards

    def score(self, rollouts: Sequence[Rollout], when: str, state: TrainerState | None = None) -> Tensor:
        """(N, M), where there is no trainer to call the rewards. They get the arguments that one would give them."""
        with asyncio.Runner() as runner:  # one loop for all calls, since a reward may keep a client that is bound to it
            starts = trange(0, len(rollouts), _ROLLOUTS_A_CALL, desc="Scoring", leave=False)
            parts = [self._score_part(rollouts[at : at + _ROLLOUTS_A_CALL], when, state, runner) for at in starts]
        return torch.cat(parts).double()

    def _score_part(
        self, rollouts: Sequence[Rollout], when: str, state: TrainerState | None, runner: asyncio.Runner
    ) -> Tensor:
        arguments: dict[str, Any] = {
            **as_columns(rollouts),
            "trainer_state": state or TrainerState(),
            "log_extra": lambda column, values: None,
            "log_metric": lambda name, value: None,
        }

        def call_rewards() -> Tensor:
            outputs = [func(**arguments) for func in self.funcs]
            outputs = [runner.run(output) if inspect.iscoroutine(output) else output for output in outputs]
            return torch.tensor([[torch.nan if score is None else score for score in output] for output in outputs]).T

        return self.score_with(call_rewards, arguments["prompts"], when)


def check_rewards(reward_funcs: object, args: GD2POConfig, has_environment: bool) -> list[Any]:
    """The rewards as a list of our own, since TRL changes the one that it is given."""
    if reward_funcs is None:
        reward_funcs = []
    funcs: list[Any] = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    for func in funcs:
        if not callable(func) and not isinstance(func, str):
            raise UserError(f"A reward must be a function, a model or a model's name, not {excerpt(func)}.")
    if not funcs and not has_environment:
        raise UserError("There is no reward: set reward_funcs.")
    goals, names = parse_goals(args.reward_goals), distinct_names([*map(_trls_name, funcs)])
    if not has_environment:  # whose name is known only once the trainer has built one
        check_reward_names(goals, names)
    weights = [1.0] * len(funcs) if args.reward_weights is None else args.reward_weights
    try:
        given = torch.tensor(weights, dtype=torch.float64)
        if given.shape == (len(funcs),):
            given = torch.tensor([_largest_weight(goals.get(n), w) for n, w in zip(names, given.tolist(), strict=True)])
        # An environment may add a reward of weight 1, and then the others may all be 0.
        check_weights(torch.cat([given, torch.ones(int(has_environment))]), len(funcs) + has_environment)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"reward_weights = {excerpt(args.reward_weights)}{' with reward_goals' * bool(goals)}: {error}"
        ) from None
    return funcs


def _trls_name(func: RewardFunc | str) -> str:
    if isinstance(func, torch.nn.Module):
        return get_config_model_id(func.config).split("/")[-1]
    return func.split("/")[-1] if isinstance(func, str) else get_callable_name(func)


def _largest_weight(goal: Goal | None, given: float) -> float:
    if goal is None or not (goal.bounds or goal.schedule):
        return given if goal is None or goal.weight is None else goal.weight
    return max(map(abs, goal.schedule.values()), default=1.0)


def distinct_names(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each that is repeated or that the completions table uses itself."""
    counts = Counter([*names, *TABLE_COLUMNS])
    taken = set(counts)
    result = []
    for name in names:
        if counts[name] > 1:
            numbered = (f"{name.strip('<>')}_{number}" for number in range(1, len(taken) + 2))
            name = next(candidate for candidate in numbered if candidate not in taken)
            taken.add(name)
        result.append(name)
    return result
