"""What we add to a wandb run. Imports wandb only when `report_to` names it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gd2po_trl.advantages.conflict_stats import SNR_BINS, ConflictStats
from gd2po_trl.config import GD2POConfig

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


def is_logging(args: GD2POConfig) -> bool:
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


class WandbRun:
    """Lets a resumed run log to the wandb run that it began in."""

    def __init__(self, args: GD2POConfig) -> None:
        self._args = args

    def state_dict(self) -> dict[str, str] | None:
        if not is_logging(self._args):
            return None
        import wandb

        run = wandb.run
        return None if run is None else {"id": run.id, "project": run.project, "entity": run.entity}

    def load_state_dict(self, state: dict[str, str]) -> None:
        """Opens the earlier run, which transformers' callback then logs to. The user's choice comes first."""
        if not is_logging(self._args) or "WANDB_RUN_ID" in os.environ:
            return
        import wandb

        if wandb.run is None:
            entity = state["entity"] or None  # an offline run has none
            wandb.init(
                entity=entity, project=state["project"], id=state["id"], name=self._args.run_name, resume="allow"
            )
