"""Metrics for each value of the data's `data_source` column."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gd2po_trl.advantages.groups import AdvantageResult

MOST_SOURCES = 64  # a column with more is an id of some kind, and would flood the tracker


class SourceLog:
    def __init__(self) -> None:
        self._seen: dict[str, None] = {}

    def metrics(
        self, sources: Sequence[object], rewards: Tensor, result: AdvantageResult, names: Sequence[str]
    ) -> dict[str, float]:
        labels = [None if source is None else str(source) for source in sources]
        for label in labels:
            if label is not None and len(self._seen) < MOST_SOURCES:
                self._seen[label] = None
        metrics: dict[str, float] = {}
        for source in self._seen:
            rows = torch.tensor([label == source for label in labels])
            scored = (rows & result.scored).sum().double()
            values = {
                "share": rows.double().mean(),
                "conflict_rate": result.conflict[rows].sum() / scored,
                "keep_fraction": result.keep[rows].sum() / scored,
                **{f"rewards/{name}": mean for name, mean in zip(names, rewards[rows].nanmean(0), strict=True)},
            }
            metrics |= {f"sources/{source}/{key}": float(value) for key, value in values.items()}
        return {key: value for key, value in metrics.items() if not math.isnan(value)}
