"""Reads the log, cost and logged rollouts of a run, ours or plain TRL's, from its folder or a checkpoint."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from gd2po_trl.common.files import DamagedFile, read_json
from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.runs import layout
from gd2po_trl.runs.layout import TRAINER_STATE
from gd2po_trl.runs.stored_settings import read_recipe_settings, read_settings, stored_goals

Entry = dict[str, float]
_REWARD_METRIC = re.compile(r"(?![^/]*bounds/)((?:eval_(?:.*?_)??)?rewards/(.+))/(?:mean|failed)")
FAILED_REWARDS = "failed_rewards"  # a column of sampled rollouts: the rewards whose failed call has left no score


class Cost(NamedTuple):
    """What training has cost, without its evaluations. A part is None where the log does not tell."""

    generated_tokens: float | None = None
    update_tokens: float | None = None
    seconds: float | None = None

    @classmethod
    def combine(cls, costs: Iterable["Cost"], reduce: Callable[[tuple[float, ...]], float]) -> "Cost":
        """Reduce each part over `costs`. One that any of them lacks is None."""
        return cls(*(None if None in values else reduce(values) for values in zip(*costs, strict=True)))


@dataclass(frozen=True)
class StoredRun:
    """A run as its files record it. A damaged settings file is an error only once it is needed."""

    path: Path  # the run's folder or a checkpoint, as it was given
    log_folder: Path | None  # the folder or checkpoint with the newest trainer state
    state: dict[str, Any]  # empty where there is none

    @property
    def has_log(self) -> bool:
        """Whether a trainer state was found. Without it, `path` is not known to be a run."""
        return self.log_folder is not None

    @property
    def is_checkpoint(self) -> bool:
        return layout.is_checkpoint(self.path.resolve())

    @property
    def folder(self) -> Path:
        """The run's own folder, also where `path` is one of its checkpoints."""
        return self.path.resolve().parent if self.is_checkpoint else self.path

    @property
    def raw_log(self) -> list[Any]:
        return self.state.get("log_history", [])

    @cached_property
    def history(self) -> list[Entry]:
        """The finite numbers of each log entry that has a step."""
        return [numbers for entry in self.raw_log if "step" in (numbers := finite_numbers(entry))]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The run's settings, and under "checkpoint" the step of an unfinished run or a checkpoint, or "final"."""
        assert self.log_folder
        checkpoint = self.state["global_step"] if self.is_checkpoint or self.unfinished else "final"
        return {**read_settings(self.folder, self.log_folder), "checkpoint": checkpoint}

    @property
    def unfinished(self) -> str | None:
        """How far an unfinished run has come, such as "step 40 of 100"."""
        step = self.state["global_step"]
        planned = finite_numbers(self.state).get("max_steps", 0)
        has_ended = any("train_runtime" in entry and entry["step"] == step for entry in self.history)
        return None if self.is_checkpoint or has_ended or step >= planned else f"step {step} of {planned}"

    @cached_property
    def model_step(self) -> int:
        """The step of the weights that `path` stands for: the best one's, where the run has kept those."""
        best = layout.best_step(self.state.get("best_model_checkpoint"))
        has_kept_best = self.settings["checkpoint"] == "final" and self.settings.get("load_best_model_at_end")
        return best if has_kept_best and best is not None else self.state["global_step"]

    @property
    def cost(self) -> Cost:
        """The tokens and seconds of training, summed over the log."""
        spent = []
        step = tokens = 0.0
        for entry in self.history:
            if entry.keys() & {"num_tokens", "step_time", "gd2po/update_tokens"}:
                sampled = entry.get("num_tokens", tokens) - tokens  # only a new generation batch logs num_tokens
                spent.append(_cost_of(entry, entry["step"] - step, sampled, self.settings))
                step = entry["step"]
                tokens += sampled
        total = Cost.combine(spent, lambda values: sum(filter(None, values)))
        runtimes = [entry["train_runtime"] for entry in self.history if "train_runtime" in entry]
        return total._replace(seconds=total.seconds or sum(runtimes) or None)

    def reward_order(self, names: Collection[str]) -> list[str]:
        """The rewards `names` in the order of their weights, which a saved log has lost. Empty where it is unknown."""
        if isinstance(described := self.settings.get("rewards"), list):
            return [name for each in described for name in sorted(names) if str(each).startswith(f"{name}: ")]
        return in_column_order(names, layout.training_tables(self.folder / layout.COMPLETION_TABLES))


def read_run(path: Path) -> StoredRun:
    """Read the run in a folder or a checkpoint. Any folder can be read, so check the result's `has_log`."""
    places = [place for place in (path, *layout.list_checkpoints(path)) if (place / TRAINER_STATE).is_file()]
    # The folder's own log is older than a checkpoint's while a finished run is trained further.
    states = {place: _read_state(place) for place in places[:3]}
    newest = max(filter(states.get, states), key=lambda place: states[place]["global_step"], default=None)
    for place in (place for place, state in states.items() if not state):
        damage = f"{place / TRAINER_STATE} is damaged, or no trainer's log: it has no list of log_history."
        if newest is None:
            raise DamagedFile(damage)
        logger.warning(f"{damage} The log in {newest} is read instead.")
    return StoredRun(path, newest, states[newest] if newest else {})


