"""`require_goals`: what it refuses before training, since no PASS could follow, and the `Gate` before each push."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gd2po_trl.common.messages import UserError
from gd2po_trl.config import SharedConfig
from gd2po_trl.data.preprocessing import Data, prompt_identity
from gd2po_trl.evaluation.held_out import Seen, is_selected
from gd2po_trl.evaluation.key import Key, model_differences
from gd2po_trl.evaluation.limits import CONFIDENCE, fewest_prompts
from gd2po_trl.evaluation.sampling import Row
from gd2po_trl.evaluation.scores import Scores
from gd2po_trl.evaluation.verdict import CANNOT_MISS, Verdict, check_request, judge_set, read_verdict
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range, needs_a_range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader, describe_slice, slice_name
from gd2po_trl.rewards.ranges import how_to_give_a_range
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.runs.hashes import hash_model
from gd2po_trl.runs.layout import UNNAMED_SET, VERDICT


def named_sets(eval_dataset: Data | Mapping[str, Data] | None) -> dict[str, Data]:
    if eval_dataset is None or eval_dataset == {}:
        raise UserError("A verdict needs an evaluation set, and there is none. Pass eval_dataset.")
    return dict(eval_dataset) if isinstance(eval_dataset, Mapping) else {UNNAMED_SET: eval_dataset}


@contextmanager
def _refusing_the_gate() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"require_goals cannot work. {error}") from None


@_refusing_the_gate()
def check_a_pass_is_possible(
    args: SharedConfig,
    eval_dataset: Any,
    funcs: Mapping[str, Any],
    ranges: Mapping[str, Range | None],
    has_environment: bool,
    training: Seen,
) -> None:
    """Refuse `require_goals` where even a flawless model could not pass.

    `funcs` has the rewards by name. `ranges` leaves out those of which it is not known yet whether they have one.
    """
    goals = parse_goals(args.reward_goals)
    check_request(goals, CONFIDENCE)
    sets = named_sets(eval_dataset)
    lacking = (goal.reward for goal in goals.values() if needs_a_range(goal) and ranges.get(goal.reward, ()) is None)
    if advice := [how_to_give_a_range(name, funcs[name]) for name in dict.fromkeys(lacking)]:
        raise UserError("\n".join(advice))
    for name, goal in goals.items():
        func, ends = funcs.get(goal.reward), ranges.get(goal.reward) or ZERO_TO_ONE
        rows = (row for data in sets.values() for row in data)
        if goal.bounds and not has_environment and not any(is_selected(func, row) for row in rows):
            raise UserError(f"The `when` of {goal.reward} selects no row of any evaluation set.")
        if goal.share or goal.reward in ranges:
            for side in goal.sides:
                _check_size(side, func, ends, sets, has_environment, training.prompts, training.slices.get(name, ()))


def _check_size(
    goal: Goal,
    func: Any,
    ends: Range,
    sets: Mapping[str, Data],
    has_environment: bool,
    trained_on: Container[str],
    slices: Iterable[str],
) -> None:
    """Refuse a set or one of the `slices` with too few held-out prompts. `func` is None for an environment's reward."""
    fewest = fewest_prompts(goal, ends)
    what = f"{goal.reward} {goal.describe()}"
    if fewest == math.inf:
        raise UserError(f"No number of prompts can show {what}, which is at or past the end of its range. Leave room.")
    counts = {
        (label, slice_): count
        for label, data in sets.items()
        for slice_, count in count_prompts_by_slice(goal, func, data, has_environment, fewest, trained_on).items()
    }
    if lacking := sorted(set(slices).difference(slice_ for _, slice_ in counts)):
        raise UserError(
            f"The training data has {goal.per} {lacking[0]!r}, and no evaluation set has, so {what} cannot be shown."
        )
    # The kind of environment may keep a reward from a set, so there one large set is enough.
    pick = max if has_environment and (func is None or isinstance(func, RewardColumn)) else min
    (label, slice_), count = pick(counts.items(), key=lambda item: item[1], default=((next(iter(sets)), None), 0))
    if count < fewest:
        raise UserError(
            f"The evaluation set {label!r} has {count:,} different prompts{describe_slice(goal, slice_)} that are "
            f"not in the training data, and even a flawless model needs {fewest:,} to show {what}."
        )


