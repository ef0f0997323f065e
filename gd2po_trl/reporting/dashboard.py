"""A ready wandb workspace for GD²PO runs."""

from typing import Any

from gd2po_trl.messages import UserError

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
