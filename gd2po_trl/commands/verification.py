"""A verdict by a recipe, for `gd2po verify` and `gd2po merge`, and whether a stored verdict still answers a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gd2po_trl.commands.startup import check_is_free, make_output_dir
from gd2po_trl.commands.wiring import agent_options, backend_for, build_rewards, decoding_of
from gd2po_trl.common.files import write_json
from gd2po_trl.common.messages import UserError, logger, warn_on_error
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.data.preprocessing import Data, prompt_identity, read_slices
from gd2po_trl.data.splits import load_splits
from gd2po_trl.data.tokens import PromptLimit
from gd2po_trl.evaluation.decoding import policy_of
from gd2po_trl.evaluation.folder import Evaluation, has_chosen_the_checkpoint, has_decoded, rows_asked_for
from gd2po_trl.evaluation.held_out import Seen
from gd2po_trl.evaluation.key import SERVER, Key, describe_goals, describe_graders, describe_prompts
from gd2po_trl.evaluation.limits import CONFIDENCE
from gd2po_trl.evaluation.sampling import Store, label_of_set
from gd2po_trl.evaluation.scores import Scores, read_scores, write_scores
from gd2po_trl.evaluation.verdict import check_request, judge, read_verdict
from gd2po_trl.evaluation.with_server import ServedPolicy
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.recipe.files import save_recipe
from gd2po_trl.recipe.settings import Recipe
from gd2po_trl.reporting.bounds import CHOSE_THE_CHECKPOINT, START_IS_UNKNOWN
from gd2po_trl.reporting.verdict_report import VerdictReport
from gd2po_trl.rewards.checks import names_of
from gd2po_trl.rewards.ranges import check_can_be_missed
from gd2po_trl.runs import layout, migrations
from gd2po_trl.runs.output_folder import claimed, is_at, withdraw_verdict
from gd2po_trl.runs.policy import Policy, describe_loading
from gd2po_trl.runs.verdict_record import read_trained_on, run_of
from gd2po_trl.shipping.gate import changed_files, requires_goals

_COUNT_IS_UNKNOWN = "The model's run is not at hand, so it is not known how many verdicts it has had before."
_IS_SERVED = "The server's weights are not known, nor whether it follows each setting, so this verdict opens no gate."


class VerifyOptions(NamedTuple):
    """The flags of `gd2po verify` that a recipe does not hold."""

    confidence: float = CONFIDENCE
    samples: int = 1
    limit: int | None = None
    unique_prompts: bool = False


class Verifier:
    """Judges a model by a recipe's bounds, on its evaluation sets."""

    def __init__(self, recipe: Recipe, request: VerifyOptions, batch_size: int | None = None) -> None:
        self._recipe, self._request, self._batch_size = recipe, request, batch_size
        self._goals = parse_goals(recipe.args.reward_goals)
        check_request(self._goals, request.confidence)
        self._has_a_bound_on_start = any(goal.is_relative for goal in self._goals.values())
        # As in training, but in the precision of the model's files: mixed precision would round a model in float32.
        self._sampling = replace(Sampling.of_training(recipe.args, is_random=True), autocast=None)
        _, self._sets = load_splits(recipe.data, train=False, evaluation=True)
        self._first_set = next(iter(self._sets.values()))

    def question(self, policy: Policy) -> Key:
        """What `verify` would now ask of `policy`, as far as that is known without sampling."""
        recipe, request = self._recipe, self._request
        limit = PromptLimit.for_model(policy.config, policy.tokenizer, recipe.args, agent_options(recipe)["tools"])
        sets = {}
        for name, data in self._sets.items():
            rows = list(limit.apply(data, label_of_set(name)))
            prompts = [prompt_identity(row, recipe.data.has_environment) for row in rows]
            sets[name] = [rows[index] for index in rows_asked_for(prompts, request.limit, request.unique_prompts)]
        rewards = build_rewards(recipe)
        names = names_of(rewards)
        return Key(
            prompts=describe_prompts(sets),
            decoding=decoding_of(recipe, policy, self._sampling, self._first_set),
            graders=describe_graders(dict(zip(names, rewards, strict=True))),
            goals=describe_goals(recipe.args, names, request.confidence, {}, None),
        )

    def verify(self, policy: Policy, folder: Path, is_trained: bool) -> VerdictReport:
        """Sample `policy` into `folder`, and write its verdict there. It may be trained from the recipe's own model."""
        recipe, request = self._recipe, self._request
        check_is_free(str(folder), _holds_an_evaluation(folder))
        for name, dataset in self._sets.items():
            read_slices(SliceReader(self._goals), dataset, label_of_set(name))
        is_served = isinstance(policy, ServedPolicy)
        run = run_of(policy.name) or (run_of(recipe.args.output_dir) if is_served else None)
        notes = [f"The model is {policy.server}. {_IS_SERVED}"] if isinstance(policy, ServedPolicy) else []
        with claimed(make_output_dir(str(folder))):
            drawn, training_data = self._trained_on(run, notes) if is_trained or run else (Seen(), None)
            evaluation = self._sample(policy, folder, drawn, training_data)
            if is_trained or self._has_a_bound_on_start:
                evaluation = evaluation.with_start(self._start(evaluation, run if is_trained else None, folder, notes))
            notes += [CHOSE_THE_CHECKPOINT] * has_chosen_the_checkpoint(policy.name, evaluation.sets.values())
            notes += [_COUNT_IS_UNKNOWN] * (is_trained and not run and not is_served)
            report = VerdictReport.of(recipe.args, evaluation, request.confidence, None if is_served else run, notes)
            if migrations.is_of_format_1(folder / layout.GENERATION):  # its completions may be of other files
                report = report.about(model={})  # so it ships with no model
            evaluation.write(folder, recipe.args, policy.label, self._sampling, report.verdict.results)
            save_recipe(recipe.values, folder)
            write_json(folder / layout.QUESTION, {"request": request._asdict(), "recipe_folder": str(recipe.folder)})
            report.write(folder)
        return report

    def _sample(self, policy: Policy, folder: Path, seen: Seen, training_data: Data | None = None) -> Evaluation:
        """Sample the sets, but for the prompts that are `seen` or in the `training_data`."""
        recipe, request, goals, sampling = self._recipe, self._request, self._goals, self._sampling
        with backend_for(recipe, policy, sampling, self._first_set, self._batch_size) as backend:
            check_can_be_missed(goals, backend.ranges())
            in_data = Seen.of(training_data, goals, backend.rewards, backend.has_environment)
            seen = seen.with_prompts(in_data.prompts).with_slices(in_data)
            model = policy.description
            if recipe.args.use_vllm and (policy.adapter or "quantization_config" in policy.options):
                model = {**model, "loading": {**model["loading"], "merged or unquantized for vLLM": True}}
            key = Key(model, decoding=decoding_of(recipe, policy, sampling, self._first_set))
            store = Store(folder, policy, key.decoding)
            samples = request.samples if sampling.is_random else None
            return Evaluation.of(
                backend, self._sets, goals, samples, key, store, request.limit, request.unique_prompts, seen
            )

    def _trained_on(self, run: Path | None, notes: list[str]) -> tuple[Seen, Data | None]:
        """The prompts that the `run` has drawn, and the recipe's training data. `notes` gets a caveat without that."""
        data = self._recipe.data
        drawn = read_trained_on(run) if run else set()
        if run and data.test_split_size is not None:
            held_out = (prompt_identity(row, data.has_environment) for row in self._sets["test"])
            drawn |= migrations.prompts_on_both_sides(run, held_out)
        try:
            return Seen(frozenset(drawn)), load_splits(data, train=True, evaluation=False)[0]
        except UserError as error:
            if not drawn and (data.dataset_name or data.datasets):
                raise UserError(
                    f"{error}\nA verdict needs the training data, to leave its prompts out. Where you do not have it, "
                    "take it out of the recipe, as with --dataset_name null."
                ) from None
            unknown = "its slices are" if drawn else "whether these prompts are held out is"
            notes.append(f"The training data is not at hand, so {unknown} not known.")
            return Seen(frozenset(drawn)), None

    def _start(self, evaluation: Evaluation, run: Path | None, folder: Path, notes: list[str]) -> Mapping[str, Scores]:
        """The scores of the recipe's model: those that the `run` has stored where they fit, and otherwise new ones."""
        recipe, name = self._recipe, self._recipe.model.model_name_or_path
        stored = read_scores(run / layout.START) if run else {}
        stored = stored if stored and evaluation.is_covered_by(stored) else {}
        if SERVER in evaluation.key.model and (stored or not self._has_a_bound_on_start):
            notes.append(
                f"The scores before training are those of the run {run.name}." if run and stored else START_IS_UNKNOWN
            )
            return stored  # only a bound on start is worth loading weights for
        try:
            if run and is_at(name, run):
                raise UserError(f"The model before training is gone, since the run has saved its result in {name}.")
            untrained = policy_of(recipe, None)
            model = {"files": untrained.base_hashes, "loading": describe_loading(untrained.config, untrained.options)}
        except UserError:
            if not stored and self._has_a_bound_on_start:
                raise
            notes += [] if stored else [START_IS_UNKNOWN]
            return stored
        notes.append(f"The model before training is the recipe's, {Path(name).name}, sampled on the same prompts.")
        if stored and all(scores.key.model == model for scores in stored.values()):
            return stored
        start = self._sample(untrained, folder / layout.START_EVALUATION, evaluation.seen)
        if differing := [name for name, scores in evaluation.sets.items() if scores.rows != start.sets[name].rows]:
            raise UserError(
                f"The model and the recipe's own, which is its start, keep different rows of the evaluation set "
                f"{differing[0]!r}, since their tokenizers differ. Let the recipe name the model's base."
            )
        results = judge(self._goals, start.sets).results
        start.write(folder / layout.START_EVALUATION, recipe.args, name, self._sampling, results)
        sets = {name: replace(scores, key=scores.key._replace(model=model)) for name, scores in start.sets.items()}
        if run and not (run / layout.START).exists():
            with warn_on_error(f"The scores before training were not kept in {run}"):
                write_scores(run / layout.START, sets)
        return sets


