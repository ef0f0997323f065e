"""Turns a training run's log and held-out scores into a candidate of a comparison."""

import math
from itertools import count
from statistics import fmean
from typing import Any

from gd2po_trl.comparison.candidate import LENGTH, TRAINING, Candidate, Column, Measure
from gd2po_trl.comparison.shared_measures import join_some
from gd2po_trl.evaluation import intervals
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import EARLIER_MODEL, NOT_HELD_OUT, Measured
from gd2po_trl.reporting.history import end_of_training, reward_curves, reward_means, standings
from gd2po_trl.runs import held_out, layout
from gd2po_trl.runs.evaluation_folder import describe_decoding
from gd2po_trl.runs.stored_run import Entry, StoredRun, finite_numbers, is_evaluation, logged_rewards
from gd2po_trl.runs.stored_settings import stored_goals
from gd2po_trl.runs.verdict_file import read_verdict


def from_run(name: str, run: StoredRun) -> Candidate:
    """Read a run as a candidate, measured by its last evaluation of each set and by the end of its training."""
    settings = dict(run.settings)
    if temperature := finite_numbers(settings).get("temperature"):
        settings["decoding"] = describe_decoding(temperature)
    candidate = Candidate(name, settings, run.cost, parse_goals(stored_goals(settings)), run.is_checkpoint)
    curves = reward_curves(run.history).items()
    candidate.training_curves = {reward: dict(points) for (set_name, reward), points in curves if set_name is None}
    _add_end_of_training(candidate, run)
    oldest = _add_evaluations(candidate, run)
    if _add_verdict(candidate, run):
        oldest = run.model_step
    _add_weights(candidate, run)

    if run.unfinished:
        candidate.notes.append(f"{name} has not finished: it is at {run.unfinished}.")
    elif run.history and run.model_step < run.history[-1]["step"]:
        candidate.notes.append(f"{name} has kept the model of step {run.model_step}. Its cost is of all its steps.")
    if oldest < run.model_step:
        candidate.notes.append(f"{name} was last evaluated at step {oldest:g}, before its step {run.model_step}.")
    if candidate.held_out and any(goal.per for goal in candidate.goals.values()):
        rows = standings(candidate.goals, run.history, run.model_step, group_size=1)
        checks = (row.check for row in rows if row.check.limits.obstacle == NOT_HELD_OUT and row.check.slice)
        unseen = list(dict.fromkeys(f"{check.goal.per} {check.slice!r}" for check in checks))
        if unseen and len({row.check.slice for row in rows}) > len(unseen):
            candidate.notes.append(f"Nothing is shown of {join_some(unseen)} in {name}, which only its training had.")
    return candidate


def _add_end_of_training(candidate: Candidate, run: StoredRun) -> None:
    points: dict[Column, list[tuple[float, Measured]]] = {}
    for entry in run.history:
        if not is_evaluation(entry) and entry["step"] <= run.model_step:
            for reward, measured in logged_rewards(entry).items():
                points.setdefault(Column(TRAINING, reward), []).append((entry["step"], measured))
    for column, of_reward in points.items():
        recent = end_of_training(of_reward, run.model_step)
        if scored := [(each.mean, each.rows) for each in recent if each.mean is not None]:
            candidate.end_of_training[column] = _mean_over_rows(scored)._replace(obstacle=NOT_HELD_OUT)
            candidate.prompt_counts[TRAINING] = len(scored)  # the log entries, over which its interval is
        candidate.add_unscored(candidate.end_of_training, {column: fmean(each.unscored for each in recent)})


def _mean_over_rows(entries: list[tuple[float, float]]) -> Measure:
    """The mean of log entries, given as (mean, rows), with a ratio estimator's interval over those entries."""
    means, rows = zip(*entries, strict=True)
    center = fmean(means, rows)
    usual_rows = fmean(rows)
    linearized = [center + (mean - center) * size / usual_rows for mean, size in entries]
    return Measure(center, intervals.mean(linearized).interval)


