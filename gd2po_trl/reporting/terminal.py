"""A run in the terminal: a progress bar, one line a step, and the closing tables."""

import re
import sys
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gd2po_trl.goals.language import Goal, parse_goals
from gd2po_trl.goals.standing import standing
from gd2po_trl.messages import printable, warn_on_error
from gd2po_trl.reporting.history import (
    STANDING_HEADER,
    Results,
    measured_rewards,
    reward_curves,
    reward_means,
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
        measured = measured_rewards(logs)
        for (set_name, name), value in means.items():
            parts.append(f"{name.removesuffix('_reward')} {value:5.2f}")
            if (goal := goals.get(name)) and goal.bounds and (set_name, name) in measured:
                if is_evaluation(logs):
                    word = standing(goal, measured[set_name, name].limits_for(goal)).word
                    parts[-1] = f"{name.removesuffix('_reward')} {goal.show(value)} ({goal.describe_bounds()}: {word})"
                else:
                    parts[-1] += f" ({_pursuit(name, goal.at(state.global_step - 1), logs)})"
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


def _pursuit(name: str, goal: Goal, logs: dict[str, Any]) -> str:
    """A bound in a training step's line. One batch cannot show that it is met, so no such word is there."""
    figures = {"running": logs.get(f"gd2po/running_mean/{name}"), "weight": logs.get(f"gd2po/weight/{name}")}
    return ", ".join(
        [goal.describe_bounds(), *(f"{word} {value:.3g}" for word, value in figures.items() if value is not None)]
    )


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
        print_table("Goals", STANDING_HEADER, (row.cells() for row in results.standings))
    for remark in results.remarks:
        print(printable(remark))
