"""`require_goals`: what it refuses before training, since no PASS could follow, and when it forbids a push."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gd2po_trl.common.messages import UserError
from gd2po_trl.common.rows import other_spellings
from gd2po_trl.config import SharedConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.evaluation.limits import CONFIDENCE, fewest_prompts
from gd2po_trl.evaluation.sampling import Row
from gd2po_trl.evaluation.scores import RowId, Scores
from gd2po_trl.evaluation.verdict import CANNOT_MISS, Verdict, check_request, judge_set
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range, needs_a_range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader, describe_slice, slice_name
from gd2po_trl.rewards.ranges import how_to_give_a_range
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import matching_rows
from gd2po_trl.runs.layout import UNNAMED_SET


def named_sets(eval_dataset: Data | Mapping[str, Data] | None) -> dict[str, Data]:
    if eval_dataset is None or eval_dataset == {}:
        raise UserError("A verdict needs an evaluation set, and there is none. Pass eval_dataset.")
    return dict(eval_dataset) if isinstance(eval_dataset, Mapping) else {UNNAMED_SET: eval_dataset}


def check_has_a_bound(args: SharedConfig) -> None:
    with _refusing_the_gate():
        check_request(parse_goals(args.reward_goals), CONFIDENCE)


def check_a_pass_is_possible(
    args: SharedConfig,
    eval_dataset: Any,
    funcs: Mapping[str, Any],
    ranges: Mapping[str, Range | None],
    has_environment: bool,
) -> None:
    """Refuse `require_goals` where even a flawless model could not pass.

    `funcs` has the rewards by name. `ranges` leaves out those of which it is not known yet whether they have one.
    """
    check_has_a_bound(args)
    goals = parse_goals(args.reward_goals).values()
    with _refusing_the_gate():
        sets = named_sets(eval_dataset)
        lacking = (goal.reward for goal in goals if needs_a_range(goal) and ranges.get(goal.reward, ()) is None)
        if advice := [how_to_give_a_range(name, funcs[name]) for name in dict.fromkeys(lacking)]:
            raise UserError("\n".join(advice))
        for side in (side for goal in goals if goal.share or goal.reward in ranges for side in goal.sides):
            _check_size(side, funcs.get(side.reward), ranges.get(side.reward) or ZERO_TO_ONE, sets, has_environment)


def _check_size(goal: Goal, func: Any, ends: Range, sets: Mapping[str, Data], has_environment: bool) -> None:
    """Refuse a set or a slice with too few prompts. `func` is None for an environment's reward."""
    fewest = fewest_prompts(goal, ends)
    what = f"{goal.reward} {goal.describe()}"
    if fewest == math.inf:
        raise UserError(f"No number of prompts can show {what}, which is at or past the end of its range. Leave room.")
    counts = {
        (label, slice_): count
        for label, data in sets.items()
        for slice_, count in count_prompts_by_slice(goal, func, data, has_environment, fewest).items()
    }
    # The kind of environment may keep a reward from a set, so there one large set is enough.
    pick = max if has_environment and (func is None or isinstance(func, RewardColumn)) else min
    (label, slice_), count = pick(counts.items(), key=lambda item: item[1], default=((next(iter(sets)), None), 0))
    if count < fewest:
        raise UserError(
            f"The evaluation set {label!r} has {count:,} different prompts{describe_slice(goal, slice_)}, and even a "
            f"flawless model needs {fewest:,} to show {what}."
        )


def count_prompts_by_slice(
    goal: Goal, func: Any, data: Iterable[Row], has_environment: bool, enough: float = math.inf
) -> dict[str | None, int]:
    """The different prompts of each of a goal's slices that its reward's `when` selects. Counts stop at `enough`."""
    seen: dict[str | None, set[str]] = defaultdict(set)
    reader = SliceReader({"": goal})
    for row in data:
        prompts = seen[slice_name(reader.cells(row).get(goal.per or ""))] if is_selected(func, row) else None
        if prompts is not None and len(prompts) < enough:
            prompts.add(RowId.of(row, has_environment).identity)
        elif prompts is not None and not goal.per:
            break
    return {name: len(prompts) for name, prompts in seen.items()}


def is_selected(func: Any, row: Row) -> bool:
    """Whether a row matches the `when` of an item of `reward_funcs`."""
    when = func.runner.options.when if isinstance(func, RewardColumn) else {}
    spelt = other_spellings(when, row)
    return bool(matching_rows(when, {name: [row.get(spelt.get(name, name))] for name in when}, 1))


def check_levels_at_start(goals: Mapping[str, Goal], untrained: Scores) -> None:
    """Refuse `require_goals` where a ceiling on length, now that `start` is measured, is past the longest reply."""
    for result in judge_set(goals, "", replace(untrained, start=untrained)):
        if result.doubt == CANNOT_MISS:
            with _refusing_the_gate():
                raise UserError(
                    f"{result.reward} {result.bound} cannot be missed, since no reply can be that long. Raise "
                    "max_completion_length, or tighten the level."
                )


@contextmanager
def _refusing_the_gate() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"require_goals cannot work. {error}") from None


def why_no_push(args: SharedConfig, verdict: Verdict | None) -> str | None:
    """The reason for which `require_goals` forbids the push of a trainer's model with this verdict, if it does."""
    if not requires_goals(args) or (verdict and verdict.passed):
        return None
    lack = f"the verdict is {verdict.verdict.upper()}" if verdict else "this model has no verdict yet"
    return f"require_goals is set, and {lack}"


def requires_goals(args: SharedConfig) -> bool:
    return getattr(args, "require_goals", False)  # the async trainer has no evaluation
