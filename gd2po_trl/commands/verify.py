"""`gd2po verify`: judges a model by a recipe's bounds, and exits with the verdict."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.eval_rewards import load_evaluation_recipe
from gd2po_trl.commands.startup import check_is_free, make_output_dir
from gd2po_trl.common.messages import UserError, printable, warn_on_error
from gd2po_trl.goals.language import parse_goals

if TYPE_CHECKING:
    from gd2po_trl.evaluation.sampler import Sampler
    from gd2po_trl.recipe.settings import Recipe


def run(options: argparse.Namespace) -> int:
    recipe = load_evaluation_recipe(options, "A verdict samples as training did. For greedy decoding, give --top_k 1.")

    from gd2po_trl.commands.samplers import sampler_for
    from gd2po_trl.data.slice_columns import read_slices
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.evaluation.completion_store import Store
    from gd2po_trl.evaluation.reward_evaluation import Evaluation, evaluate
    from gd2po_trl.evaluation.sampler import policy_of
    from gd2po_trl.goals.slices import SliceReader
    from gd2po_trl.goals.verdict import EXIT_STATUS, check_request
    from gd2po_trl.reporting.caveats import caveats_on_sets
    from gd2po_trl.reporting.verdict_report import write_verdict_page
    from gd2po_trl.rewards.range_checks import check_can_be_missed
    from gd2po_trl.runs import layout
    from gd2po_trl.runs.evaluation_folder import has_chosen_the_checkpoint, has_decoded
    from gd2po_trl.runs.verdict_file import write_verdict
    from gd2po_trl.trainer.verification import verification_of

    goals = parse_goals(recipe.args.reward_goals)
    check_request(goals, options.confidence)
    start_folder = Path(options.output_dir, layout.START_EVALUATION)
    check_is_free(options.output_dir, is_own=has_decoded(Path(options.output_dir)) or has_decoded(start_folder))
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    for name, dataset in datasets.items():
        read_slices(SliceReader(goals), dataset, f"evaluation set {name!r}")
    folder = make_output_dir(options.output_dir)

    def evaluate_into(folder: Path, model: str | None, start: Evaluation | None) -> tuple[Evaluation, "Sampler"]:
        with sampler_for(recipe, next(iter(datasets.values())), model, options.batch_size, True) as sampler:
            check_can_be_missed(goals, sampler.ranges)
            samples = (options.samples or 1) if sampler.sampling.is_random else None
            store = Store(make_output_dir(str(folder)), sampler.policy, for_verdict=True)
            choice = (options.limit, options.unique_prompts, options.confidence)
            return evaluate(recipe.args, sampler, datasets, store, samples, *choice, start), sampler

    start = None
    caveats = []
    if any(goal.is_relative for goal in goals.values()):
        policy_of(recipe, options.model)  # a wrong name is refused before the start is sampled
        start, untrained = evaluate_into(start_folder, None, None)
        caveats.append(f"start is the recipe's model {Path(untrained.policy.name).name}, sampled on the same prompts.")
    (_, sets, rows), sampler = evaluate_into(folder, options.model, start)
    policy = sampler.policy

    caveats += caveats_on_sets(goals, sets, _local_training_data(recipe) if options.model else None)
    verification = verification_of(recipe.args, sets, options.confidence, {}, None, caveats, sampler.rewards)
    if has_chosen_the_checkpoint(policy.name, {row.prompt_digest for row in rows}):
        verification = verification.with_warning_of_choice()
    verdict = verification.verdict
    write_verdict(folder, verdict, policy.identity)
    with warn_on_error("The verdict's evidence was not shown"):
        write_verdict_page(folder, verdict, sets, verification.before)
        print(printable(f"Wrote {folder / layout.VERDICT} and {layout.VERDICT_PAGE}"))
    verification.print()
    return EXIT_STATUS[verdict.verdict]


def _local_training_data(recipe: "Recipe") -> object:
    """The recipe's training data if it is on this machine. A verdict is not worth its download."""
    from gd2po_trl.data.splits import load_splits

    if recipe.data.dataset_name and Path(recipe.data.dataset_name).exists():
        with suppress(UserError):
            return load_splits(recipe.data, train=True, evaluation=False)[0]
    return None
