"""What the rollout process tells the trainer about each group, and the metrics and the table that are made of it."""

import math
import pickle
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from queue import Empty
from statistics import fmean
from typing import Any

import pyarrow.parquet
import torch
from datasets import Dataset

from gd2po_trl.advantages.estimator import AdvantageResult
from gd2po_trl.common.files import writing
from gd2po_trl.common.messages import logger
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.evaluation.metrics import goal_metrics
from gd2po_trl.pipeline.advantage_pipeline import WeightedResult, Window
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.history import logged_bounds
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.runs.layout import completions_file
from gd2po_trl.trainer.completions_table import print_rows


@dataclass
class GroupReport:
    """One scored group, for the trainer's log and checkpoints."""

    scored: ScoredBatch  # its `log` has the columns of the completions table
    estimate: WeightedResult
    warnings: list[str]
    state: dict[str, Any]  # of the window, with this group in it


class SamplesOnly:
    """Wraps the rollout queue so that TRL sees only samples. Reports go to `receive`, and errors are raised.

    TRL reads ahead: it empties the queue before each sample that it trains on. So a message waits here until TRL has
    used as many samples as came before it, or the log and the checkpoints would be ahead of the model.
    """

    def __init__(self, queue: Any, receive: Callable[[GroupReport], None], on_idle: Callable[[], None]) -> None:
        self._queue = queue
        self._receive = receive
        self._on_idle = on_idle
        self._read_ahead: deque[bytes | None] = deque()  # the messages, and None for each sample between them
        self.has_failed = False

    def get(self, timeout: float | None = None) -> Any:
        """Wait for a sample. TRL does so only when it has used all that it holds."""
        while True:
            self._deliver_due_messages()
            try:
                item = self._note(self._queue.get(timeout=timeout))
            except Empty:
                self._on_idle()
                raise
            if not isinstance(item, bytes):
                return item

    def get_nowait(self) -> Any:
        try:
            while isinstance(item := self._note(self._queue.get_nowait()), bytes):
                pass
        except Empty:  # now TRL uses one sample
            self._deliver_due_messages()
            self._read_ahead.popleft()
            raise
        return item

    def _note(self, item: Any) -> Any:
        if not isinstance(item, int):  # the id of a group without samples
            self._read_ahead.append(item if isinstance(item, bytes) else None)
        return item

    def _deliver_due_messages(self) -> None:
        while self._read_ahead and (due := self._read_ahead[0]) is not None:
            self._read_ahead.popleft()
            if isinstance(message := pickle.loads(due), Exception):
                self.has_failed = True
                raise message
            self._receive(message)

    def qsize(self) -> int:
        return self._queue.qsize()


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
        return means | goal_metrics(logged_bounds(pipeline.controller.goals, means), is_held_out=False)

    def _log_table(self, step: int, batch: ScoredBatch, advantages: list[float], extra: dict[str, list[Any]]) -> None:
        texts = {name: extra.pop(name) for name in ("prompt", "completion")}
        named = dict(zip(batch.names, batch.rewards.T.tolist(), strict=True))
        table = {"step": [step] * len(advantages), **texts, **named, **extra, "advantage": advantages}
        path = completions_file(Path(self._args.output_dir), step)
        with writing(path.parent):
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


def _joined(estimates: list[WeightedResult]) -> WeightedResult:
    """The estimates of single groups as that of one batch, with the mean of their weights and thresholds."""
    results, weights, live = zip(*estimates, strict=True)
    per_rollout = {name: torch.cat([getattr(each, name) for each in results]) for name in results[0].per_rollout()}
    result = AdvantageResult(**per_rollout, snr_threshold=fmean(each.snr_threshold for each in results))
    return WeightedResult(result, torch.stack(weights).mean(0), torch.cat(live))
