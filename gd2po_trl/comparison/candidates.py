"""Reads what a comparison knows of each folder: a run, a checkpoint or an evaluation."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    judge_set,
    read_verdict,
)
from gd2po_trl.evaluation.with_transformers import name_decoding
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.reporting.history import bounds_at_the_end, bounds_of_means, end_of_training, reward_means
from gd2po_trl.runs import layout
from gd2po_trl.runs.migrations import read_current
from gd2po_trl.runs.stored_run import (
    Cost,
    LoggedEvaluation,
    LoggedReward,
    StoredRun,
    finite_numbers,
    is_evaluation,
    logged_evaluations,
    logged_rewards,
    read_run,
)
from gd2po_trl.runs.stored_settings import stored_goals

PromptKey = tuple[str, int]  # a digest, and how often it has come before in its set
Curve = dict[float, float]  # by step
TRAINING = "training"  # the name of the set that stands for the end of training
_MOST_NAMED = 12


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
        center, interval = (intervals.of_shares if _are_shares(values) else intervals.of_reward)(values)
        return cls(math.nan if center is None else center, interval, by_prompt)

    @property
    def is_share(self) -> bool:
        return _are_shares(self.by_prompt.values())

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.mean, self.interval)


@dataclass
class MeasuredSet:
    """One evaluation set of a candidate, or the end of its training."""

    measures: dict[str, Measure] = field(default_factory=dict)  # of the rewards that apply to it
    scores: Scores | None = None  # None where only means are stored
    doubt: str | None = None  # why it cannot show that a bound is met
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
            calls = int((failed | ~np.isnan(values)).sum())
            summary = self.measures.get(name, Measure(0))
            self.measures[name] = Measure.of_prompts(
                {key: mean for key, mean in means if not math.isnan(mean)}
            )._replace(
                failed=summary.failed or int(failed.sum()) / calls,
                unscored=summary.unscored or int((failed & np.isnan(values)).sum()) / calls,
            )

    def judge(self, goals: Mapping[str, Goal], name: str, set_count: int) -> list[BoundResult]:
        """How the bounds stand on all of the set's prompts."""
        if not self.scores:
            return bounds_of_means(goals, name, self.measures, self.doubt or ONLY_LOGGED)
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

    @property
    def seed(self) -> int | None:
        return seed if type(seed := self.settings.get("seed")) is int else None

    @property
    def own_sets(self) -> dict[str, MeasuredSet]:
        """The sets on which its bounds are judged."""
        return self.held_out or {TRAINING: self.training}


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
        result.details[name] = {"missing": missing, "failed": failed} | (
            {"pass_at": pass_at} if len(pass_at) > 1 else {}
        )
    return result


def _from_run(name: str, run: StoredRun) -> Candidate:
    """Read a run, measured by its verdict or its last evaluation of each set, and by the end of its training."""
    settings = dict(run.settings)
    if temperature := finite_numbers(settings).get("temperature"):
        settings["decoding"] = name_decoding(temperature)
    candidate = Candidate(name, settings, run.cost, parse_goals(stored_goals(settings)), run.is_checkpoint)
    _add_end_of_training(candidate.training, run)
    steps = _add_evaluations(candidate.held_out, run)
    if not (run.is_checkpoint or run.unfinished) and (run.folder / layout.VERDICT).is_file():
        for set_name in read_verdict(run.folder / layout.VERDICT).means:
            if scores := read_set(layout.verdict_scores_file(run.folder, set_name)):
                curves = candidate.held_out.get(set_name, MeasuredSet()).curves
                candidate.held_out[set_name] = MeasuredSet(curves=curves)
                candidate.held_out[set_name].add_scores(scores)
                steps.pop(set_name, None)
    _add_weights(candidate, run)

    if run.unfinished:
        candidate.notes.append(f"{name} has not finished: it is at {run.unfinished}.")
    elif run.history and run.model_step < run.history[-1]["step"]:
        candidate.notes.append(f"{name} has kept the model of step {run.model_step}. Its cost is of all its steps.")
    if steps and (oldest := min(steps.values())) < run.model_step:
        candidate.notes.append(f"{name} was last evaluated at step {oldest}, before its step {run.model_step}.")
    held_out = [each.scores.slices for each in candidate.held_out.values() if each.scores]
    trained = bounds_at_the_end(candidate.goals, run.history, run.model_step) if any(held_out) else []
    unseen = (each for each in trained if each.per and not any(each.slice in s.get(each.per, ()) for s in held_out))
    if slices := list(dict.fromkeys(f"{each.per} {each.slice!r}" for each in unseen)):
        candidate.notes.append(f"Nothing is shown of {join_some(slices)} in {name}, which only its training had.")
    return candidate


