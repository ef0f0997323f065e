"""What we add to a wandb run, and a workspace that charts it. Imports wandb only when it is used."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gd2po_trl.advantages.conflict_stats import SNR_BINS, ConflictStats
from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.config import SharedConfig

_REST_PER_SECOND_SPENT = 200  # so that heavy items take at most 0.5% of a run
STEP_AXIS = "train/global_step"

# Section, then title, then a metric's name or, where it begins with ^, a pattern for those named after rewards.
LINE_CHARTS = {
    "Rewards": {
        "Each reward": "^train/rewards/.+/mean$",
        "Each reward, held out": "^eval/.*rewards/.+/mean$",
        "By source of the data": "^train/sources/.+/rewards/.+$",
        "Share of calls that failed": "^train/rewards/.+/failed$",
        "Weighted sum": "train/reward",
        "Spread of each reward": "^train/rewards/.+/std$",
    },
    "Goals": {
        "Bounds met, missed and undecided, held out": "^eval/.*gd2po/goals_(met|missed|undecided)$",
        "Each bounded reward with its interval, held out": "^eval/.*rewards/.+/(mean_by_prompt|(lower|upper)_limit)$",
        "Gap to each bound (within it at 0 or below)": "^train/gd2po/goal_gap/.+$",
        "Gap to each bound, held out": "^eval/.*gd2po/goal_gap/.+$",
        "Each weight": "^train/gd2po/weight/.+$",
    },
    "Slices, shares and starts": {
        "Gap of each slice, held out (within it at 0 or below)": "^eval/.*bounds/.+/gap$",
        "Each mean or share with its interval, held out": "^eval/.*bounds/.+/(mean|(lower|upper)_limit)$",
        "Running mean or share of each": "^train/bounds/.+/running_mean$",
        "Weight of each": "^train/bounds/.+/weight$",
    },
    "Conflicts": {
        "Rollouts in conflict": "train/gd2po/conflict_rate",
        "By pair of rewards": "^train/gd2po/pair_conflict_rate/.+$",
        "Mean SNR of the conflicts": "train/gd2po/conflict_snr",
        "SNR of the conflicts": "train/gd2po/snr_histogram",
    },
    "Filtering": {
        "Rollouts kept": "train/gd2po/keep_fraction",
        "Signal kept, by reward": "^train/gd2po/signal_kept/.+$",
        "Mean query weight κ": "train/gd2po/mean_query_weight",
        "Flat groups": "train/gd2po/flat_group_fraction",
        "Threshold τ": "train/gd2po/snr_threshold",
    },
    "Speed": {
        "Seconds a step": "train/step_time",
        "Tokens saved": "train/gd2po/tokens_saved",
        "Completion length": "train/completions/mean_length",
    },
}
TABLES = {"Conflicts": "train/gd2po/conflict_matrix", "Samples": "completions"}


def log_model(folder: Path) -> None:
    """Log the files in `folder` as the run's final model, under the name and the alias that transformers gives it."""
    import wandb

    if wandb.run:
        artifact = wandb.Artifact(f"model-{wandb.run.id}", type="model", metadata={"final_model": True})
        artifact.add_dir(str(folder))  # copies them
        wandb.run.log_artifact(artifact, aliases=["final_model"])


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
        import wandb

        start = time.monotonic()
        yield
        stats, prefix = self.latest.pop(mode), f"{mode}/{set_prefix}gd2po"
        if wandb.run is not None:
            edges = [edge / SNR_BINS for edge in range(SNR_BINS + 1)]
            histogram = wandb.Histogram(np_histogram=(stats.snr_histogram.tolist(), edges))
            rates = stats.pair_conflict_rate.nan_to_num().tolist()
            rows = [[name, *row] for name, row in zip(reward_names, rates, strict=True)]
            matrix = wandb.Table(columns=["conflicts with", *reward_names], data=rows)
            wandb.log({f"{prefix}/snr_histogram": histogram, f"{prefix}/conflict_matrix": matrix, STEP_AXIS: step})
        end = time.monotonic()
        self._due_at[mode + set_prefix] = end + _REST_PER_SECOND_SPENT * (end - start)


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
        return all(not value or (state.get(key) or value) == value for key, value in wanted.items())


def log_table(key: str, columns: dict[str, list[object]]) -> None:
    """Send `columns` to the open wandb run as a table."""
    import pandas
    import wandb

    if wandb.run is not None:
        wandb.log({key: wandb.Table(dataframe=pandas.DataFrame(columns))})


def build_workspace(entity: str, project: str, name: str = "GD2PO") -> Any:
    """Build the wandb workspace, without saving it."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise UserError("The dashboard needs the wandb-workspaces package: pip install wandb-workspaces") from None

    def line_chart(title: str, metric: str) -> Any:
        metrics = {"metric_regex": metric} if metric.startswith("^") else {"y": [metric]}
        return panels.LinePlot(title=title, x=STEP_AXIS, **metrics)

    sections = []
    for section in dict.fromkeys([*LINE_CHARTS, *TABLES]):
        charts = [line_chart(title, metric) for title, metric in LINE_CHARTS.get(section, {}).items()]
        tables = [panels.WeavePanelSummaryTable(table_name=TABLES[section])] if section in TABLES else []
        sections.append(workspaces.Section(name=section, panels=[*charts, *tables], is_open=True))
    settings = workspaces.WorkspaceSettings(x_axis=STEP_AXIS)
    return workspaces.Workspace(entity=entity, project=project, name=name, sections=sections, settings=settings)
