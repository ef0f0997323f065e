"""What a run tells about its conflicts: metrics, columns of the completions table, and wandb's charts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gd2po_trl.advantages.conflict_stats import ConflictStats, conflict_stats
from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.reporting import wandb_run
from gd2po_trl.shared_config import SharedConfig


class BatchReport(NamedTuple):
    metrics: dict[str, float]
    columns: dict[str, list[Any]]  # one value a rollout


class ConflictLog:
    def __init__(self, args: SharedConfig) -> None:
        self._args = args
        self._groups_logged = 0
        self._latest: dict[str, ConflictStats] = {}  # by mode
        self._pacers = defaultdict[str, wandb_run.Pacer](wandb_run.Pacer)

    def record(self, result: AdvantageResult, group_size: int, names: Sequence[str], mode: str) -> BatchReport:
        groups = torch.arange(len(result.keep)) // group_size
        self._latest[mode] = conflict_stats(result, groups)
        scalars = self._latest[mode].scalars(names)
        if self._args.conflict_filter == "snr":
            scalars["snr_threshold"] = result.snr_threshold
        columns = {"kept": result.keep, "snr": result.snr, "group": groups + self._groups_logged}
        self._groups_logged += len(groups) // group_size
        return BatchReport(
            {f"gd2po/{name}": value for name, value in scalars.items()},
            {name: values.tolist() for name, values in columns.items()},
        )

    def charts_are_due(self, mode: str, set_prefix: str) -> bool:
        return mode in self._latest and self._pacers[mode + set_prefix].is_due()

    @contextmanager
    def sending_charts(self, mode: str, set_prefix: str, names: Sequence[str], step: int) -> Iterator[None]:
        """Sends them to wandb after the block, whose time counts towards the rest before the next ones."""
        with self._pacers[mode + set_prefix].timing():
            yield
            wandb_run.log_charts(f"{mode}/{set_prefix}gd2po", self._latest.pop(mode), names, step)

    def state_dict(self) -> dict[str, int]:
        return {"groups_logged": self._groups_logged}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._groups_logged = state["groups_logged"]
