"""`gd2po merge`: merges an adapter into its base, and ships the whole model with a verdict that is about it."""

import argparse
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gd2po_trl.commands.startup import check_is_free, hide_bars_in_logs, load_recipe, make_output_dir, tune_for_cpu
from gd2po_trl.commands.verification import VerifyOptions, question_of, verify
from gd2po_trl.common.files import DamagedFile, digest
from gd2po_trl.common.messages import RewardError, UserError, first_line, logger, printable, warn_on_error
from gd2po_trl.evaluation.key import SERVER, Key, model_differences
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.verdict import EXIT_STATUS, Verdict, check_request, read_verdict, write_verdict
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.files import SAVED_RECIPE
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.reporting.bounds import statement
from gd2po_trl.reporting.model_card import Usage, write_card_of_merged
from gd2po_trl.reporting.verdict_report import with_later_verdicts
from gd2po_trl.runs import layout
from gd2po_trl.runs.hashes import hash_model
from gd2po_trl.runs.migrations import read_current
from gd2po_trl.runs.output_folder import claimed
from gd2po_trl.runs.policy import Policy
from gd2po_trl.runs.stored_settings import stored_goals
from gd2po_trl.runs.verdict_record import run_of
from gd2po_trl.shipping import hub
from gd2po_trl.shipping.gate import Gate, another_question, requires_goals
from gd2po_trl.shipping.merging import Source, holds_merge_of, read_source, write_merged

_HOW_TO_VERIFY = "To give the merged model one, run this where its data and rewards are, or with --config."


class Verifier(NamedTuple):
    """A recipe whose data and graders are at hand, and the question that they now ask."""

    recipe: Recipe
    request: VerifyOptions
    question: Key


class Plan(NamedTuple):
    """What a merge has found out before it writes anything."""

    origin: Source  # what the user has named
    source: Source  # that, or the merge which its run has saved, where the verdict is about this one
    given: Verdict | None  # by --verdict, or the run's own
    in_folder: Verdict | None  # of an earlier merge into output_dir
    verifier: Verifier | None
    gate: Gate

    @property
    def question(self) -> Key | None:
        """What the merged model's verdict has to answer."""
        return (
            self.verifier.question if self.verifier else self.given.key if self.given and self.given.key.goals else None
        )

    def usage(self, name: str) -> Usage:
        """How the merged model is to be run: as its verdict asks, or else as it was trained."""
        asked, source = self.question, self.source
        system_prompt = (asked.prompts if asked else source.settings).get("system_prompt")
        own_code = {"trust_remote_code": True} if getattr(source.policy.config, "auto_map", None) else {}
        return Usage(name, asked.decoding if asked else source.decoding, system_prompt, own_code)


def run(options: argparse.Namespace) -> int:
    tune_for_cpu()
    hide_bars_in_logs()
    plan = _plan(options)
    folder = Path(options.output_dir)
    name = options.hub_model_id or folder.absolute().name
    check_access = partial(hub.check_write_access, token=options.hub_token)
    is_likely_pushed = options.push_to_hub and not (plan.gate.is_required and plan.given and not plan.given.passed)
    if is_likely_pushed:  # now, so that a wrong token costs no merge
        name = check_access(name, private=_is_private(options, plan.source))
    with claimed(make_output_dir(options.output_dir)):
        merged, verdict = _merge_and_verify(plan, folder, plan.usage(name), options.batch_size)
        if not options.push_to_hub:
            return 0
        if verdict and not verdict.passed and (obstacle := plan.gate.obstacle(verdict)):
            logger.warning(f"Nothing was pushed: {obstacle}.")
            return EXIT_STATUS[verdict.verdict]
        if not is_likely_pushed:
            name = check_access(name, private=_is_private(options, plan.source))
            _write_card(folder, plan.origin, plan.usage(name), verdict)
        files = hub.model_files(folder, merged.processor, is_adapter=False) | hub.files_about(folder)
        to = hub.Destination(name, options.hub_token, options.hub_revision)
        hub.Door().push(files, folder, plan.gate, to, "Merge the adapter")
    print(f"Pushed it to the Hub as {name}")
    return 0


