"""Turns the groups that have come since the last log entry into the metrics and the table of a batch."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet
import torch
from datasets import Dataset

from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.goals.checks import goal_metrics
from gd2po_trl.messages import logger
from gd2po_trl.pipeline.advantage_pipeline import Estimate
from gd2po_trl.pipeline.window import Window
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.history import logged_sets
from gd2po_trl.rewards.scored_batch import ScoredBatch
from gd2po_trl.runs import output_folder
from gd2po_trl.runs.layout import completions_file
from gd2po_trl.trainer.asynchronous.reports import GroupReport
from gd2po_trl.trainer.outputs.completions_table import print_rows


class GroupLog:
    """Collects the reports, and keeps `window` as the rollout process had it after the last of them."""

    def __init__(self, args: AsyncGD2POConfig, window: Window) -> None:
        self._args = args
        self._window = window
        self._reports: list[GroupReport] = []
        self._charts = wandb_run.Charts(args)
        self._table: dict[str, list[Any]] = {}

    def receive(self, report: GroupReport) -> None:
        self._window.load_state_dict(report.state)
        report.state = {}
        self._reports.append(report)
        for warning in report.warnings:
            logger.warning(warning)

    def flush(self, step: int) -> dict[str, float]:
        """The metrics of the groups since the last call. With `log_completions`, this also writes their table."""
        reports = self._reports
        self._reports = []
        if not reports:
            return {}
        pipeline = self._window.pipeline
        batch = ScoredBatch.join([each.scored for each in reports])
        result = pipeline.describe(batch, self._window.context(step), _joined([each.estimate for each in reports]))
        self._charts.latest["train"] = result.conflicts
        logs = [each.scored.log for each in reports]

        metrics = defaultdict(list, {name: [value] for name, value in (result.metrics | result.reward_metrics).items()})
        for name, value in (item for log in logs for item in log.metrics):
            metrics[name].append(value)
        means = {name: mean for name, each in metrics.items() if not math.isnan(mean := fmean(each))}
        if self._args.log_completions:
            gap = [None] * self._args.num_generations
            names = dict.fromkeys(name for log in logs for name in log.columns)
            logged = {name: [value for log in logs for value in log.columns.get(name, gap)] for name in names}
            self._log_table(step, batch, result.advantages.tolist(), result.columns | logged)
        return means | goal_metrics(pipeline.controller.goals, logged_sets(means).get("", {}))

    def _log_table(self, step: int, batch: ScoredBatch, advantages: list[float], extra: dict[str, list[Any]]) -> None:
        texts = {name: extra.pop(name) for name in ("prompt", "completion")}
        named = dict(zip(batch.names, batch.rewards.T.tolist(), strict=True))
        table = {"step": [step] * len(advantages), **texts, **named, **extra, "advantage": advantages}
        path = completions_file(Path(self._args.output_dir), step)
        with output_folder.writing(path.parent):
            path.parent.mkdir(exist_ok=True)
            pyarrow.parquet.write_table(Dataset.from_dict(table, on_mixed_types="use_json").data.table, path)
        if count := self._args.num_completions_to_print:
            print_rows({**texts, "rewards": named, "extra": extra, "advantages": advantages}, step, count)
        self._table = table

    def send_to_wandb(self, step: int) -> None:
        if self._charts.are_due("train"):
            with self._charts.sending("train", "", self._window.names, step):
                if self._table:
                    wandb_run.log_table("completions", self._table)


def _joined(estimates: list[Estimate]) -> Estimate:
    """The estimates of single groups as that of one batch, with the mean of their weights and thresholds."""
    results, weights, live = zip(*estimates, strict=True)
    per_rollout = {name: torch.cat([getattr(each, name) for each in results]) for name in results[0].per_rollout()}
    result = AdvantageResult(**per_rollout, snr_threshold=fmean(each.snr_threshold for each in results))
    return Estimate(result, torch.stack(weights).mean(0), torch.cat(live))
