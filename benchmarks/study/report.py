"""The study's tables and figure, from what `gd2po compare` makes of its runs."""

import contextlib
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.study import plan
from benchmarks.study.base_models import prompt_splits
from benchmarks.study.optimum import optimum
from benchmarks.study.runs import Run, before_training, result_of
from benchmarks.study.tasks import TASKS
from gd2po_trl.commands.main import main as gd2po
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.reporting.pages import BLUE, GREY, ORANGE, tidy

Summary = dict[str, Any]


class Cell(NamedTuple):
    """One arm on one task."""

    reported: list[Run]
    searched: list[Run]  # the weightings that it took to find these; none without a search


def write_report(root: Path, cells: Mapping[tuple[str, str], Cell]) -> str:
    parts, summaries = [], {}
    for task in TASKS:
        of_task = {arm: cell for (name, arm), cell in cells.items() if name == task}
        summaries[task] = _compare(root, "report", [run for cell in of_task.values() for run in cell.reported])
        parts += [f"### {task.capitalize()}", _results(root, task, of_task, summaries[task])]
    parts += ["### Differences", _questions(root, cells)]
    (root / "tables.md").write_text(text := "\n\n".join(parts) + "\n", encoding="utf-8")
    _draw(summaries, list(dict.fromkeys(arm for _, arm in cells)), root / "comparison.png")
    return text


def _compare(root: Path, name: str, runs: Sequence[Run]) -> Summary:
    task = runs[0].task
    options = ["--reward_goals", json.dumps(TASKS[task].bounds)]
    folder = root / task / "comparisons" / name
    with contextlib.redirect_stdout(io.StringIO()):
        if gd2po(["compare", *(str(run.folder(root)) for run in runs), *options, "--output_dir", str(folder)]):
            raise SystemExit(1)
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def _results(root: Path, task: str, cells: Mapping[str, Cell], summary: Summary) -> str:
    main, bounds = TASKS[task].rewards[0].__name__, parse_goals(TASKS[task].bounds)
    levels = (f"{name} {goal.describe_bounds()}" for name, goal in bounds.items())
    header = ["Arm", "Rate", "Within", "Met", main, *levels]
    start = before_training(root, task)
    rows = [["Before training", "", "", "", *(f"{start[name]:.2f}" for name in (main, *bounds)), "", "", "", ""]]
    best = optimum(TASKS[task], prompt_splits(TASKS[task], plan.HELD_OUT_PROMPTS)["test"])
    rows.append(["The best possible", "", "", "", f"{best:.3f}", *[""] * (len(bounds) + 4)])
    for (name, cell), arm in zip(cells.items(), summary["arms"], strict=True):
        rewards, first = arm["rewards"]["test"], cell.reported[0]
        title = plan.ARMS[name].title + f" ({', '.join(f'{w:g}' for w in first.weights)})" * bool(cell.searched)
        costs = [run["cost"] for run in _compare(root, name, cell.searched)["runs"]] if cell.searched else [arm["cost"]]
        seconds = fmean(result_of(root, run)["cpu_seconds"] for run in cell.searched or cell.reported) * len(costs)
        runs = [run for run in summary["runs"] if run["arm"] == arm["arm"]]
        rows.append(
            [
                title,
                f"{first.learning_rate:g}",
                *(str(sum(bool(run[key]) for run in runs)) for key in ("means_within_bounds", "meets_bounds")),
                _with_margin(rewards[main], ".3f"),
                *(f"{rewards[bounded]['mean']:.2f}" for bounded in bounds),
                str(len(costs)),
                *(f"{sum(cost[kind] for cost in costs) / 1000:,.0f}" for kind in ("generated_tokens", "update_tokens")),
                f"{seconds:.0f}",
            ]
        )
    return _markdown([*header, "Runs", "Generated", "Update", "CPU s"], rows)


def _questions(root: Path, cells: Mapping[tuple[str, str], Cell]) -> str:
    rows = []
    for first, second in plan.QUESTIONS:
        for task in (task for task in TASKS if {(task, first), (task, second)} <= cells.keys()):
            sides = [cells[task, arm].reported for arm in (second, first)]
            summary = _compare(root, f"{first}_against_{second}", [*sides[0], *sides[1]])
            gap = summary["differences"][0]["rewards"]["test"][TASKS[task].rewards[0].__name__]
            before, after = (
                {**arm["cost"], "seconds": fmean(result_of(root, run)["cpu_seconds"] for run in runs)}
                for arm, runs in zip(summary["arms"], sides, strict=True)
            )
            title = f"**{plan.ARMS[first].title}** against {plan.ARMS[second].title}" * (task == next(iter(TASKS)))
            main = _with_margin(gap, "+z.3f") + ", within the noise" * gap["within_noise"]
            rows.append([title, task.capitalize(), main, *(f"{after[k] / before[k] - 1:+z.0%}" for k in before)])
    return _markdown(["One run each", "Task", "Main reward", "Generated", "Update", "CPU s"], rows)


def _with_margin(estimate: Mapping[str, Any], spec: str) -> str:
    margin = max(abs(end - estimate["mean"]) for end in estimate["interval"])  # that of a share ends at 0 and 1
    return f"{estimate['mean']:{spec}} ± {margin:.3f}"


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def _draw(summaries: Mapping[str, Summary], arms: list[str], path: Path) -> None:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = figure.subplots(1, len(summaries), sharey=True)
    for axes, (task, summary) in zip(panels, summaries.items(), strict=True):
        main, places = TASKS[task].rewards[0].__name__, [arm["arm"] for arm in summary["arms"]]
        for run in summary["runs"]:
            place = places.index(run["arm"])
            colour = BLUE if plan.ARMS[arms[place]].has_goals else ORANGE
            style = {"marker": "o", "color": colour} if run["means_within_bounds"] else {"marker": "x", "color": GREY}
            offset = 0.11 * (plan.SEEDS.index(run["seed"]) - (len(plan.SEEDS) - 1) / 2)
            axes.plot(run["rewards"]["test"][main]["mean"], place + offset, markersize=5.5, alpha=0.85, **style)
        axes.set(title=task.capitalize(), xlabel=f"{main}, held out")
        tidy(axes)
    panels[0].set_yticks(range(len(arms)), [plan.ARMS[arm].title for arm in arms])
    panels[0].invert_yaxis()
    figure.suptitle("One mark a seed.   ● means within every bound   × beyond one", fontsize="medium", color=GREY)
    figure.savefig(path, dpi=110)
