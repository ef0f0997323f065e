"""Reads what a comparison knows of each folder: a run, a checkpoint or an evaluation."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from gd2po_trl.common.files import DamagedFile
from gd2po_trl.common.messages import UserError
from gd2po_trl.evaluation import intervals
from gd2po_trl.evaluation.folder import has_decoded
from gd2po_trl.evaluation.intervals import Estimate
from gd2po_trl.evaluation.scores import Scores, read_scores, read_set
from gd2po_trl.evaluation.verdict import (
    CALLS_FAILED,
    EARLIER_MODEL,
    GREEDY,
    NOT_HELD_OUT,
    ONLY_LOGGED,
    BoundResult,
    by_goal,
    judge_set,
    read_verdict,
)
from gd2po_trl.evaluation.with_transformers import name_decoding
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.reporting import history
from gd2po_trl.reporting.text_tables import join_words
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current
from gd2po_trl.runs.stored_run import (
    Cost,
    LoggedEvaluation,
    StoredRun,
    finite_numbers,
    is_evaluation,
    logged_evaluations,
    logged_rewards,
    read_run,
)
from gd2po_trl.runs.stored_settings import stored_goals

PromptKey = tuple[str, int]  # a digest, and how often it has come before in its set
Curve = dict[int, float]  # by step
TRAINING = "training"  # the name of the set that stands for the end of training


class Column(NamedTuple):
    """One reward on one evaluation set, or on the training data."""

    set: str
    reward: str

    def __str__(self) -> str:
        return f"{self.reward} on {self.set}"


class Measure(NamedTuple):
    """A reward's mean on one set, with its interval and each prompt's mean where those are known."""

    mean: float  # NaN where every call has failed
    interval: tuple[float, float] | None = None
    by_prompt: Mapping[PromptKey, float] = {}
    failed: float = 0.0  # the share of its calls that have failed
    unscored: float = 0.0  # the share that those have left without a score, and out of the mean
    std: float | None = None  # of the rollouts, where only a log tells of them

    @classmethod
    def of_prompts(cls, by_prompt: Mapping[PromptKey, float]) -> "Measure":
        """The mean of the prompts' means, with its interval over the prompts."""
        values = list(by_prompt.values())
        center, interval = (intervals.of_shares if are_shares(values) else intervals.of_reward)(values)
        return cls(math.nan if center is None else center, interval, by_prompt)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.interval)


@dataclass
class MeasuredSet:
    """One evaluation set of a candidate, or the end of its training."""

    measures: dict[str, Measure] = field(default_factory=dict)  # of the rewards that apply to it
    scores: Scores | None = None  # None where only means are stored
    doubt: str | None = None  # why it cannot show that a bound is met
    step: float = math.inf  # at which training evaluated it, if it did
    curves: dict[str, Curve] = field(default_factory=dict)  # by reward
    length: dict[str, Any] = field(default_factory=dict)  # of the completions
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # by reward, counts of completions and pass@k

    @property
    def prompts(self) -> list[PromptKey]:
        seen: defaultdict[str, Iterator[int]] = defaultdict(count)  # rows with one text may differ in an image
        return [(row.prompt, next(seen[row.prompt])) for row in self.scores.rows] if self.scores else []

    def add_scores(self, scores: Scores) -> None:
        """Measure the set by its stored scores. Failures that its summary has counted still stand."""
        self.scores = scores
        prompts = self.prompts
        for name in (name for name in scores.ranges if scores.applies(name).any()):
            values, failed = scores.of(name)
            means = zip(prompts, scores.row_means(name).tolist(), strict=True)
            measure = Measure.of_prompts({key: mean for key, mean in means if not math.isnan(mean)})
            calls = int((failed | ~np.isnan(values)).sum())
            summary = self.measures.get(name, measure)
            self.measures[name] = measure._replace(
                failed=summary.failed or int(failed.sum()) / calls,
                unscored=summary.unscored or int((failed & np.isnan(values)).sum()) / calls,
            )

    def judge(self, goals: Mapping[str, Goal], name: str, set_count: int) -> list[BoundResult]:
        """How the bounds stand on all of the set's prompts."""
        if not self.scores:
            return history.bounds_of_means(goals, name, self.measures, self.doubt or ONLY_LOGGED)
        results = []
        for result in judge_set(goals, name, self.scores, set_count):
            if (failed := self.measures[result.reward].failed) and not self.scores.of(result.reward)[1].any():
                result = replace(result.doubted(CALLS_FAILED), failed_share=failed)  # on prompts that are not known
            results.append(result.doubted(self.doubt))
        return results


