"""`gd2po eval rewards`: scores a model with a recipe's rewards on its evaluation sets."""

import argparse
import re
from typing import TYPE_CHECKING, Any

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.common.messages import UserError, logger, printable
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.recipe.values import split_flags

if TYPE_CHECKING:
    from gd2po_trl.recipe.settings import Recipe


def run(options: argparse.Namespace) -> None:
    recipe = load_evaluation_recipe(options, "For greedy decoding, leave out --temperature and --samples.")

    from gd2po_trl.commands.wiring import backend_for, decoding_of, policy_named
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.evaluation.folder import Evaluation
    from gd2po_trl.evaluation.key import Key
    from gd2po_trl.evaluation.sampling import Store
    from gd2po_trl.evaluation.verdict import GREEDY, judge_set
    from gd2po_trl.evaluation.with_transformers import Sampling
    from gd2po_trl.reporting.bounds import advice_on, bounds_table
    from gd2po_trl.reporting.text_tables import print_table
    from gd2po_trl.runs.output_folder import claimed

    args = recipe.args
    goals = parse_goals(args.reward_goals)
    samples = options.samples or _samples_implied(options.overrides, args.generation_kwargs or {})
    sampling = Sampling.of_training(args, is_random=bool(samples))
    if samples and not sampling.is_random:
        logger.warning("generation_kwargs switches sampling off, so each prompt gets one greedy completion.")
        samples = None
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    folder = make_output_dir(options.output_dir)
    first_set = next(iter(datasets.values()))
    policy = policy_named(recipe, options)
    with claimed(folder), backend_for(recipe, policy, sampling, first_set, options.batch_size) as backend:
        key = Key(policy.description, decoding=decoding_of(recipe, policy, sampling, first_set))
        store = Store(folder, policy, key.decoding)
        evaluation = Evaluation.of(backend, datasets, goals, samples, key, store, options.limit, options.unique_prompts)
        # Greedy decoding can meet a bound that sampling misses.
        doubt = None if sampling.is_as_in_training(args) else GREEDY
        sets = evaluation.sets
        results = [each.doubted(doubt) for name in sets for each in judge_set(goals, name, sets[name], len(sets))]
        _print_means(evaluation.write(folder, args, policy.label, sampling, results))
    if results:
        caption = "Slices that these sets lack are not judged. " * any(goal.per for goal in goals.values())
        caption += "gd2po verify samples as training did, and gives a verdict."
        print_table("Goals", *bounds_table(results, "set")._replace(caption=caption))
    for line in advice_on(results, evaluation.rewards):
        print(printable(line))


def load_evaluation_recipe(options: argparse.Namespace, how_to_decode_greedily: str) -> "Recipe":
    """The recipe of a command that has the flags of `eval rewards`."""
    if re.fullmatch(r"0*\.?0+\.?", " ".join(split_flags(options.overrides).get("temperature", []))):
        raise UserError(how_to_decode_greedily)
    if options.base_url is not None and (options.use_vllm or not (options.model and options.base_url)):
        raise UserError("--base_url needs a URL, and the server's name for the model as --model, and no --use_vllm.")
    # With the correction on, TRL refuses some sampling settings, though only training needs it.
    fixed = {"use_vllm": options.use_vllm, "vllm_importance_sampling_correction": False}
    return load_recipe(options.config, options.overrides, trains=False, **fixed)


def _samples_implied(overrides: list[str], generation_kwargs: dict[str, Any]) -> int | None:
    """One sample if a flag sets a sampling option. The recipe's own are for training, and imply none."""
    from gd2po_trl.evaluation.with_transformers import SAMPLING_KEYS

    flags = split_flags(overrides)
    given = [*flags, *(generation_kwargs if "generation_kwargs" in flags else ())]
    if name := next((name for name in given if name in SAMPLING_KEYS and generation_kwargs.get(name, 1)), None):
        logger.warning(f"{name} is a setting of sampling, so this evaluation samples, as with --samples 1.")
    return 1 if name else None


def _print_means(metrics: dict[str, Any]) -> None:
    from gd2po_trl.evaluation.intervals import Estimate
    from gd2po_trl.reporting.text_tables import print_table

    def show(entry: dict[str, Any], spec: str = ".3f") -> str:
        return Estimate(entry["mean"], entry["interval"]).show(spec)

    sets = metrics["sets"]
    samples = metrics["samples"]
    names = list(next(iter(sets.values()))["rewards"])
    how = f"{metrics['decoding']}, {samples} a prompt" if samples > 1 else metrics["decoding"]
    means, lacking, passing = [], [], []
    for name, each in sets.items():
        rewards, length = [*each["rewards"].values(), each["sum"]], each["length"]
        means.append((name, each["rows"], *map(show, rewards), show(length, ".1f"), f"{length['cut_off']:.0%}"))
        for reward, entry in each["rewards"].items():
            if entry["missing"] or entry["failed"]:
                counts = (entry["missing"] - entry["unscored"], entry["failed"], entry["unscored"])
                lacking.append((name, reward, f"{entry['rows']} of {each['rows']}", *counts))
            if samples > 1 and "pass_at" in entry:
                passing.append((name, reward, entry["pass_at"]))
    print_table(f"Mean rewards, with 95% intervals ({how})", ["set", "rows", *names, "sum", "length", "cut off"], means)
    if lacking:
        header = ["set", "reward", "mean over rows", "does not apply", "call failed", "left unscored"]
        caption = "A completion without a score is in no mean, and adds nothing to the sum."
        print_table("Missing rewards and failed calls", header, lacking, caption)
    if passing:
        header = ["set", "reward", *(f"pass@{k}" for k in passing[0][-1])]
        print_table("Rewards of 0 and 1", header, ((*place, *map(show, at.values())) for *place, at in passing))
