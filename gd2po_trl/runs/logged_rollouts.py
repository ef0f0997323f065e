"""Finds the training rollouts among the completions tables of a run, ours or plain TRL's."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from gd2po_trl.common.messages import UserError, first_line
from gd2po_trl.runs import layout
from gd2po_trl.runs.stored_run import Entry, in_column_order, is_evaluation, read_run
from gd2po_trl.runs.stored_settings import read_recipe_settings, stored_goals

FAILED_REWARDS = "failed_rewards"  # a column of sampled rollouts: the rewards whose failed call has left no score


class LoggedRollouts(NamedTuple):
    """Tables of rollouts, with what is known of the run or the recipe that they come from."""

    files: list[Path]
    reward_names: list[str] | None = None
    settings: Mapping[str, Any] = {}
    logged_weights: Mapping[str, float] = {}  # with goals: the mean over the run
    repeated_files: int = 0  # left out, since they repeat the step before them
    held_out_files: int = 0  # left out, since an evaluation has overwritten them
    history: Sequence[Entry] = ()  # the training steps in the run's log

    @property
    def goals(self) -> dict[str, Any]:
        """The unparsed `reward_goals` of the run or the recipe."""
        return {str(name): goal for name, goal in (stored_goals(self.settings) or {}).items()}


def find_rollouts(path: Path) -> LoggedRollouts:
    """Find the training rollouts at `path`: a run's folder, a folder of its completions tables, or one table."""
    if not path.is_dir():
        return LoggedRollouts([path])
    folder = path / layout.COMPLETION_TABLES if (path / layout.COMPLETION_TABLES).is_dir() else path
    if not (files := layout.training_tables(folder)):
        raise UserError(
            f"{path} has no {layout.COMPLETION_TABLES}/{layout.TRAINING_TABLES}. Train with log_completions set to "
            "true, or sample new rollouts with --config."
        )
    # A generation batch that serves several steps is logged at each of them.
    contents = [_content_digest(file) for file in files]
    distinct = [file for file, now, before in zip(files, contents, [None, *contents], strict=False) if now != before]
    run = read_run(folder.parent if folder.name == layout.COMPLETION_TABLES else path)
    # Plain TRL and our first release write an evaluation over the file of its step.
    evaluated = {entry.get("step", 0) for entry in run.raw_log if is_evaluation(entry)}
    overwritten = {
        layout.completions_file(path, step).name for step in evaluated if not layout.has_eval_table(folder, step)
    }
    training = [file for file in distinct if file.name not in overwritten]
    if not (usable := [file for file in training if pyarrow.parquet.read_metadata(file).num_rows]):
        raise UserError(f"{folder} has no training rollouts: evaluations have overwritten them. Name one of its files.")
    # The log tells the rewards from numeric columns that a reward has added through `log_extra`.
    logged = {match[1] for entry in run.raw_log for key in entry if (match := re.fullmatch(r"rewards/(.+)/mean", key))}
    names = in_column_order(logged, usable)
    weights = {}
    for name in names:
        key = f"gd2po/weight/{name}"
        if values := [entry[key] for entry in run.raw_log if key in entry]:
            weights[name] = fmean(values)
    return LoggedRollouts(
        usable,
        names or None,
        read_recipe_settings(run.path),
        logged_weights=weights,
        repeated_files=len(files) - len(distinct),
        held_out_files=len(distinct) - len(training),
        history=[entry for entry in run.history if not is_evaluation(entry)],
    )


def _content_digest(path: Path) -> bytes:
    try:
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as parquet: {first_line(error)}") from None
    content = hashlib.sha256()
    for batch in table.select([name for name in table.column_names if name != "step"]).combine_chunks().to_batches():
        content.update(batch.serialize())
    return content.digest()
