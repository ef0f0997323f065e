"""Samples a recipe's evaluation sets into a folder, and writes the results there."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from gd2po_trl.common.credentials import redact
from gd2po_trl.common.files import write_json, write_text
from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.config import SharedConfig
from gd2po_trl.data.preprocessing import Data, prompt_identity
from gd2po_trl.evaluation.held_out import Seen
from gd2po_trl.evaluation.key import Key, describe_graders, describe_prompts
from gd2po_trl.evaluation.metrics import result_entry, set_metrics
from gd2po_trl.evaluation.sampling import Backend, Record, Store, as_rows, label_of_set, sample
from gd2po_trl.evaluation.scores import Scores, read_set, write_scores
from gd2po_trl.evaluation.verdict import NO_VALUES, BoundResult, by_goal
from gd2po_trl.evaluation.with_transformers import Sampling
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import parse_goals
from gd2po_trl.runs import layout
from gd2po_trl.runs.stored_run import read_run
from gd2po_trl.runs.verdict_record import source_of


class Evaluation(NamedTuple):
    """A model's sampled sets, with what an evaluation's files and a verdict say about them."""

    sets: dict[str, Scores]
    chosen: dict[str, list[int]]  # by set, the index of each row that was sampled
    overlong: Mapping[str, int]  # by set, the rows that max_prompt_length has left out
    trained_on: dict[str, int]  # by set, the prompts of the training data. They are left out, unless all are
    seen: Seen  # the training data's prompts, and the slices of that and of the whole sets
    rewards: dict[str, Any]  # by name
    key: Key

    @classmethod
    def of(
        cls,
        backend: Backend,
        datasets: Mapping[str, Data],
        goals: Mapping[str, Goal],
        samples: int | None,
        key: Key,
        store: Store | None = None,
        limit: int | None = None,
        unique_prompts: bool = False,
        training: Seen | None = None,
        overlong: Mapping[str, int] | None = None,
    ) -> "Evaluation":
        """Sample the first `limit` rows of each set, and leave out those whose prompts are in the `training` data.

        A caller that gives `overlong` has made the sets usable already. `key` gets the prompts if it has none.
        """
        rows = {
            name: as_rows(backend.usable(data, label_of_set(name)) if overlong is None else data)
            for name, data in datasets.items()
        }
        seen = training or Seen()
        asked, chosen, trained_on = {}, {}, {}
        for name, of_set in rows.items():
            prompts = [prompt_identity(row, backend.has_environment) for row in of_set]
            asked[name] = rows_asked_for(prompts, limit, unique_prompts)
            if unique_prompts:
                logger.info(f"Evaluation set {name!r}: {len(prompts) - len({*prompts})} repeated prompts are left out.")
            chosen[name] = [index for index in asked[name] if prompts[index] not in seen.prompts] or asked[name]
            trained_on[name] = len(seen.prompts.intersection(prompts[index] for index in asked[name]))
            seen = seen.with_slices(Seen.of(of_set, goals, backend.rewards, backend.has_environment))
        if overlong is None:
            overlong = {name: len(data) - len(rows[name]) for name, data in datasets.items() if isinstance(data, Sized)}
        described = key.prompts or describe_prompts({name: [rows[name][i] for i in asked[name]] for name in rows})
        key = key._replace(prompts=described, graders=describe_graders(backend.rewards))
        sampled = sample(backend, rows, goals, samples, store, chosen)
        sets = {name: replace(scores, key=key._replace(prompts={})) for name, scores in sampled.items()}
        return cls(sets, chosen, overlong, trained_on, seen, backend.rewards, key)

    def is_covered_by(self, start: Mapping[str, Scores]) -> bool:
        """Whether `start` has scores for all of these rows, by the same graders and the same decoding."""
        measured = {row.key for scores in start.values() for row in scores.rows}
        return all(row.key in measured for scores in self.sets.values() for row in scores.rows) and all(
            self.rewards.keys() <= scores.ranges.keys() and is_sampled_alike(scores.key, self.key)
            for scores in start.values()
        )

    @property
    def has_start(self) -> bool:
        return all(scores.whole_start for scores in self.sets.values())

    def with_start(self, start: Mapping[str, Scores]) -> "Evaluation":
        """Pair each row with its scores before training."""
        return self._replace(sets={name: scores.with_start(start.values()) for name, scores in self.sets.items()})

    def write(
        self, folder: Path, args: SharedConfig, model: str, sampling: Sampling, results: Sequence[BoundResult]
    ) -> dict[str, Any]:
        """Write the scores and the metrics, with the bounds' `results`, and return the metrics."""
        goals = parse_goals(args.reward_goals)
        sets: dict[str, Any] = {name: set_metrics(scores) | {"bounds": {}} for name, scores in self.sets.items()}
        for result in by_goal(each for each in results if each.doubt != NO_VALUES):
            sets[result.set]["bounds"][result.label] = result_entry(result, goals[result.goal])
        first = next(iter(self.sets.values()))
        weights = chain(args.reward_weights or (), repeat(1.0))  # an environment's rewards need none
        metrics = {
            "sets": sets,
            "samples": first.values.shape[1],
            "decoding": sampling.description,
            "decoded_as_in_training": sampling.is_as_in_training(args),
            "reward_goals": args.reward_goals,
            "reward_weights": dict(zip(first.ranges, weights, strict=False)),
            "reward_ranges": first.ranges,
            **describe_origin(model),
        }
        write_results(folder, metrics, self.sets, self.chosen)
        return metrics