def in_column_order(names: Collection[str], tables: Iterable[Path]) -> list[str]:
    """The rewards `names` as the first readable completions table orders them, which is the order of their weights."""
    for path in tables:
        with suppress(pyarrow.ArrowException, OSError):
            return [name for name in pyarrow.parquet.read_schema(path).names if name in names]
    return []


def is_evaluation(entry: Mapping[str, Any]) -> bool:
    """Whether a log entry holds an evaluation's metrics, and not a training step's."""
    return any(key.startswith("eval_") for key in entry)


class LoggedReward(NamedTuple):
    """One reward in one log entry."""

    mean: float | None  # None where no row has a value
    rows: float  # that have a value, or 1 where that is not logged
    std: float | None
    failed: float  # the share of its calls that have failed
    unscored: float  # the share that those failures have left without a score

    @classmethod
    def of(cls, entry: Mapping[str, Any], prefix: str) -> "LoggedReward":
        """Read the metrics under `prefix`, such as "eval_rewards/correct"."""
        found = finite_numbers({name: entry.get(f"{prefix}/{name}") for name in cls._fields})
        failed = found.get("failed", 0.0)
        return cls(found.get("mean"), found.get("rows", 1.0), found.get("std"), failed, found.get("unscored", failed))


def logged_rewards(entry: Mapping[str, Any]) -> dict[str, LoggedReward]:
    """The rewards in a log entry, including one that has no mean because all its calls failed."""
    matches = filter(None, map(_REWARD_METRIC.fullmatch, entry))
    found = {match[2]: LoggedReward.of(entry, match[1]) for match in matches}
    return {name: logged for name, logged in found.items() if logged.mean is not None or logged.failed}


def evaluation_prefix(entry: Mapping[str, Any]) -> str:
    """The prefix of an evaluation's metrics, from its runtime's key: plain TRL's reward keys do not name the set."""
    return next((key.removesuffix("_runtime") for key in entry if key.endswith("_runtime")), "eval")


class LoggedEvaluation(NamedTuple):
    """The evaluation of one set in a trainer's log."""

    entry: Mapping[str, Any]
    step: int
    set: str  # empty where the set has no name
    scores_file: str  # within the run's folder. Plain TRL writes none

    @property
    def rewards(self) -> dict[str, LoggedReward]:
        return logged_rewards(self.entry)


def logged_evaluations(history: Iterable[Mapping[str, Any]]) -> list[LoggedEvaluation]:
    """The evaluations in a trainer's log, in their order."""
    repeats: Counter[tuple[str, int]] = Counter()
    found = []
    for entry in (entry for entry in history if is_evaluation(entry) and logged_rewards(entry)):
        prefix, step = evaluation_prefix(entry), int(entry["step"])
        repeats[prefix, step] += 1
        path = layout.scores_file(prefix, step, repeats[prefix, step])
        found.append(LoggedEvaluation(entry, step, layout.set_name(prefix), path))
    return found


def finite_numbers(entry: object) -> Entry:
    """The items of a dict whose values are finite numbers. Anything but a dict has none."""
    items = entry.items() if isinstance(entry, dict) else ()
    return {
        key: value
        for key, value in items
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
    }


def _read_state(place: Path) -> dict[str, Any]:
    """The trainer state in `place`, which is empty where it is damaged."""
    try:
        state = read_json(place / TRAINER_STATE) or {}
    except DamagedFile:
        return {}
    if not isinstance(log := state.get("log_history"), list):
        return {}
    if type(state.get("global_step")) is not int:
        state["global_step"] = int(max((finite_numbers(entry).get("step", 0) for entry in log), default=0))
    return state


def _cost_of(entry: Entry, steps: float, sampled: float, settings: dict[str, Any]) -> Cost:
    """The cost of a log entry, which holds means over the last `steps` steps, in which `sampled` tokens were added."""
    seconds = steps * entry.get("step_time", entry.get("perf/step_s", entry.get("perf/fwd_bwd_s", 0)))
    if "gd2po/update_tokens" in entry:
        return Cost(steps * entry.get("gd2po/generated_tokens", 0), steps * entry["gd2po/update_tokens"], seconds)
    if "perf/fwd_bwd_s" in entry:  # the async trainer counts only what it computes
        return Cost(None, sampled, seconds)
    given = finite_numbers(settings)
    micro_steps_a_batch = given.get("steps_per_generation", 1) * given.get("num_iterations", 1) or 1
    batches = max(steps * given.get("gradient_accumulation_steps", 1) / micro_steps_a_batch, 1)
    rollouts = batches * given.get("generation_batch_size", math.nan)
    generated = rollouts * entry.get("completions/mean_length", math.nan) if sampled else 0
    computed = sampled * given.get("num_iterations", 1) * (1 - entry.get("gd2po/tokens_saved", 0))
    return Cost(None if math.isnan(generated) else generated, computed, seconds)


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
