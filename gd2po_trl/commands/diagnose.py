"""`gd2po diagnose`: reports how the rewards conflict, on logged rollouts or on newly sampled ones."""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.common.messages import UserError, logger, printable
from gd2po_trl.goals.language import parse_goals, rewards_outside_training
from gd2po_trl.recipe.files import format_yaml, parse_yaml

if TYPE_CHECKING:
    from gd2po_trl.diagnosis.feasibility import HeldOut
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.runs.stored_run import LoggedRollouts


def run(options: argparse.Namespace) -> None:
    if bool(options.path) == bool(options.config):
        raise UserError("Give either a run's folder or a table of rollouts, or --config to sample some; not both.")
    if options.snr_threshold is not None and not 0 <= options.snr_threshold <= 1:
        raise UserError(f"--snr_threshold must be a number from 0 to 1, not {options.snr_threshold}.")
    given_goals = None if options.reward_goals is None else parse_yaml(options.reward_goals, "--reward_goals") or {}
    parse_goals(given_goals)  # before anything is sampled
    folder = make_output_dir(options.output_dir)
    goal_flags = [] if options.reward_goals is None else ["--reward_goals", options.reward_goals]
    recipe = load_recipe(options.config, [*options.overrides, *goal_flags], trains=False) if options.config else None

    from gd2po_trl.diagnosis.rollout_table import read_rollouts, unscored_shares
    from gd2po_trl.runs.stored_run import find_rollouts

    held_out = None
    if recipe:
        source, held_out = _sample(recipe, folder / "rollouts.jsonl", options.num_prompts)
    else:
        source = find_rollouts(Path(options.path))
    stated = parse_goals(source.goals if given_goals is None else given_goals)
    columns = options.rewards or source.reward_names
    table = read_rollouts(source.files, columns, options.group_by, options.decimal, stated)

    # Only now, so that torch and matplotlib take the memory that the table's cells have left.
    from gd2po_trl.diagnosis import findings
    from gd2po_trl.diagnosis.feasibility import outlook
    from gd2po_trl.diagnosis.simulation import simulate, summarize
    from gd2po_trl.reporting.pages import write_report
    from gd2po_trl.reporting.text_tables import print_lines, print_table

    simulation = simulate(table, source, options.reward_weights, given_goals, options.snr_threshold)
    summary = {**summarize(table, simulation), "unscored": unscored_shares(table, source)}
    failed_lately = unscored_shares(table, source, simulation.latest_from)
    goals, about_goals = findings.starting_goals(summary, simulation, failed_lately)
    if goals and given_goals is None:  # so that pasting them drops no bound that training has never scored
        goals |= {name: source.goals[name] for name in sorted(rewards_outside_training(stated))}
    expected = outlook(simulation, held_out)
    summary.update(
        outlook=expected.content,
        source=options.path or options.config,
        findings=[*findings.findings(summary, simulation, source), *expected.findings, *about_goals],
        taken=findings.describe_input(summary, table, source),
        suggested_goals=goals,
    )
    block = format_yaml({"reward_goals": goals}, compact=True) if goals else ""
    written = write_report(
        folder,
        "diagnosis/report.html",
        summary,
        charts=findings.conflict_charts(summary),
        conflicts=findings.worst_conflicts(table, simulation),
        goals_block=block,
        bounds=expected.table,
        reach_charts=findings.reach_charts(summary),
    )
    print_lines([*summary["taken"], written])
    if expected.table.rows:
        print_table("The bounds on these rollouts", *expected.table)
    print_lines(["", *summary["findings"], ""])
    print(printable(block), end="")


def _sample(recipe: "Recipe", path: Path, num_prompts: int) -> tuple["LoggedRollouts", "HeldOut"]:
    """Write rollouts of the recipe's model to `path`, and count the prompts that could decide its bounds."""
    from gd2po_trl.commands.wiring import backend_for
    from gd2po_trl.common.files import write_text
    from gd2po_trl.data.preprocessing import read_slices
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.diagnosis.feasibility import HeldOut
    from gd2po_trl.evaluation.decoding import policy_of
    from gd2po_trl.evaluation.held_out import is_selected
    from gd2po_trl.evaluation.sampling import label_of_set, sample
    from gd2po_trl.evaluation.with_transformers import Sampling
    from gd2po_trl.goals.slices import SliceReader
    from gd2po_trl.rewards.checks import TRAINING_DATA
    from gd2po_trl.runs.stored_run import FAILED_REWARDS, LoggedRollouts
    from gd2po_trl.shipping.gate import count_prompts_by_slice

    args = recipe.args
    goals = parse_goals(args.reward_goals)
    training, sets = load_splits(recipe.data, train=True, evaluation=False)
    assert training is not None
    slices = read_slices(SliceReader(goals), training, TRAINING_DATA)
    if any(goal.bounds for goal in goals.values()):
        try:
            _, sets = load_splits(recipe.data, train=False, evaluation=True)
        except UserError as error:  # a recipe need not have one yet
            logger.warning(f"The size of the evaluation set is not checked. {error}")
    for name, data in sets.items():
        read_slices(SliceReader(goals), data, label_of_set(name))
    with backend_for(recipe, policy_of(recipe, None), Sampling.of_training(args, True), training) as backend:
        rows = list(islice(backend.usable(training, TRAINING_DATA).shuffle(seed=args.seed), num_prompts))
        (scores,) = sample(backend, {TRAINING_DATA: rows}, goals, args.num_generations).values()
        sets = {name: backend.usable(data, label_of_set(name)) for name, data in sets.items()}

    lines = []
    for index, (row, rollouts) in enumerate(zip(rows, scores.rollouts, strict=True)):
        for each in rollouts:
            texts = {"prompt": each.prompt if backend.has_environment else row["prompt"], "completion": each.completion}
            of_row = {column: names[index] for column, names in scores.slices.items()} | {"group": index}
            lines.append(json.dumps({**of_row, **texts, **each.rewards, FAILED_REWARDS: each.unscored}) + "\n")
    write_text(path, "".join(lines))
    funcs = backend.rewards
    prompts = {
        set_name: {
            name: count_prompts_by_slice(goal, funcs.get(goal.reward), data, backend.has_environment)
            for name, goal in goals.items()
        }
        for set_name, data in sets.items()
    }
    answered = {
        name: scores.applies(name).sum() / max(sum(is_selected(func, row) for row in rows), 1)
        for name, func in funcs.items()
    }
    return LoggedRollouts([path], list(scores.ranges), vars(args)), HeldOut(prompts, answered, scores.ranges, slices)
