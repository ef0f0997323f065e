"""A trainer's verdict on its own model, and the gate that `require_goals` puts before a push."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.splits import Data
from gd2po_trl.goals.checks import Check
from gd2po_trl.goals.evidence import Range, fewest_prompts
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader, describe_slice, slice_name
from gd2po_trl.goals.standing import CONFIDENCE, Limits
from gd2po_trl.goals.verdict import CHOSE_THE_CHECKPOINT, Verdict, check_request, goal_name, judge, sides
from gd2po_trl.messages import UserError, logger, warn_on_error
from gd2po_trl.pipeline.prompt_cursor import Row
from gd2po_trl.progress import with_progress
from gd2po_trl.reporting.caveats import describe_sampling
from gd2po_trl.reporting.history import Explain, reasons_for_misses
from gd2po_trl.reporting.verdict_report import print_verdict, write_verdict_page
from gd2po_trl.reporting.verdict_text import Before
from gd2po_trl.rewards.ranges import range_of
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.scored_set import ScoredRollout, ScoredSet, identity_of
from gd2po_trl.runs.held_out import PromptScores, write_scores
from gd2po_trl.runs.layout import UNNAMED_SET, VERDICT, VERDICT_PAGE, verdict_scores_file
from gd2po_trl.runs.start_file import row_key
from gd2po_trl.runs.verdict_file import ModelIdentity, write_verdict
from gd2po_trl.shared_config import SharedConfig, completion_budget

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
    ranges: Mapping[str, Range | None],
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
    return ScoredSet(by_row, identities, ranges, slices=reader.read(cells, label)), keys


def verification_of(
    args: GD2POConfig,
    sets: Mapping[str, ScoredSet],
    confidence: float,
    before: Before,
    explain: Explain | None,
    caveats: list[str],
) -> Verification:
    """Judge the sets. `explain` gives the reason for a miss, where the model has been trained."""
    goals = parse_goals(args.reward_goals)
    verdict = judge(goals, {name: each.evidence() for name, each in sets.items()}, confidence)
    checks = [
        Check(goal_name(entry), goals[goal_name(entry)], Limits(entry["mean"]), entry["slice"], entry.get("start"))
        for entry in verdict.bounds
    ]
    verdict = replace(
        verdict,
        decoding=describe_sampling(args),
        samples=len(next(iter(sets.values())).samples[0]),
        notes=[*verdict.notes, *caveats, *(reasons_for_misses(checks, explain) if explain else [])],
    )
    return Verification(verdict, sets, before)


def check_has_a_bound(args: SharedConfig) -> None:
    with _refusing_the_gate():
        check_request(parse_goals(args.reward_goals), CONFIDENCE)


def check_a_pass_is_possible(
    args: GD2POConfig, eval_dataset: Any, funcs: Mapping[str, Any], has_environment: bool
) -> None:
    """Refuse `require_goals` where even a flawless model could not pass. `funcs` has the rewards by name."""
    check_has_a_bound(args)
    with _refusing_the_gate():
        sets = named_sets(eval_dataset)
        for goal in parse_goals(args.reward_goals).values():
            func = funcs.get(goal.reward)  # an environment's are not known yet
            # Where `when` or the kind of environment may keep a reward from a set, one large set is enough.
            pick = min if func and not (isinstance(func, RewardColumn) and func.runner.options.when) else max
            for side in sides(goal):
                _check_size(side, range_of(func, completion_budget(args)), sets, has_environment, pick)


def _check_size(
    goal: Goal, known_range: Range | None, sets: Mapping[str, Data], has_environment: bool, pick: Any
) -> None:
    name = goal.reward
    # Without a range, only its values will tell whether a reward is pass or fail.
    if_binary, otherwise = (fewest_prompts(goal, known_range, is_binary) for is_binary in (True, False))
    fewest = min(if_binary, otherwise)
    what = f"{name} {goal.describe()}"
    if fewest == math.inf:
        raise UserError(f"No number of prompts can show {what}, which is at or past the end of its range. Leave room.")
    enough = fewest if if_binary == math.inf else if_binary
    counts = {
        (label, slice_): count
        for label, data in sets.items()
        for (column, slice_), count in count_different_prompts({name: goal}, data, has_environment, enough).items()
        if column == goal.per
    }
    (label, slice_), count = pick(counts.items(), key=lambda item: item[1])
    finding = f"The evaluation set {label!r} has {count:,} different prompts{describe_slice(goal, slice_)}"
    if count < fewest:
        needed = f"{fewest:,}" + f", or {if_binary:,} if it is always 0 or 1," * (fewest < if_binary < math.inf)
        raise UserError(f"{finding}, and even a flawless model needs {needed} to show {what}.")
    if if_binary == math.inf:
        logger.warning(f"If {name} is always 0 or 1, no number of prompts can show {what}. Leave some room.")
    elif count < if_binary:
        logger.warning(f"{finding}. If {name} is always 0 or 1, it takes {if_binary:,} or more to show {what}.")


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
