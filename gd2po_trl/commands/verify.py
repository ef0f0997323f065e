"""`gd2po verify`: judges a model by a recipe's bounds, and exits with the verdict.

The way is `backend_for` → `Evaluation.of`, which calls `sample` → `VerdictReport.of`, which calls `judge`.
`gd2po merge --verdict` then puts the verdict into the model's card.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.eval_rewards import load_evaluation_recipe
from gd2po_trl.commands.startup import check_is_free, make_output_dir
from gd2po_trl.common.messages import UserError, printable, warn_on_error
from gd2po_trl.goals.language import parse_goals

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.runs.policy import Policy


def run(options: argparse.Namespace) -> int:
    recipe = load_evaluation_recipe(options, "A verdict samples as training did. For greedy decoding, give --top_k 1.")

    from gd2po_trl.commands.wiring import backend_for
    from gd2po_trl.data.preprocessing import read_slices
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.evaluation.decoding import policy_of
    from gd2po_trl.evaluation.folder import Evaluation, has_chosen_the_checkpoint, has_decoded
    from gd2po_trl.evaluation.sampling import Store, label_of_set
    from gd2po_trl.evaluation.verdict import EXIT_STATUS, check_request, judge
    from gd2po_trl.evaluation.with_transformers import Sampling
    from gd2po_trl.goals.slices import SliceReader
    from gd2po_trl.reporting.bounds import CHOSE_THE_CHECKPOINT, caveats
    from gd2po_trl.reporting.verdict_report import VerdictReport
    from gd2po_trl.rewards.ranges import check_can_be_missed
    from gd2po_trl.runs.layout import START_EVALUATION, VERDICT, VERDICT_PAGE
    from gd2po_trl.runs.output_folder import claimed

    args = recipe.args
    goals = parse_goals(args.reward_goals)
    check_request(goals, options.confidence)
    folder = Path(options.output_dir)
    check_is_free(options.output_dir, is_own=has_decoded(folder) or has_decoded(folder / START_EVALUATION))
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    for name, dataset in datasets.items():
        read_slices(SliceReader(goals), dataset, label_of_set(name))
    first_set = next(iter(datasets.values()))
    policy = policy_of(recipe, options.model)
    sampling = Sampling.of_training(args, is_random=True)
    samples = (options.samples or 1) if sampling.is_random else None

    def evaluate(policy: "Policy", folder: Path) -> Evaluation:
        with backend_for(recipe, policy, sampling, first_set, options.batch_size) as backend:
            check_can_be_missed(goals, backend.ranges())
            store = Store(folder, for_verdict=True)
            return Evaluation.of(backend, datasets, goals, samples, store, options.limit, options.unique_prompts)

    with claimed(make_output_dir(options.output_dir)):
        notes = []
        start = None
        if any(goal.is_relative for goal in goals.values()):
            untrained = policy_of(recipe, None)
            start = evaluate(untrained, folder / START_EVALUATION)
            results = judge(goals, start.sets, options.confidence).results
            start.write(folder / START_EVALUATION, args, untrained.name, sampling, results)
            notes.append(f"start is the recipe's model {Path(untrained.name).name}, sampled on the same prompts.")
        evaluation = evaluate(policy, folder).with_start(start)
        training = _local_training_data(recipe) if options.model else None
        notes += caveats(goals, evaluation.sets, evaluation.overlong, training)
        notes += [CHOSE_THE_CHECKPOINT] * has_chosen_the_checkpoint(policy.name, evaluation.sets.values())
        report = VerdictReport.of(args, evaluation.sets, options.confidence, notes, evaluation.rewards)
        evaluation.write(folder, args, policy.name, sampling, report.verdict.results)
        report.write(folder, policy.identity)
    with warn_on_error("The verdict's files were not named"):
        print(printable(f"Wrote {folder / VERDICT} and {VERDICT_PAGE}"))
    report.print()
    return EXIT_STATUS[report.verdict.verdict]


def _local_training_data(recipe: "Recipe") -> object:
    """The recipe's training data if it is on this machine. A verdict is not worth its download."""
    from gd2po_trl.data.splits import load_splits

    if recipe.data.dataset_name and Path(recipe.data.dataset_name).exists():
        with suppress(UserError):
            return load_splits(recipe.data, train=True, evaluation=False)[0]
    return None