@dataclass(eq=False)
class Candidate:
    """One run, checkpoint or evaluation in a comparison: its settings, its cost and its measured rewards."""

    name: str  # as it was given
    settings: dict[str, Any]
    cost: Cost
    goals: dict[str, Goal]
    is_checkpoint: bool = False
    weights: dict[str, float] = field(default_factory=dict)  # of the rewards for which they are known
    held_out: dict[str, MeasuredSet] = field(default_factory=dict)
    training: MeasuredSet = field(default_factory=lambda: MeasuredSet(doubt=NOT_HELD_OUT))
    notes: list[str] = field(default_factory=list)
    # A `Comparison` fills these in.
    compared: dict[Column, Measure] = field(default_factory=dict)  # on the columns and prompts that all candidates have
    results: list[BoundResult] = field(default_factory=list)  # of the comparison's bounds, on all of its `own_sets`

    @property
    def seed(self) -> int | None:
        return seed if type(seed := self.settings.get("seed")) is int else None

    @property
    def own_sets(self) -> dict[str, MeasuredSet]:
        """The sets on which its bounds are judged."""
        return self.held_out or {TRAINING: self.training}

    @property
    def meets_bounds(self) -> bool:
        return all(result.verdict == "pass" for result in self.results)

    @property
    def is_undecided(self) -> bool:
        return not self.meets_bounds and all(result.verdict != "fail" for result in self.results)

    def results_by_goal(self) -> dict[Column, list[BoundResult]]:
        """Its results on each slice, the worst first. Each column has a goal's name in place of a reward's."""
        grouped: dict[Column, list[BoundResult]] = {}
        for result in sorted(by_goal(self.results), key=lambda result: result.set):
            grouped.setdefault(Column(result.set, result.goal), []).append(result)
        return {column: sorted(slices, key=lambda result: result.severity) for column, slices in grouped.items()}


def read_candidates(names: Sequence[str], output_dir: Path) -> list[Candidate]:
    """Read each folder once, and pass over an earlier report's, which a pattern such as runs/* may bring."""
    candidates = []
    folders: dict[Path, str] = {}
    for name in names:
        folders.setdefault(Path(name).resolve(), name)
    for folder, name in folders.items():
        if candidate := _read(name, Path(name)):
            candidates.append(candidate)
        elif folder != output_dir.resolve() or len(folders) == 1:
            raise UserError(_why_no_results(name))
    # Checkpoints from before the first evaluation would make the whole comparison one of training rewards.
    early = [each for each in candidates if each.is_checkpoint and not each.held_out]
    if early and (others := [each for each in candidates if each not in early]) and all(o.held_out for o in others):
        left_out = join_words(each.name for each in early)
        others[0].notes.append(f"Left out, since there was no evaluation yet: {left_out}.")
        return others
    return candidates


def _read(name: str, folder: Path) -> Candidate | None:
    has_results = (folder / layout.METRICS).is_file()
    if not (folder.is_dir() and (run := read_run(folder)).has_log):
        return _from_evaluation(name, folder) if has_results else None
    candidate = _from_run(name, run)
    if not (has_results and has_decoded(folder)):
        return candidate
    if candidate.held_out:
        candidate.notes.append(f"{name} is measured by its evaluations in training, and not by its {layout.METRICS}.")
        return candidate
    return replace(_from_evaluation(name, folder), training=candidate.training)


def _why_no_results(name: str) -> str:
    """The error message for a path that holds neither a run nor a finished evaluation."""
    folder = Path(name)
    if not folder.is_dir():
        return f"{name} is no folder. Give the output_dir of a run or of an evaluation, or a checkpoint."
    if has_decoded(folder):
        return f"The evaluation in {name} has not finished: it has no {layout.METRICS}. Run its command again."
    if inner := layout.matching(folder, [f"*/{layout.TRAINER_STATE}", f"*/{layout.METRICS}"]):
        return f"{name} is no run, but {inner[0].parent} is. Did you mean {folder / '*'}?"
    return (
        f"{name} has neither a {layout.TRAINER_STATE}, of its own or in a checkpoint, nor an evaluation's "
        f"{layout.METRICS}. With plain TRL, trainer.save_state() writes the first."
    )


