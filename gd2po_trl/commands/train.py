"""`gd2po train`: trains from a recipe, then saves the result and pushes it where the recipe says so."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.common.messages import UserError, logger, printable, warn_on_error
from gd2po_trl.recipe.files import note_redactions, shipped_recipes

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe
    from gd2po_trl.trainer.adapters.transformers_trainer import TrainerAdapter


def run(options: argparse.Namespace) -> int:
    if options.help:
        _print_help(options.parser)
        return 0
    recipe = load_recipe(options.config, options.overrides)

    from gd2po_trl.commands.next_step import print_next_step
    from gd2po_trl.common.files import writing
    from gd2po_trl.evaluation.verdict import EXIT_STATUS
    from gd2po_trl.runs import output_folder
    from gd2po_trl.runs.layout import FINISHED
    from gd2po_trl.runs.migrations import read_current, recipe_digest
    from gd2po_trl.trainer.stopping import sigterm

    output_dir = make_output_dir(recipe.args.output_dir)
    identity = recipe_digest(recipe.values)
    with output_folder.claimed(output_dir):
        resumes = str(recipe.args.resume_from_checkpoint).lower() == "true"
        if resumes and output_folder.has_finished(output_dir, identity) and _verdict_holds(recipe, output_dir):
            logger.info(f"This run has finished, and its result is in {output_dir}. There is nothing left to do.")
            if verdict := read_current(output_dir / FINISHED).get("verdict"):
                logger.info(f"Its verdict was {verdict.upper()}.")
            recipe.args.distributed_state.destroy_process_group()
            return EXIT_STATUS.get(verdict or "pass", 1)
        trainer, checkpoint = _set_up(recipe)
        with sigterm.listening():  # also while the result is saved, which a signal would otherwise cut short
            with trainer.shipper.reporting_afterwards():
                trainer.train(checkpoint or False)
                with writing(output_dir):
                    is_pushed = trainer.shipper.save_and_push(recipe.data.hub_dataset)
            verdict = trainer.verdict.verdict if trainer.verdict else None
            if trainer.is_world_process_zero():
                with writing(output_dir):
                    output_folder.mark_finished(output_dir, identity, verdict)
                _print_places(trainer, recipe, output_dir, is_pushed)
                if trainer.verdict:
                    given = [*(["--config", options.config] if options.config else []), *options.overrides]
                    print_next_step(trainer.verdict, recipe, given, str(output_dir), output_dir)
    status = EXIT_STATUS[verdict or "pass"]
    if status:  # a launcher kills the other processes once one has failed
        trainer.accelerator.wait_for_everyone()
    trainer.end()
    return status


def _verdict_holds(recipe: "Recipe", run: Path) -> bool:
    """Whether a finished run's verdict, if it needs one, is still about its files and the recipe's data and graders."""
    from gd2po_trl.commands.verification import VerifyOptions, question_of
    from gd2po_trl.common.processes import on_main_process
    from gd2po_trl.evaluation.decoding import policy_of
    from gd2po_trl.evaluation.key import model_differences
    from gd2po_trl.evaluation.verdict import read_verdict
    from gd2po_trl.runs import layout, migrations
    from gd2po_trl.shipping.gate import requires_goals

    if not requires_goals(recipe.args) or migrations.is_of_format_1(run / layout.FINISHED):
        return True
    changes = ["it is gone"]
    if (run / layout.VERDICT).is_file():
        key, policy = read_verdict(run / layout.VERDICT).key, policy_of(recipe, str(run))
        model = on_main_process(lambda: {**policy.description, "loading": key.model.get("loading")})
        changes = [f"{name} has changed" for name in model_differences(key.model, model)]
        changes += key.shortfalls(question_of(recipe, VerifyOptions(), policy))
    found = f"The run in {run} has finished, but its verdict no longer holds: {'; '.join(changes)}."
    if changes and not layout.list_checkpoints(run):
        raise UserError(f"{found} It has no checkpoint to go on from, so run gd2po verify with --model {run}.")
    if changes:
        logger.warning(f"{found} It gets a new one.")
    return not changes


def _set_up(recipe: "Recipe") -> tuple["TrainerAdapter", str | None]:
    from transformers import PrinterCallback, ProgressCallback

    from gd2po_trl.commands.wiring import build_trainer
    from gd2po_trl.common.processes import bars_are_clutter
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.reporting.terminal import QuietProgressBar, StepLines
    from gd2po_trl.shipping.gate import check_has_a_bound
    from gd2po_trl.trainer.checkpoints.checkpointer import resolve_resume
    from gd2po_trl.trainer.preflight import require_for_training

    args = recipe.args
    args.model_init_kwargs = recipe.model_init_kwargs
    # The trainer checks these too, but only once the data and the rewards have loaded.
    require_for_training(args, loads_model=True, is_quantized=recipe.model.load_in_4bit or recipe.model.load_in_8bit)
    checkpoint = resolve_resume(args, args.resume_from_checkpoint)
    if requires_goals := getattr(args, "require_goals", False):
        check_has_a_bound(args)
    evaluates = args.eval_strategy != "no" or args.eval_on_start or requires_goals
    training, evaluation = load_splits(recipe.data, True, evaluates)
    args.eval_on_start = args.eval_on_start and checkpoint is None  # the first run has measured the start
    trainer = build_trainer(recipe, training, evaluation)
    trainer.recipe, trainer.recipe_folder = recipe.values, recipe.folder
    note_redactions(recipe.values)
    trainer.pop_callback(PrinterCallback)
    if trainer.pop_callback(ProgressCallback) and not bars_are_clutter():
        trainer.add_callback(QuietProgressBar)
    trainer.add_callback(StepLines(lambda: trainer.evaluations.latest))
    return trainer, checkpoint


@warn_on_error("The model is saved, but that was not printed")
def _print_places(trainer: "TrainerAdapter", recipe: "Recipe", output_dir: Path, is_pushed: bool) -> None:
    from gd2po_trl.runs.layout import CURVES, VERDICT, VERDICT_PAGE

    kind = "model" if not recipe.model.use_peft else "merged model" if recipe.args.merge_adapter else "adapter"
    print(printable(f"Saved the {kind} in {output_dir}"))
    if (output_dir / CURVES).is_file():
        print(printable(f"Plotted the curves in {output_dir / CURVES}"))
    if trainer.verdict:
        print(printable(f"Wrote {output_dir / VERDICT} and {VERDICT_PAGE}"))
    if is_pushed:
        print(f"Pushed it to the Hub as {trainer.hub_model_id}")
    elif recipe.args.push_to_hub:
        print(printable(f"Nothing was pushed to the Hub: {trainer.shipper.gate.obstacle(trainer.verdict)}."))


def _print_help(parser: argparse.ArgumentParser) -> None:
    from gd2po_trl.recipe.settings import describe_settings

    print(parser.format_help())
    print(f"Every key of TRL's GRPOConfig and ModelConfig is valid, and these:\n{describe_settings()}")
    print(f"\nShipped recipes: {', '.join(shipped_recipes())}")
