"""Turns goals into weights: a PI controller on each bound's Lagrange multiplier.

After Stooke et al. (arXiv 2007.03964) and Constrained GRPO (arXiv 2602.05863). Once a batch, for each bound:

    gap = clip(d · (bound − mean) / (std + 1e-8), −1, 1)     d is +1 for at_least and −1 for at_most
    held = clip(held + 0.1 · gap, 0, 50)                      starts at 1
    weight = d · clip(held + 4 · gap, 0, 50)                  in units of the largest maximized weight

With fewer than two values of the reward, nothing changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.advantages.goals import Bound, check_reward_names, parse_goals

CAP = 50.0
_INTEGRAL_GAIN = 0.1
_PROPORTIONAL_GAIN = 4.0
_EPSILON = 1e-8


@dataclass
class Multiplier:
    held: float
    pull: float  # the size of the weight
    scale: float | None = None  # the reward's first spread, so that gaps compare across rewards and over a run

    def step(self, bound: Bound, values: Tensor) -> None:
        gap, std = bound.gap(float(values.mean())), float(values.std())
        self.scale = self.scale or std or abs(gap) or 1.0
        gap = _clip(gap / (std + _EPSILON), -1, 1)
        self.held = _clip(self.held + _INTEGRAL_GAIN * gap, 0, CAP)
        self.pull = _clip(self.held + _PROPORTIONAL_GAIN * gap, 0, CAP)


class GoalController:
    """`reward_goals` for the rewards `names`, with or without a trainer. For each training batch of (N, M) rewards:

    weights = controller.update(rewards, step)
    compute_advantages(controller.gate(rewards), num_generations, weights)

    Where `reward_weights` are passed, they count for each reward that has neither a bound nor a schedule.
    """

    def __init__(self, reward_goals: Mapping[str, Any] | None, names: Sequence[str]) -> None:
        self.goals, self.names = parse_goals(reward_goals), names
        check_reward_names(self.goals, names)
        self.multipliers: dict[tuple[str, str], Multiplier] = {}  # by reward and "at_least" or "at_most"

    def gate(self, rewards: Tensor) -> Tensor:
        """`rewards` with NaN where a condition fails or is itself missing."""
        gated = rewards.clone()
        for name, goal in self.goals.items():
            for other, least in goal.only_if.items():
                values = gated[:, self.names.index(other)].float()  # so that 0.7 is at least 0.7 in any precision
                gated[~(values > 0 if least is None else values >= least), self.names.index(name)] = torch.nan
        return gated

    def update(self, rewards: Tensor, step: int = 0, reward_weights: Tensor | None = None) -> Tensor:
        """Moves the multipliers by a batch of ungated rewards, and returns the (M,) weights for that batch."""
        unit = _unit(self.maximized_weights(step, reward_weights))
        for name, goal in self.goals.items():
            column = rewards[:, self.names.index(name)].double()
            values = column[~column.isnan()]
            for bound in goal.bounds if len(values) > 1 else ():
                self.multipliers.setdefault((name, bound.key), self._multiplier(name, bound, unit)).step(bound, values)
        return self.weights(step, reward_weights)

    def weights(self, step: int = 0, reward_weights: Tensor | None = None) -> Tensor:
        """The (M,) weights as they stand. They may all be 0, when every reward is bounded and well within its bound."""
        weights = self.maximized_weights(step, reward_weights)
        unit = _unit(weights)
        for name, goal in self.goals.items():
            for bound in goal.bounds:
                weights[self.names.index(name)] += bound.direction * unit * self._multiplier(name, bound, unit).pull
        return weights

    def maximized_weights(self, step: float = 0, reward_weights: Tensor | None = None) -> Tensor:
        """(M,), with 0 for each bounded reward."""
        given = torch.ones(len(self.names)) if reward_weights is None else torch.as_tensor(reward_weights)
        weights = given.detach().cpu().double().clone()
        for name, goal in self.goals.items():
            if goal.bounds:
                weights[self.names.index(name)] = 0
            elif goal.schedule:
                weights[self.names.index(name)] = np.interp(step, list(goal.schedule), list(goal.schedule.values()))
            elif goal.weight is not None and reward_weights is None:
                weights[self.names.index(name)] = goal.weight
        return weights

    def _multiplier(self, name: str, bound: Bound, unit: float) -> Multiplier:
        weight = self.goals[name].weight
        start = 1.0 if weight is None else min(abs(weight) / unit, CAP)
        return self.multipliers.get((name, bound.key)) or Multiplier(held=start, pull=start)

    def state_dict(self) -> list[dict[str, Any]]:
        return [{"reward": name, "bound": key, **asdict(each)} for (name, key), each in self.multipliers.items()]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.multipliers = {(s["reward"], s["bound"]): Multiplier(s["held"], s["pull"], s["scale"]) for s in state}


def _unit(maximized_weights: Tensor) -> float:
    return float(maximized_weights.abs().max()) or 1.0


def _clip(value: float, lowest: float, highest: float) -> float:
    return float(min(max(value, lowest), highest))
