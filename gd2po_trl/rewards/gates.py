"""Finds the judges and reward models that training need not call where `only_if` gates their scores out."""

from collections.abc import Mapping, Sequence

from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.rewards.judge import JudgeCall
from gd2po_trl.rewards.model import RewardModel
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import Runner
from gd2po_trl.shared_config import SharedConfig

# A runner is called on a rollout that meets all conditions of any one of its rewards.
Gates = Mapping[Runner, Sequence[Mapping[str, float | None]]]


def find_gates(args: SharedConfig, names: Sequence[str], columns: Sequence[RewardColumn]) -> Gates:
    """The conditions under which each such reward is called. Any other is called on every rollout."""
    goals = parse_goals(args.reward_goals)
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
    gates = {}
    for place, runner in enumerate(waiting):
        # Only what is scored earlier can decide, so two judges never wait for each other.
        known = {name for name in names if runners[name] not in waiting[place:]}
        conditions = [_known_conditions(goals, name, known) for name in candidates[runner]]
        if all(conditions):
            gates[runner] = conditions
    return gates


def _known_conditions(goals: Mapping[str, Goal], name: str, known: set[str]) -> dict[str, float | None]:
    """The conditions of a reward on the `known` ones, with those under which they are not gated out themselves."""
    conditions: dict[str, float | None] = {}
    for other, least in goals.get(name, Goal()).only_if.items():
        conditions |= _known_conditions(goals, other, known) | ({other: least} if other in known else {})
    return conditions
