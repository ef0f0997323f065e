"""Samples in rounds until a generation batch is full of live groups, or the rounds run out."""

import copy
import math
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer

from gd2po_trl.messages import logger
from gd2po_trl.packing.batches import Batch
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer.estimation import live_groups
from gd2po_trl.trainer.refill import rounds
from gd2po_trl.trainer.refill.prompts import PromptCursor, Row
from gd2po_trl.trainer.refill.rounds import GenerateAndScore, Round, Sampled
from gd2po_trl.trainer.steering import Steering

PATIENCE = 5  # generation batches in a row


class Refilled(NamedTuple):
    rows: list[Row]  # this process's, of the batch that trains
    rewards: Tensor  # of every sampled rollout
    sources: list[object]  # likewise


class Refiller:
    def __init__(self, trainer: GRPOTrainer, steering: Steering) -> None:
        self._trainer, self._steering, self._prompts = trainer, steering, PromptCursor(trainer)
        self._batches_short = 0
        self.result: Refilled | None = None  # while TRL makes a batch of it

    def generate(self, generate_and_score: GenerateAndScore, _from_the_loader: list[Row]) -> Batch:
        """In place of `generate_and_score`. The data loader only sets the pace, since it cannot give more."""
        trainer, size = self._trainer, self._trainer.num_generations
        wanted, processes = trainer.args.generation_batch_size // size, trainer.accelerator.num_processes
        prompts: list[Row] = []
        done: list[Round] = []
        own: dict[int, Sampled] = {}  # by place among all sampled rollouts
        number = wanted
        while True:
            first = len(prompts) * size
            prompts += self._prompts.draw(number)
            places = self._own_share(list(range(first, len(prompts) * size)))
            done.append(rounds.sample(trainer, generate_and_score, [copy.deepcopy(prompts[p // size]) for p in places]))
            own |= zip(places, done[-1].own, strict=True)
            rewards = torch.cat([each.rewards for each in done])
            gated, weights = self._steering.preview(rewards, size)
            live = live_groups(trainer.args, gated, size, weights, torch.cat([each.lengths for each in done])).tolist()
            if sum(live) >= wanted or len(done) > trainer.args.refill_rounds:
                break
            number = round_size(wanted, sum(live), len(live), processes // math.gcd(processes, size))

        spare = (group for group in range(wanted, len(live)) if live[group])
        groups = [group if live[group] else next(spare, group) for group in range(wanted)]
        final = [group * size + member for group in groups for member in range(size)]
        late = set(final) - set(range(wanted * size))
        sources = {place: each.row.get("data_source") for place, each in own.items()}
        extra_tokens = sum(each.tokens for place, each in own.items() if place >= wanted * size)
        shared = gather_object([({place: own[place] for place in late & own.keys()}, sources, extra_tokens)])
        for theirs, their_sources, _ in shared:
            own, sources = own | theirs, sources | their_sources
        metrics = trainer._metrics["train"]
        _add_round_metrics(metrics, done)
        metrics["gd2po/refill_rounds"].append(len(done) - 1)
        metrics["gd2po/refill_tokens"].append(sum(tokens for *_, tokens in shared))
        self._watch(sum(live), wanted, len(live))

        places = self._own_share(final)
        kept, rows = [own[place] for place in places], [copy.deepcopy(prompts[place // size]) for place in places]
        result = Refilled([each.row for each in kept], rewards, [sources[place] for place in sorted(sources)])
        with replaced(self, result=result):
            return rounds.finish(trainer, generate_and_score, rows, kept, rewards[final])

    def _own_share(self, places: list[int]) -> list[int]:
        accelerator = self._trainer.accelerator
        count = len(places) // accelerator.num_processes
        return places[accelerator.process_index * count :][:count]

    def _watch(self, live: int, wanted: int, sampled: int) -> None:
        if self._batches_short < PATIENCE:
            self._batches_short = self._batches_short + 1 if live < wanted else 0
            if self._batches_short == PATIENCE:
                logger.warning(
                    f"refill_rounds = {self._trainer.args.refill_rounds} has not filled the last {PATIENCE} generation "
                    f"batches: the latest found {live} of {wanted} live groups, in {sampled} sampled. "
                    "Training goes on with those. Raise it, or bring prompts on which the rewards vary."
                )

    def state_dict(self) -> dict[str, Any]:
        drawn = self._prompts.state_dict() if self._trainer.args.refill_rounds else None
        return {"prompts_drawn": drawn, "batches_short": self._batches_short}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._prompts.load_state_dict(state["prompts_drawn"])
        self._batches_short = state["batches_short"]


def round_size(wanted: int, live: int, sampled: int, multiple: int) -> int:
    """The fewest groups whose expected live ones, less a standard deviation, make up the shortfall.

    It is a `multiple`, so that the processes get equal shares, and at most one batch, which is known to fit in memory.
    """
    share = (live + 1) / (sampled + 2)
    sizes = range(multiple, wanted, multiple)
    return next((n for n in sizes if n * share - math.sqrt(n * share * (1 - share)) >= wanted - live), wanted)


def _add_round_metrics(metrics: MutableMapping[str, list[float]], done: list[Round]) -> None:
    """As if the rounds had been one batch."""
    for key in dict.fromkeys(key for each in done for key in each.metrics):
        counts = [len(each.rewards) * _share_counted(key, each) for each in done if key in each.metrics]
        values = [each.metrics[key][-1] for each in done if key in each.metrics]
        present = [value for value, count in zip(values, counts, strict=True) if count] or values
        if key == "num_tokens":
            metrics[key] = values[-1:]
        elif key.startswith(("completions/min_", "completions/max_")):
            metrics[key].append(min(present) if "/min_" in key else max(present))
        else:
            metrics[key].append(math.fsum(v * c for v, c in zip(values, counts, strict=True)) / (sum(counts) or 1))


def _share_counted(key: str, of: Round) -> float:
    if key.startswith("completions/") and "terminated" in key:
        return 1 - of.metrics["completions/clipped_ratio"][-1]
    return of.metrics["tools/call_frequency"][-1] if key == "tools/failure_frequency" else 1