def verdict_still_holds(recipe: Recipe, run: Path) -> bool:
    """Whether a finished run's verdict, if it needs one, is still about its files and the recipe's data and graders."""
    if not requires_goals(recipe.args) or migrations.is_of_format_1(run / layout.FINISHED):
        return True
    changes = ["it is gone"]
    if (run / layout.VERDICT).is_file():
        verdict, policy = read_verdict(run / layout.VERDICT), policy_of(recipe, str(run))
        model = on_main_process(lambda: policy.description)
        changes = [f"{name} has changed" for name in changed_files(verdict, model)]
        changes += verdict.key.shortfalls(Verifier(recipe, VerifyOptions()).question(policy))
    found = f"The run in {run} has finished, but its verdict no longer holds: {'; '.join(changes)}."
    if changes and not layout.list_checkpoints(run):
        raise UserError(f"{found} It has no checkpoint to go on from, so run gd2po verify with --model {run}.")
    if changes:
        logger.warning(f"{found} It gets a new one.")
    return not changes


def withdraw_earlier_verdict(folder: Path) -> None:
    """Call first, so that no PASS is left in an evaluation's folder by a command that fails or is refused."""
    if _holds_an_evaluation(folder):
        with claimed(folder):
            withdraw_verdict(folder)


def _holds_an_evaluation(folder: Path) -> bool:
    is_a_run = (folder / layout.SETTINGS).is_file()  # `eval rewards` may have written into one
    return not is_a_run and (has_decoded(folder) or has_decoded(folder / layout.START_EVALUATION))
