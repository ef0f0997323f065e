"""`refill_rounds`: sample in rounds until a generation batch is full of live groups, or the rounds run out."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from statistics import fmean
from typing import Any, NamedTuple

from accelerate.utils import gather_object
from datasets import IterableDataset
from torch import Tensor

from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.config import GD2POConfig
from gd2po_trl.data.preprocessing import Data, Row
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext
from gd2po_trl.rewards.scorer import ScoredBatch

PATIENCE = 5  # generation batches in a row


class Round(NamedTuple):
    """The rollouts of one round of sampling."""

    rollouts: list[Any]  # of this process, in whatever form the trainer needs to make a batch of them later
    scored: ScoredBatch  # of all processes
    metrics: dict[str, float]  # that TRL has logged about the generation


class Refilled(NamedTuple):
    """The batch that refill has selected."""

    rows: list[Row]  # this process's share of the prompts, one for each rollout
    rollouts: list[Any]  # likewise, as the rounds have given them
    rewards: Tensor  # (N, M) of all processes
    sampled: ScoredBatch  # all that the rounds have sampled
    metrics: dict[str, float]  # as if the rounds had been one batch


class Refiller:
    """Replaces the groups that have no gradient by groups of fresh prompts. All processes make the same choices."""

    def __init__(self, args: GD2POConfig, pipeline: AdvantagePipeline) -> None:
        self._args = args
        self._pipeline = pipeline
        self._drawn: int | None = None  # the prompts that the run has used so far
        self._order: Iterator[int | Row] | None = None  # of the prompts to come
        self._batches_short = 0

    def fill(
        self,
        dataset: Data,
        make_sampler: Callable[[], Iterable[int]],
        sample: Callable[[list[Row]], Round],
        context: BatchContext,
    ) -> Refilled:
        """Select one generation batch. `sample` generates and scores a rollout for each of this process's rows."""
        args = self._args
        size = context.group_size
        wanted = args.generation_batch_size // size
        if self._drawn is None:  # the run begins, or has had no refill so far
            micro_steps = context.step * args.gradient_accumulation_steps
            self._drawn = wanted * math.ceil(micro_steps / (args.steps_per_generation * args.num_iterations))
        self._order = self._order or islice(self._all_epochs(dataset, make_sampler), self._drawn, None)
        prompts: list[Row] = []
        rounds: list[Round] = []
        rollouts: dict[int, Any] = {}  # by place among all sampled rollouts

        def rows_at(places: list[int]) -> list[Row]:
            return [copy.deepcopy(prompts[place // size]) for place in places]

        number = wanted
        while True:
            first = len(prompts) * size
            prompts += [dataset[item] if isinstance(item, int) else item for item in islice(self._order, number)]
            self._drawn += number
            places = self._own_share(list(range(first, len(prompts) * size)))
            rounds.append(sample(rows_at(places)))
            rollouts |= zip(places, rounds[-1].rollouts, strict=True)
            sampled = ScoredBatch.join([each.scored for each in rounds])
            live = self._pipeline.preview_live_groups(sampled, context).tolist()
            if sum(live) >= wanted or len(rounds) > args.refill_rounds:
                break
            number = round_size(wanted, sum(live), len(live), args.world_size // math.gcd(args.world_size, size))
        self._warn_if_short(sum(live), wanted, len(live))

        # A live group of the first round keeps its place, so that only later ones move between processes.
        spare = (group for group in range(wanted, len(live)) if live[group])
        groups = [group if live[group] else next(spare, group) for group in range(wanted)]
        selected = [group * size + member for group in groups for member in range(size)]
        late = {place: rollouts[place] for place in selected if place >= wanted * size and place in rollouts}
        for of_process in gather_object([late]):
            rollouts |= of_process
        places = self._own_share(selected)
        own = [rollouts[place] for place in places]
        return Refilled(rows_at(places), own, sampled.rewards[selected], sampled, _joined_metrics(rounds))

    def _all_epochs(self, dataset: Data, make_sampler: Callable[[], Iterable[int]]) -> Iterator[int | Row]:
        """Yield the prompts in the order of TRL's sampler, epoch after epoch, and the same on every process.

        A stream gives rows, and other data their indices, so that skipping ahead reads no row.
        """
        args = self._args
        sampler = None if isinstance(dataset, IterableDataset) else make_sampler()
        for epoch in count():
            if sampler is None:
                items = iter(dataset.shuffle(seed=args.seed + epoch) if args.shuffle_dataset else dataset)
            else:
                items = self._without_repeats(iter(sampler))
            if (first := next(items, None)) is None:
                raise UserError("The training data has run out, and reading it again gives no rows.")
            yield first
            yield from items

    def _without_repeats(self, indices: Iterator[int]) -> Iterator[int]:
        """Yield each prompt once. The sampler repeats it for its group, and for each step that uses its batch."""
        args = self._args
        size = args.generation_batch_size
        while block := list(islice(indices, size * args.steps_per_generation * args.num_iterations)):
            yield from map(int, block[: size : args.num_generations])

    def _own_share(self, places: list[int]) -> list[int]:
        share = len(places) // self._args.world_size
        return places[self._args.process_index * share :][:share]

    def _warn_if_short(self, live: int, wanted: int, sampled: int) -> None:
        if self._batches_short < PATIENCE:
            self._batches_short = self._batches_short + 1 if live < wanted else 0
            if self._batches_short == PATIENCE:
                logger.warning(
                    f"refill_rounds = {self._args.refill_rounds} has not filled the last {PATIENCE} generation "
                    f"batches: the latest found {live} of {wanted} live groups, in {sampled} sampled. "
                    "Training goes on with those. Raise it, or bring prompts on which the rewards vary."
                )

    def state_dict(self) -> dict[str, Any]:
        drawn = self._drawn if self._args.refill_rounds else None
        return {"prompts_drawn": drawn, "batches_short": self._batches_short}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn, self._order = state["prompts_drawn"], None
        self._batches_short = state["batches_short"]


def round_size(wanted: int, live: int, sampled: int, multiple: int) -> int:
    """The number of groups to sample in the next round.

    It is the fewest whose expected live groups, less a standard deviation, make up the shortfall.
    It is a `multiple`, so that the processes get equal shares, and at most one batch, which is known to fit in memory.
    """
    share = (live + 1) / (sampled + 2)
    sizes = range(multiple, wanted, multiple)
    return next((n for n in sizes if n * share - math.sqrt(n * share * (1 - share)) >= wanted - live), wanted)


def _joined_metrics(rounds: list[Round]) -> dict[str, float]:
    """Combine TRL's metrics of the rounds as if they had been one batch, and add refill's own."""
    joined: dict[str, float] = {}
    for key in dict.fromkeys(key for each in rounds for key in each.metrics):
        counts = [_rollouts_counted(key, each) for each in rounds if key in each.metrics]
        values = [each.metrics[key] for each in rounds if key in each.metrics]
        present = [value for value, weight in zip(values, counts, strict=True) if weight] or values
        if key == "num_tokens":  # a running total
            joined[key] = values[-1]
        elif key.startswith(("completions/min_", "completions/max_")):
            joined[key] = min(present) if "/min_" in key else max(present)
        else:
            joined[key] = fmean(values, counts) if any(counts) else 0.0
    joined["gd2po/refill_rounds"] = len(rounds) - 1
    joined["gd2po/refill_tokens"] = sum(int(each.scored.lengths.sum()) for each in rounds[1:])
    return joined


def _rollouts_counted(key: str, of: Round) -> float:
    """The rollouts, or tool calls, over which TRL has taken the metric `key`."""
    rollouts = len(of.scored.rewards)
    if key.startswith("completions/") and "terminated" in key:
        return rollouts * (1 - of.metrics["completions/clipped_ratio"])
    return rollouts * of.metrics["tools/call_frequency"] if key == "tools/failure_frequency" else rollouts
