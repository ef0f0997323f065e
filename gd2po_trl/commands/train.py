"""`gd2po train`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.messages import printable
from gd2po_trl.recipe.files import save_recipe, shipped_recipes

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.trainer import GD2POTrainer


def run(options: argparse.Namespace) -> None:
    if options.help:
        _print_help(options.parser)
        return
    recipe = load_recipe(options.config, options.overrides)

    from transformers import PrinterCallback, ProgressCallback

    from gd2po_trl.commands.wiring import build_trainer
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.reporting.terminal import QuietProgressBar, StepLines
    from gd2po_trl.runs.checkpoints import resolve_checkpoint

    args = recipe.args
    checkpoint = resolve_checkpoint(args.resume_from_checkpoint, args.output_dir, args.world_size)
    training, evaluation = load_splits(recipe.data, True, evaluation=args.eval_strategy != "no" or args.eval_on_start)
    output_dir = make_output_dir(args.output_dir)
    args.eval_on_start = args.eval_on_start and checkpoint is None  # the first run has measured the start
    trainer = build_trainer(recipe, training, evaluation)
    trainer.recipe = recipe.values
    if args.should_save:
        save_recipe(recipe.values, output_dir)
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(QuietProgressBar)
    trainer.add_callback(StepLines)

    trainer.train(checkpoint)
    _finish(trainer, recipe, output_dir)


def _finish(trainer: "GD2POTrainer", recipe: "Recipe", output_dir: Path) -> None:
    from gd2po_trl.reporting.curves import plot_curves
    from gd2po_trl.reporting.terminal import print_before_and_after

    trainer.save_state()
    is_main, history = trainer.is_world_process_zero(), trainer.state.log_history
    if is_main:
        print_before_and_after(history)
    if recipe.args.push_to_hub:
        trainer.push_to_hub(dataset_name=recipe.data.hub_dataset)  # saves first
    else:
        trainer.save_model()
        trainer.create_model_card(model_name=output_dir.absolute().name, dataset_name=recipe.data.hub_dataset)
    if is_main:
        print(printable(f"Saved the {'adapter' if recipe.model.use_peft else 'model'} in {output_dir}"))
        if plot_curves(history, output_dir / "curves.png"):
            print(printable(f"Plotted the curves in {output_dir / 'curves.png'}"))
        if recipe.args.push_to_hub:
            print(f"Pushed it to the Hub as {trainer.hub_model_id}")
    trainer.end()


def _print_help(parser: argparse.ArgumentParser) -> None:
    from gd2po_trl.recipe.settings import describe_settings

    print(parser.format_help())
    print(f"Every key of TRL's GRPOConfig and ModelConfig is valid, and these:\n{describe_settings()}")
    print(f"\nShipped recipes: {', '.join(shipped_recipes())}")
