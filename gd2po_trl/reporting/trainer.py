"""What a run tells about itself: metrics, the completions table, wandb's charts and the model card."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from trl import GRPOTrainer

from gd2po_trl.advantages import AdvantageResult
from gd2po_trl.diagnostics import ConflictStats, conflict_stats
from gd2po_trl.reporting import wandb_run
from gd2po_trl.reporting.model_card import add_method_section
from gd2po_trl.scoped import replaced


class ReportingTrainer(GRPOTrainer):
    """`GRPOTrainer` that logs the conflicts.

    `evaluate` and `log` give each evaluation set metrics of its own, and `log` spaces out wandb's heavy items.
    `create_model_card` adds the rewards and the filter to TRL's card.
    """

    _tag_names = ["trl", "grpo", "gd2po"]  # noqa: RUF012
    _name = "GD²PO"
    _paper = {  # noqa: RUF012
        "title": "GD²PO: Mitigating Multi-Reward Conflicts via Group-Dynamic reward-Decoupled Policy Optimization",
        "id": "2606.16771",
        "citation": (
            "@article{liu2026gd2po,\n"
            "    title  = {{GD$^2$PO: Mitigating Multi-Reward Conflicts via Group-Dynamic reward-Decoupled Policy "
            "Optimization}},\n"
            "    author = {Liu and others},\n"
            "    year   = 2026,\n"
            "    eprint = {arXiv:2606.16771},\n"
            "}"
        ),
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._groups_logged = 0
        self._eval_prefix = "eval"
        self._latest_stats: dict[str, ConflictStats] = {}
        self._pacers = defaultdict[str, wandb_run.Pacer](wandb_run.Pacer)

    def _record_conflicts(self, result: AdvantageResult, group_size: int, mode: str) -> None:
        groups = torch.arange(len(result.keep)) // group_size
        self._latest_stats[mode] = conflict_stats(result, groups)
        scalars = self._latest_stats[mode].scalars(self.reward_func_names)
        if self.args.conflict_filter == "snr":
            scalars["snr_threshold"] = result.snr_threshold
        for name, value in scalars.items():
            self._metrics[mode][f"gd2po/{name}"].append(value)
        for column, values in {"kept": result.keep, "snr": result.snr, "group": groups + self._groups_logged}.items():
            self._logs["extra"][column].extend(values.tolist())
        self._groups_logged += len(groups) // group_size

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        with replaced(self, _eval_prefix=metric_key_prefix):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode = "train" if self.model.training else "eval"
        set_name = "" if mode == "train" else f"{self._eval_prefix}_".removeprefix("eval_")
        if set_name:  # TRL would log every evaluation set under the same keys
            self._metrics[mode] = defaultdict(list, {set_name + k: v for k, v in self._metrics[mode].items()})
        if not wandb_run.is_logging(self.args):
            super().log(logs, start_time)
            return
        pacer = self._pacers[mode + set_name]
        if mode not in self._latest_stats or not pacer.is_due():
            # TRL looks here before it sends the completions table. The scalars go through a callback.
            with replaced(self.args, report_to=[name for name in self.args.report_to if name != "wandb"]):
                super().log(logs, start_time)
            return
        with pacer.timing():
            super().log(logs, start_time)
            stats, step = self._latest_stats.pop(mode), self.state.global_step
            wandb_run.log_charts(f"{mode}/{set_name}gd2po", stats, self.reward_func_names, step)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            add_method_section(Path(self.args.output_dir) / "README.md", self)
