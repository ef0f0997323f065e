"""A verdict by a recipe, for `gd2po verify` and `gd2po merge`, and whether a stored verdict still answers a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gd2po_trl.commands.startup import check_is_free, make_output_dir
from gd2po_trl.commands.wiring import agent_options, backend_for, build_rewards, decoding_of
from gd2po_trl.common.files import write_json
from gd2po_trl.common.messages import UserError, warn_on_error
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
from gd2po_trl.evaluation.verdict import check_request, judge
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

_COUNT_IS_UNKNOWN = "The model's run is not at hand, so it is not known how many verdicts it has had before."
_IS_SERVED = "The server's weights are not known, nor whether it follows each setting, so this verdict opens no gate."


class VerifyOptions(NamedTuple):
    """The flags of `gd2po verify` that a recipe does not hold."""

    confidence: float = CONFIDENCE
    samples: int = 1
    limit: int | None = None
    unique_prompts: bool = False


def withdraw_earlier_verdict(folder: Path) -> None:
    """Call first, so that no PASS is left in an evaluation's folder by a command that fails or is refused."""
    if _is_own(folder):
        with claimed(folder):
            withdraw_verdict(folder)


def _is_own(folder: Path) -> bool:
    is_a_run = (folder / layout.SETTINGS).is_file()  # `eval rewards` may have written into one
    return not is_a_run and (has_decoded(folder) or has_decoded(folder / layout.START_EVALUATION))


def verify(
    recipe: Recipe, request: VerifyOptions, policy: Policy, is_given: bool, folder: Path, batch_size: int
) -> VerdictReport:
    """Sample `policy` into `folder`, and write its verdict there.

    A policy that `is_given`, as by --model, counts as trained from the recipe's own model.
    """
    goals = parse_goals(recipe.args.reward_goals)
    check_request(goals, request.confidence)
    check_is_free(str(folder), _is_own(folder))
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    for name, dataset in datasets.items():
        read_slices(SliceReader(goals), dataset, label_of_set(name))
    is_served = isinstance(policy, ServedPolicy)
    run = run_of(policy.name) or (run_of(recipe.args.output_dir) if is_served else None)
    notes = [f"The model is {policy.server}. {_IS_SERVED}"] if isinstance(policy, ServedPolicy) else []
    sample = partial(_sample, recipe, request, datasets, batch_size)
    with claimed(make_output_dir(str(folder))):
        training = _training_data(recipe, datasets, run, notes) if is_given or run else None
        evaluation = sample(policy, folder, training)
        if is_given or any(goal.is_relative for goal in goals.values()):
            evaluation = evaluation.with_start(_start(recipe, evaluation, run, is_given, folder, sample, notes))
        notes += [CHOSE_THE_CHECKPOINT] * has_chosen_the_checkpoint(policy.name, evaluation.sets.values())
        notes += [_COUNT_IS_UNKNOWN] * (is_given and not run and not is_served)
        report = VerdictReport.of(recipe.args, evaluation, request.confidence, None if is_served else run, notes)
        if migrations.is_of_format_1(folder / layout.GENERATION):  # its completions may be of other files
            report = report.about(model={})  # so it ships with no model
        evaluation.write(folder, recipe.args, policy.label, _sampling(recipe), report.verdict.results)
        save_recipe(recipe.values, folder)
        write_json(folder / layout.QUESTION, {"request": request._asdict(), "recipe_folder": str(recipe.folder)})
        report.write(folder)
    return report


def _sampling(recipe: Recipe) -> Sampling:
    """As in training, but in the precision of the model's files: mixed precision would round a model in float32."""
    return replace(Sampling.of_training(recipe.args, is_random=True), autocast=None)


def _sample(
    recipe: Recipe,
    request: VerifyOptions,
    datasets: Mapping[str, Data],
    batch_size: int,
    policy: Policy,
    folder: Path,
    training: "_Training | Seen | None",
) -> Evaluation:
    goals, sampling = parse_goals(recipe.args.reward_goals), _sampling(recipe)
    first_set = next(iter(datasets.values()))
    with backend_for(recipe, policy, sampling, first_set, batch_size) as backend:
        check_can_be_missed(goals, backend.ranges())
        if isinstance(training, _Training):
            training = Seen.of(training.data, goals, backend.rewards, backend.has_environment).with_prompts(
                training.drawn
            )
        model = policy.description
        if recipe.args.use_vllm and (policy.adapter or "quantization_config" in policy.options):
            model = {**model, "loading": {**model["loading"], "merged or unquantized for vLLM": True}}
        key = Key(model, decoding=decoding_of(recipe, policy, sampling, first_set))
        store = Store(folder, policy, key.decoding)
        samples = request.samples if sampling.is_random else None
        return Evaluation.of(
            backend, datasets, goals, samples, key, store, request.limit, request.unique_prompts, training
        )


