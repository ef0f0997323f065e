"""`gd2po diagnose`."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.messages import UserError, printable

if TYPE_CHECKING:
    from gd2po_trl.diagnosis.rollout_table import RolloutTable
    from gd2po_trl.runs.run_folder import RunFolder


def run(options: argparse.Namespace) -> None:
    if bool(options.path) == bool(options.config):
        raise UserError("Give either a run's folder or a table of rollouts, or --config to sample some; not both.")
    if options.snr_threshold is not None and not 0 <= options.snr_threshold <= 1:
        raise UserError(f"--snr_threshold must be a number from 0 to 1, not {options.snr_threshold}.")
    folder = make_output_dir(options.output_dir)
    source = _sample(options, folder) if options.config else _find(Path(options.path))

    from gd2po_trl.diagnosis.findings import findings
    from gd2po_trl.diagnosis.report import write_report
    from gd2po_trl.diagnosis.rollout_table import read_rollouts
    from gd2po_trl.diagnosis.summary import summarize

    table = read_rollouts(source.files, options.rewards or source.reward_names, options.group_by, options.decimal)
    weights = _weights(options.reward_weights, source, table.reward_names)
    threshold = next(t for t in (options.snr_threshold, source.snr_threshold, DEFAULTS.snr_threshold) if t is not None)
    summary, conflicts = summarize(table, weights, threshold)
    summary.update(
        source=options.path or options.config, findings=findings(summary), taken=_taken(summary, table, source)
    )
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    write_report(folder / "report.html", summary, conflicts)
    lines = [*summary["taken"], "", *summary["findings"], "", f"Wrote {folder / 'report.html'} and summary.json"]
    print("\n".join(printable(line.replace("\n", " ")) for line in lines))


def _find(path: Path) -> "RunFolder":
    from gd2po_trl.runs.run_folder import RunFolder, read_run_folder

    return read_run_folder(path) if path.is_dir() else RunFolder([path])


def _sample(options: argparse.Namespace, folder: Path) -> "RunFolder":
    recipe = load_recipe(options.config, options.overrides)

    from gd2po_trl.commands.wiring import build_rewards
    from gd2po_trl.evaluation.sampling import sample_rollouts
    from gd2po_trl.runs.run_folder import RunFolder

    path = folder / "rollouts.jsonl"
    names = sample_rollouts(recipe, build_rewards(recipe), options.num_prompts, path)
    return RunFolder([path], 0, names, recipe.args.reward_weights, recipe.args.snr_threshold)


def _weights(given: list[float] | None, source: "RunFolder", names: list[str]) -> list[float]:
    import torch

    from gd2po_trl.advantages.estimator import check_weights

    if given is None:
        # A reward that an environment adds comes last, and has weight 1.
        of_run = dict(zip(source.reward_names or names, source.weights or [], strict=False))
        given = [float(of_run.get(name, 1.0)) for name in names]
    try:
        check_weights(torch.tensor(given), len(names))
    except ValueError as error:
        raise UserError(f"{error} The rewards are {names}.") from None
    return given


def _taken(summary: dict[str, Any], table: "RolloutTable", source: "RunFolder") -> list[str]:
    sizes = summary["group_size"]
    size = str(sizes["min"]) if sizes["min"] == sizes["max"] else f"{sizes['min']} to {sizes['max']}"
    grouping = " and ".join(table.group_columns)
    weighted = zip(summary["rewards"], summary["reward_weights"], strict=True)
    counted = {
        "rollouts are alone in their group, and are left out": summary["rollouts_alone_in_their_group"],
        "rollouts have no reward, and count in no share": summary["rollouts_without_a_reward"],
        "files repeat the step before them, and are left out": source.repeated_files,
        "files hold an evaluation's rollouts, and are left out": source.held_out_files,
    }
    return [
        f"{summary['rollouts']:,} rollouts in {summary['groups']:,} groups of {size}, by {grouping}.",
        f"Rewards: {', '.join(f'{name} (weight {weight:g})' for name, weight in weighted)}.",
        *([f"Not taken as rewards: {', '.join(table.left_out)}. --rewards chooses."] if table.left_out else []),
        *(f"{name} holds words, so it is no reward. As 1 and 0, or yes and no, it would be." for name in table.labels),
        *(f"{count:,} {text}." for text, count in counted.items() if count),
    ]
