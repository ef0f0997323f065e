"""Samples and scores a recipe's evaluation sets, and writes the evaluation's files."""

from collections.abc import Mapping, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple

from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.data.slice_columns import read_slices
from gd2po_trl.evaluation.completion_store import Store
from gd2po_trl.evaluation.sampler import Draw, Sampler
from gd2po_trl.evaluation.set_metrics import bound_metrics, set_metrics
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.goals.standing import CONFIDENCE, GREEDY
from gd2po_trl.rewards.scored_set import ScoredSet, Scores, identity_of
from gd2po_trl.runs.evaluation_folder import ScoredRow, describe_origin, write_results
from gd2po_trl.runs.held_out import StoredScore


class Evaluation(NamedTuple):
    metrics: dict[str, Any]  # as in metrics.json
    sets: dict[str, ScoredSet]
    rows: list[ScoredRow]  # as in scores.jsonl

    def scores_by_row(self, name: str, identities: Sequence[str]) -> list[Scores]:
        """The scores of the set `name`, for another model's evaluation whose rows have these `identities`."""
        if list(self.sets[name].identities) != list(identities):
            raise UserError(
                f"The model and the recipe's own, which is its start, keep different rows of the evaluation set "
                f"{name!r}, since their tokenizers differ. Name the model that it was trained from in the recipe."
            )
        return self.sets[name].scores_by_row()


def evaluate(
    args: GD2POConfig,
    sampler: Sampler,
    datasets: Mapping[str, Data],
    store: Store,
    samples: int | None,
    limit: int | None,
    unique_prompts: bool,
    confidence: float = CONFIDENCE,
    start: Evaluation | None = None,
) -> Evaluation:
    """Evaluate each set, and write the results to the store's folder. Without `samples` it is greedy.

    `start` is the same evaluation of the model before training.
    """
    goals = parse_goals(args.reward_goals)
    rows = {name: list(sampler.usable(data, f"evaluation set {name!r}")) for name, data in datasets.items()}
    identities = {name: [identity_of(row, sampler.has_environment) for row in rows[name]] for name in rows}
    chosen = {name: _choose_rows(name, identities[name], unique_prompts)[:limit] for name in rows}
    slices = {name: read_slices(SliceReader(goals), rows[name], f"evaluation set {name!r}") for name in rows}
    before = (
        {name: start.scores_by_row(name, [*map(identities[name].__getitem__, chosen[name])]) for name in rows}
        if start
        else {}
    )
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
            {column: [names[index] for index in indices] for column, names in slices[name].items()},
            before.get(name, ()),
        )
        for name, indices in chosen.items()
    }
    # Greedy decoding can meet a bound that sampling misses.
    obstacle = GREEDY if not samples and (args.generation_kwargs or {}).get("do_sample", True) else None
    metrics = {
        "sets": {
            name: {**set_metrics(scored), "bounds": bound_metrics(scored, goals, len(sets), confidence, obstacle)}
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
    start_of = {(name, index): each for name in before for index, each in zip(chosen[name], before[name], strict=True)}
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
            {column: names[index] for column, names in slices[name].items()},
            {reward: StoredScore.of(score) for reward, score in start_of.get((name, index), {}).items() if not number},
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
