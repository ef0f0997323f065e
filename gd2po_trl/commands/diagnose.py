"""`gd2po diagnose`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gd2po_trl.advantages.options import DEFAULTS
from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.messages import UserError, printable
from gd2po_trl.recipe.dialect import format_yaml, parse_yaml

if TYPE_CHECKING:
    from torch import Tensor

    from gd2po_trl.diagnosis.rollout_table import RolloutTable
    from gd2po_trl.diagnosis.trial import Trial
    from gd2po_trl.runs.run_folder import RunFolder


def run(options: argparse.Namespace) -> None:
    if bool(options.path) == bool(options.config):
        raise UserError("Give either a run's folder or a table of rollouts, or --config to sample some; not both.")
    if options.snr_threshold is not None and not 0 <= options.snr_threshold <= 1:
        raise UserError(f"--snr_threshold must be a number from 0 to 1, not {options.snr_threshold}.")
    given_goals = None if options.reward_goals is None else parse_yaml(options.reward_goals, "--reward_goals") or {}
    parse_goals(given_goals)  # before anything is sampled
    folder = make_output_dir(options.output_dir)
    source = _sample(options, folder) if options.config else _find(Path(options.path))

    from gd2po_trl.diagnosis.charts import conflict_charts
    from gd2po_trl.diagnosis.findings import findings
    from gd2po_trl.diagnosis.rollout_table import read_rollouts
    from gd2po_trl.diagnosis.starting_goals import starting_goals
    from gd2po_trl.diagnosis.summary import comparable_rows, summarize
    from gd2po_trl.reporting.pages import write_page

    named, with_goals = options.rewards or source.reward_names, given_goals or source.goals
    table = read_rollouts(source.files, named, options.group_by, options.decimal, surely_rewards=with_goals)
    rows = comparable_rows(table)
    trial = _trial(table, rows, source, options, given_goals)
    summary, conflicts = summarize(table, rows, trial)
    goals, about_goals = starting_goals(summary, trial)
    summary.update(
        source=options.path or options.config,
        findings=[*findings(summary, trial), *about_goals],
        taken=_taken(summary, table, source),
        suggested_goals=goals,
    )
    block = format_yaml({"reward_goals": goals}, compact=True) if goals else ""
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
    content = {"summary": summary, "charts": conflict_charts(summary), "conflicts": conflicts, "goals_block": block}
    write_page(folder / "report.html", "diagnosis/report.html", **content)
    lines = [*summary["taken"], f"Wrote {folder / 'report.html'} and summary.json", "", *summary["findings"], ""]
    print("\n".join(printable(line.replace("\n", " ")) for line in lines), printable(block), sep="\n", end="")


def _find(path: Path) -> "RunFolder":
    from gd2po_trl.runs.run_folder import RunFolder, read_run_folder

    return read_run_folder(path) if path.is_dir() else RunFolder([path])


def _sample(options: argparse.Namespace, folder: Path) -> "RunFolder":
    goals = [] if options.reward_goals is None else ["--reward_goals", options.reward_goals]
    recipe = load_recipe(options.config, [*options.overrides, *goals], trains=False)

    from gd2po_trl.commands.wiring import build_rewards
    from gd2po_trl.evaluation.sampling import sample_rollouts
    from gd2po_trl.runs.run_folder import RunFolder

    path = folder / "rollouts.jsonl"
    names = sample_rollouts(recipe, build_rewards(recipe), options.num_prompts, path)
    return RunFolder.with_settings([path], names, vars(recipe.args))


def _trial(
    table: "RolloutTable", rows: "Tensor", source: "RunFolder", options: argparse.Namespace, goals: Any
) -> "Trial":
    import torch

    from gd2po_trl.advantages.estimator import check_weights
    from gd2po_trl.diagnosis.trial import Trial

    names = table.reward_names
    # A reward that an environment adds comes last, and has weight 1.
    of_run = dict(zip(source.reward_names or names, source.weights or [], strict=False))
    weights = options.reward_weights or [float(of_run.get(name, 1.0)) for name in names]
    has_own_goals = goals is None
    if has_own_goals:  # --rewards may leave some out
        goals = {
            n: source.goals[n]
            for n, g in parse_goals(source.goals).items()
            if {n, *g.only_if} <= {*names} and n in source.goals
        }
    try:
        if options.reward_weights or not goals:
            check_weights(torch.tensor(weights), len(names))
    except ValueError as error:
        raise UserError(f"{error} The rewards are {names}.") from None
    is_fixed = options.snr_threshold is not None
    trial = Trial(
        names=names,
        rewards=torch.from_numpy(table.rewards)[rows],
        groups=torch.from_numpy(table.groups)[rows].unique(return_inverse=True)[1],
        steps=None if table.steps is None else torch.from_numpy(table.steps)[rows],
        weights=weights,
        goals=goals,
        snr_threshold=next(
            t for t in (options.snr_threshold, source.snr_threshold, DEFAULTS.snr_threshold) if t is not None
        ),
        target_keep_fraction=0 if is_fixed else source.target_keep_fraction,
        flags_for_snr=source.flags_for_snr,
    )
    if not goals or options.reward_weights:
        return trial
    if has_own_goals and source.logged_weights.keys() >= {*names}:
        return replace(trial, weights=[source.logged_weights[name] for name in names])
    return trial.with_goals(goals)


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
        f"Rewards: {', '.join(f'{name} (weight {weight:.3g})' for name, weight in weighted)}.",
        *([f"Not taken as rewards: {', '.join(table.left_out)}. --rewards chooses."] if table.left_out else []),
        *(f"{name} holds words, so it is no reward. As 1 and 0, or yes and no, it would be." for name in table.labels),
        *(f"{count:,} {text}." for text, count in counted.items() if count),
    ]
