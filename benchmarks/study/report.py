"""The comparison's table and figure."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.study import plan
from benchmarks.study.runs import Result
from gd2po_trl.evaluation import intervals
from gd2po_trl.reporting.figures import tidy


@dataclass(frozen=True)
class Cell:
    """One arm on one task."""

    task: str
    arm: str
    learning_rate: float
    level: float
    runs: list[Result]


def score(run: Result) -> float:
    held_out = run["held_out"]
    return held_out.get("correctness", statistics.fmean(held_out.values()))


def _smoothed(scores: list[float]) -> list[float]:
    return [
        statistics.fmean(scores[end - plan.SMOOTHING_STEPS : end])
        for end in range(plan.SMOOTHING_STEPS, len(scores) + 1)
    ]


def _time_to_level(run: Result, level: float) -> tuple[float, float]:
    reached = (step for step, value in enumerate(_smoothed(run["scores"]), plan.SMOOTHING_STEPS) if value >= level)
    step = next(reached, None)
    return (math.inf, math.inf) if step is None else (step, sum(run["seconds"][:step]))


def _halfway(cells: list[Cell]) -> float:
    """Between the first step's score and the best arm's. Not in the plan: it was added since few runs reach a level."""
    start = statistics.fmean(run["scores"][0] for cell in cells for run in cell.runs)
    return (start + max(statistics.fmean(map(score, cell.runs)) for cell in cells)) / 2


def _pace(runs: list[Result], level: float) -> str:
    steps, seconds = zip(*(_time_to_level(run, level) for run in runs), strict=True)
    reached = f"{sum(map(math.isfinite, steps))}/{len(runs)}"
    if math.isinf(statistics.median(steps)):
        return reached
    return f"{reached}: {statistics.median(steps):.0f}, {statistics.median(seconds):.1f} s"


def _with_margin(values: list[float], spec: str = ".2f") -> str:
    mean, interval = intervals.mean(values)
    return f"{mean:{spec}} ± {interval[1] - mean:.{spec[-2]}f}"


def table(cells: list[Cell]) -> str:
    header = ["Task", "Arm", "Rate", "Held-out rewards", "Score", "Against GDPO", "Kept", "To the level", "Halfway"]
    lines = [header, ["---"] * len(header)]
    for cell in cells:
        baseline = next(other for other in cells if (other.task, other.arm) == (cell.task, "GDPO"))
        gains = [score(run) - score(other) for run, other in zip(cell.runs, baseline.runs, strict=True)]
        names, is_first = list(cell.runs[0]["held_out"]), next(c for c in cells if c.task == cell.task) is cell
        lines.append(
            [
                f"**{cell.task}**: {', '.join(names)}" if is_first else "",
                cell.arm,
                f"{cell.learning_rate:g}",
                ", ".join(_with_margin([run["held_out"][name] for run in cell.runs]) for name in names),
                _with_margin([score(run) for run in cell.runs], ".3f"),
                "" if cell is baseline else _with_margin(gains, "+z.3f"),
                f"{statistics.fmean(run['kept'] for run in cell.runs):.0%}",
                _pace(cell.runs, cell.level),
                _pace(cell.runs, _halfway([c for c in cells if c.task == cell.task])),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(cells: list[Cell], path: Path) -> None:
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    figure = Figure(figsize=(3.6 * len(tasks), 6), layout="constrained")
    panels = figure.subplots(2, len(tasks), squeeze=False)
    for cell in cells:
        (curves, finals), place = panels[:, tasks.index(cell.task)], list(plan.ARMS).index(cell.arm)
        mean = [
            statistics.fmean(values) for values in zip(*(_smoothed(run["scores"]) for run in cell.runs), strict=True)
        ]
        curves.plot(range(plan.SMOOTHING_STEPS, plan.SMOOTHING_STEPS + len(mean)), mean, color=f"C{place}")
        curves.axhline(cell.level, color="grey", linestyle=":", linewidth=1)
        curves.set(title=cell.task, xlabel="step")
        scores = [score(run) for run in cell.runs]
        center, interval = intervals.mean(scores)
        finals.errorbar(center, place, xerr=interval[1] - center, color=f"C{place}", marker="D", capsize=3)
        finals.plot(scores, [place + 0.25] * len(scores), ".", color=f"C{place}", alpha=0.6)
        finals.set(ylim=(len(plan.ARMS) - 0.4, -0.6), yticks=[], xlabel="held-out score")
    panels[0, 0].set_ylabel("training score, mean of seeds")
    panels[1, 0].set_yticks(range(len(plan.ARMS)), list(plan.ARMS))
    for axes in panels.flat:
        tidy(axes)
    figure.savefig(path, dpi=110)
