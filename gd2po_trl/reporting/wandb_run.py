"""What we add to a wandb run. Imports wandb only when `report_to` names it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gd2po_trl.diagnostics import SNR_BINS, ConflictStats

_REST_PER_SECOND_SPENT = 200  # so that heavy items take at most 0.5% of a run


class Pacer:
    """Spaces out a recurring cost by what it took the last time."""

    def __init__(self) -> None:
        self._due_at = -float("inf")

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        end = time.monotonic()
        self._due_at = end + _REST_PER_SECOND_SPENT * (end - start)


def is_logging(args: Any) -> bool:
    return "wandb" in args.report_to and args.process_index == 0


def log_charts(prefix: str, stats: ConflictStats, reward_names: Sequence[str], step: int) -> None:
    import wandb

    if wandb.run is None:
        return
    edges = [edge / SNR_BINS for edge in range(SNR_BINS + 1)]
    rates = stats.pair_conflict_rate.nan_to_num().tolist()
    rows = [[name, *row] for name, row in zip(reward_names, rates, strict=True)]
    wandb.log(
        {
            f"{prefix}/snr_histogram": wandb.Histogram(np_histogram=(stats.snr_histogram.tolist(), edges)),
            f"{prefix}/conflict_matrix": wandb.Table(columns=["conflicts with", *reward_names], data=rows),
            "train/global_step": step,
        }
    )


def identify(args: Any) -> dict[str, str] | None:
    """What `continue_run` needs in order to find the current run again."""
    if not is_logging(args):
        return None
    import wandb

    run = wandb.run
    return None if run is None else {"id": run.id, "project": run.project, "entity": run.entity}


def continue_run(args: Any, identity: dict[str, str] | None) -> None:
    """Opens the earlier run, which transformers' callback then logs to. A run that the user has chosen comes first."""
    if not identity or not is_logging(args) or "WANDB_RUN_ID" in os.environ:
        return
    import wandb

    if wandb.run is None:
        entity = identity["entity"] or None  # an offline run has none
        wandb.init(entity=entity, project=identity["project"], id=identity["id"], name=args.run_name, resume="allow")
