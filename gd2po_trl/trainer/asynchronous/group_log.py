"""Turns the groups that have come since the last log entry into the metrics and the table of a batch."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow.parquet
import torch
from datasets import Dataset
from transformers import TrainerState

from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.messages import logger
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.by_source import SourceLog
from gd2po_trl.reporting.conflict_log import ConflictLog
from gd2po_trl.runs import output_folder
from gd2po_trl.runs.run_folder import completions_file
from gd2po_trl.trainer.asynchronous.reports import GroupReport
from gd2po_trl.trainer.asynchronous.window import Window
from gd2po_trl.trainer.completions_table import print_rows
from gd2po_trl.trainer.reward_metrics import reward_metrics


class GroupLog:
    """Keeps `window` as the rollout process had it after the last group that the trainer has taken."""

    def __init__(self, window: Window) -> None:
        self._window, self._args, self._names = window, window.args, window.reward_func_names
        self._reports: list[GroupReport] = []
        self._sources, self.conflicts = SourceLog(), ConflictLog(window.args)
        self._table: dict[str, list[Any]] = {}

    def receive(self, report: GroupReport) -> None:
        self._window.load_state_dict(report.state)
        report.state = {}
        self._reports.append(report)
        for warning in report.warnings:
            logger.warning(warning)

    def flush(self, state: TrainerState) -> dict[str, float]:
        reports, self._reports = self._reports, []
        window, size = self._window, self._args.num_generations
        window.state = state
        window.steering.begin_batch()
        if not reports:
            return {}
        rewards, results = torch.cat([each.rewards for each in reports]), [each.estimate.result for each in reports]
        joined = {name: torch.cat([getattr(each, name) for each in results]) for name in results[0].per_rollout()}
        result = AdvantageResult(**joined, snr_threshold=fmean(each.snr_threshold for each in results))
        values, columns = self.conflicts.record(result, size, self._names, "train")
        values |= reward_metrics(rewards, self._names, window.reward_weights, result.flat)
        values |= window.steering.weight_metrics(torch.stack([each.estimate.weights for each in reports]).mean(0))
        values["gd2po/live_group_fraction"] = fmean(each.estimate.is_live for each in reports)
        if any(sources := [each.source for each in reports for _ in range(size)]):
            values |= self._sources.metrics(sources, rewards, result, self._names)
            columns["data_source"] = sources
        metrics = defaultdict(list, {name: [value] for name, value in values.items()})
        for name, value in (item for each in reports for item in each.metrics):
            metrics[name].append(value)
        window.steering.add_metrics(metrics, is_held_out=False)
        if self._args.log_completions:
            for name in dict.fromkeys(name for each in reports for name in each.columns):
                columns[name] = [value for each in reports for value in each.columns.get(name, [None] * size)]
            self._log_table(state.global_step, columns, rewards, result)
        return {name: mean for name, each in metrics.items() if not math.isnan(mean := fmean(each))}

    def _log_table(
        self, step: int, extra: dict[str, list[Any]], rewards: torch.Tensor, result: AdvantageResult
    ) -> None:
        texts = {name: extra.pop(name) for name in ("prompt", "completion")}
        named, advantages = dict(zip(self._names, rewards.T.tolist(), strict=True)), result.advantages.tolist()
        table = {"step": [step] * len(rewards), **texts, **named, **extra, "advantage": advantages}
        path = completions_file(Path(self._args.output_dir), step)
        with output_folder.writing(path.parent):
            path.parent.mkdir(exist_ok=True)
            pyarrow.parquet.write_table(Dataset.from_dict(table, on_mixed_types="use_json").data.table, path)
        if count := self._args.num_completions_to_print:
            print_rows({**texts, "rewards": named, "extra": extra, "advantages": advantages}, step, count)
        self._table = table

    def send_to_wandb(self, step: int) -> None:
        if wandb_run.is_logging(self._args) and self.conflicts.charts_are_due("train", ""):
            with self.conflicts.sending_charts("train", "", self._names, step):
                if self._table:
                    wandb_run.log_table("completions", self._table)
