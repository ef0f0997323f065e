"""A trainer's verdict on its own model, and the gate that `require_goals` puts before a push."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gd2po_trl.common.messages import UserError, warn_on_error
from gd2po_trl.common.processes import with_progress
from gd2po_trl.config import GD2POConfig, SharedConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.goals.checks import Check, slices_of_set
from gd2po_trl.goals.evidence import fewest_prompts
from gd2po_trl.goals.goal import ZERO_TO_ONE, Goal, Range, needs_a_range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader, describe_slice, slice_name
from gd2po_trl.goals.standing import CANNOT_MISS, CONFIDENCE, NO_RANGE, Limits
from gd2po_trl.goals.verdict import CHOSE_THE_CHECKPOINT, Verdict, check_request, goal_name, judge, sides
from gd2po_trl.pipeline.prompts import Row
from gd2po_trl.reporting.caveats import describe_sampling
from gd2po_trl.reporting.history import Explain, reasons_for_misses
from gd2po_trl.reporting.verdict_report import print_verdict, write_verdict_page
from gd2po_trl.reporting.verdict_text import Before
from gd2po_trl.rewards.range_checks import how_to_give_a_range
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.scored_set import ScoredRollout, ScoredSet, identity_of
from gd2po_trl.runs.held_out import PromptScores, write_scores
from gd2po_trl.runs.layout import UNNAMED_SET, VERDICT, VERDICT_PAGE, verdict_scores_file
from gd2po_trl.runs.start_file import row_key
from gd2po_trl.runs.verdict_file import ModelIdentity, write_verdict

RollOut = Callable[[Iterable[Row], int], Iterator[ScoredRollout]]  # from rows, and the samples of each


@dataclass(frozen=True)
class Verification:
    """A verdict, with what it takes to show its evidence."""

    verdict: Verdict
    sets: Mapping[str, ScoredSet]
    before: Before

    def with_warning_of_choice(self) -> "Verification":
        """For sets that have also chosen the best checkpoint."""
        return replace(self, verdict=replace(self.verdict, notes=[*self.verdict.notes, CHOSE_THE_CHECKPOINT]))

    @warn_on_error("The verdict was not printed")
    def print(self) -> None:
        print_verdict(self.verdict, self.sets, self.before)

    def write(self, folder: Path, model: ModelIdentity) -> None:
        """Write verdict.json, and the page of evidence."""
        write_verdict(folder, self.verdict, model)
        with warn_on_error("The page with the verdict's evidence was not written"):
            write_verdict_page(folder, self.verdict, self.sets, self.before)

    def write_scores(self, run: Path, goals: Mapping[str, Goal]) -> None:
        """Write each prompt's scores into a run's folder, so that `gd2po compare` goes by them too."""
        for name, scored in self.sets.items():
            scores = PromptScores.of_evidence(list(scored.identities), scored.evidence(), goals)
            write_scores(verdict_scores_file(run, name), scores)


def check_holds_only_a_verdict(folder: Path) -> None:
    found = sorted(path.name for path in folder.glob("[!.]*") if path.name not in (VERDICT, VERDICT_PAGE))
    if found or folder.is_file():
        raise UserError(
            f"{folder} holds something else, such as {(found or [folder.name])[0]}. Choose another output_dir."
        )


def named_sets(eval_dataset: Data | Mapping[str, Data] | None) -> dict[str, Data]:
    if eval_dataset is None or eval_dataset == {}:
        raise UserError("A verdict needs an evaluation set, and there is none. Pass eval_dataset.")
    return dict(eval_dataset) if isinstance(eval_dataset, Mapping) else {UNNAMED_SET: eval_dataset}


def sample_set(
    data: Iterable[Row],
    label: str,
    activity: str,
    roll_out: RollOut,
    samples: int,
    ranges: Callable[[], Mapping[str, Range | None]],  # known only once the rewards have answered
    has_environment: bool,
    reader: SliceReader,
) -> tuple[ScoredSet, list[str]]:
    """Sample and score a set, and return it with each row's key. A stream is read once."""
    identities, keys, cells = [], [], []

    def rows() -> Iterator[Row]:
        for row in data:
            identities.append(identity_of(row, has_environment))
            keys.append(row_key(row))
            cells.append(reader.cells(row))
            yield row

    total = samples * len(data) if isinstance(data, Sized) else None
    rollouts = list(with_progress(roll_out(rows(), samples), activity, total))
    by_row = [rollouts[row : row + samples] for row in range(0, len(rollouts), samples)]
    return ScoredSet(by_row, identities, ranges(), slices=reader.read(cells, label)), keys


