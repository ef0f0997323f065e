"""The estimator where there is no batch: the most recent groups stand for one."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TrainerState

from gd2po_trl.advantages.groups import AdvantageResult
from gd2po_trl.advantages.watch import RewardWatch
from gd2po_trl.config import AsyncGD2POConfig
from gd2po_trl.runs.checkpoints import Stateful
from gd2po_trl.shared_config import SharedConfig
from gd2po_trl.trainer.estimation import before_the_batch_stage, estimate, live_groups
from gd2po_trl.trainer.steering import Steering


class Estimate(NamedTuple):
    result: AdvantageResult  # of the one group
    weights: Tensor  # (M,)
    is_live: bool


class Window:
    """A group's advantages are those that it would get as the last of a batch of the `window_groups` most recent.

    The goals' controller takes one step each time that the window has been replaced whole.
    """

    def __init__(self, args: AsyncGD2POConfig, names: list[str], failures: Stateful) -> None:
        self.args: SharedConfig = args
        self.reward_func_names, self.state = names, TrainerState()
        given = args.reward_weights or []  # an episode's rewards need none
        self.reward_weights = torch.tensor([*given, *[1.0] * (len(names) - len(given))], dtype=torch.float32)
        self.steering, self._watch = Steering(self), RewardWatch()
        self._groups: deque[tuple[Tensor, Tensor]] = deque(maxlen=args.window_groups)
        self._count = 0
        self._parts: dict[str, Stateful] = {
            "goals": self.steering.controller,
            "goal_watch": self.steering.watch,
            "reward_watch": self._watch,
            "reward_failures": failures,
        }

    def add(self, rewards: Tensor, lengths: Tensor) -> Estimate:
        """`rewards` is (G, M) in float64, and `lengths` the tokens of each rollout that count in the loss."""
        size, steering = len(rewards), self.steering
        self._groups.append((rewards, lengths))
        self._count += 1
        rewards, lengths = (torch.cat(parts) for parts in zip(*self._groups, strict=True))
        steering.begin_batch()
        if is_new := self._count % self.args.window_groups == 0:
            steering.observe(rewards)
        gated, weights = steering.for_estimator(rewards, size)
        if weights.any():
            result = estimate(self.args, gated, size, weights, lengths)
        else:  # every bound is met, and nothing is maximized
            result = before_the_batch_stage(self.args, gated, size, weights)
        if is_new:
            self._watch.observe(self.reward_func_names, self.reward_weights, rewards, result)
        own = {name: values[-size:].clone() for name, values in result.per_rollout().items()}
        is_live = bool(live_groups(self.args, gated, size, weights, lengths)[-1])
        if not is_live:  # the batch's mean would give it a small advantage, which is not worth a pass
            own["advantages"].zero_()
        return Estimate(AdvantageResult(**own, snr_threshold=result.snr_threshold), weights, is_live)

    def state_dict(self) -> dict[str, Any]:
        groups = [
            {"rewards": [[None if math.isnan(v) else v for v in row] for row in r.tolist()], "lengths": n.tolist()}
            for r, n in self._groups
        ]
        own = {"rewards": self.reward_func_names, "count": self._count, "groups": groups}
        return own | {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self._count = state["count"]
        self._groups.clear()
        for group in state["groups"] if state["rewards"] == self.reward_func_names else ():
            if len(group["lengths"]) == self.args.num_generations:
                values = [[math.nan if value is None else value for value in row] for row in group["rewards"]]
                self._groups.append((torch.tensor(values, dtype=torch.float64), torch.tensor(group["lengths"])))