class _Training(NamedTuple):
    data: Data | None  # the recipe's
    drawn: set[str]  # the prompts that the run has recorded


def _training_data(recipe: Recipe, datasets: Mapping[str, Data], run: Path | None, notes: list[str]) -> _Training:
    """Load what a model may have been trained on. `notes` gets a caveat where that cannot be done."""
    drawn = read_trained_on(run) if run else set()
    if run and recipe.data.test_split_size is not None:
        held_out = (prompt_identity(row, recipe.data.has_environment) for row in datasets["test"])
        drawn |= migrations.prompts_on_both_sides(run, held_out)
    try:
        return _Training(load_splits(recipe.data, train=True, evaluation=False)[0], drawn)
    except UserError as error:
        if not drawn and (recipe.data.dataset_name or recipe.data.datasets):
            raise UserError(
                f"{error}\nA verdict needs the training data, to leave its prompts out. Where you do not have it, take "
                "it out of the recipe, as with --dataset_name null."
            ) from None
        unknown = "its slices are" if drawn else "whether these prompts are held out is"
        notes.append(f"The training data is not at hand, so {unknown} not known.")
        return _Training(None, drawn)


def _start(
    recipe: Recipe,
    evaluation: Evaluation,
    run: Path | None,
    is_given: bool,
    folder: Path,
    sample: Callable[[Policy, Path, Seen], Evaluation],
    notes: list[str],
) -> Mapping[str, Scores]:
    """The scores of the recipe's model: those that the `run` has stored where they fit, and otherwise new ones."""
    goals = parse_goals(recipe.args.reward_goals)
    name = recipe.model.model_name_or_path
    stored = read_scores(run / layout.START) if run and is_given else {}
    stored = stored if stored and evaluation.is_covered_by(stored) else {}
    if SERVER in evaluation.key.model and (stored or not any(goal.is_relative for goal in goals.values())):
        notes.append(
            f"The scores before training are those of the run {run.name}." if run and stored else START_IS_UNKNOWN
        )
        return stored  # only a bound on start is worth loading weights for
    try:
        if run and is_given and is_at(name, run):
            raise UserError(f"The model before training is gone, since the run has saved its result in {name}.")
        untrained = policy_of(recipe, None)
        model = {"files": untrained.base_hashes, "loading": describe_loading(untrained.config, untrained.options)}
    except UserError:
        if not stored and any(goal.is_relative for goal in goals.values()):
            raise
        notes += [] if stored else [START_IS_UNKNOWN]
        return stored
    notes.append(f"The model before training is the recipe's, {Path(name).name}, sampled on the same prompts.")
    if stored and all(scores.key.model == model for scores in stored.values()):
        return stored
    start = sample(untrained, folder / layout.START_EVALUATION, evaluation.seen)
    if differing := [name for name, scores in evaluation.sets.items() if scores.rows != start.sets[name].rows]:
        raise UserError(
            f"The model and the recipe's own, which is its start, keep different rows of the evaluation set "
            f"{differing[0]!r}, since their tokenizers differ. Let the recipe name the model's base."
        )
    results = judge(goals, start.sets).results
    start.write(folder / layout.START_EVALUATION, recipe.args, name, _sampling(recipe), results)
    sets = {name: replace(scores, key=scores.key._replace(model=model)) for name, scores in start.sets.items()}
    if run and is_given and not (run / layout.START).exists():
        with warn_on_error(f"The scores before training were not kept in {run}"):
            write_scores(run / layout.START, sets)
    return sets


def question_of(recipe: Recipe, request: VerifyOptions, policy: Policy) -> Key:
    """What `verify` would now ask of `policy`, as far as that is known without sampling."""
    args = recipe.args
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    limit = PromptLimit.for_model(policy.config, policy.tokenizer, args, agent_options(recipe)["tools"])
    sets = {}
    for name, data in datasets.items():
        rows = list(limit.apply(data, label_of_set(name)))
        prompts = [prompt_identity(row, recipe.data.has_environment) for row in rows]
        sets[name] = [rows[index] for index in rows_asked_for(prompts, request.limit, request.unique_prompts)]
    rewards = build_rewards(recipe)
    names = names_of(rewards)
    return Key(
        prompts=describe_prompts(sets),
        decoding=decoding_of(recipe, policy, _sampling(recipe), next(iter(datasets.values()))),
        graders=describe_graders(dict(zip(names, rewards, strict=True))),
        goals=describe_goals(args, names, request.confidence, {}, None),
    )
