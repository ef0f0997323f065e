"""`gd2po merge`: merges an adapter into its base, and ships the whole model with a verdict that is about it."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from gd2po_trl.commands.startup import check_is_free, hide_bars_in_logs, load_recipe, make_output_dir, tune_for_cpu
from gd2po_trl.commands.verification import Verifier, VerifyOptions
from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import RewardError, UserError, first_line, logger, printable, warn_on_error
from gd2po_trl.evaluation.key import SERVER, Key
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.verdict import EXIT_STATUS, Verdict, read_verdict, write_verdict
from gd2po_trl.recipe.files import SAVED_RECIPE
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
from gd2po_trl.shipping.gate import Gate, another_question, changed_files, requires_goals
from gd2po_trl.shipping.merging import Source, stored_verdict

_HOW_TO_VERIFY = "To give the merged model one, run this where its data and rewards are, or with --config."


def run(options: argparse.Namespace) -> int:
    tune_for_cpu()
    hide_bars_in_logs()
    merge = Merge(options)
    folder, gate = merge.folder, merge.gate
    if options.push_to_hub and not (gate.is_required and merge.given and not merge.given.passed):
        merge.check_hub_access()  # now, so that a wrong token costs no merge
    with claimed(make_output_dir(options.output_dir)):
        merged, verdict = merge.write()
        if not options.push_to_hub:
            return 0
        if verdict and not verdict.passed and (obstacle := gate.obstacle(verdict)):
            logger.warning(f"Nothing was pushed: {obstacle}.")
            return EXIT_STATUS[verdict.verdict]
        merge.check_hub_access()
        merge.write_card(verdict)
        files = hub.model_files(folder, merged.processor, is_adapter=False) | hub.files_about(folder)
        to = hub.Destination(merge.name, options.hub_token, options.hub_revision)
        hub.Door().push(files, folder, gate, to, "Merge the adapter")
    print(f"Pushed it to the Hub as {merge.name}")
    return 0


class Merge:
    """One merge. The constructor finds out what is to be done, and refuses what it can before anything is written."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.folder = Path(options.output_dir)
        self.name = options.hub_model_id or self.folder.absolute().name
        loading = {"dtype": options.dtype, "trust_remote_code": options.trust_remote_code, "token": options.hub_token}
        loading = {key: value for key, value in loading.items() if value}
        self._source = Source(options.adapter, options.base, loading, bool(options.verdict or options.config))
        check_is_free(options.output_dir, is_own=self._source.is_merged_in(self.folder))
        self._in_folder = stored_verdict(self.folder)  # of an earlier merge
        self.given, place_of_recipe = self._given_verdict()
        self._verifier: Verifier | None = None  # if a recipe's data and graders are at hand
        self._question = self.given.key if self.given and self.given.key.goals else None  # for the merged model
        self.gate = Gate()
        is_gated = options.push_to_hub and self._source.settings.get("require_goals")
        if self.given or is_gated or options.config:
            self._use_recipe(place_of_recipe)
        if is_gated:
            self.gate = Gate(True, self._runs_question())
        self._check_the_gate_can_open()

    def _given_verdict(self) -> tuple[Verdict | None, Path]:
        """The verdict of --verdict or else the run's own, and the folder of its recipe."""
        options, source = self._options, self._source
        path = Path(options.verdict or source.run)
        path = path / layout.VERDICT if path.is_dir() else path
        if not path.is_file():
            if options.verdict:
                raise UserError(f"There is no {path}. --verdict takes the output_dir of gd2po verify.")
            return self._in_folder, source.run
        verdict = read_verdict(path)
        if SERVER in verdict.key.model:
            raise UserError(
                f"{path} is about a served model, whose weights are not known. Verify the model's own files."
            )
        place = path.parent if (path.parent / layout.QUESTION).is_file() else source.run
        if source.is_in_adapter_folder and layout.weight_files(source.run):
            whole = Policy.as_shipped(source.run, source.named.options)
            if not changed_files(verdict, whole.description):  # so the run's own merge is what ships
                source.policy = source.named if options.dtype or options.base else whole
                return verdict, place
        changes = changed_files(verdict, source.named.description)
        if changes and not options.verdict and source.is_checkpoint:
            return self._in_folder, place
        # --verdict may also be about an earlier merge, or of a release that did not record the files.
        is_of_other_files = changes and options.verdict and verdict.key.model
        if is_of_other_files and verdict.key.model.get("files") != hash_model(self.folder):
            raise UserError(
                f"{path} is about other weights or files than those of {source.named.name}: it differs in "
                f"{', '.join(changes)}. Verify that model."
            )
        return verdict, place

    def _use_recipe(self, place: Path) -> None:
        """Take the verifier, the question and any gate from --config, or if possible from the recipe in `place`.

        A recipe runs code and calls servers, so one that has come from the Hub is never used by itself.
        """
        options, policy = self._options, self._source.policy
        stored = read_current(place / layout.QUESTION)
        is_own = stored or (place / layout.SETTINGS).is_file()
        if not (options.config or (is_own and (place / SAVED_RECIPE).is_file())):
            return
        fixed: dict[str, object] = {"vllm_importance_sampling_correction": False}
        fixed |= {"model_name_or_path": options.base} if options.base else {}
        try:
            recipe = load_recipe(options.config or str(place / SAVED_RECIPE), options.overrides, trains=False, **fixed)
            request = VerifyOptions() if options.config else VerifyOptions(**stored.get("request", {}))
            if not options.config:
                recipe.folder = recipe.data.folder = Path(stored.get("recipe_folder") or "")
            if recipe.agent.chat_template:
                policy.tokenizer.chat_template = recipe.agent.chat_template  # so that the merged model has it
            verifier = Verifier(recipe, request, options.batch_size)
            self._verifier, self._question = verifier, verifier.question(policy)
        except (UserError, RewardError) as error:
            if options.config:
                raise
            logger.info(f"The data or the graders of {place / SAVED_RECIPE} are not at hand: {first_line(error)}")
            return
        if options.push_to_hub and requires_goals(recipe.args):
            self.gate = Gate(True, self._question)

    def _runs_question(self) -> Key | None:
        """What a run with `require_goals` has asked. Where it has not recorded that, its recipe and goals tell."""
        question = self._source.question
        if question.goals:
            return question._replace(goals={**question.goals, "confidence": CONFIDENCE})
        if not (self._verifier and self._question):
            return None
        goals = {"reward_goals": stored_goals(self._source.settings), "confidence": CONFIDENCE}
        return self._question._replace(goals={**self._question.goals, **goals})

    def _check_the_gate_can_open(self) -> None:
        """Refuse a push now, where verifying the merged model could not open the gate either."""
        options, given, required = self._options, self.given, self.gate.question
        is_asked_again = options.verdict and not options.config and given and given.passed and given.key.goals
        if (is_asked_again or not (given or self._verifier)) and (obstacle := self.gate.obstacle(given)):
            advice = "" if given else f" {_HOW_TO_VERIFY}"
            raise UserError(f"Nothing was merged or pushed: {obstacle}.{advice}")
        if not (self._verifier and self._question and required):
            return
        # Only sampling would tell the start, the slices and an environment's rewards, so they count as the run's.
        runs_goals = required.goals
        of_environments = {name: sign for name, sign in runs_goals["maximized"].items() if name not in required.graders}
        goals = {**self._question.goals, "start": runs_goals["start"], "slices": runs_goals["slices"]}
        goals["maximized"] = of_environments | goals["maximized"]
        if found := self._question._replace(goals=goals).shortfalls(required):
            raise UserError(f"Nothing was merged or pushed: the recipe's files now ask {another_question(found)}.")

    def check_hub_access(self) -> None:
        """Also completes `name`. Without --hub_private_repo, a private run or adapter on the Hub stays private."""
        options = self._options
        private = options.hub_private_repo
        if private is None and self._source.settings.get("hub_private_repo"):
            private = True
        if private is None and not Path(options.adapter).is_dir():
            private = hub.is_private(options.adapter, options.hub_token) or None
        self.name = hub.check_write_access(self.name, options.hub_token, private)

    def write(self) -> tuple[Policy, Verdict | None]:
        """Write the merged model with its card, and with its verdict if it can have one."""
        given, source = self.given, self._source
        if (self.folder / layout.MODEL_CARD).is_file():
            self.write_card(None)  # so that a failure leaves no PASS there
        is_about_source = bool(given and given.key.model == source.policy.description)
        merged, is_exact = source.write_merged(self.folder, self._usage().decoding, checks_logits=is_about_source)
        print(printable(f"Saved the merged model in {self.folder}"))
        if given and is_exact:
            note = "It was measured before the merge, which has left the model's logits as they were."
            given = replace(given.with_notes([note]), key=given.key._replace(model=merged.description))
        if verdict := self._verdict_on(merged, [given, self._in_folder]):
            if given and given.passed and not verdict.passed and merged.loading["dtype"] != "float32":
                print("Next, repeat this command with --dtype float32, which keeps all of the update.")
            if source.question.decoding and (differences := verdict.key.shortfalls(source.question)):
                verdict = verdict.with_notes([f"This is not the run's own question: {'; '.join(differences)}."])
            verdict = with_later_verdicts(verdict, run_of(merged.name))
            write_verdict(self.folder, verdict)
        self.write_card(verdict)
        return merged, verdict

    def _verdict_on(self, merged: Policy, stored: list[Verdict | None]) -> Verdict | None:
        """Print and return the first `stored` verdict that is about `merged` and the question, or else a new one."""
        asked = self._question
        about_it = [each for each in stored if each and each.key.model == merged.description]
        if verdict := next((each for each in about_it if asked and not each.key.shortfalls(asked)), None):
            print(printable(statement(verdict)))
            return verdict
        if not (self._verifier and asked):
            why = ", since it is not known to be exactly the model that was verified" * any(stored)
            print(f"It has no verdict{why}. {_HOW_TO_VERIFY}")
            return None
        if about_it:
            logger.warning(f"The verdict no longer holds: {'; '.join(about_it[0].key.shortfalls(asked))}.")
        # The completions hold the user's prompts, so they stay out of the folder that ships.
        folder = Path(os.path.relpath(f"{self.folder.absolute()}-verdicts")) / digest([merged.description, asked])[:8]
        logger.info(f"Verifying the merged model itself, in {folder}.")
        report = self._verifier.verify(merged, folder, is_trained=True)
        report.print()
        return report.verdict

    def _usage(self) -> Usage:
        """How the merged model is to be run: as its verdict asks, or else as it was trained."""
        asked, source = self._question, self._source
        system_prompt = (asked.prompts if asked else source.settings).get("system_prompt")
        own_code = {"trust_remote_code": True} if getattr(source.policy.config, "auto_map", None) else {}
        return Usage(self.name, asked.decoding if asked else source.decoding, system_prompt, own_code)

    @warn_on_error("The model card is missing or incomplete")
    def write_card(self, verdict: Verdict | None) -> None:
        """Start from an earlier merge's card, which the user may have added to, or else from the run's."""
        source, named = self._source, self._source.named
        places = [self.folder] if source.is_checkpoint else [self.folder, source.run]  # the run's is of another step
        earlier = next(filter(Path.is_file, (place / layout.MODEL_CARD for place in places)), None)
        base = named.base if named.adapter else source.settings.get("model") or named.base
        write_card_of_merged(self.folder, earlier, base, self._usage(), verdict)
