"""`gd2po train`: trains from a recipe, then saves the result and pushes it where the recipe says so."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.credentials import redact
from gd2po_trl.formats import digest
from gd2po_trl.messages import logger, printable, warn_on_error
from gd2po_trl.recipe.files import note_redactions, shipped_recipes

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter

# Settings that an earlier release did not have, with their defaults. Its finished runs must still count as finished.
_NEWER_DEFAULTS = (("refill_rewards", None),)


def run(options: argparse.Namespace) -> None:
    if options.help:
        _print_help(options.parser)
        return
    recipe = load_recipe(options.config, options.overrides)

    from gd2po_trl.runs import output_folder
    from gd2po_trl.trainer.adapters.transformers_trainer import curves_afterwards
    from gd2po_trl.trainer.stopping import sigterm

    output_dir = make_output_dir(recipe.args.output_dir)
    identity = _identity(recipe)
    with output_folder.claimed(output_dir):
        resumes = str(recipe.args.resume_from_checkpoint).lower() == "true"
        if resumes and output_folder.has_finished(output_dir, identity):
            logger.info(f"This run has finished, and its result is in {output_dir}. There is nothing left to do.")
            recipe.args.distributed_state.destroy_process_group()
            return
        trainer, checkpoint = _set_up(recipe)
        with sigterm.listening():  # also while the result is saved, which a signal would otherwise cut short
            with curves_afterwards(trainer):
                trainer.train(checkpoint or False)
                try:
                    with output_folder.writing(output_dir):
                        _save(trainer, recipe, output_dir)
                finally:  # a failed upload must not hide them
                    _print_results(trainer)
            if trainer.is_world_process_zero():
                with output_folder.writing(output_dir):
                    output_folder.mark_finished(output_dir, identity)
                _print_places(trainer, recipe, output_dir)
    trainer.end()


def _identity(recipe: "Recipe") -> str:
    """The digest by which a finished run's mark names its recipe."""
    values = {key: value for key, value in recipe.values.items() if (key, value) not in _NEWER_DEFAULTS}
    values.pop("resume_from_checkpoint", None)
    return digest(redact(values))


def _set_up(recipe: "Recipe") -> tuple["TrainerAdapter", str | None]:
    from transformers import PrinterCallback, ProgressCallback

    from gd2po_trl.commands.wiring import build_trainer
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.reporting.terminal import QuietProgressBar, StepLines
    from gd2po_trl.runs.checkpoints import resolve_checkpoint
    from gd2po_trl.trainer.requirements import require_for_training

    args = recipe.args
    args.model_init_kwargs = recipe.model_init_kwargs
    # The trainer checks these too, but only once the data and the rewards have loaded.
    require_for_training(args, loads_model=True, is_quantized=recipe.model.load_in_4bit or recipe.model.load_in_8bit)
    checkpoint = resolve_checkpoint(args.resume_from_checkpoint, args.output_dir, args.world_size)
    training, evaluation = load_splits(recipe.data, True, evaluation=args.eval_strategy != "no" or args.eval_on_start)
    args.eval_on_start = args.eval_on_start and checkpoint is None  # the first run has measured the start
    trainer = build_trainer(recipe, training, evaluation)
    trainer.recipe = recipe.values
    note_redactions(recipe.values)
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(QuietProgressBar)
    trainer.add_callback(StepLines)
    return trainer, checkpoint


def _save(trainer: "TrainerAdapter", recipe: "Recipe", output_dir: Path) -> None:
    if recipe.args.push_to_hub:
        trainer.push_to_hub(dataset_name=recipe.data.hub_dataset)  # saves first
    else:
        trainer.save_model()
        trainer.create_model_card(model_name=output_dir.absolute().name, dataset_name=recipe.data.hub_dataset)


@warn_on_error("The run's results were not printed")
def _print_results(trainer: "TrainerAdapter") -> None:
    from gd2po_trl.reporting.history import history_of_final_model
    from gd2po_trl.reporting.terminal import print_before_and_after, print_standings
    from gd2po_trl.trainer.adapters.transformers_trainer import standings_of

    if trainer.is_world_process_zero():
        history = history_of_final_model(trainer.args, trainer.state)
        print_before_and_after(history)
        print_standings(standings_of(trainer, history))


@warn_on_error("The model is saved, but that was not printed")
def _print_places(trainer: "TrainerAdapter", recipe: "Recipe", output_dir: Path) -> None:
    from gd2po_trl.runs.layout import CURVES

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
