"""The pipeline for the async trainer, which has no batches: the most recent groups stand for one."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gd2po_trl.advantages.estimator import AdvantageResult
from gd2po_trl.common.files import Stateful, without_nan
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext, Estimate
from gd2po_trl.rewards.scorer import ScoredBatch


class Window:
    """A group's advantages are those that it would get as the last of a batch of the `window_groups` most recent.

    The goals' controller takes one step each time that the window has been replaced whole. The scorer's count of
    `failures` is saved with the window.
    """

    def __init__(self, args: AsyncGD2POConfig, names: Sequence[str], failures: Stateful, max_steps: int = 0) -> None:
        self._args = args
        self._max_steps = max_steps
        self.names = list(names)
        self.pipeline = AdvantagePipeline(args, self.names)
        given = args.reward_weights or []  # an episode's rewards need none
        weights = torch.tensor([*given, *[1.0] * (len(names) - len(given))], dtype=torch.float32)
        self._stated_weights = self.pipeline.controller.with_stated_weights(weights)
        self._groups: deque[ScoredBatch] = deque(maxlen=args.window_groups)
        self._count = 0
        self._parts = {**self.pipeline.stateful_parts, "reward_failures": failures}

    def context(self, step: int, is_training: bool = True) -> BatchContext:
        return BatchContext(self._args.num_generations, step, self._stated_weights, is_training, self._max_steps)

    def reward_weights(self, step: int) -> Tensor:
        """The (M,) weights of the maximized rewards."""
        return self.pipeline.maximized_weights(self.context(step))

    def add(self, group: ScoredBatch, step: int) -> Estimate:
        """Move the window on by `group`, and return the estimate of that group alone."""
        self._groups.append(group)
        self._count += 1
        is_replaced = self._count % self._args.window_groups == 0
        context = self.context(step, is_training=is_replaced)  # only a training batch moves the controller
        result, weights, live = self.pipeline.estimate(ScoredBatch.join(self._groups), context)
        own = {name: values[-len(group.rewards) :].clone() for name, values in result.per_rollout().items()}
        if not live[-1]:  # the batch's mean would give it a small advantage, which is not worth a pass
            own["advantages"].zero_()
        return Estimate(AdvantageResult(**own, snr_threshold=result.snr_threshold), weights, live[-1:])

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {"rewards": [without_nan(row) for row in group.rewards.tolist()], "lengths": group.lengths.tolist()}
            | ({"slices": {column: names[0] for column, names in group.slices.items()}} if group.slices else {})
            for group in self._groups
        ]
        own = {"rewards": self.names, "count": self._count, "groups": groups}
        return own | {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in state:  # an earlier release had fewer parts
                part.load_state_dict(state[name])
        self._count = state["count"]
        self._groups.clear()
        columns = {goal.per for goal in self.pipeline.controller.goals.values() if goal.per}
        for group in state["groups"] if state["rewards"] == self.names else ():
            size = len(group["lengths"])
            slices = {column: [name] * size for column, name in group.get("slices", {}).items()}
            if size == self._args.num_generations and slices.keys() == columns:
                values = [[math.nan if value is None else value for value in row] for row in group["rewards"]]
                rewards = torch.tensor(values, dtype=torch.float64)
                lengths = torch.tensor(group["lengths"])
                self._groups.append(ScoredBatch(self.names, rewards, lengths, [None] * size, slices=slices))