def _from_evaluation(name: str, folder: Path) -> Candidate:
    """Read an evaluation, with the settings and cost of the run that has made its model."""
    metrics, generation = read_current(folder / layout.METRICS), read_current(folder / layout.GENERATION)
    try:
        run = metrics.get("run", {})
        settings = {"model": metrics.get("model", generation.get("model")), **run.get("settings", {})}
        settings["training run"] = "recorded" if run else "none recorded"
        settings |= {"decoding": metrics.get("decoding", "greedy"), "samples": metrics["samples"]}
        settings |= {f"evaluation's {key}": generation.get(key) for key in ("dtype", "max_new_tokens", "generation")}
        cost = Cost(*map(finite_numbers(run.get("cost")).get, Cost._fields))
        doubt = None if metrics["decoded_as_in_training"] else GREEDY
        sets = {each: _reported_set(entry, metrics["samples"], doubt) for each, entry in metrics["sets"].items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DamagedFile(f"{folder / layout.METRICS} is damaged, or was not written by gd2po eval.") from None
    for set_name, scores in read_scores(folder / layout.SCORES).items():
        sets.setdefault(set_name, MeasuredSet(doubt=doubt)).add_scores(scores)
    weights = finite_numbers(metrics.get("reward_weights"))
    return Candidate(name, settings, cost, parse_goals(stored_goals(metrics)), weights=weights, held_out=sets)


def _reported_set(reported: Mapping[str, Any], samples: int, doubt: str | None) -> MeasuredSet:
    """A set as metrics.json summarizes it."""
    result = MeasuredSet(doubt=doubt, length=finite_numbers(reported.get("length")))
    for name, entry in reported["rewards"].items():
        missing, failed, unscored = (int(entry.get(key, 0)) for key in ("missing", "failed", "unscored"))
        calls = max(reported["rows"] * samples - missing + unscored, 1)
        if entry["mean"] is not None or failed:
            mean = math.nan if entry["mean"] is None else float(entry["mean"])
            interval = entry["interval"] and (float(entry["interval"][0]), float(entry["interval"][1]))
            result.measures[name] = Measure(mean, interval, failed=failed / calls, unscored=unscored / calls)
        pass_at = finite_numbers({k: at["mean"] for k, at in entry.get("pass_at", {}).items()})
        result.details[name] = {"missing": missing, "failed": failed}
        if len(pass_at) > 1:
            result.details[name]["pass_at"] = pass_at
    return result


def _from_run(name: str, run: StoredRun) -> Candidate:
    """Read a run, measured by its verdict or its last evaluation of each set, and by the end of its training."""
    settings = dict(run.settings)
    if temperature := finite_numbers(settings).get("temperature"):
        settings["decoding"] = name_decoding(temperature)
    candidate = Candidate(name, settings, run.cost, parse_goals(stored_goals(settings)), run.is_checkpoint)
    candidate.training, candidate.held_out = _end_of_training(run), _last_evaluations(run)
    if not (run.is_checkpoint or run.unfinished) and (run.folder / layout.VERDICT).is_file():
        for set_name in read_verdict(run.folder / layout.VERDICT).means:
            if scores := read_set(layout.verdict_scores_file(run.folder, set_name)):
                curves = candidate.held_out.get(set_name, MeasuredSet()).curves
                candidate.held_out[set_name] = MeasuredSet(curves=curves)
                candidate.held_out[set_name].add_scores(scores)
    _add_weights(candidate, run)

    if run.unfinished:
        candidate.notes.append(f"{name} has not finished: it is at {run.unfinished}.")
    elif run.history and run.model_step < run.history[-1]["step"]:
        candidate.notes.append(f"{name} has kept the model of step {run.model_step}. Its cost is of all its steps.")
    if (oldest := min(each.step for each in candidate.own_sets.values())) < run.model_step:
        candidate.notes.append(f"{name} was last evaluated at step {oldest}, before its step {run.model_step}.")
    held_out = [each.scores.slices for each in candidate.held_out.values() if each.scores]
    trained = history.bounds_at_the_end(candidate.goals, run.history, run.model_step) if any(held_out) else []
    unseen = (each for each in trained if each.per and not any(each.slice in s.get(each.per, ()) for s in held_out))
    if slices := dict.fromkeys(f"{each.per} {each.slice!r}" for each in unseen):
        candidate.notes.append(f"Nothing is shown of {join_words(slices)} in {name}, which only its training had.")
    return candidate


def _end_of_training(run: StoredRun) -> MeasuredSet:
    """A run's training rewards, measured over the last tenth of the steps that have led to its model."""
    training = MeasuredSet(doubt=NOT_HELD_OUT)
    entries = [entry for entry in run.history if not is_evaluation(entry)]
    training.curves = {reward: dict(points) for (_, reward), points in history.reward_curves(entries).items()}
    for reward in dict.fromkeys(reward for entry in entries for reward in logged_rewards(entry)):
        if recent := history.end_of_training(entries, run.model_step, f"rewards/{reward}"):
            mean, interval = history.mean_over_rows(recent)
            failed, unscored = fmean(each.failed for each in recent), fmean(each.unscored for each in recent)
            training.measures[reward] = Measure(math.nan if mean is None else mean, interval, {}, failed, unscored)
    return training


def _last_evaluations(run: StoredRun) -> dict[str, MeasuredSet]:
    """Each evaluation set, measured by its last evaluation up to the model's step."""

    def prompts_of(evaluation: LoggedEvaluation) -> list[str] | None:
        scores = read_set(run.folder / evaluation.scores_file)
        return sorted(row.prompt for row in scores.rows) if scores else None

    ends = [place for place, entry in enumerate(run.history) if "train_runtime" in entry]
    after_training = run.history[ends[-1] :] if ends else []
    last: dict[str, LoggedEvaluation] = {}
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    for each in logged_evaluations(run.history):
        name = each.set or layout.UNNAMED_SET
        if each.step == run.history[-1]["step"] and each.entry in after_training:  # of the final model
            names = (name if number == 1 else f"{name} {number}" for number in count(1))  # its prompts may be others
            name = next(n for n in names if n not in last or prompts_of(last[n]) == prompts_of(each))
            each = each._replace(step=run.model_step)
        for reward, logged in each.rewards.items():
            if logged.mean is not None:
                curves[name].setdefault(reward, {})[each.step] = logged.mean
        if 0 < each.step <= run.model_step:  # that of step 0 tells nothing of the training
            last[name] = each
    return {name: _logged_set(run, each, curves[name]) for name, each in last.items()}


def _logged_set(run: StoredRun, evaluation: LoggedEvaluation, curves: dict[str, Curve]) -> MeasuredSet:
    """A set as one evaluation in a run's log has it, with its stored scores if there are any."""
    doubt = EARLIER_MODEL if evaluation.step < run.model_step else None
    result = MeasuredSet(doubt=doubt, step=evaluation.step, curves=curves)
    for reward, logged in evaluation.rewards.items():
        mean = math.nan if logged.mean is None else logged.mean
        result.measures[reward] = Measure(mean, failed=logged.failed, unscored=logged.unscored, std=logged.std)
    lengths = {key.rpartition("_completions/")[2]: value for key, value in evaluation.entry.items()}
    result.length = finite_numbers({"mean": lengths.get("mean_length"), "cut_off": lengths.get("clipped_ratio")})
    if scores := read_set(run.folder / evaluation.scores_file):
        result.add_scores(scores)
    return result


def _add_weights(candidate: Candidate, run: StoredRun) -> None:
    names = {name for each in (candidate.training, *candidate.held_out.values()) for name in each.curves}
    given = run.settings.get("reward_weights")
    weights = list(finite_numbers(dict(enumerate(given))).values()) if isinstance(given, list) else []
    order = run.reward_order(names)
    if len(set(weights)) <= 1:
        candidate.weights = dict.fromkeys(order or sorted(names), weights[0] if weights else 1.0)
    elif order:
        candidate.weights = dict(zip(order, weights, strict=False))
    else:
        candidate.notes.append(
            f"{candidate.name} does not record which reward has which of the weights {weights}. In --reward_goals, "
            "{NAME: {weight: -1}} marks a cost."
        )


def are_shares(values: Collection[float]) -> bool:
    """Whether a reward seems to be pass or fail, as far as each prompt's mean can tell."""
    return all(0 <= value <= 1 for value in values) and any(value in (0, 1) for value in values)
