"""`gd2po train`: trains from a recipe, then saves the result and pushes it where the recipe says so."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.credentials import redact
from gd2po_trl.formats import digest
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.messages import logger, printable
from gd2po_trl.recipe.files import shipped_recipes

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter


def run(options: argparse.Namespace) -> None:
    if options.help:
        _print_help(options.parser)
        return
    recipe = load_recipe(options.config, options.overrides)

    from gd2po_trl.runs import output_folder
    from gd2po_trl.trainer.stopping import sigterm

    output_dir = make_output_dir(recipe.args.output_dir)
    identity = digest(redact({key: value for key, value in recipe.values.items() if key != "resume_from_checkpoint"}))
    with output_folder.claimed(output_dir):
        resumes = str(recipe.args.resume_from_checkpoint).lower() == "true"
        if resumes and output_folder.has_finished(output_dir, identity):
            logger.info(f"This run has finished, and its result is in {output_dir}. There is nothing left to do.")
            recipe.args.distributed_state.destroy_process_group()
            return
        trainer, checkpoint = _set_up(recipe)
        with sigterm.listening():  # also while the result is saved, which a signal would otherwise cut short
            trainer.train(checkpoint or False)
            with output_folder.writing(output_dir):
                _finish(trainer, recipe, output_dir)
                if trainer.is_world_process_zero():
                    output_folder.mark_finished(output_dir, identity)
    trainer.end()


def _set_up(recipe: "Recipe") -> tuple["TrainerAdapter", str | None]:
    from transformers import PrinterCallback, ProgressCallback

    from gd2po_trl.commands.wiring import build_trainer
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.reporting.terminal import QuietProgressBar, StepLines
    from gd2po_trl.runs.checkpoints import resolve_checkpoint

    args = recipe.args
    checkpoint = resolve_checkpoint(args.resume_from_checkpoint, args.output_dir, args.world_size)
    training, evaluation = load_splits(recipe.data, True, evaluation=args.eval_strategy != "no" or args.eval_on_start)
    args.eval_on_start = args.eval_on_start and checkpoint is None  # the first run has measured the start
    trainer = build_trainer(recipe, training, evaluation)
    trainer.recipe = recipe.values
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(QuietProgressBar)
    trainer.add_callback(StepLines)
    return trainer, checkpoint


def _finish(trainer: "TrainerAdapter", recipe: "Recipe", output_dir: Path) -> None:
    from gd2po_trl.reporting.history import history_of_final_model, standings
    from gd2po_trl.reporting.terminal import print_before_and_after, print_standings
    from gd2po_trl.runs.layout import CURVES

    is_main = trainer.is_world_process_zero()
    if is_main:
        history = history_of_final_model(trainer.args, trainer.state)
        print_before_and_after(history)
        print_standings(standings(parse_goals(recipe.args.reward_goals), history))
    if recipe.args.push_to_hub:
        trainer.push_to_hub(dataset_name=recipe.data.hub_dataset)  # saves first
    else:
        trainer.save_model()
        trainer.create_model_card(model_name=output_dir.absolute().name, dataset_name=recipe.data.hub_dataset)
    if is_main:
        kind = "model" if not recipe.model.use_peft else "merged model" if recipe.args.merge_adapter else "adapter"
        print(printable(f"Saved the {kind} in {output_dir}"))
        if (output_dir / CURVES).is_file():
            print(printable(f"Plotted the curves in {output_dir / CURVES}"))
        if recipe.args.push_to_hub:
            print(f"Pushed it to the Hub as {trainer.hub_model_id}")


def _print_help(parser: argparse.ArgumentParser) -> None:
    from gd2po_trl.recipe.settings import describe_settings

    print(parser.format_help())
    print(f"Every key of TRL's GRPOConfig and ModelConfig is valid, and these:\n{describe_settings()}")
    print(f"\nShipped recipes: {', '.join(shipped_recipes())}")
