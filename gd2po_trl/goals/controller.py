"""`GoalController`: turns goals into weights, with one Lagrange multiplier for each bound on each slice.

A proportional-integral rule moves each multiplier, towards an aim that lies a margin inside the level.
After Stooke et al. (arXiv 2007.03964) and Constrained GRPO (arXiv 2602.05863). For a batch of n values, the level c,
d = +1 for at_least and −1 for at_most, and a run of T batches of which the share f is done:

    spread     = √(running mean of (r − c)² over the earlier batches)
    margin     = hypot(3 / √prompts, 4.5 · (the range's worst value − c) / spread / prompts), of those held out
    gap        = d · (c − mean) / spread + margin
    integral   = max(integral + 24 / T · (0.25 + 0.75 f) · (gap − 0.8 max(lasting gap − 0.3, 0)), 0)
    multiplier = max(integral + 5 · recent gap, 0)
    Σ multipliers ≤ 50 ^ max(f², max(s, rise)⁴ · max(f, rise))

The recent gap is a running mean over 32 rollouts, and the lasting gap one over about 7 batches. s is the share of the
recent groups in which a maximized reward varies. The rise goes from 0, with those rewards at their start, to 1 at two
spreads above it. The cap's second term is halved once the run has gone back. A slice follows the same rule, on the
batches that have it. The part of a multiplier above its integral counts a rollout only as far as the level.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.common.messages import UserError
from gd2po_trl.goals.columns import Column, GoalTable, gate, goal_table
from gd2po_trl.goals.goal import ZERO_TO_ONE, Bound, Range, scheduled
from gd2po_trl.goals.landing import ASSUMED_PROMPTS, Landing
from gd2po_trl.goals.language import check_reward_names, further_goals, has_a_floor, parse_goals, steering_goals
from gd2po_trl.goals.main_skill import MainSkill
from gd2po_trl.goals.slices import Slices
from gd2po_trl.goals.start import Starts

# The prompts of the smallest evaluation set, by a column of the data and its slice; (None, None) for whole sets.
HeldOutPrompts = Mapping[tuple[str | None, str | None], int]

_STORED_AS = {"integral": "held", "multiplier": "pull"}  # the keys of format 1

# The rule.
_MAX_MULTIPLIER = 50.0
_MEMORY = 0.95
_INTEGRAL_GAIN = 24.0  # for a whole run
_PROPORTIONAL_GAIN = 5.0
_RECENT_ROLLOUTS = 32
_LASTING_MEMORY = 0.85
_FAR = 0.3  # spreads
_ERRORS = 3.0  # of a held-out mean: 1.65 for the verdict's limit, and the rest so that nine verdicts in ten pass
_FEWEST_PROMPTS = 30
# Limits for a reward that has hardly varied so far, and for runs of unusual length.
_WIDEST_RECENT_GAP, _WIDEST_GAP = 3.0, 20.0  # the latter lets one rare event in a small batch count in full
_SHORTEST_RUN, _ASSUMED_RUN, _LONGEST_RUN = 40, 120, 2000  # batches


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
        self.judged_goals = parse_goals(reward_goals)  # with those that have `train: false`
        self.goals = steering_goals(self.judged_goals)
        self.names = names
        check_reward_names(self.judged_goals, names)
        self._fixed_margin = margin
        # What a trainer knows of its run, from which the margins follow.
        self.held_out_prompts: HeldOutPrompts = {}
        self.ranges: Mapping[str, Range | None] = {}  # by reward
        self.has_constant_rate = False
        self.starts = Starts(self.goals)
        self.main_skill = MainSkill()
        self.landing = Landing()
        self.bound_states: dict[tuple[str, str], BoundState] = {}  # by a column's label, and "at_least" or "at_most"

    def allows_a_fall(self, maximized_weights: Tensor) -> bool:
        """Whether a maximized reward has a floor, which says how far it may fall and is pursued like any bound."""
        directions = zip(self.names, maximized_weights.sign().tolist(), strict=True)
        return any(has_a_floor(self.goals, name, int(direction)) for name, direction in directions)

    @property
    def notes(self) -> list[str]:
        """What became of a fall and of the landing, for the card and the verdict."""
        return [note for note in (self.main_skill.went_back, self.landing.outcome) if note]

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
        corrected = self.landing.corrected
        unit = _unit(self.maximized_weights(step, reward_weights))
        for column, values in zip(table.columns, table.values.double().T, strict=True):
            values = values[~values.isnan()]
            for final in column.target.bounds if len(values) > 1 else ():
                bound = final.at(step)
                state = self.bound_states.setdefault((column.label, bound.key), self._state_of(column, bound, unit))
                prompts = self.held_out_prompts.get((column.goal.per, column.slice))
                margin = margin_for(prompts, column.data_share) if self._fixed_margin is None else self._fixed_margin
                gap = state.gap(bound, values, margin, self._unseen(column, bound), self._room(column, bound, step))
                if corrected is None:
                    state.update(bound, values, gap, step, max_steps, column.batch_fill)
                else:
                    place = (column.label, bound.key)
                    state.follow(gap, len(values), column.batch_fill)
                    state.set_for_landing(self.landing.least_multiplier(*place), place in corrected)
        if corrected is None:
            self._cap(step, max_steps, unit)

    def _cap(self, step: int, max_steps: int, unit: float) -> None:
        """Let the bounds wait while the maximized rewards are not yet learnt, or they would stamp out every attempt."""
        strongest: dict[tuple[str, str], float] = {}  # a rollout is in one slice of each goal
        for (label, side), state in self.bound_states.items():
            place = (label.partition("/")[0], side)
            strongest[place] = max(strongest.get(place, 0.0), state.multiplier)
        progress = max((state.place_in_the_run(step, max_steps)[1] for state in self.bound_states.values()), default=0)
        stated = sum(abs(goal.weight or 0) for goal in self.goals.values() if goal.bounds) / unit  # to start from
        cap = _MAX_MULTIPLIER ** max(progress**2, self.main_skill.readiness(progress))
        cap = cap if self.main_skill.went_back else max(cap, stated)
        if cap < _MAX_MULTIPLIER and (pull := sum(strongest.values())) > cap:
            for state in self.bound_states.values():
                state.multiplier *= cap / pull
                state.integral = min(state.integral, state.multiplier)

    def column_weights(self, table: GoalTable, step: int, reward_weights: Tensor | None) -> Tensor:
        """The current (K,) weights of the table's columns."""
        maximized = self.maximized_weights(step, reward_weights)
        unit = _unit(maximized)
        weights = torch.cat([maximized, maximized.new_zeros(len(table.columns) - table.rewards)])
        for index, column in enumerate(table.columns):
            for bound in column.target.bounds:
                weights[index] += bound.direction * unit * self._state_of(column, bound, unit).multiplier
        return weights

    def credited_values(self, table: GoalTable, step: int) -> Tensor:
        """The (N, K) values for the estimator: the gated ones, with less credit for being inside a level.

        A multiplier's proportional part gives none. That part is large while a bound is far away, and would make
        silence the best answer. It vanishes at the aim, where a bound on the mean needs every value to count in full.
        """
        if self.landing.corrected is not None:  # a round may have to move a mean that is already inside its level
            return table.gated
        credited = table.gated.clone()
        for column, values in zip(table.columns, credited.T, strict=True):
            for bound in column.target.at(step).bounds:
                state = self.bound_states.get((column.label, bound.key))
                if state and state.multiplier > state.integral:
                    values += bound.direction * bound.gap(values).clamp(max=0) * (1 - state.integral / state.multiplier)
        return credited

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

    def bound_called(self, label: str, key: str) -> Bound | None:
        """The "at_least" or "at_most" bound of the column with this label, if these goals have it."""
        column = self.column_called(label)
        return next((bound for bound in column.target.bounds if bound.key == key), None) if column else None

    def _unseen(self, column: Column, bound: Bound) -> float:
        """The worst miss that a verdict must allow for, although no prompt has shown it. A 0/1 spread includes that."""
        ends = self.ranges.get(column.goal.reward)
        return bound.widest_gap(ends) if ends and ends != ZERO_TO_ONE and not column.goal.share else 0.0

    def _room(self, column: Column, bound: Bound, step: int) -> float:
        """How far inside `bound` its aim may lie: half of the way to an opposite bound, or to the best value.

        An aim at the best value there is could never be reached, and its bound would never let go.
        """
        own = column.goal
        alike = (goal for goal in self.goals.values() if (goal.reward, goal.per) == (own.reward, own.per))
        bounds = (
            other
            for goal in alike
            if not (own.share or goal.share)
            for other in goal.given(self.starts.of(goal, column.slice)).at(step).bounds
        )
        opposite = (other for other in bounds if other.direction != bound.direction and not other.factor)
        ends = ZERO_TO_ONE if own.share else self.ranges.get(own.reward)
        to_the_best = max(-bound.gap(ends[bound.direction > 0]), 0) if ends else math.inf
        return min([to_the_best, *(abs(other.level - bound.level) for other in opposite)]) / 2

    def _state_of(self, column: Column, bound: Bound, unit: float) -> "BoundState":
        weight = column.goal.weight
        first = 0.0 if weight is None else min(abs(weight) / unit, _MAX_MULTIPLIER)
        return self.bound_states.get((column.label, bound.key)) or BoundState(integral=first, multiplier=first)

    def state_dict(self) -> list[dict[str, Any]]:
        """Each bound's state as plain JSON."""
        return [
            {"reward": label, "bound": side} | {_STORED_AS.get(key, key): value for key, value in asdict(state).items()}
            for (label, side), state in self.bound_states.items()
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        """Load the state of each stored bound that these goals still have, even if its level has changed."""
        fields = {_STORED_AS.get(key, key): key for key in BoundState.__dataclass_fields__}
        self.bound_states = {
            (stored["reward"], stored["bound"]): BoundState(**{fields[k]: v for k, v in stored.items() if k in fields})
            for stored in state
            if self.bound_called(stored["reward"], stored["bound"])
        }


def _unit(maximized_weights: Tensor) -> float:
    """The weight that a multiplier of 1 stands for."""
    return float(maximized_weights.abs().max()) or 1.0


@dataclass
class BoundState:
    """One bound's multiplier and running statistics. None depends on the level, so a resumed run may change that."""

    integral: float
    multiplier: float  # the size of the reward's weight
    scale: float | None = None  # the reward's first spread, so that gaps compare across rewards and over a run
    batches: int = 0
    first_step: int = 0
    mean: float = 0.0  # running
    variance: float = 0.0  # running
    recent_gap: float = 0.0
    lasting_gap: float = 0.0

    def gap(self, bound: Bound, values: Tensor, margin: float, unseen: float, room: float) -> float:
        """By how many spreads the mean of a batch's `values` misses the aim.

        The aim lies `margin` spreads inside the level, and further where the spread is small beside the `unseen` miss.
        It lies at most `room` inside. Those two are in the reward's units.
        """
        shortfall = bound.gap(float(values.mean()))
        if not (own_spread := math.hypot(math.sqrt(_variance(values)), shortfall)):
            return 0.0  # where every value is at the level, as under at_least: 1, no model could do better
        # A batch's own spread would bias its gap: one without a rare event has none.
        earlier_spread = math.hypot(math.sqrt(self.variance), bound.gap(self.mean)) if self.batches else 0.0
        spread = earlier_spread or own_spread
        return shortfall / spread + min(math.hypot(margin, unseen / spread * margin**2 / 2), room / spread)

    def follow(self, gap: float, rollouts: int, fill: float) -> None:
        """Move the recent gap by that of so many `rollouts`, which are the share `fill` of a full batch.

        Neither one rare event nor one prompt of a rare slice must swing the weight.
        """
        rate = min(max(rollouts / _RECENT_ROLLOUTS, 1 / max(self.batches, 1)), fill)
        self.recent_gap += rate * (_clip(gap, -_WIDEST_RECENT_GAP, _WIDEST_RECENT_GAP) - self.recent_gap)

    def set_for_landing(self, least: float, is_corrected: bool) -> None:
        """In a round of landing the integral rests, and counts for at least `least`. A bound far inside still lets go.

        Half of the prompts have been chosen for breaking a bound that `is_corrected`, so a miss there shows nothing.
        """
        recent_gap = min(self.recent_gap, 0) if is_corrected else self.recent_gap
        self.multiplier = _clip(max(self.integral, least) + _PROPORTIONAL_GAIN * recent_gap, 0, _MAX_MULTIPLIER)

    def update(self, bound: Bound, values: Tensor, gap: float, step: int, max_steps: int, fill: float) -> None:
        """Take one step of the rule, from one batch's `values` and their `gap`. `max_steps` is 0 if it is not known."""
        mean = float(values.mean())
        self.scale = self.scale or float(values.std()) or abs(bound.gap(mean)) or 1.0
        if not self.batches:
            self.first_step = step
        run_length, progress = self.place_in_the_run(step, max_steps)
        self.batches += 1
        self._remember(mean, _variance(values))
        self.follow(gap, len(values), fill)
        self.lasting_gap += max(1 - _LASTING_MEMORY, 1 / self.batches) * (self.recent_gap - self.lasting_gap)
        # A model takes a while to come from far away. Adding all of that gap up would make it overshoot.
        added = _clip(gap, -_WIDEST_GAP, _WIDEST_GAP) - 0.8 * max(self.lasting_gap - _FAR, 0)
        # The gain starts low, so that the model explores and learns its main skill before the bounds pull hard.
        integral_gain = _INTEGRAL_GAIN / run_length * (0.25 + 0.75 * progress)
        self.integral = _clip(self.integral + integral_gain * added, 0, _MAX_MULTIPLIER)
        self.multiplier = _clip(self.integral + _PROPORTIONAL_GAIN * self.recent_gap, 0, _MAX_MULTIPLIER)

    def _remember(self, mean: float, variance: float) -> None:
        rate = max(1 - _MEMORY, 1 / self.batches)
        change = mean - self.mean
        self.mean += rate * change
        self.variance = (1 - rate) * (self.variance + rate * change**2) + rate * variance

    def place_in_the_run(self, step: int, max_steps: int) -> tuple[float, float]:
        """The run's length in batches, and the share of it that is done."""
        if max_steps <= 0:
            return _ASSUMED_RUN, min(self.batches / _ASSUMED_RUN, 1)
        batches_a_step = self.batches / (step - self.first_step) if step > self.first_step else 1
        length = _clip(max_steps * batches_a_step, _SHORTEST_RUN, _LONGEST_RUN)
        return length, min(step * batches_a_step / length, 1)


def _variance(values: Tensor) -> float:
    return float((values - values[0]).var(correction=0))  # exactly 0 for equal values


def _clip(value: float, lowest: float, highest: float) -> float:
    return float(min(max(value, lowest), highest))


def margin_for(held_out_prompts: int | None = None, share: float = 1.0) -> float:
    """By how many spreads to aim inside a level, so that this many held-out prompts can show that it is met.

    A set that is too small to show anything counts as none. A larger one than is assumed takes nothing off, since the
    model's own swings need that much. A slice with this `share` of the data is assumed to have as much of the prompts.
    """
    assumed = max(ASSUMED_PROMPTS * share, _FEWEST_PROMPTS)
    prompts = held_out_prompts or 0
    return _ERRORS / math.sqrt(min(prompts, assumed) if prompts >= _FEWEST_PROMPTS else assumed)
