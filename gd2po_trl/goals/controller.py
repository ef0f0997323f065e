"""`GoalController`: turns goals into weights, with one Lagrange multiplier for each bound on each slice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.columns import Column, GoalTable, gate, goal_table
from gd2po_trl.goals.goal import Bound, scheduled
from gd2po_trl.goals.language import check_reward_names, further_goals, parse_goals
from gd2po_trl.goals.multiplier import CAP, BoundState, Margins, room_among_slices, room_for_noise
from gd2po_trl.goals.slices import Slices
from gd2po_trl.goals.start import Starts

_STORED_AS = {"integral": "held", "multiplier": "pull"}  # the keys of format 1


class GoalController:
    """Turns `reward_goals` into weights for the rewards `names`. For each training batch of (N, M) rewards:

    weights = controller.update(rewards, step)
    compute_advantages(controller.gate(rewards), num_generations, weights)

    Where `reward_weights` are passed, they count for each reward that has neither a bound nor a schedule.
    `margin` is how far inside each level to aim, in spreads of its reward. By default it suits 500 held-out prompts.

    The trainers go by `table`, `move` and `column_weights` instead, which also serve `share`, `per`, `start` and lists.
    """

    def __init__(
        self, reward_goals: Mapping[str, Any] | None, names: Sequence[str], *, margin: float | None = None
    ) -> None:
        self.goals = parse_goals(reward_goals)
        self.names = names
        check_reward_names(self.goals, names)
        self.margins = Margins(fixed=margin)
        self.starts = Starts(self.goals)
        self.bound_states: dict[tuple[str, str], BoundState] = {}  # by a column's label, and "at_least" or "at_most"

    def gate(self, rewards: Tensor) -> Tensor:
        """Apply each `only_if`: a copy of `rewards`, with NaN where a condition fails or is itself missing."""
        return gate(self.goals, self.names, rewards)

    def update(
        self, rewards: Tensor, step: int = 0, reward_weights: Tensor | None = None, *, max_steps: int = 0
    ) -> Tensor:
        """Update the Lagrange multipliers from a batch of ungated rewards, and return the (M,) weights for it.

        The gains are fitted to a run of `max_steps` optimizer steps, or without it to one of 120 batches.
        """
        self._check_one_weight_a_reward()
        self.move(self.table(rewards, {}, step), step, reward_weights, max_steps)
        return self.weights(step, reward_weights)

    def weights(self, step: int = 0, reward_weights: Tensor | None = None) -> Tensor:
        """The current (M,) weights. They are all 0 when every reward is bounded and well within its bound."""
        self._check_one_weight_a_reward()
        return self.column_weights(self.table(torch.empty(0, len(self.names)), {}, step), step, reward_weights)

    def _check_one_weight_a_reward(self) -> None:
        for goal in further_goals(self.goals).values():
            raise UserError(
                f"One weight a reward cannot pursue {goal.reward!r} {goal.describe()}. Lists of entries, share, per "
                "and start need one of the trainers."
            )

    def table(self, rewards: Tensor, slices: Slices, step: float) -> GoalTable:
        """The K columns that the goals make of a batch of ungated rewards."""
        return goal_table(self.goals, self.names, rewards, slices, self.starts.of, step)

    def move(self, table: GoalTable, step: int, reward_weights: Tensor | None, max_steps: int) -> None:
        """Update the Lagrange multipliers of the table's columns. Those of any other slice stay as they are."""
        unit = _unit(self.maximized_weights(step, reward_weights))
        bounded = {name for name, goal in self.goals.items() if goal.bounds and not goal.per}
        bounded |= {label for label, _ in self.bound_states} | {each.label for each in table.columns if each.slice}
        for column, values in zip(table.columns, table.values.double().T, strict=True):
            values = values[~values.isnan()]
            for bound in column.target.at(step).bounds if len(values) > 1 else ():
                state = self.bound_states.setdefault((column.label, bound.key), self._state_of(column, bound, unit))
                margin = self.margins.in_spreads(column)
                if sum(label.startswith(f"{column.name}/") for label in bounded) > 1:
                    margin += room_among_slices(margin)
                margin += self.starts.error(column.goal, column.slice)
                margin += room_for_noise(len(values) / column.pace, len(bounded))
                room = self._room(column, bound, step)
                inside = min(self.margins.for_range(column, bound.key), room / 2)
                aim = Bound(bound.direction, bound.level + bound.direction * inside)
                state.update(aim, values, margin, room - inside, step, max_steps, column.pace)

    def column_weights(self, table: GoalTable, step: int, reward_weights: Tensor | None) -> Tensor:
        """The current (K,) weights of the table's columns."""
        maximized = self.maximized_weights(step, reward_weights)
        unit = _unit(maximized)
        weights = torch.cat([maximized, maximized.new_zeros(len(table.columns) - table.rewards)])
        for index, column in enumerate(table.columns):
            for bound in column.target.bounds:
                weights[index] += bound.direction * unit * self._state_of(column, bound, unit).multiplier
        return weights

    def maximized_weights(self, step: float = 0, reward_weights: Tensor | None = None) -> Tensor:
        """The (M,) weights of the maximized rewards at optimizer step `step`, with 0 for each other reward."""
        given = torch.ones(len(self.names)) if reward_weights is None else torch.as_tensor(reward_weights)
        weights = given.detach().cpu().double().clone()
        for index, name in enumerate(self.names):
            if (goal := self.goals.get(name)) is None:
                continue
            if not goal.is_maximized:
                weights[index] = 0
            elif goal.schedule:
                weights[index] = scheduled(goal.schedule, step)
            elif goal.weight is not None and reward_weights is None:
                weights[index] = goal.weight
        return weights

    def with_stated_weights(self, reward_weights: Tensor) -> Tensor:
        """A copy of the (M,) `reward_weights`, with the fixed `weight` of each goal that states one."""
        weights = reward_weights.clone()
        for name, goal in self.goals.items():
            if goal.weight is not None and name == goal.reward:
                weights[self.names.index(name)] = goal.weight
        return weights

    def column_called(self, label: str) -> Column | None:
        """The bounded column with this label, if these goals have it."""
        for name, goal in self.goals.items():
            if goal.bounds and (label.startswith(f"{name}/") if goal.per else label == name):
                slice_ = label.removeprefix(f"{name}/") if goal.per else None
                return Column(name, goal, slice_, self.starts.of(goal, slice_))
        return None

    def has_bound(self, label: str, key: str) -> bool:
        column = self.column_called(label)
        return column is not None and any(bound.key == key for bound in column.target.bounds)

    def _room(self, column: Column, bound: Bound, step: int) -> float:
        """Half the way to the nearest level on the other side of the same mean, which the aim must not pass."""
        own = column.goal
        alike = (goal for goal in self.goals.values() if (goal.reward, goal.per) == (own.reward, own.per))
        bounds = (
            other
            for goal in alike
            if not (own.share or goal.share)
            for other in goal.given(self.starts.of(goal, column.slice)).at(step).bounds
        )
        opposite = (other for other in bounds if other.direction != bound.direction and not other.factor)
        return min((abs(other.level - bound.level) / 2 for other in opposite), default=math.inf)

    def _state_of(self, column: Column, bound: Bound, unit: float) -> BoundState:
        weight = column.goal.weight
        first = 0.0 if weight is None else min(abs(weight) / unit, CAP)
        return self.bound_states.get((column.label, bound.key)) or BoundState(integral=first, multiplier=first)

    def state_dict(self) -> list[dict[str, Any]]:
        """Each bound's state as plain JSON."""
        return [
            {"reward": label, "bound": side} | {_STORED_AS.get(key, key): value for key, value in asdict(state).items()}
            for (label, side), state in self.bound_states.items()
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """Take up the state of those bounds that these goals have too, whatever their levels were."""
        fields = {_STORED_AS.get(key, key): key for key in BoundState.__dataclass_fields__}
        self.bound_states = {
            (stored["reward"], stored["bound"]): BoundState(**{fields[k]: v for k, v in stored.items() if k in fields})
            for stored in state
            if self.has_bound(stored["reward"], stored["bound"])
        }


def _unit(maximized_weights: Tensor) -> float:
    return float(maximized_weights.abs().max()) or 1.0
