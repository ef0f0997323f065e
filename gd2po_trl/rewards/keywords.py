"""What each reward is called with: its keywords besides TRL's, and only the rollouts that `only_if` lets through."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from gd2po_trl.common.rows import other_spellings, prefill_of
from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.rewards.builtin import tool_calling
from gd2po_trl.rewards.judges.judge import JudgeCall
from gd2po_trl.rewards.models.reward_model import RewardModel
from gd2po_trl.rewards.outputs import takes_any_keyword
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import Runner
from gd2po_trl.rewards.text import FROM_TRAINER, ReplyDecoder, RewardFunc

_WRITTEN_TEXTS = "written_texts"  # only for our own wrappers, which name this parameter
# A runner is called on a rollout that meets all conditions of any one of its rewards.
Gates = Mapping[Runner, Sequence[Mapping[str, float | None]]]


def keywords_for(runner: Runner, given: dict[str, Any], opening: str, decoder: ReplyDecoder) -> dict[str, Any]:
    """`given`, TRL's keywords for a batch, and those that the runner's function needs too.

    `opening` is what the chat template writes of a new reply.
    """
    added = {name: given[column] for name, column in respelled_columns(runner, given).items()}
    prompts = given["prompts"]
    if not isinstance(prompts[0], str):
        openings = [opening if (prefill := prefill_of(prompt)) is None else prefill for prompt in prompts]
        if any(openings) and takes_any_keyword(runner.func):
            added["reply_opening"] = openings
        if decoder.is_needed and _WRITTEN_TEXTS in _parameters(runner.func):
            added[_WRITTEN_TEXTS] = [*map(decoder.decode, given["completion_ids"])]
        # Parsing changes the layout and the values that these rewards grade. With tools, the calls have the chat
        # template's own format, which they can read only from the parsed messages.
        if decoder.is_needed and not decoder.has_tools and _is_tool_calling_reward(runner.func):
            texts = map(decoder.decode, given["completion_ids"])
            given = given | {"completions": [[{"role": "assistant", "content": text}] for text in texts]}
    return added | given if added else given


def respelled_columns(runner: Runner, columns: Collection[str]) -> dict[str, str]:
    """The names that a reward reads and `columns` spells differently, each with that spelling."""
    # A parameter with a default of its own is an option, which a column of a like name must not replace.
    parameters = [
        name
        for name, each in _parameters(runner.func).items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.default is each.empty or each.default is None)
    ]
    names = [*runner.options.when, *parameters, *getattr(runner.func, "reads", ())]
    not_columns = (*FROM_TRAINER, _WRITTEN_TEXTS, "prompt", "completion")
    return other_spellings([name for name in names if name not in not_columns], columns)


def _is_tool_calling_reward(func: RewardFunc) -> bool:
    func = inspect.unwrap(func)
    return getattr(func.func if isinstance(func, partial) else func, "__module__", None) == tool_calling.__name__


def _parameters(func: RewardFunc) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(func).parameters
    except ValueError:  # written in C
        return {}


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