def _add_end_of_training(training: MeasuredSet, run: StoredRun) -> None:
    points: dict[str, list[tuple[float, LoggedReward]]] = {}
    for entry in (entry for entry in run.history if not is_evaluation(entry)):
        for reward, logged in logged_rewards(entry).items():
            if logged.mean is not None:
                training.curves.setdefault(reward, {})[entry["step"]] = logged.mean
            if entry["step"] <= run.model_step:
                points.setdefault(reward, []).append((entry["step"], logged))
    for reward, of_reward in points.items():
        recent = end_of_training(of_reward, run.model_step)
        scored = [(each.mean, each.rows) for each in recent if each.mean is not None]
        training.measures[reward] = (_mean_over_rows(scored) if scored else Measure(math.nan))._replace(
            failed=fmean(each.failed for each in recent), unscored=fmean(each.unscored for each in recent)
        )


def _mean_over_rows(entries: list[tuple[float, float]]) -> Measure:
    """The mean of log entries, given as (mean, rows), with a ratio estimator's interval over those entries."""
    means, rows = zip(*entries, strict=True)
    center = fmean(means, rows)
    usual_rows = fmean(rows)
    linearized = [center + (mean - center) * size / usual_rows for mean, size in entries]
    return Measure(center, intervals.mean(linearized).interval)


def _add_evaluations(sets: dict[str, MeasuredSet], run: StoredRun) -> dict[str, int]:
    """Add the last evaluation of each set up to the model's step, and return those steps."""

    def prompts_of(evaluation: LoggedEvaluation) -> list[str] | None:
        scores = read_set(run.folder / evaluation.scores_file)
        return sorted(row.prompt for row in scores.rows) if scores else None

    ended = max(
        (place for place, entry in enumerate(run.history) if "train_runtime" in entry), default=len(run.history)
    )
    last: dict[str, LoggedEvaluation] = {}
    curves: dict[str, dict[str, Curve]] = defaultdict(dict)
    for each in logged_evaluations(run.history):
        name = each.set or layout.UNNAMED_SET
        if each.step == run.history[-1]["step"] and each.entry in run.history[ended:]:  # of the final model
            names = (name if number == 1 else f"{name} {number}" for number in count(1))  # its prompts may be others
            name = next(n for n in names if n not in last or prompts_of(last[n]) == prompts_of(each))
            each = each._replace(step=run.model_step)
        for (_, reward), mean in reward_means(each.entry).items():
            curves[name].setdefault(reward, {})[each.step] = mean
        if 0 < each.step <= run.model_step:  # that of step 0 tells nothing of the training
            last[name] = each
    for name, each in last.items():
        sets[name] = MeasuredSet(doubt=EARLIER_MODEL if each.step < run.model_step else None, curves=curves[name])
        for reward, logged in each.rewards.items():
            mean = math.nan if logged.mean is None else logged.mean
            sets[name].measures[reward] = Measure(mean, failed=logged.failed, unscored=logged.unscored, std=logged.std)
        lengths = {key.rpartition("_completions/")[2]: value for key, value in each.entry.items()}
        sets[name].length = finite_numbers(
            {"mean": lengths.get("mean_length"), "cut_off": lengths.get("clipped_ratio")}
        )
        if scores := read_set(run.folder / each.scores_file):
            sets[name].add_scores(scores)
    return {name: each.step for name, each in last.items()}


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


def _are_shares(values: Collection[float]) -> bool:
    """Whether a reward seems to be pass or fail, as far as each prompt's mean can tell."""
    return all(0 <= value <= 1 for value in values) and any(value in (0, 1) for value in values)


def join_words(words: Iterable[str]) -> str:
    """Join words as a sentence does: "a, b and c"."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def join_some(names: Sequence[str]) -> str:
    """Join names as `join_words` does, and only count those after the first dozen."""
    rest = len(names) - _MOST_NAMED
    return join_words([*names[:_MOST_NAMED], f"{rest:,} more"] if rest > 1 else names)