def _add_evaluations(candidate: Candidate, run: StoredRun) -> float:
    """Add the run's evaluations, and return the step of the oldest one by which its model is measured."""
    last: dict[str, int] = {}  # by set, a place in the log
    steps = {}
    ended_at = None
    for place, entry in enumerate(run.history):
        ended_at = entry["step"] if "train_runtime" in entry else ended_at
        if not (is_evaluation(entry) and logged_rewards(entry)):
            continue
        name = layout.set_name(_prefix_of(entry)) or layout.UNNAMED_SET
        step = entry["step"]
        if step == ended_at == run.history[-1]["step"]:  # of the final model, and perhaps on other prompts
            names = (name if number == 1 else f"{name} {number}" for number in count(1))
            name = next(each for each in names if each not in last or _is_same_set(run, last[each], place))
            step = run.model_step
        for (_, reward), mean in reward_means(entry).items():
            candidate.held_out_curves.setdefault(Column(name, reward), {})[step] = mean
        if 0 < step <= run.model_step:  # that of step 0 tells nothing of the training
            last[name] = place
            steps[name] = step
    for name, place in last.items():
        _add_evaluation(candidate, run, name, place)
        shares = {Column(name, reward): each.unscored for reward, each in logged_rewards(run.history[place]).items()}
        candidate.add_unscored(candidate.held_out, shares)
        candidate.details |= _details(run.history[place], name)
        if steps[name] < run.model_step:
            candidate.add_obstacle(name, EARLIER_MODEL)
    return min(steps.values(), default=run.model_step)


def _add_verdict(candidate: Candidate, run: StoredRun) -> bool:
    """Measure a finished run by the scores behind its verdict, and return whether it has them."""
    path = run.folder / layout.VERDICT
    if run.is_checkpoint or run.unfinished or not path.is_file():
        return False
    stored = {
        name: held_out.read_scores(layout.verdict_scores_file(run.folder, name)) for name in read_verdict(path)[0].means
    }
    for name, scores in stored.items():
        if scores:
            candidate.held_out = {column: each for column, each in candidate.held_out.items() if column.set != name}
            candidate.details.pop(Column(name, LENGTH), None)
            candidate.add_scores(name, scores.prompts, evidence := scores.evidence())
            shares = {Column(name, reward): fmean(row.failed for row in each.rows) for reward, each in evidence.items()}
            candidate.add_unscored(candidate.held_out, shares)
    return any(stored.values())


def _details(entry: Entry, set_name: str) -> dict[Column, dict[str, Any]]:
    """The length of an evaluation's completions, in the words of `eval rewards`. Plain TRL's keys name no set."""
    prefix = next((each for each in (_prefix_of(entry), "eval") if f"{each}_completions/mean_length" in entry), None)
    length = {
        "mean": entry.get(f"{prefix}_completions/mean_length"),
        "cut_off": entry.get(f"{prefix}_completions/clipped_ratio"),
    }
    return {Column(set_name, LENGTH): length} if prefix else {}


def _scores_of(run: StoredRun, place: int) -> held_out.PromptScores | None:
    entry = run.history[place]
    path = layout.scores_file(run.folder, _prefix_of(entry), int(entry["step"]), run.history[:place])
    return held_out.read_scores(path)


def _prompts_in(entry: Entry) -> int:
    prefix = _prefix_of(entry)
    return round(min(entry.get(f"{prefix}_runtime", 0) * entry.get(f"{prefix}_samples_per_second", 0), 1e9))


def _is_same_set(run: StoredRun, first: int, second: int) -> bool:
    ours, theirs = _scores_of(run, first), _scores_of(run, second)
    if ours and theirs:
        return sorted(ours.prompts) == sorted(theirs.prompts)
    return math.isclose(_prompts_in(run.history[first]), _prompts_in(run.history[second]), rel_tol=0.01)


def _prefix_of(entry: Entry) -> str:
    """The prefix of an evaluation's metrics, from its runtime's key: plain TRL's reward keys do not name the set."""
    named = next((set_name for set_name, _ in reward_means(entry)), "")
    runtimes = (key.removesuffix("_runtime") for key in entry if key.endswith("_runtime"))
    return next(runtimes, f"eval_{named}".rstrip("_"))


def _add_evaluation(candidate: Candidate, run: StoredRun, set_name: str, place: int) -> None:
    entry = run.history[place]
    if scores := _scores_of(run, place):
        candidate.add_scores(set_name, scores.prompts, scores.evidence())
        return
    # The logged spread is of rollouts, and so no smaller than that of the prompts' means.
    prompts = candidate.prompt_counts[set_name] = _prompts_in(entry)
    for key, mean in entry.items():
        for _, reward in reward_means({key: mean}):
            std = entry.get(key.removesuffix("mean") + "std")
            interval = None if std is None else intervals.from_spread(mean, std, prompts).interval
            candidate.held_out[Column(set_name, reward)] = Measure(mean, interval)


def _add_weights(candidate: Candidate, run: StoredRun) -> None:
    names = {*candidate.training_curves, *(column.reward for column in candidate.held_out_curves)}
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
