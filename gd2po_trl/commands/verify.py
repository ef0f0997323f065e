"""`gd2po verify`: samples a recipe's evaluation sets, and gives a verdict on each of its bounds."""

import argparse
from pathlib import Path

from gd2po_trl.commands.eval_rewards import load_evaluation_recipe
from gd2po_trl.common.messages import printable, warn_on_error
from gd2po_trl.runs import layout


def run(options: argparse.Namespace) -> int:
    folder = Path(options.output_dir)
    try:
        advice = "A verdict samples as training did. For greedy decoding, give --top_k 1."
        recipe = load_evaluation_recipe(options, advice)
    finally:  # only now, since the recipe's `env` must be set before the libraries load
        from gd2po_trl.commands.verification import Verifier, VerifyOptions, withdraw_earlier_verdict

        withdraw_earlier_verdict(folder)

    from gd2po_trl.commands.next_step import print_next_step
    from gd2po_trl.commands.wiring import policy_named
    from gd2po_trl.evaluation.verdict import EXIT_STATUS
    from gd2po_trl.runs.verdict_record import run_of

    request = VerifyOptions(options.confidence, options.samples or 1, options.limit, options.unique_prompts)
    policy = policy_named(recipe, options)
    report = Verifier(recipe, request, options.batch_size).verify(policy, folder, is_trained=bool(options.model))
    with warn_on_error("The verdict's files were not named"):
        print(printable(f"Wrote {folder / layout.VERDICT} and {layout.VERDICT_PAGE}"))
    report.print()
    print_next_step(report.verdict, recipe, options, options.model, run_of(options.model) if options.model else None)
    return EXIT_STATUS[report.verdict.verdict]
