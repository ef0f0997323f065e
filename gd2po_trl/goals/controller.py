"""`GoalController`: turns goals into weights, with one Lagrange multiplier for each bound."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.goals.language import Bound, check_reward_names, parse_goals, scheduled
from gd2po_trl.goals.multiplier import CAP, BoundState, margin_for, room_for_noise

_STORED_AS = {"integral": "held", "multiplier": "pull"}  # the keys of format 1


class GoalController:
    """Turns `reward_goals` into weights for the rewards `names`. For each training batch of (N, M) rewards:

    weights = controller.update(rewards, step)
    compute_advantages(controller.gate(rewards), num_generations, weights)

    Where `reward_weights` are passed, they count for each reward that has neither a bound nor a schedule.
    `margin` is how far inside each level to aim, in spreads of its reward. By default it suits 500 held-out prompts.
    """

    def __init__(
        self, reward_goals: Mapping[str, Any] | None, names: Sequence[str], *, margin: float | None = None
    ) -> None:
        self._margin = margin_for() if margin is None else margin
        self.goals = parse_goals(reward_goals)
        self.names = names
        check_reward_names(self.goals, names)
        self.bound_states: dict[tuple[str, str], BoundState] = {}  # by reward and "at_least" or "at_most"
        self.range_margins: dict[tuple[str, str], float] = {}  # likewise: a further margin, in the reward's units

    def gate(self, rewards: Tensor) -> Tensor:
        """Apply each `only_if`: a copy of `rewards`, with NaN where a condition fails or is itself missing."""
        gated = rewards.clone()
        for name, goal in self.goals.items():
            for other, least in goal.only_if.items():
                values = gated[:, self.names.index(other)].float()  # so that 0.7 is at least 0.7 in any precision
                gated[~(values > 0 if least is None else values >= least), self.names.index(name)] = torch.nan
        return gated

    def update(
        self, rewards: Tensor, step: int = 0, reward_weights: Tensor | None = None, *, max_steps: int = 0
    ) -> Tensor:
        """Update the Lagrange multipliers from a batch of ungated rewards, and return the (M,) weights for it.

        The gains are fitted to a run of `max_steps` optimizer steps, or without it to one of 120 batches.
        """
        unit = _unit(self.maximized_weights(step, reward_weights))
        bounded_rewards = sum(bool(goal.bounds) for goal in self.goals.values())
        for name, goal in self.goals.items():
            column = rewards[:, self.names.index(name)].double()
            values = column[~column.isnan()]
            bounds = goal.at(step).bounds
            room = (bounds[1].level - bounds[0].level) / 2 if len(bounds) == 2 else math.inf  # a band's middle
            for bound in bounds if len(values) > 1 else ():
                state = self.bound_states.setdefault((name, bound.key), self._state_of(name, bound, unit))
                margin = self._margin + room_for_noise(len(values), bounded_rewards)
                inside = min(self.range_margins.get((name, bound.key), 0.0), room / 2)
                aim = Bound(bound.direction, bound.level + bound.direction * inside)
                state.update(aim, values, margin, room - inside, step, max_steps)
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
                weights[self.names.index(name)] = scheduled(goal.schedule, step)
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
        start = 0.0 if weight is None else min(abs(weight) / unit, CAP)
        return self.bound_states.get((name, bound.key)) or BoundState(integral=start, multiplier=start)

    def state_dict(self) -> list[dict[str, Any]]:
        """Each bound's state as plain JSON."""
        return [
            {"reward": name, "bound": side} | {_STORED_AS.get(key, key): value for key, value in asdict(state).items()}
            for (name, side), state in self.bound_states.items()
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """Take up the state of those bounds that these goals have too, whatever their levels were."""
        current = {(name, bound.key) for name, goal in self.goals.items() for bound in goal.bounds}
        fields = {_STORED_AS.get(key, key): key for key in BoundState.__dataclass_fields__}
        self.bound_states = {
            bound: BoundState(**{fields[key]: value for key, value in stored.items() if key in fields})
            for stored in state
            if (bound := (stored["reward"], stored["bound"])) in current
        }


def _unit(maximized_weights: Tensor) -> float:
    return float(maximized_weights.abs().max()) or 1.0