def rows_asked_for(prompts: Sequence[str], limit: int | None, unique_prompts: bool) -> list[int]:
    """The indices of the first `limit` rows, or of the first row of each of so many different `prompts`."""
    indices = range(len(prompts))
    return sorted({prompts[index]: index for index in indices[::-1]}.values() if unique_prompts else indices)[:limit]


def is_sampled_alike(start: Key, key: Key) -> bool:
    """Whether the scores of a `start` can be compared with those of `key`. The seed does not matter to that."""
    seed = {"seed": key.decoding.get("seed")}
    return not start._replace(decoding={**start.decoding, **seed}).samples_unlike(key)


def has_decoded(folder: Path) -> bool:
    """Whether one of our evaluations has begun to decode into `folder`."""
    return (folder / layout.GENERATION).is_file()


def write_results(
    folder: Path, metrics: Mapping[str, Any], sets: Mapping[str, Scores], chosen: Mapping[str, Sequence[int]]
) -> None:
    """Write the scores of the `chosen` rows, and last the metrics, whose file marks the evaluation as finished."""
    (folder / layout.METRICS).unlink(missing_ok=True)  # or a kill would leave the new scores beside the old metrics
    write_scores(folder / layout.SCORES, sets)
    lines = (line for name, scores in sets.items() for line in _score_lines(name, scores, chosen[name]))
    write_text(folder / layout.SCORE_LINES, "".join(json.dumps(line) + "\n" for line in lines))
    write_json(folder / layout.METRICS, metrics)


def _score_lines(set_name: str, scores: Scores, indices: Sequence[int]) -> Iterator[Record]:
    """The lines of scores.jsonl. They are for users' scripts, and are not read back."""
    for row, (index, ids) in enumerate(zip(indices, scores.rows, strict=True)):
        for number, rollout in enumerate(scores.rollouts[row]):
            yield {
                "set": set_name,
                "index": index,
                "sample": number,
                "prompt_digest": ids.prompt,
                "rewards": rollout.rewards,
                "tokens": rollout.tokens,
                "unscored": rollout.unscored,
                "failed": rollout.failed,
                "identity": ids.identity,
                "slices": {column: names[row] for column, names in scores.slices.items()},
                "start": _start_of_row(scores.start, row) if scores.start and not number else {},
            }


def _start_of_row(start: Scores, row: int) -> Record:
    """By reward: its mean before training, the share of its calls that failed, and the others' mean and values."""
    entries = {}
    for name in start.ranges:
        values, failed = (each[row] for each in start.of(name))
        scored, answered = values[~np.isnan(values)].tolist(), values[~np.isnan(values) & ~failed].tolist()
        share = float(failed.sum() / max(failed.sum() + len(answered), 1))
        answered_mean = fmean(answered) if share and answered else None
        entries[name] = (fmean(scored) if scored else None, share, answered_mean, answered)
    return entries


def describe_origin(model: str) -> dict[str, Any]:
    """The model's name, with its run's settings and cost: copies, since the run may move or be trained again."""
    try:
        if Path(model).is_dir() and (run := read_run(source_of(model))).has_log:
            return {"model": model, "run": {"settings": run.settings, "cost": run.cost._asdict()}}
    except UserError as error:  # a damaged run must not cost the evaluation its results
        logger.warning(f"The evaluation does not record its run's settings and cost. {error}")
    return {"model": redact(model)}


def has_chosen_the_checkpoint(model: str, sets: Iterable[Scores]) -> bool:
    """Whether `model` is the one that its run has chosen as the best, by an evaluation on some of these prompts."""
    try:
        run = read_run(source_of(model))
        best = run.has_log and layout.best_step(read_run(run.folder).state.get("best_model_checkpoint"))
        if not best or run.model_step != best:
            return False
        stored = [read_set(path) for path in (run.folder / layout.HELD_OUT).glob("*.json")]
    except UserError:  # `describe_origin` has warned of the damage
        return False
    prompts = {row.prompt for scores in sets for row in scores.rows}
    return not stored or any(row.prompt in prompts for scores in stored if scores for row in scores.rows)
