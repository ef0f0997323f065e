"""What the folder of a run, ours or plain TRL's, says about its rollouts."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self
from urllib.parse import quote

import pyarrow
import pyarrow.parquet

from gd2po_trl.messages import UserError, first_line
from gd2po_trl.recipe.files import SAVED_RECIPE, read_recipe_file
from gd2po_trl.runs.checkpoints import MANIFEST, TRAINER_STATE

_SNR = {"conflict_filter": "snr", "multi_objective_aggregation": "normalize_then_sum"}


@dataclass(frozen=True)
class RunFolder:
    files: list[Path]
    repeated_files: int = 0
    reward_names: list[str] | None = None
    weights: list[float] | None = None
    snr_threshold: float | None = None
    held_out_files: int = 0
    target_keep_fraction: float | None = None
    flags_for_snr: str = ""
    goals: dict[str, Any] = field(default_factory=dict)
    logged_weights: dict[str, float] = field(default_factory=dict)  # with goals: the mean over the run

    @classmethod
    def with_settings(
        cls, files: list[Path], names: list[str] | None, settings: Mapping[str, Any], **more: Any
    ) -> Self:
        goals = settings.get("reward_goals") or {}
        return cls(
            files,
            reward_names=names,
            weights=settings.get("reward_weights"),
            snr_threshold=settings.get("snr_threshold"),
            target_keep_fraction=settings.get("target_keep_fraction"),
            goals={str(name): goal for name, goal in (json.loads(goals) if isinstance(goals, str) else goals).items()},
            flags_for_snr="".join(
                f"--{key} {value} " for key, value in _SNR.items() if settings.get(key, value) != value
            ),
            **more,
        )


def completions_file(run: Path, step: int, evaluation: str | None = None) -> Path:
    """`evaluation` is the prefix of its metrics, such as "eval" or "eval_gsm8k"."""
    name = (
        "completions"
        if evaluation is None
        else "_".join(filter(None, ["eval", evaluation.removeprefix("eval").removeprefix("_")]))
    )
    return run / "completions" / f"{quote(name, safe='')}_{step:05d}.parquet"


def read_run_folder(folder: Path) -> RunFolder:
    logs = folder / "completions" if (folder / "completions").is_dir() else folder
    files = sorted(logs.glob("completions_*.parquet"), key=lambda path: (len(path.name), path.name))
    if not files:
        raise UserError(
            f"{folder} has no completions/completions_*.parquet. Train with log_completions set to true, or sample "
            "new rollouts with --config."
        )
    # A generation batch that serves several steps is logged at each of them.
    contents = [_content_digest(path) for path in files]
    distinct = [path for path, now, before in zip(files, contents, [None, *contents], strict=False) if now != before]
    run = logs.parent if logs.name == "completions" else folder
    history, settings = _newest_json(run, TRAINER_STATE).get("log_history", []), _settings(run)
    # Plain TRL and our first release write an evaluation over the file of its step.
    evaluated = {entry.get("step", 0) for entry in history if any(key.startswith("eval_") for key in entry)}
    overwritten = {
        completions_file(run, step).name for step in evaluated if not any(logs.glob(f"eval_*{step:05d}.parquet"))
    }
    training = [path for path in distinct if path.name not in overwritten]
    if not (usable := [path for path in training if pyarrow.parquet.read_metadata(path).num_rows]):
        raise UserError(f"{logs} has no training rollouts: evaluations have overwritten them. Name one of its files.")
    logged = _logged_reward_names(history)
    names = [name for name in pyarrow.parquet.read_schema(usable[0]).names if name in logged]  # in the weights' order
    weights = {name: [entry[key] for entry in history if (key := f"gd2po/weight/{name}") in entry] for name in names}
    return RunFolder.with_settings(
        usable,
        names or None,
        settings,
        repeated_files=len(files) - len(distinct),
        held_out_files=len(distinct) - len(training),
        logged_weights={name: fmean(values) for name, values in weights.items() if values},
    )


def _content_digest(path: Path) -> bytes:
    try:
        table = pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as parquet: {first_line(error)}") from None
    content = hashlib.sha256()
    for batch in table.select([name for name in table.column_names if name != "step"]).combine_chunks().to_batches():
        content.update(batch.serialize())
    return content.digest()


def _newest_json(run: Path, name: str) -> dict[str, Any]:
    saved = sorted(run.glob(f"checkpoint-*/{name}"), key=lambda path: (len(str(path)), str(path)), reverse=True)
    for path in (run / name, *saved):
        try:
            return dict(json.loads(path.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            continue
    return {}


def _settings(run: Path) -> dict[str, Any]:
    if (run / SAVED_RECIPE).is_file():
        return read_recipe_file(run / SAVED_RECIPE)
    return _newest_json(run, MANIFEST).get("settings", {})


def _logged_reward_names(history: list[dict[str, Any]]) -> list[str]:
    """These tell the rewards from numeric columns that a reward has added through `log_extra`."""
    keys = (key for entry in history for key in entry)
    return list(dict.fromkeys(match[1] for key in keys if (match := re.fullmatch(r"rewards/(.+)/mean", key))))