def _plan(options: argparse.Namespace) -> Plan:
    loading = {"dtype": options.dtype, "trust_remote_code": options.trust_remote_code, "token": options.hub_token}
    loading = {key: value for key, value in loading.items() if value}
    origin = read_source(options.adapter, options.base, loading, bool(options.verdict or options.config))
    folder = Path(options.output_dir)
    check_is_free(options.output_dir, is_own=holds_merge_of(folder, origin))
    in_folder = _verdict_in(folder)
    source, given, place_of_recipe = _given_verdict(options, origin, in_folder)
    is_gated = bool(options.push_to_hub and source.settings.get("require_goals"))
    verifier = _verifier(options, source, place_of_recipe) if given or is_gated or options.config else None
    gate = _gate(source, verifier) if is_gated else Gate()
    if verifier and options.push_to_hub and not is_gated and requires_goals(verifier.recipe.args):
        gate = Gate(True, verifier.question)
    # Refuse now only where verifying the merged model could not open the gate either.
    is_asked_again = options.verdict and not options.config and given and given.passed and given.key.goals
    if (is_asked_again or not (given or verifier)) and (obstacle := gate.obstacle(given)):
        raise UserError(f"Nothing was merged or pushed: {obstacle}.{f' {_HOW_TO_VERIFY}' * (not given)}")
    if verifier and gate.question and (found := _completed(verifier.question, gate.question).shortfalls(gate.question)):
        raise UserError(f"Nothing was merged or pushed: the recipe's files now ask {another_question(found)}.")
    return Plan(origin, source, given, in_folder, verifier, gate)


def _completed(asked: Key, runs: Key) -> Key:
    """A recipe's question, with what only sampling would tell as the `runs` own question has it."""
    of_environments = {name: sign for name, sign in runs.goals["maximized"].items() if name not in runs.graders}
    known = {"start": runs.goals["start"], "slices": runs.goals["slices"]}
    return asked._replace(goals={**asked.goals, **known, "maximized": of_environments | asked.goals["maximized"]})


def _merge_and_verify(plan: Plan, folder: Path, usage: Usage, batch_size: int) -> tuple[Policy, Verdict | None]:
    """Write the merged model with its card, and with its verdict if it can have one."""
    given, source = plan.given, plan.source
    if (folder / layout.MODEL_CARD).is_file():
        _write_card(folder, plan.origin, usage, None)  # so that a failure leaves no PASS there
    is_about_source = bool(given and given.key.model == source.policy.description)
    merged, is_exact = write_merged(folder, source, plan.origin, usage.decoding, checks_logits=is_about_source)
    print(printable(f"Saved the merged model in {folder}"))
    if given and is_exact:
        note = "It was measured before the merge, which has left the model's logits as they were."
        given = replace(given.with_notes([note]), key=given.key._replace(model=merged.description))
    if verdict := _verdict_on(merged, [given, plan.in_folder], plan.question, plan.verifier, batch_size):
        if given and given.passed and not verdict.passed and merged.loading["dtype"] != "float32":
            print("Next, repeat this command with --dtype float32, which keeps all of the update.")
        differences = verdict.key.shortfalls(source.question) if source.question.decoding else []
        verdict = verdict.with_notes(
            [f"This is not the run's own question: {'; '.join(differences)}."] * bool(differences)
        )
        verdict = with_later_verdicts(verdict, run_of(merged.name))
        write_verdict(folder, verdict)
    _write_card(folder, plan.origin, usage, verdict)
    return merged, verdict


def _verdict_in(folder: Path) -> Verdict | None:
    with suppress(DamagedFile):
        return read_verdict(folder / layout.VERDICT)
    return None


def _given_verdict(
    options: argparse.Namespace, origin: Source, in_folder: Verdict | None
) -> tuple[Source, Verdict | None, Path]:
    """What to merge, and the verdict of `--verdict` or else the run's own, with the folder of that one's recipe."""
    path = Path(options.verdict or origin.run)
    path = path / layout.VERDICT if path.is_dir() else path
    if not path.is_file():
        if options.verdict:
            raise UserError(f"There is no {path}. --verdict takes the output_dir of gd2po verify.")
        return origin, in_folder, origin.run
    verdict = read_verdict(path)
    if SERVER in verdict.key.model:
        raise UserError(f"{path} is about a served model, whose weights are not known. Verify the model's own files.")
    place = path.parent if (path.parent / layout.QUESTION).is_file() else origin.run
    has_merged = origin.policy.folder.resolve().name == layout.ADAPTER and layout.weight_files(origin.run)
    if has_merged and (whole := origin.whole()).has_files_of(verdict):
        return origin if options.dtype or options.base else whole, verdict, place
    if origin.has_files_of(verdict):
        return origin, verdict, place
    if not options.verdict:
        return origin, in_folder if origin.is_checkpoint else verdict, place
    if verdict.key.model and verdict.key.model.get("files") != hash_model(Path(options.output_dir)):
        model = {**origin.policy.description, "loading": verdict.key.model.get("loading")}
        raise UserError(
            f"{path} is about other weights or files than those of {origin.policy.name}: it differs in "
            f"{', '.join(model_differences(verdict.key.model, model))}. Verify that model."
        )
    return origin, verdict, place


