"""A run in the terminal: a progress bar, one line a step, and the closing tables."""

import math
import re
import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gd2po_trl.common.messages import printable, warn_on_error
from gd2po_trl.goals.checks import Check, logged_checks, worst_few
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import MOST_SLICES
from gd2po_trl.reporting.history import (
    STANDING_HEADER,
    Results,
    logged_sets,
    reward_curves,
    reward_means,
    standing_cells,
)
from gd2po_trl.reporting.text_tables import print_table
from gd2po_trl.runs.stored_run import is_evaluation

_FAILED = re.compile(r"(?:^|_)rewards/(.+)/failed$")


class StepLines(TrainerCallback):
    """Prints one short line for each log entry. Trackers and the saved log get all the numbers."""

    @warn_on_error("A step's line was not printed")
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **kwargs: Any
    ) -> None:
        means = reward_means(logs)
        if not state.is_world_process_zero or not (means or "loss" in logs):
            return
        label = f"eval {next(iter(means))[0]}".strip() if is_evaluation(logs) else "step"
        parts = [f"{label} {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"]
        goals = parse_goals(args.reward_goals)
        checks = {name: logged_checks(goals, logged) for name, logged in logged_sets(logs).items()}
        for (set_name, name), value in means.items():
            own = (check for check in checks.get(set_name, ()) if check.goal.reward == name)
            by_goal = [slices for slices, _ in worst_few(own, lambda check: check.name, MOST_SLICES)]
            shown = f"{value:5.2f}"
            if is_evaluation(logs):
                notes = [_held_out(worst) for worst, *_ in by_goal]
                shown = goals[name].show(value) if by_goal else shown
            else:
                notes = [_pursuit(slices, state.global_step - 1, logs) for slices in by_goal]
            parts.append(f"{name.removesuffix('_reward')} {shown}" + f" ({'; '.join(notes)})" * bool(notes))
        failed = {match[1]: share for key, share in logs.items() if share and (match := _FAILED.search(key))}
        parts += [f"{name} failed {share:.0%}" for name, share in failed.items()]
        for text, key in (("conflict", "gd2po/conflict_rate"), ("kept", "gd2po/keep_fraction")):
            if key in logs:
                parts.append(f"{text} {logs[key]:4.0%}")
        if "gd2po/refill_rounds" in logs:
            parts.append(f"live {logs['gd2po/live_group_fraction']:4.0%}  refills {logs['gd2po/refill_rounds']:.2g}")
        if seconds := logs.get("step_time", logs.get("perf/step_s")):
            parts.append(f"{seconds:.1f} s")
        tqdm.write(printable("  ".join(parts)))
        sys.stdout.flush()


def _held_out(check: Check) -> str:
    """A goal in an evaluation's line. What is judged of a slice, a share or a pair is not the reward's own mean."""
    judged = "" if check.goal.is_plain or check.limits.mean is None else f" at {check.target.show(check.limits.mean)}"
    return f"{check.describe()}: {check.standing.word}{judged}"


def _pursuit(slices: list[Check], step: int, logs: dict[str, Any]) -> str:
    """A goal in a training step's line, on its worst slice. One batch cannot show that it is met."""

    def logged(check: Check, metric: str) -> float | None:
        is_own = check.name == check.goal.reward
        return logs.get(f"gd2po/{metric}/{check.name}" if is_own else f"{check.prefix}/{metric}")

    def running_gap(check: Check) -> float:
        mean = logged(check, "running_mean")
        return -math.inf if mean is None or check.lacks_start else check.target.gap(mean)

    worst = max(slices, key=running_gap)
    figures = {"running": logged(worst, "running_mean"), "weight": logged(worst, "weight")}
    shown = (f"{word} {value:.3g}" for word, value in figures.items() if value is not None)
    return ", ".join([worst._replace(goal=worst.goal.at(step)).describe(), *shown])


class QuietProgressBar(ProgressCallback):
    """The progress bar of transformers, without its printing of each log entry."""

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """Leaves the printing to `StepLines`."""


def _print_before_and_after(log_history: list[dict[str, Any]]) -> None:
    """Print the first and the last evaluation of each reward that has two."""
    series = reward_curves(list(filter(is_evaluation, log_history)))
    rows = [(key, points[0], points[-1]) for key, points in series.items() if points[0][0] != points[-1][0]]
    if rows:
        (first_step, _), (last_step, _) = rows[0][1:]
        print_table(
            "Held-out rewards",
            ["reward", f"before (step {first_step})", f"after (step {last_step})", "change"],
            [(" ".join(filter(None, key)), f"{a:.2f}", f"{b:.2f}", f"{b - a:+.2f}") for key, (_, a), (_, b) in rows],
        )


def print_results(results: Results) -> None:
    """Print the held-out rewards before and after, how each bound stands, and the reason for each miss."""
    _print_before_and_after(results.history)
    if results.standings:
        print_table("Goals", STANDING_HEADER, standing_cells(results.standings))
    for remark in results.remarks:
        print(printable(remark))
