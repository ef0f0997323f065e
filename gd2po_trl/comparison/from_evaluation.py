"""Turns the folder of `gd2po eval rewards` or `gd2po eval api-bank` into a candidate of a comparison."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gd2po_trl.common.files import DamagedFile
from gd2po_trl.comparison.candidate import LENGTH, Candidate, Column, Measure
from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.goal import Range
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import GREEDY
from gd2po_trl.rewards.ranges import parse_ranges
from gd2po_trl.runs.evaluation_folder import API_BANK, ScoredRow, count_completions, read_results, read_scored_rows
from gd2po_trl.runs.layout import METRICS, SCORES
from gd2po_trl.runs.stored_run import Cost, finite_numbers
from gd2po_trl.runs.stored_settings import stored_goals


def from_evaluation(name: str, folder: Path) -> Candidate:
    """Read an evaluation as a candidate, with the settings and cost of the run that has made its model."""
    metrics, generation = read_results(folder)
    try:
        run = metrics.get("run", {})
        settings = {"model": metrics.get("model", generation.get("model")), **run.get("settings", {})}
        settings["training run"] = "recorded" if run else "none recorded"
        settings |= {"decoding": metrics.get("decoding", "greedy"), "samples": metrics.get("samples", 1)}
        settings |= {f"evaluation's {key}": generation.get(key) for key in ("dtype", "max_new_tokens", "generation")}
        cost = Cost(*map(finite_numbers(run.get("cost")).get, Cost._fields))
        candidate = Candidate(name, settings, cost, parse_goals(stored_goals(metrics)))
        candidate.weights = finite_numbers(metrics.get("reward_weights"))
        reported = _reported(metrics)
        counts = count_completions(metrics)
        candidate.details = _details(metrics)
        ranges = {name: parse_ranges(ends, None)[0] for name, ends in metrics.get("reward_ranges", {}).items()}
        # API-Bank is defined as greedy.
        is_greedy = "sets" in metrics and not metrics.get("decoded_as_in_training", settings["decoding"] != "greedy")
        unscored = _unscored_shares(metrics, counts)
        candidate.prompt_counts = {name: int(each["rows"]) for name, each in metrics.get("sets", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DamagedFile(f"{folder / METRICS} is damaged, or was not written by gd2po eval.") from None
    candidate.held_out = dict(reported)
    rows_by_set: dict[str, list[ScoredRow]] = defaultdict(list)
    for row in read_scored_rows(folder, counts):
        rows_by_set[row.set].append(row)
    for set_name, rows in rows_by_set.items():
        _add_prompts(candidate, set_name, rows, ranges)
        if is_greedy:
            candidate.add_obstacle(set_name, GREEDY)
    for column, measure in reported.items():
        if not math.isclose(candidate.held_out[column].mean, measure.mean, rel_tol=1e-6, abs_tol=1e-9):
            raise DamagedFile(
                f"{folder / SCORES} does not give the mean of {column.reward} that {METRICS} has, so one of the two is "
                "damaged. Run the evaluation's command again."
            )
    candidate.add_unscored(candidate.held_out, unscored)
    return candidate


def _unscored_shares(metrics: dict[str, Any], counts: Mapping[str, int]) -> dict[Column, float]:
    """The share of each reward's calls that have failed and left no score."""
    return {
        Column(set_name, name): unscored / max(counts[set_name] - entry["missing"] + unscored, 1)
        for set_name, of_set in metrics.get("sets", {}).items()
        for name, entry in of_set["rewards"].items()
        if (unscored := entry.get("unscored", entry.get("failed")))  # in earlier releases, no failure had a score
    }


def _reported(metrics: dict[str, Any]) -> dict[Column, Measure]:
    if "by_level" in metrics:
        figures = {Column(API_BANK, name): (metrics[name], interval) for name, interval in metrics["intervals"].items()}
    else:
        figures = {
            Column(set_name, name): (entry["mean"], entry["interval"])
            for set_name, of_set in metrics["sets"].items()
            for name, entry in of_set["rewards"].items()
        }
    return {
        column: Measure(float(mean), interval and (float(interval[0]), float(interval[1])))
        for column, (mean, interval) in figures.items()
        if mean is not None
    }


def _details(metrics: dict[str, Any]) -> dict[Column, dict[str, Any]]:
    """By set, the completions' length, and each reward's missing and failed counts and its pass@k."""
    details: dict[Column, dict[str, Any]] = {}
    for set_name, of_set in metrics.get("sets", {}).items():
        if length := finite_numbers(of_set.get("length")):
            details[Column(set_name, LENGTH)] = length
        for name, entry in of_set["rewards"].items():
            counts = {key: int(entry[key]) for key in ("missing", "failed") if key in entry}
            pass_at = {
                str(k): float(at["mean"]) for k, at in entry.get("pass_at", {}).items() if at["mean"] is not None
            }
            details[Column(set_name, name)] = counts | ({"pass_at": pass_at} if len(pass_at) > 1 else {})
    return details


def _add_prompts(
    candidate: Candidate, set_name: str, rows: list[ScoredRow], ranges: Mapping[str, Range | None]
) -> None:
    by_index: dict[tuple[int, str], list[ScoredRow]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.index):
        by_index[row.index, row.prompt_digest].append(row)
    prompts = list(by_index.values())
    slices = {column: [samples[0].slices.get(column, "") for samples in prompts] for column in rows[0].slices}
    starts = [max((row.start for row in samples), key=len) for samples in prompts]
    evidence = {
        name: Evidence.of_samples(
            [samples[0].identity or samples[0].prompt_digest for samples in prompts],
            [[row.rewards.get(name) for row in samples] for samples in prompts],
            [[name in row.failed for row in samples] for samples in prompts],
            ranges.get(name),
        ).with_context(slices, [each[name].as_score() if name in each else None for each in starts])
        for name in dict.fromkeys(name for row in rows for name in row.rewards)
    }
    candidate.add_scores(set_name, (digest for _, digest in by_index), evidence)