def verification_of(
    args: GD2POConfig,
    sets: Mapping[str, ScoredSet],
    confidence: float,
    before: Before,
    explain: Explain | None,
    caveats: list[str],
    rewards: Mapping[str, Any],
) -> Verification:
    """Judge the sets. `explain` gives the reason for a miss, where the model has been trained."""
    goals = parse_goals(args.reward_goals)
    verdict = judge(goals, {name: each.evidence() for name, each in sets.items()}, confidence)
    checks = [
        Check(goal_name(entry), goals[goal_name(entry)], Limits(entry["mean"]), entry["slice"], entry.get("start"))
        for entry in verdict.bounds
    ]
    rangeless = dict.fromkeys(entry["reward"] for entry in verdict.bounds if entry["doubt"] == NO_RANGE)
    advice = [how_to_give_a_range(name, rewards[name]) for name in rangeless]
    verdict = replace(
        verdict,
        decoding=describe_sampling(args),
        samples=len(next(iter(sets.values())).samples[0]),
        notes=[*verdict.notes, *caveats, *(reasons_for_misses(checks, explain) if explain else []), *advice],
        cut_off={name: scored.cut_off for name, scored in sets.items()},
    )
    return Verification(verdict, sets, before)


def check_has_a_bound(args: SharedConfig) -> None:
    with _refusing_the_gate():
        check_request(parse_goals(args.reward_goals), CONFIDENCE)


def check_a_pass_is_possible(
    args: GD2POConfig,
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
        for goal in (goal for goal in goals if goal.share or goal.reward in ranges):
            func = funcs.get(goal.reward)  # an environment's are not known at first
            # Where `when` or the kind of environment may keep a reward from a set, one large set is enough.
            is_for_all = func and not (isinstance(func, RewardColumn) and (func.runner.options.when or has_environment))
            for side in sides(goal):
                _check_size(side, ranges.get(goal.reward), sets, has_environment, min if is_for_all else max)


def _check_size(
    goal: Goal, known_range: Range | None, sets: Mapping[str, Data], has_environment: bool, pick: Any
) -> None:
    fewest = fewest_prompts(goal, known_range or ZERO_TO_ONE)
    what = f"{goal.reward} {goal.describe()}"
    if fewest == math.inf:
        raise UserError(f"No number of prompts can show {what}, which is at or past the end of its range. Leave room.")
    counts = {
        (label, slice_): count
        for label, data in sets.items()
        for (column, slice_), count in count_different_prompts({"": goal}, data, has_environment, fewest).items()
        if column == goal.per
    }
    (label, slice_), count = pick(counts.items(), key=lambda item: item[1])
    if count < fewest:
        raise UserError(
            f"The evaluation set {label!r} has {count:,} different prompts{describe_slice(goal, slice_)}, and even a "
            f"flawless model needs {fewest:,} to show {what}."
        )


def check_levels_at_start(goals: Mapping[str, Goal], untrained: ScoredSet) -> None:
    """Refuse `require_goals` where a ceiling on length, now that `start` is measured, is past the longest reply."""
    evidence = replace(untrained, start=untrained.scores_by_row()).evidence()
    for name, parts in slices_of_set(goals, evidence).items():
        for part in (part for part in parts if part.lack == CANNOT_MISS):
            goal = goals[name]
            with _refusing_the_gate():
                raise UserError(
                    f"{goal.reward} {goal.describe_bounds(part.start)}{describe_slice(goal, part.slice)} cannot be "
                    "missed, since no reply can be that long. Raise max_completion_length, or tighten the level."
                )


@contextmanager
def _refusing_the_gate() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"require_goals cannot work. {error}") from None


def count_different_prompts(
    goals: Mapping[str, Goal], data: Data, has_environment: bool, enough: float = math.inf
) -> dict[tuple[str | None, str | None], int]:
    """The different prompts of a set under (None, None), and of each column's slices. Each count stops at `enough`."""
    seen: dict[tuple[str | None, str | None], set[str]] = defaultdict(set)
    reader = SliceReader(goals)
    for row in data:
        slices = [(column, slice_name(cell)) for column, cell in reader.cells(row).items()]
        lacking = [seen[place] for place in [(None, None), *slices] if len(seen[place]) < enough]
        if not (lacking or slices):
            break
        for prompts in lacking:
            prompts.add(identity_of(row, has_environment))
    return {place: len(prompts) for place, prompts in seen.items()}
