"""`gd2po eval rewards`."""

import argparse
from typing import Any

from gd2po_trl.commands.startup import load_recipe, make_output_dir
from gd2po_trl.formats import digest
from gd2po_trl.messages import logger


def run(options: argparse.Namespace) -> None:
    # With the correction on, TRL refuses some sampling settings, though only training needs it.
    fixed = {"use_vllm": options.use_vllm, "vllm_importance_sampling_correction": False}
    recipe = load_recipe(options.config, options.overrides, trains=False, **fixed)

    from gd2po_trl import intervals
    from gd2po_trl.commands.wiring import build_rewards
    from gd2po_trl.data.splits import load_splits
    from gd2po_trl.evaluation import completion_store
    from gd2po_trl.evaluation.recipe_rollouts import RecipeRollouts
    from gd2po_trl.reporting.terminal import print_table

    _, datasets = load_splits(recipe.data, train=False, evaluation=True)
    folder = make_output_dir(options.output_dir)
    rollouts = RecipeRollouts(recipe, build_rewards(recipe), options.model, options.batch_size, is_random=False)
    sets = {name: list(rollouts.usable(data, f"evaluation set {name!r}")) for name, data in datasets.items()}
    prompts = {name: rollouts.tokenize(rows) for name, rows in sets.items()}
    chosen = {name: _choose_rows(name, prompts[name], options) for name in sets}
    requests = [
        completion_store.Request({"set": name, "index": index}, prompts[name][index], rollouts.budget)
        for name, indices in chosen.items()
        for index in indices
    ]
    settings: dict[str, Any] = {"data": digest(prompts), "max_new_tokens": rollouts.budget}
    decoder = rollouts.decoder
    if special := {k: v for k, v in decoder.sampling.options.items() if (k, v) != ("repetition_penalty", 1)}:
        settings["generation"] = special
    records = completion_store.complete(
        requests, decoder, folder, settings, lambda ids: {"completion": decoder.text(ids), "completion_ids": ids}
    )

    metrics: dict[str, Any] = {}
    table = []
    for name, indices in chosen.items():
        tokens = [record["completion_ids"] for record in records if record["set"] == name]
        scores = rollouts.score([sets[name][index] for index in indices], tokens, f"evaluation set {name!r}")
        totals = scores.nansum(1)[~scores.isnan().all(1)]  # as in training, a missing reward adds nothing
        *present, sums = (column[~column.isnan()].tolist() for column in (*scores.T, totals))
        each = [intervals.of_reward(values) for values in present]
        total = each[0] if len(each) == 1 else intervals.mean(sums)
        metrics[name] = {
            "rows": len(indices),
            "rewards": {reward: e._asdict() for reward, e in zip(rollouts.rewards.names, each, strict=True)},
            "sum": total._asdict(),
        }
        table.append((name, len(indices), *(estimate.show() for estimate in (*each, total))))
    completion_store.write_json(folder / "metrics.json", {"sets": metrics})
    print_table("Mean rewards, with 95% intervals", ["set", "rows", *rollouts.rewards.names, "sum"], table)


def _choose_rows(name: str, prompts: list[list[int]], options: argparse.Namespace) -> list[int]:
    rows = list(range(len(prompts)))
    if options.unique_prompts:
        rows = sorted({tuple(prompts[row]): row for row in reversed(rows)}.values())
        logger.info(f"Evaluation set {name!r}: {len(prompts) - len(rows)} repeated prompts are left out.")
    return rows[: options.limit]
