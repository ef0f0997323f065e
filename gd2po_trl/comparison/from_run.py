"""A candidate from the folder of a training run."""

import json
import math
from contextlib import suppress
from itertools import count
from typing import Any

import pyarrow
import pyarrow.parquet

from gd2po_trl import intervals
from gd2po_trl.comparison.candidate import LONE_SET, TRAINING, Candidate, Column, Measure, measures_of, prompt_keys
from gd2po_trl.goals.language import Goal, parse_goals
from gd2po_trl.reporting.history import end_of_training, is_evaluation, reward_means
from gd2po_trl.runs import held_out
from gd2po_trl.runs.stored_run import Entry, StoredRun, finite_numbers


def from_run(name: str, run: StoredRun) -> Candidate:
    settings = dict(run.settings)
    if temperature := finite_numbers(settings).get("temperature"):
        settings["decoding"] = f"sampled at temperature {temperature:g}"
    candidate = Candidate(name, settings, run.cost, stored_goals(settings.get("reward_goals")), {}, {}, {})
    for entry in (entry for entry in run.history if not is_evaluation(entry)):
        for (_, reward), mean in reward_means(entry).items():
            candidate.training_curves.setdefault(reward, {})[entry["step"]] = mean
    for reward, curve in candidate.training_curves.items():
        if points := [(step, mean) for step, mean in curve.items() if step <= run.model_step]:
            center, interval = intervals.mean(end_of_training(points, run.model_step))
            candidate.end_of_training[Column(TRAINING, reward)] = Measure(center or 0.0, interval)
    oldest = _add_evaluations(candidate, run)
    _add_weights(candidate, run)

    if run.unfinished:
        candidate.notes.append(f"{name} has not finished: it is at {run.unfinished}.")
    elif run.history and run.model_step < run.history[-1]["step"]:
        candidate.notes.append(f"{name} has kept the model of step {run.model_step}. Its cost is of all its steps.")
    if oldest < run.model_step:
        candidate.notes.append(f"{name} was last evaluated at step {oldest:g}, before its step {run.model_step}.")
    return candidate


def _add_evaluations(candidate: Candidate, run: StoredRun) -> float:
    """Returns the step of the oldest one that stands for the model."""
    last: dict[str, int] = {}  # by set, a place in the log
    steps, ended_at = {}, None
    for place, entry in enumerate(run.history):
        ended_at = entry["step"] if "train_runtime" in entry else ended_at
        if not (is_evaluation(entry) and reward_means(entry)):
            continue
        name, step = _set_of(entry), entry["step"]
        if step == ended_at == run.history[-1]["step"]:  # of the final model, and perhaps on other prompts
            names = (name if number == 1 else f"{name} {number}" for number in count(1))
            name = next(each for each in names if each not in last or _is_same_set(run, last[each], place))
            step = run.model_step
        for (_, reward), mean in reward_means(entry).items():
            candidate.held_out_curves.setdefault(Column(name, reward), {})[step] = mean
        if 0 < step <= run.model_step:  # that of step 0 tells nothing of the training
            last[name], steps[name] = place, step
    for name, place in last.items():
        _add_evaluation(candidate, run, name, place)
    return min(steps.values(), default=run.model_step)


def _scores_of(run: StoredRun, place: int) -> held_out.PromptScores | None:
    entry = run.history[place]
    return held_out.read_scores(
        held_out.scores_file(run.folder, _prefix_of(entry), int(entry["step"]), run.history[:place])
    )


def _prompts_in(entry: Entry) -> int:
    prefix = _prefix_of(entry)
    return round(min(entry.get(f"{prefix}_runtime", 0) * entry.get(f"{prefix}_samples_per_second", 0), 1e9))


def _is_same_set(run: StoredRun, first: int, second: int) -> bool:
    ours, theirs = _scores_of(run, first), _scores_of(run, second)
    if ours and theirs:
        return sorted(ours.prompts) == sorted(theirs.prompts)
    return math.isclose(_prompts_in(run.history[first]), _prompts_in(run.history[second]), rel_tol=0.01)


def stored_goals(given: Any) -> dict[str, Goal]:
    with suppress(ValueError):  # as a flag, they are text
        given = json.loads(given) if isinstance(given, str) else given
    return parse_goals(given)


def _prefix_of(entry: Entry) -> str:
    """Plain TRL logs the rewards of every set under the same keys, so only the others tell which set it was."""
    named = next(iter(reward_means(entry)))[0]
    runtimes = (key.removesuffix("_runtime") for key in entry if key.endswith("_runtime"))
    return next(runtimes, f"eval_{named}".rstrip("_"))


def _set_of(entry: Entry) -> str:
    return _prefix_of(entry).removeprefix("eval").removeprefix("_") or LONE_SET


def _add_evaluation(candidate: Candidate, run: StoredRun, set_name: str, place: int) -> None:
    entry = run.history[place]
    if scores := _scores_of(run, place):
        candidate.prompts[set_name] = prompt_keys(scores.prompts)
        candidate.held_out |= measures_of(set_name, candidate.prompts[set_name], scores.rewards)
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
    order = _order_of_rewards(run, names)
    if len(set(weights)) <= 1:
        candidate.weights = dict.fromkeys(order or sorted(names), weights[0] if weights else 1.0)
    elif order:
        candidate.weights = dict(zip(order, weights, strict=False))
    else:
        candidate.notes.append(
            f"{candidate.name} does not record which reward has which of the weights {weights}. In --reward_goals, "
            "{NAME: {weight: -1}} marks a cost."
        )


def _order_of_rewards(run: StoredRun, names: set[str]) -> list[str]:
    """A saved log has its keys sorted."""
    if isinstance(described := run.settings.get("rewards"), list):
        return [name for each in described for name in sorted(names) if str(each).startswith(f"{name}: ")]
    for path in run.folder.glob("completions/completions_*.parquet"):
        with suppress(pyarrow.ArrowException, OSError):
            return [name for name in pyarrow.parquet.read_schema(path).names if name in names]
    return []