def count_prompts_by_slice(
    goal: Goal,
    func: Any,
    data: Iterable[Row],
    has_environment: bool,
    enough: float = math.inf,
    left_out: Container[str] = (),
) -> dict[str | None, int]:
    """Count each slice's different prompts that the reward's `when` selects, up to `enough` of them."""
    seen: dict[str | None, set[str]] = defaultdict(set)
    reader = SliceReader({"": goal})
    for row in (row for row in data if is_selected(func, row)):
        prompts = seen[slice_name(reader.cells(row).get(goal.per or ""))]
        if len(prompts) >= enough and not goal.per:
            break
        if len(prompts) < enough and (identity := prompt_identity(row, has_environment)) not in left_out:
            prompts.add(identity)
    return {name: len(prompts) for name, prompts in seen.items()}


@_refusing_the_gate()
def check_levels_at_start(goals: Mapping[str, Goal], untrained: Scores) -> None:
    """Refuse `require_goals` where a ceiling on length, now that `start` is measured, is past the longest reply."""
    for result in judge_set(goals, "", replace(untrained, start=untrained)):
        if result.doubt == CANNOT_MISS:
            raise UserError(
                f"{result.reward} {result.bound} cannot be missed, since no reply can be that long. Raise "
                "max_completion_length, or tighten the level."
            )


class Gate(NamedTuple):
    """What may be published of a run. A verdict goes only with its very files, and `require_goals` needs a PASS."""

    is_required: bool = False
    question: Key | None = None  # that the run has asked

    def obstacle(self, verdict: Verdict | None) -> str | None:
        """The reason, as a clause, for which a model with this verdict must not be published."""
        if not self.is_required:
            return None
        if verdict is None or not verdict.passed:
            lack = f"the verdict is {verdict.verdict.upper()}" if verdict else "this model has no verdict yet"
            return f"require_goals is set, and {lack}"
        if self.question is None:
            return "require_goals is set, and the run's prompts and graders are not known. Give its recipe as --config"
        if found := verdict.key.shortfalls(self.question):
            return f"require_goals is set, and the PASS is on {another_question(found)}"
        return None

    def check(self, folder: Path) -> None:
        """Raise unless the files in `folder`, as they are now, may be published."""
        verdict = read_verdict(folder / VERDICT) if (folder / VERDICT).is_file() else None
        if verdict:
            check_is_about(verdict, files=hash_model(folder))
        if obstacle := self.obstacle(verdict):
            raise UserError(f"Nothing was pushed: {obstacle}.")


def another_question(shortfalls: Iterable[str]) -> str:
    return (
        f"another question than the run's: {'; '.join(shortfalls)}. To change what the run asks, resume it from "
        "its last checkpoint with the new recipe, which takes no further step"
    )


def changed_files(verdict: Verdict, model: Mapping[str, Any]) -> list[str]:
    """The files in which a `Policy.description` differs from the verdict's model, however each of them is loaded."""
    return model_differences(verdict.key.model, {**model, "loading": verdict.key.model.get("loading")})


def check_is_about(verdict: Verdict, **hashes: Mapping[str, str] | None) -> None:
    """Refuse a push unless the verdict has these `hashes` of the model's `files`, and of its `base` if given."""
    if names := changed_files(verdict, {**verdict.key.model, **hashes}):
        raise UserError(
            f"Nothing was pushed: {', '.join(names)} changed after the verdict. Save or merge the model again."
        )


def requires_goals(args: SharedConfig) -> bool:
    return getattr(args, "require_goals", False)  # the async trainer has no evaluation
