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

    from gd2po_trl.commands.samplers import sampler_for
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.evaluation.completion_store import Store
    from gd2po_trl.evaluation.reward_evaluation import evaluate
    from gd2po_trl.rewards.range_checks import how_to_give_a_range

    samples = options.samples or _samples_implied(options.overrides, recipe.args.generation_kwargs or {})
    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    folder = make_output_dir(options.output_dir)
    with sampler_for(
        recipe, next(iter(datasets.values())), options.model, options.batch_size, bool(samples)
    ) as sampler:
        if samples and not sampler.sampling.is_random:
            logger.warning("generation_kwargs switches sampling off, so each prompt gets one greedy completion.")
            samples = None
        store = Store(folder, sampler.policy)
        evaluation = evaluate(recipe.args, sampler, datasets, store, samples, options.limit, options.unique_prompts)
    _print(evaluation.metrics)
    for reward in dict.fromkeys(_rewards_without_a_range(evaluation.metrics)):
        print(printable(how_to_give_a_range(reward, sampler.rewards[reward])))


def _rewards_without_a_range(metrics: dict[str, Any]) -> list[str]:
    from gd2po_trl.goals.standing import NO_RANGE

    goals = parse_goals(metrics["reward_goals"])
    entries = (item for each in metrics["sets"].values() for item in each["bounds"].items())
    return [goals[entry.get("goal", label)].reward for label, entry in entries if entry["doubt"] == NO_RANGE]


def load_evaluation_recipe(options: argparse.Namespace, how_to_decode_greedily: str) -> "Recipe":
    """The recipe of a command that has the flags of `eval rewards`."""
    if re.fullmatch(r"0*\.?0+\.?", " ".join(split_flags(options.overrides).get("temperature", []))):
        raise UserError(how_to_decode_greedily)
    # With the correction on, TRL refuses some sampling settings, though only training needs it.
    fixed = {"use_vllm": options.use_vllm, "vllm_importance_sampling_correction": False}
    return load_recipe(options.config, options.overrides, trains=False, **fixed)


def _samples_implied(overrides: list[str], generation_kwargs: dict[str, Any]) -> int | None:
    """One sample if a flag sets a sampling option. The recipe's own are for training, and imply none."""
    from gd2po_trl.evaluation.sampling_options import SAMPLING_KEYS

    flags = split_flags(overrides)
    given = [*flags, *(generation_kwargs if "generation_kwargs" in flags else ())]
    if name := next((name for name in given if name in SAMPLING_KEYS and generation_kwargs.get(name, 1)), None):
        logger.warning(f"{name} is a setting of sampling, so this evaluation samples, as with --samples 1.")
    return 1 if name else None


def _print(metrics: dict[str, Any]) -> None:
    from gd2po_trl.evaluation.intervals import Estimate
    from gd2po_trl.goals.checks import MOST_SHOWN, count_words, more_slices, worst_few
    from gd2po_trl.reporting.text_tables import print_table

    def show(entry: dict[str, Any], spec: str = ".3f") -> str:
        return Estimate(entry["mean"], entry["interval"]).show(spec)

    def rows_of(name: str, entry: dict[str, Any]) -> str:
        return f"{entry['rows']} of {sets[name]['rows']}"

    sets = metrics["sets"]
    samples = metrics["samples"]
    names = list(next(iter(sets.values()))["rewards"])
    how = f"{metrics['decoding']}, {samples} a prompt" if samples > 1 else metrics["decoding"]
    rows = (
        (name, each["rows"], *map(show, [*each["rewards"].values(), each["sum"]]), show(each["length"], ".1f"), cut)
        for name, each in sets.items()
        for cut in [f"{each['length']['cut_off']:.0%}"]
    )
    print_table(f"Mean rewards, with 95% intervals ({how})", ["set", "rows", *names, "sum", "length", "cut off"], rows)
    found = [(name, reward, entry) for name, each in sets.items() for reward, entry in each["rewards"].items()]
    lacking = [
        (name, reward, rows_of(name, entry), entry["missing"] - entry["unscored"], entry["failed"], entry["unscored"])
        for name, reward, entry in found
        if entry["missing"] or entry["failed"]
    ]
    if lacking:
        header = ["set", "reward", "mean over rows", "does not apply", "call failed", "left unscored"]
        caption = "A completion without a score is in no mean, and adds nothing to the sum."
        print_table("Missing rewards and failed calls", header, lacking, caption)
    if samples > 1 and (passing := [(*place, entry["pass_at"]) for *place, entry in found if "pass_at" in entry]):
        header = ["set", "reward", *(f"pass@{k}" for k in passing[0][-1])]
        print_table("Rewards of 0 and 1", header, ((*place, *map(show, at.values())) for *place, at in passing))
    goals = parse_goals(metrics["reward_goals"])
    bounds = []
    for name, each in sets.items():
        entries = [{"goal": label, **entry} for label, entry in each["bounds"].items()]
        for shown, others in worst_few(entries, lambda entry: entry["goal"], MOST_SHOWN):
            goal = goals[shown[0]["goal"]]
            for entry in shown:
                target = goal.on_mean(entry.get("start"))
                figures = target.show(entry["mean"]), target.show_interval(entry["interval"])
                result = ", ".join(filter(None, [entry["result"], entry["doubt"]]))
                prompts = f"{entry['prompts']}" + f" of {each['rows']}" * (not goal.per)
                bounds.append((name, goal.reward, entry["bound"], *figures, prompts, result))
            if others:
                results = count_words([entry["result"] for entry in others])
                bounds.append((name, goal.reward, more_slices(goal.per, len(others)), "", "", "", results))
    if bounds:
        header = ["set", "reward", "bound", "mean", "interval", "prompts", "result"]
        caveat = "Slices that these sets lack are not judged. " * any(goal.per for goal in goals.values())
        print_table("Goals", header, bounds, f"{caveat}gd2po verify samples as training did, and gives a verdict.")
