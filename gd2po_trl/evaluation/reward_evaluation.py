"""Samples and scores a recipe's evaluation sets, and writes the evaluation's files."""

from collections.abc import Mapping, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple

from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.splits import Data
from gd2po_trl.evaluation.completion_store import Store
from gd2po_trl.evaluation.sampler import Draw, Sampler
from gd2po_trl.evaluation.set_metrics import bound_metrics, set_metrics
from gd2po_trl.formats import digest
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.standing import CONFIDENCE, GREEDY, count_bounds
from gd2po_trl.messages import logger
from gd2po_trl.rewards.scored_set import ScoredSet, identity_of
from gd2po_trl.runs.evaluation_folder import ScoredRow, describe_origin, write_results


class Evaluation(NamedTuple):
    metrics: dict[str, Any]  # as in metrics.json
    sets: dict[str, ScoredSet]
    rows: list[ScoredRow]  # as in scores.jsonl


def evaluate(
    args: GD2POConfig,
    sampler: Sampler,
    datasets: Mapping[str, Data],
    store: Store,
    samples: int | None,
    limit: int | None,
    unique_prompts: bool,
    confidence: float = CONFIDENCE,
) -> Evaluation:
    """Evaluate each set, and write the results to the store's folder. Without `samples` it is greedy."""
    rows = {name: list(sampler.usable(data, f"evaluation set {name!r}")) for name, data in datasets.items()}
    identities = {name: [identity_of(row, sampler.has_environment) for row in rows[name]] for name in rows}
    chosen = {name: _choose_rows(name, identities[name], unique_prompts)[:limit] for name in rows}
    numbers = range(samples) if samples else [None]
    draws = [Draw(name, index, number) for name in rows for index in chosen[name] for number in numbers]
    rollouts = sampler.load_or_roll_out(rows, draws, store)

    remaining = iter(rollouts)
    sets = {
        name: ScoredSet(
            [list(islice(remaining, len(numbers))) for _ in indices],
            [identities[name][index] for index in indices],
            sampler.ranges,
            len(datasets[name]) - len(rows[name]) if isinstance(datasets[name], Sized) else 0,
        )
        for name, indices in chosen.items()
    }
    goals = parse_goals(args.reward_goals)
    # Greedy decoding can meet a bound that sampling misses.
    obstacle = GREEDY if not samples and (args.generation_kwargs or {}).get("do_sample", True) else None
    bound_count = count_bounds(goals, len(sets))
    metrics = {
        "sets": {
            name: {**set_metrics(scored), "bounds": bound_metrics(scored, goals, bound_count, confidence, obstacle)}
            for name, scored in sets.items()
        },
        "samples": samples or 1,
        "decoding": sampler.sampling.description,
        "decoded_as_in_training": not obstacle,
        "reward_goals": args.reward_goals,
        "reward_weights": dict(zip(sampler.ranges, _weights(args, len(sampler.ranges)), strict=True)),
        "reward_ranges": sampler.ranges,
        **describe_origin(sampler.policy.name),
    }
    scored_rows = [
        ScoredRow(
            name,
            index,
            number or 0,
            digest(rows[name][index].get("prompt")),
            each.rewards,
            each.tokens,
            each.unscored,
            each.failed,
            identities[name][index],
        )
        for (name, index, number), each in zip(draws, rollouts, strict=True)
    ]
    write_results(store.folder, metrics, scored_rows)
    return Evaluation(metrics, sets, scored_rows)


def _choose_rows(name: str, identities: Sequence[str], unique_prompts: bool) -> list[int]:
    rows = list(range(len(identities)))
    if unique_prompts:
        rows = sorted({identities[row]: row for row in reversed(rows)}.values())
        logger.info(f"Evaluation set {name!r}: {len(identities) - len(rows)} repeated prompts are left out.")
    return rows


def _weights(args: GD2POConfig, count: int) -> list[float]:
    given = args.reward_weights or []
    return [*given, *[1.0] * (count - len(given))]  # an environment's rewards need none
