"""`gd2po train`: trains from a recipe, then saves the result and pushes it where the recipe says so."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.common.messages import logger, printable, warn_on_error
from gd2po_trl.recipe.files import shipped_recipes
from gd2po_trl.runs import layout

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter


def run(options: argparse.Namespace) -> int:
    if options.help:
        _print_help(options.parser)
        return 0
    recipe = load_recipe(options.config, options.overrides)

    # Only now, since the recipe's `env` must be set before the libraries load.
    from gd2po_trl.commands.next_step import print_next_step
    from gd2po_trl.commands.verification import verdict_still_holds
    from gd2po_trl.commands.wiring import build_trainer
    from gd2po_trl.common.files import writing
    from gd2po_trl.evaluation.verdict import EXIT_STATUS
    from gd2po_trl.runs import output_folder
    from gd2po_trl.runs.migrations import read_current, recipe_digest
    from gd2po_trl.trainer.checkpoints.checkpointer import resolve_resume
    from gd2po_trl.trainer.stopping import sigterm

    output_dir = make_output_dir(recipe.args.output_dir)
    identity = recipe_digest(recipe.values)
    with output_folder.claimed(output_dir):
        resumes = str(recipe.args.resume_from_checkpoint).lower() == "true"
        if resumes and output_folder.has_finished(output_dir, identity) and verdict_still_holds(recipe, output_dir):
            logger.info(f"This run has finished, and its result is in {output_dir}. There is nothing left to do.")
            if verdict := read_current(output_dir / layout.FINISHED).get("verdict"):
                logger.info(f"Its verdict was {verdict.upper()}.")
            recipe.args.distributed_state.destroy_process_group()
            return EXIT_STATUS.get(verdict or "pass", 1)
        checkpoint = resolve_resume(recipe.args, recipe.args.resume_from_checkpoint)
        trainer = build_trainer(recipe, resumes=checkpoint is not None)
        with sigterm.listening():  # also while the result is saved, which a signal would otherwise cut short
            trainer.train(checkpoint or False)
            verdict = trainer.verdict.verdict if trainer.verdict else None
            with writing(output_dir):
                if recipe.args.push_to_hub and not trainer.shipper.obstacle:
                    trainer.push_to_hub(dataset_name=recipe.data.hub_dataset)
                else:
                    trainer.create_model_card(dataset_name=recipe.data.hub_dataset)
                if trainer.is_world_process_zero():
                    output_folder.mark_finished(output_dir, identity, verdict)
                    _print_places(trainer, recipe, output_dir)
            if trainer.verdict and trainer.is_world_process_zero():
                print_next_step(trainer.verdict, recipe, options, str(output_dir), output_dir)
    status = EXIT_STATUS[verdict or "pass"]
    if status:  # a launcher kills the other processes once one has failed
        trainer.accelerator.wait_for_everyone()
    trainer.end()
    return status


@warn_on_error("The model is saved, but that was not printed")
def _print_places(trainer: "TrainerAdapter", recipe: "Recipe", output_dir: Path) -> None:
    kind = "model" if not recipe.model.use_peft else "merged model" if recipe.args.merge_adapter else "adapter"
    print(printable(f"Saved the {kind} in {output_dir}"))
    if (output_dir / layout.CURVES).is_file():
        print(printable(f"Plotted the curves in {output_dir / layout.CURVES}"))
    if trainer.verdict:
        print(printable(f"Wrote {output_dir / layout.VERDICT} and {layout.VERDICT_PAGE}"))
    if recipe.args.push_to_hub and trainer.shipper.obstacle:
        print(printable(f"Nothing was pushed to the Hub: {trainer.shipper.obstacle}."))
    elif recipe.args.push_to_hub:
        print(f"Pushed it to the Hub as {trainer.hub_model_id}")


def _print_help(parser: argparse.ArgumentParser) -> None:
    from gd2po_trl.recipe.settings import describe_settings

    print(parser.format_help())
    print(f"Every key of TRL's GRPOConfig and ModelConfig is valid, and these:\n{describe_settings()}")
    print(f"\nShipped recipes: {', '.join(shipped_recipes())}")
