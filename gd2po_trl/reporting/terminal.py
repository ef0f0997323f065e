"""A run in the terminal: a progress bar, one line a step, and the closing tables."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gd2po_trl.common.messages import printable, warn_on_error
from gd2po_trl.evaluation.verdict import BoundResult, by_goal
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import describe_slice
from gd2po_trl.reporting.history import Results, logged_bounds, reward_curves, set_of
from gd2po_trl.reporting.text_tables import print_table
from gd2po_trl.runs.stored_run import is_evaluation, logged_rewards


class StepLines(TrainerCallback):
    """Prints one short line for each log entry. Trackers and the saved log get all the numbers.

    `latest_results` gives the bounds' results on the evaluation set that is being logged.
    """

    def __init__(self, latest_results: Callable[[], Sequence[BoundResult]]) -> None:
        self._latest_results = latest_results

    @warn_on_error("A step's line was not printed")
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **kwargs: Any
    ) -> None:
        rewards = logged_rewards(logs)
        if not state.is_world_process_zero or not (rewards or "loss" in logs):
            return
        goals = parse_goals(args.reward_goals)
        if is_held_out := is_evaluation(logs):
            label, results = f"eval {set_of(logs)}".strip(), by_goal(self._latest_results())
        else:
            goals = {name: goal.at(state.global_step - 1) for name, goal in goals.items() if goal.train}
            label, results = "step", logged_bounds(goals, logs)
        notes = defaultdict(list)  # by reward
        for name, goal in goals.items():
            if slices := [result for result in results if result.goal == name]:
                notes[goal.reward].append(_held_out(goal, slices) if is_held_out else _pursuit(goal, slices, logs))
        parts = [f"{label} {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"]
        for name, logged in rewards.items():
            if logged.mean is not None:
                shown = goals[name].show(logged.mean) if notes[name] and is_held_out else f"{logged.mean:5.2f}"
                about_goals = f" ({'; '.join(notes[name])})" if notes[name] else ""
                parts.append(f"{name.removesuffix('_reward')} {shown}{about_goals}")
        parts += [f"{name} failed {logged.failed:.0%}" for name, logged in rewards.items() if logged.failed]
        for text, key in (("conflict", "gd2po/conflict_rate"), ("kept", "gd2po/keep_fraction")):
            if key in logs:
                parts.append(f"{text} {logs[key]:4.0%}")
        if "gd2po/refill_rounds" in logs:
            parts.append(f"live {logs['gd2po/live_group_fraction']:4.0%}  refills {logs['gd2po/refill_rounds']:.2g}")
        if seconds := logs.get("step_time", logs.get("perf/step_s")):
            parts.append(f"{seconds:.1f} s")
        tqdm.write(printable("  ".join(parts)))
        sys.stdout.flush()


def _held_out(goal: Goal, slices: list[BoundResult]) -> str:
    """A goal in an evaluation's line, on its worst slice. What is judged there may not be the reward's own mean."""
    worst = min(slices, key=lambda result: result.severity)
    judged = "" if goal.is_plain or worst.mean is None else f" at {worst.target.show(worst.mean)}"
    return f"{goal.describe_bounds(worst.start)}{describe_slice(goal, worst.slice)}: {worst.word}{judged}"


def _pursuit(goal: Goal, slices: list[BoundResult], logs: dict[str, Any]) -> str:
    """A goal in a training step's line, on its worst slice. One batch cannot show that it is met."""

    def logged(result: BoundResult, metric: str) -> float | None:
        is_further = result.goal != result.reward
        return logs.get(f"{result.prefix}/{metric}" if is_further else f"gd2po/{metric}/{result.goal}")

    def running_gap(result: BoundResult) -> float:
        gap = replace(result, mean=logged(result, "running_mean")).gap
        return -math.inf if gap is None else gap

    worst = max(slices, key=running_gap)
    figures = {"running": logged(worst, "running_mean"), "weight": logged(worst, "weight")}
    shown = (f"{word} {value:.3g}" for word, value in figures.items() if value is not None)
    return ", ".join([goal.describe_bounds(worst.start) + describe_slice(goal, worst.slice), *shown])


class QuietProgressBar(ProgressCallback):
    """The progress bar of transformers, without its printing of each log entry."""

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """Leaves the printing to `StepLines`."""


def print_results(results: Results) -> None:
    """Print the first and the last evaluation of each reward, how each bound stands, and the reason for each miss."""
    series = reward_curves(list(filter(is_evaluation, results.history)))
    ends = [(key, points[0], points[-1]) for key, points in series.items() if points[0][0] != points[-1][0]]
    if ends:
        _, (first_step, _), (last_step, _) = ends[0]
        header = ["reward", f"before (step {first_step})", f"after (step {last_step})", "change"]
        rows = [(" ".join(filter(None, key)), f"{a:.2f}", f"{b:.2f}", f"{b - a:+.2f}") for key, (_, a), (_, b) in ends]
        print_table("Held-out rewards", header, rows)
    if results.bounds:
        print_table("Goals", *results.table)
    for remark in results.remarks:
        print(printable(remark))
