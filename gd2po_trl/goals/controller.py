"""Turns goals into weights: a PI controller on each bound's Lagrange multiplier.

After Stooke et al. (arXiv 2007.03964) and Constrained GRPO (arXiv 2602.05863). Once a batch, for each bound:

    gap = clip(d · (bound − mean) / (std + 1e-8), −1, 1)     d is +1 for at_least and −1 for at_most
    integral = clip(integral + 0.1 · gap, 0, 50)              starts at 1
    multiplier = clip(integral + 4 · gap, 0, 50)
    weight = d · multiplier                                   in units of the largest maximized weight

With fewer than two values of the reward, nothing changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gd2po_trl.goals.language import Bound, check_reward_names, parse_goals

CAP = 50.0
_INTEGRAL_GAIN = 0.1
_PROPORTIONAL_GAIN = 4.0
_EPSILON = 1e-8


@dataclass
class BoundState:
    """What the controller remembers of one bound."""

    integral: float
    multiplier: float  # the size of the reward's weight
    scale: float | None = None  # the reward's first spread, so that gaps compare across rewards and over a run

    def update(self, bound: Bound, values: Tensor) -> None:
        """Take one PI step, from the bounded reward's values in one batch."""
        gap = bound.gap(float(values.mean()))
        std = float(values.std())
        self.scale = self.scale or std or abs(gap) or 1.0
        gap = _clip(gap / (std + _EPSILON), -1, 1)
        self.integral = _clip(self.integral + _INTEGRAL_GAIN * gap, 0, CAP)
        self.multiplier = _clip(self.integral + _PROPORTIONAL_GAIN * gap, 0, CAP)


class GoalController:
    """Turns `reward_goals` into weights for the rewards `names`. For each training batch of (N, M) rewards:

    weights = controller.update(rewards, step)
    compute_advantages(controller.gate(rewards), num_generations, weights)

    Where `reward_weights` are passed, they count for each reward that has neither a bound nor a schedule.
    """

    def __init__(self, reward_goals: Mapping[str, Any] | None, names: Sequence[str]) -> None:
        self.goals = parse_goals(reward_goals)
        self.names = names
        check_reward_names(self.goals, names)
        self.bound_states: dict[tuple[str, str], BoundState] = {}  # by reward and "at_least" or "at_most"

    def gate(self, rewards: Tensor) -> Tensor:
        """Apply each `only_if`: a copy of `rewards`, with NaN where a condition fails or is itself missing."""
        gated = rewards.clone()
        for name, goal in self.goals.items():
            for other, least in goal.only_if.items():
                values = gated[:, self.names.index(other)].float()  # so that 0.7 is at least 0.7 in any precision
                gated[~(values > 0 if least is None else values >= least), self.names.index(name)] = torch.nan
        return gated

    def update(self, rewards: Tensor, step: int = 0, reward_weights: Tensor | None = None) -> Tensor:
        """Update the Lagrange multipliers from a batch of ungated rewards, and return the (M,) weights for it."""
        unit = _unit(self.maximized_weights(step, reward_weights))
        for name, goal in self.goals.items():
            column = rewards[:, self.names.index(name)].double()
            values = column[~column.isnan()]
            for bound in goal.bounds if len(values) > 1 else ():
                self.bound_states.setdefault((name, bound.key), self._state_of(name, bound, unit)).update(bound, values)
        return self.weights(step, reward_weights)

    def weights(self, step: int = 0, reward_weights: Tensor | None = None) -> Tensor:
        """The current (M,) weights. They are all 0 when every reward is bounded and well within its bound."""
        weights = self.maximized_weights(step, reward_weights)
        unit = _unit(weights)
        for name, goal in self.goals.items():
            for bound in goal.bounds:
                weights[self.names.index(name)] += bound.direction * unit * self._state_of(name, bound, unit).multiplier
        return weights

    def maximized_weights(self, step: float = 0, reward_weights: Tensor | None = None) -> Tensor:
        """The (M,) weights of the maximized rewards at optimizer step `step`, with 0 for each bounded reward."""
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

    def with_stated_weights(self, reward_weights: Tensor) -> Tensor:
        """A copy of the (M,) `reward_weights`, with the fixed `weight` of each goal that states one."""
        weights = reward_weights.clone()
        for name, goal in self.goals.items():
            if goal.weight is not None:
                weights[self.names.index(name)] = goal.weight
        return weights

    def _state_of(self, name: str, bound: Bound, unit: float) -> BoundState:
        weight = self.goals[name].weight
        start = 1.0 if weight is None else min(abs(weight) / unit, CAP)
        return self.bound_states.get((name, bound.key)) or BoundState(integral=start, multiplier=start)

    def state_dict(self) -> list[dict[str, Any]]:
        """Each bound's state as plain JSON. Format 1 calls the integral "held" and the multiplier "pull"."""
        return [
            {"reward": name, "bound": key, "held": each.integral, "pull": each.multiplier, "scale": each.scale}
            for (name, key), each in self.bound_states.items()
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.bound_states = {(s["reward"], s["bound"]): BoundState(s["held"], s["pull"], s["scale"]) for s in state}


def _unit(maximized_weights: Tensor) -> float:
    return float(maximized_weights.abs().max()) or 1.0


def _clip(value: float, lowest: float, highest: float) -> float:
    return float(min(max(value, lowest), highest))
