"""Decodes and scores a recipe's evaluation sets, and writes the evaluation's files."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch

from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.splits import Data
from gd2po_trl.evaluation import completion_store
from gd2po_trl.evaluation.recipe_rollouts import RecipeRollouts
from gd2po_trl.evaluation.set_metrics import set_metrics
from gd2po_trl.formats import digest, without_nan
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.messages import logger
from gd2po_trl.runs.evaluation_folder import ScoredRow, describe_origin, describe_sampling, write_results


def evaluate(
    args: GD2POConfig,
    rollouts: RecipeRollouts,
    datasets: Mapping[str, Data],
    folder: Path,
    samples: int | None,
    limit: int | None,
    unique_prompts: bool,
) -> dict[str, Any]:
    """Evaluate each set, write the results to `folder`, and return the metrics. Without `samples` it is greedy."""
    sets = {name: list(rollouts.usable(data, f"evaluation set {name!r}")) for name, data in datasets.items()}
    prompts = {name: rollouts.tokenize(rows) for name, rows in sets.items()}
    chosen = {name: _choose_rows(name, prompts[name], unique_prompts)[:limit] for name in sets}
    records = _decode(rollouts, prompts, chosen, samples, folder)

    names = rollouts.rewards.names
    decoder = rollouts.decoder
    goals = parse_goals(args.reward_goals)
    by_set = {}
    scored_rows = []
    for name, indices in chosen.items():
        places = list(product(indices, range(samples or 1)))
        shape = (len(indices), samples or 1)
        tokens = [decoder.until_stop(record["completion_ids"]) for record in records if record["set"] == name]
        scored = rollouts.score([sets[name][index] for index, _ in places], tokens, f"evaluation set {name!r}")
        lengths = torch.tensor([len(ids) for ids in tokens]).view(shape)
        is_cut_off = torch.tensor([not ids or ids[-1] not in decoder.stops for ids in tokens]).view(shape)
        unscored = Counter(chain.from_iterable(scored.unscored))
        by_set[name] = set_metrics(scored.rewards.reshape(*shape, -1), names, unscored, lengths, is_cut_off, goals)
        for reward, entry in by_set[name]["rewards"].items():
            entry["failed"] = scored.failed[reward]
        completions = zip(places, scored.rewards.tolist(), tokens, scored.unscored, strict=True)
        for (index, sample), values, ids, lacking in completions:
            named = dict(zip(names, without_nan(values), strict=True))
            prompt = digest(sets[name][index]["prompt"])
            scored_rows.append(ScoredRow(name, index, sample, prompt, named, len(ids), lacking))

    metrics = {
        "sets": by_set,
        "samples": samples or 1,
        "decoding": describe_sampling(decoder.sampling.options["temperature"]) if samples else "greedy",
        "reward_goals": args.reward_goals,
        "reward_weights": dict(zip(names, args.reward_weights or [1.0] * len(names), strict=True)),
        **describe_origin(decoder.policy.name),
    }
    write_results(folder, metrics, scored_rows)
    return metrics


def _choose_rows(name: str, prompts: list[list[int]], unique_prompts: bool) -> list[int]:
    rows = list(range(len(prompts)))
    if unique_prompts:
        rows = sorted({tuple(prompts[row]): row for row in reversed(rows)}.values())
        logger.info(f"Evaluation set {name!r}: {len(prompts) - len(rows)} repeated prompts are left out.")
    return rows


def _decode(
    rollouts: RecipeRollouts,
    prompts: dict[str, list[list[int]]],
    chosen: dict[str, list[int]],
    samples: int | None,
    folder: Path,
) -> list[dict[str, Any]]:
    """Decode the chosen rows. The number of samples is not recorded, so a larger one adds to those in the folder."""
    draws = [{"sample": sample} for sample in range(samples)] if samples else [{}]
    requests = [
        completion_store.Request({"set": name, "index": index, **draw}, prompts[name][index], rollouts.budget)
        for name, indices in chosen.items()
        for index in indices
        for draw in draws
    ]
    decoder = rollouts.decoder
    settings: dict[str, Any] = {"data": digest(prompts), "max_new_tokens": rollouts.budget}
    if special := {k: v for k, v in decoder.sampling.options.items() if (k, v) != ("repetition_penalty", 1)}:
        settings["generation"] = special
    if samples:
        settings["seed"] = decoder.sampling.seed
    return completion_store.load_or_decode(
        requests, decoder, folder, settings, lambda ids: {"completion": decoder.text(ids), "completion_ids": ids}
    )