def _verifier(options: argparse.Namespace, source: Source, place: Path) -> Verifier | None:
    """The recipe of `--config`, or else the one in the folder `place`, if that can be used.

    A recipe runs code and calls servers, so one that has come from the Hub is never used by itself.
    """
    stored = read_current(place / layout.QUESTION)
    is_own = stored or (place / layout.SETTINGS).is_file()
    if not (options.config or (is_own and (place / SAVED_RECIPE).is_file())):
        return None
    fixed: dict[str, object] = {"vllm_importance_sampling_correction": False}
    fixed |= {"model_name_or_path": options.base} if options.base else {}
    try:
        recipe = load_recipe(options.config or str(place / SAVED_RECIPE), options.overrides, trains=False, **fixed)
        request = VerifyOptions() if options.config else VerifyOptions(**stored.get("request", {}))
        if not options.config:
            recipe.folder = recipe.data.folder = Path(stored.get("recipe_folder") or "")
        if recipe.agent.chat_template:
            source.policy.tokenizer.chat_template = recipe.agent.chat_template  # so that the merged model has it
        check_request(parse_goals(recipe.args.reward_goals), request.confidence)
        return Verifier(recipe, request, question_of(recipe, request, source.policy))
    except (UserError, RewardError) as error:
        if options.config:
            raise
        logger.info(f"The data or the graders of {place / SAVED_RECIPE} are not at hand: {first_line(error)}")
        return None


def _gate(source: Source, verifier: Verifier | None) -> Gate:
    """The gate of a run with `require_goals`. Where it has recorded no question, its recipe and goals give one."""
    if source.question.goals:
        return Gate(True, source.question._replace(goals={**source.question.goals, "confidence": CONFIDENCE}))
    if verifier is None:
        return Gate(True)
    goals = {**verifier.question.goals, "reward_goals": stored_goals(source.settings), "confidence": CONFIDENCE}
    return Gate(True, verifier.question._replace(goals=goals))


def _verdict_on(
    merged: Policy, stored: list[Verdict | None], asked: Key | None, verifier: Verifier | None, batch_size: int
) -> Verdict | None:
    """Print and return the first `stored` verdict that is about `merged` and what is `asked`, or else a new one."""
    about_it = [each for each in stored if each and each.key.model == merged.description]
    if verdict := next((each for each in about_it if asked and not each.key.shortfalls(asked)), None):
        print(printable(statement(verdict)))
        return verdict
    if verifier is None:
        why = ", since it is not known to be exactly the model that was verified" * any(stored)
        print(f"It has no verdict{why}. {_HOW_TO_VERIFY}")
        return None
    for outdated in about_it[:1]:
        logger.warning(f"The verdict no longer holds: {'; '.join(outdated.key.shortfalls(verifier.question))}.")
    # The completions hold the user's prompts, so they stay out of the folder that ships.
    name = digest([merged.description, verifier.question])[:8]
    folder = Path(os.path.relpath(f"{Path(merged.name).absolute()}-verdicts")) / name
    logger.info(f"Verifying the merged model itself, in {folder}.")
    report = verify(verifier.recipe, verifier.request, merged, True, folder, batch_size)
    report.print()
    return report.verdict


@warn_on_error("The model card is missing or incomplete")
def _write_card(folder: Path, source: Source, usage: Usage, verdict: Verdict | None) -> None:
    earlier = folder / layout.MODEL_CARD  # which the user may have added to
    base = source.policy.base if source.policy.adapter else source.settings.get("model") or source.policy.base
    write_card_of_merged(folder, earlier if earlier.is_file() else source.card, base, usage, verdict)


def _is_private(options: argparse.Namespace, source: Source) -> bool | None:
    """What the flag says. Without it, a private run or a private adapter on the Hub stays private."""
    if options.hub_private_repo is not None:
        return options.hub_private_repo
    is_on_the_hub = not Path(options.adapter).is_dir()
    is_private = source.settings.get("hub_private_repo")
    return True if is_private or (is_on_the_hub and hub.is_private(options.adapter, options.hub_token)) else None
