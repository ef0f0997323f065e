"""TRL's method for a generation batch, run in two halves: up to the rewards for each round, and then on the result."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl import GRPOTrainer

from gd2po_trl.packing.batches import Batch
from gd2po_trl.scoped import replaced
from gd2po_trl.trainer.refill.prompts import Row

GenerateAndScore = Callable[[list[Row]], Batch]


@dataclass
class Sampled:
    """One rollout, with all that TRL needs to put it in a batch on any process."""

    row: Row
    generated: list[Any]  # its share of the first six results of `_generate`
    images: list[Any] | None
    tool_images: list[Any]
    logged: dict[str, Any]  # by the rewards, for the completions table

    @property
    def tokens(self) -> int:
        _, completion_ids, tool_mask, *_ = self.generated
        return len(completion_ids) if tool_mask is None else sum(tool_mask)


@dataclass
class Round:
    own: list[Sampled]
    rewards: Tensor  # (N, M) of all processes
    lengths: Tensor  # (N,) likewise: the tokens that would count in the loss
    metrics: dict[str, list[float]]


class _Scored(BaseException):
    """Ends TRL's method once it has the rewards. No `except Exception` of a subclass may catch it."""


def sample(trainer: GRPOTrainer, generate_and_score: GenerateAndScore, rows: list[Row]) -> Round:
    generate, calculate_rewards = trainer._generate, trainer._calculate_rewards
    outputs: list[Any] = []
    own: list[Sampled] = []

    def keep_outputs(*args: Any, **kwargs: Any) -> Any:
        outputs[:] = generate(*args, **kwargs)
        return tuple(outputs)

    def not_yet(*_: Any, **__: Any) -> tuple[None, None, None]:
        """The old policy's and the reference's passes wait for the rollouts that are kept."""
        return None, None, None

    def keep_all_and_stop(inputs: list[Row], prompts: list[Any], *args: Any) -> None:
        calculate_rewards(inputs, prompts, *args)
        *by_rollout, _, images, tool_images = outputs
        for index, (given, prompt) in enumerate(zip(inputs, prompts, strict=True)):
            row = {key: given[key] for key in ("data_source", "environment") if key in given} | {"prompt": prompt}
            of_row = given.get("images") or ([given["image"]] if given.get("image") is not None else None)
            own.append(
                Sampled(
                    row,
                    [None if values is None else values[index] for values in by_rollout],
                    images[index] if images else of_row,
                    tool_images[index] if tool_images else [],
                    {
                        name: values[index]
                        for name, values in trainer._pending_extra_logs.items()
                        if index < len(values)
                    },
                )
            )
        raise _Scored

    metrics: dict[str, list[float]] = defaultdict(list)
    halves = {"_generate": keep_outputs, "_get_per_token_logps_and_entropies": not_yet}
    with (
        replaced(trainer, **halves, _calculate_rewards=keep_all_and_stop, _metrics={"train": metrics}),
        suppress(_Scored),
    ):
        generate_and_score(rows)
    trainer._pending_extra_logs.clear()
    ends = {*trainer.eos_token_ids, trainer._tokenizer.pad_token_id}
    lengths = [each.tokens * (not trainer.mask_truncated_completions or each.generated[1][-1] in ends) for each in own]
    return Round(own, trainer._rewards, torch.tensor(gather_object(lengths)), metrics)


class _NoEnvironment:
    def reset(self, **_: Any) -> None:
        """The episodes are over, and the prompts hold their observations."""


def finish(
    trainer: GRPOTrainer, generate_and_score: GenerateAndScore, rows: list[Row], own: list[Sampled], rewards: Tensor
) -> Batch:
    """The batch that TRL would have made, had it sampled just these rollouts."""

    def as_generated(*_: Any, **__: Any) -> tuple[Any, ...]:
        prompt_ids, completion_ids, tool_mask, *rest = map(list, zip(*(each.generated for each in own), strict=True))
        if any(mask is not None for mask in tool_mask):
            tool_mask = [mask or [1] * len(ids) for mask, ids in zip(tool_mask, completion_ids, strict=True)]
        optional = (None if None in values else values for values in (tool_mask, *rest))
        images = [each.images or [] for each in own] if any(each.images for each in own) else None
        return prompt_ids, completion_ids, *optional, {}, images, [each.tool_images for each in own]

    def as_scored(*_: Any, **__: Any) -> Tensor:
        for name in dict.fromkeys(name for each in own for name in each.logged):
            trainer._pending_extra_logs[name] = [each.logged.get(name) for each in own]
        trainer._rewards = rewards
        return rewards.float().to(trainer.accelerator.device)

    stand_ins: dict[str, Any] = {"_generate": as_generated, "_calculate_rewards": as_scored}
    if trainer.environment_factories is not None:
        factories = dict.fromkeys(trainer.environment_factories, _NoEnvironment)
        stand_ins |= {"environment_factories": factories, "_environment_pool": defaultdict(list)}
        stand_ins |= {"environments": trainer.environments}
    with replaced(trainer, **stand_ins):
        return generate_and_score(rows)
