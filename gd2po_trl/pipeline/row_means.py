"""Makes each logged mean one over rows. TRL averages the batches' means, which is wrong where their rows differ."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from gd2po_trl.goals.checks import FURTHER


class RowMeans:
    """Collects the batches of one log entry: of the training steps since the last one, or of one evaluation set."""

    def __init__(self) -> None:
        self._batches: list[Mapping[str, Tensor]] = []
        self._sizes: list[int] = []
        self._of_calls: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, per_row: Mapping[str, Tensor], size: int) -> None:
        """Add a batch of `size` rows: by metric, each row's value, or NaN for a row that it leaves out."""
        self._batches.append(per_row)
        self._sizes.append(size)

    def add_calls(self, per_row: Mapping[str, Tensor]) -> None:
        """Add metrics of the rewards' calls. Those have rows of their own, since refill scores more than it keeps."""
        for name, values in per_row.items():
            self._of_calls[name].append(values)

    def keep_first(self, rows: int) -> None:
        """Leave out the rows after these, such as the repeats that fill the last batch of several processes."""
        for parts in self._of_calls.values():
            parts[:] = [torch.cat(parts)[:rows]]
        for index, size in enumerate(self._sizes):
            self._sizes[index] = min(size, rows)
            rows -= self._sizes[index]

    def metrics(self) -> dict[str, float]:
        names = dict.fromkeys(name for batch in self._batches for name in batch)
        joined = {name: torch.cat([*self._values_of(name)]) for name in names}
        shares = {name: float(torch.cat(parts).nanmean()) for name, parts in self._of_calls.items()}
        return means_of(joined) | {name: share for name, share in shares.items() if not math.isnan(share)}

    def weighted_by_size(self, of_batches: Mapping[str, list[float]]) -> dict[str, float]:
        """The means of those metrics that have one value for each batch, with each batch counted by its rows."""
        return {
            name: _weighted_mean(list(zip(values, self._sizes, strict=True)))
            for name, values in of_batches.items()
            if len(values) == len(self._sizes) > 1
        }

    def _values_of(self, name: str) -> list[Tensor]:
        absent = 0.0 if name.startswith("sources/") and name.endswith("/share") else math.nan
        pairs = zip(self._batches, self._sizes, strict=True)
        return [batch[name][:size] if name in batch else torch.full([size], absent) for batch, size in pairs]


def means_of(per_row: Mapping[str, Tensor]) -> dict[str, float]:
    """Each metric's mean over the rows that have a value, and for a reward also the number of those rows."""
    means = {}
    for name, values in per_row.items():
        rows = int((~values.isnan()).sum())
        if is_reward := name.startswith(("rewards/", FURTHER)):
            means[f"{name.removesuffix('/mean')}/rows"] = float(rows)
        if rows or is_reward:
            means[name] = float(values.nanmean())
    return means


def _weighted_mean(pairs: list[tuple[float, int]]) -> float:
    present = [(value, rows) for value, rows in pairs if not math.isnan(value)]
    total = sum(rows for _, rows in present)
    return sum(value * rows for value, rows in present) / total if total else math.nan
