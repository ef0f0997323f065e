"""What we add to a wandb run. Imports wandb only when `report_to` names it."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gd2po_trl.advantages.conflict_stats import SNR_BINS, ConflictStats
from gd2po_trl.messages import first_line, logger
from gd2po_trl.shared_config import SharedConfig

_REST_PER_SECOND_SPENT = 200  # so that heavy items take at most 0.5% of a run


def is_logging(args: SharedConfig) -> bool:
    """Whether this process is the one that logs to wandb."""
    return "wandb" in args.report_to and args.process_index == 0


class Charts:
    """Sends the latest batch's conflict charts, as often as their cost allows."""

    def __init__(self, args: SharedConfig) -> None:
        self._args = args
        self.latest: dict[str, ConflictStats] = {}  # by "train" or "eval"
        self._due_at: dict[str, float] = {}

    def are_due(self, mode: str, set_prefix: str = "") -> bool:
        is_rested = time.monotonic() >= self._due_at.get(mode + set_prefix, -math.inf)
        return is_logging(self._args) and mode in self.latest and is_rested

    @contextmanager
    def sending(self, mode: str, set_prefix: str, reward_names: Sequence[str], step: int) -> Iterator[None]:
        """Send the charts after the block, whose time also counts towards the rest before the next ones."""
        start = time.monotonic()
        yield
        _log_charts(f"{mode}/{set_prefix}gd2po", self.latest.pop(mode), reward_names, step)
        end = time.monotonic()
        self._due_at[mode + set_prefix] = end + _REST_PER_SECOND_SPENT * (end - start)


def _log_charts(prefix: str, stats: ConflictStats, reward_names: Sequence[str], step: int) -> None:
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

    def __init__(self, args: SharedConfig) -> None:
        self._args = args

    def state_dict(self) -> dict[str, str] | None:
        if not is_logging(self._args):
            return None
        import wandb

        run = wandb.run
        if run is None or run.disabled:
            return None
        return {"id": run.id, "project": run.project, "entity": run.entity, "folder": self._folder_name}

    def load_state_dict(self, state: dict[str, str]) -> None:
        """Opens the earlier run, which transformers' callback then logs to. The user's choice comes first."""
        if not is_logging(self._args) or "WANDB_RUN_ID" in os.environ or not self._belongs_here(state):
            return
        import wandb

        if wandb.run is not None:
            return
        entity = state["entity"] or None  # an offline run has none
        try:
            wandb.init(
                entity=entity, project=state["project"], id=state["id"], name=self._args.run_name, resume="allow"
            )
        except wandb.Error as error:  # it was deleted, or is someone else's
            logger.warning(f"The wandb run {state['id']} cannot go on, so a new one begins: {first_line(error)}")
            wandb.teardown()  # or it would keep the id

    @property
    def _folder_name(self) -> str:
        return Path(self._args.output_dir).resolve().name

    def _belongs_here(self, state: dict[str, str]) -> bool:
        wanted = {
            "project": os.environ.get("WANDB_PROJECT"),
            "entity": os.environ.get("WANDB_ENTITY"),
            "folder": self._folder_name,
        }
        was_disabled = state["project"] == "dummy"  # as the first release stored it
        return not was_disabled and all(
            not value or (state.get(key) or value) == value for key, value in wanted.items()
        )


def log_table(key: str, columns: dict[str, list[object]]) -> None:
    """Send `columns` to the open wandb run as a table."""
    import pandas
    import wandb

    if wandb.run is not None:
        wandb.log({key: wandb.Table(dataframe=pandas.DataFrame(columns))})
