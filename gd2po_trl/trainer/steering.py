"""Holds a trainer to its `reward_goals`."""

import math
import statistics
from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor
from trl import GRPOTrainer

from gd2po_trl.advantages.controller import GoalController
from gd2po_trl.advantages.goal_watch import GoalWatch
from gd2po_trl.advantages.grpo import on_common_scale
from gd2po_trl.advantages.standing import goal_metrics, goal_score
from gd2po_trl.config import is_plain_grpo
from gd2po_trl.reporting.history import reward_means


class Steering:
    """`trainer.reward_weights` holds the weights of the maximized rewards, so a callback can go on setting them."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.controller = GoalController(trainer.args.reward_goals, trainer.reward_func_names)
        self.watch = GoalWatch(self.controller)
        self.goals = self.controller.goals
        for name, goal in self.goals.items():
            if goal.weight is not None:
                trainer.reward_weights[trainer.reward_func_names.index(name)] = goal.weight
        self.begin_batch()

    def begin_batch(self) -> None:
        """Before TRL logs `reward`, which with goals is the weighted sum of the maximized rewards."""
        trainer = self._trainer
        self.controller.names = trainer.reward_func_names
        if self.goals:
            trainer.reward_weights = self.controller.maximized_weights(
                trainer.state.global_step, trainer.reward_weights
            ).float()

    def for_estimator(
        self, rewards: Tensor, group_size: int, metrics: MutableMapping[str, list[float]]
    ) -> tuple[Tensor, Tensor]:
        """The gated rewards and their weights. All processes have the same rewards, and so the same controller."""
        trainer, controller = self._trainer, self.controller
        step, maximized = trainer.state.global_step, trainer.reward_weights
        if trainer.model.training:
            controller.update(rewards, step, maximized)
            self.watch.observe(rewards, maximized.tolist())
        gated, weights = controller.gate(rewards), controller.weights(step, maximized)
        for name, weight in zip(controller.names, weights.tolist(), strict=True) if self.goals else ():
            metrics[f"gd2po/weight/{name}"].append(weight)
        bounded = torch.tensor([name in self.goals and bool(self.goals[name].bounds) for name in controller.names])
        if is_plain_grpo(trainer.args) and bounded.any():
            gated = on_common_scale(gated, group_size, weights, bounded)
        return gated, weights

    def add_metrics(self, metrics: MutableMapping[str, list[float]], is_evaluation: bool) -> None:
        """From the means that are about to be logged, so that a gap always agrees with its reward's figure."""
        present = {key: [value for value in values if not math.isnan(value)] for key, values in metrics.items()}
        logged = reward_means({key: sum(values) / len(values) for key, values in present.items() if values})
        means = {name: mean for (_, name), mean in logged.items() if name in self.controller.names}
        if self.goals and means:
            metrics.update({key: [value] for key, value in goal_metrics(self.goals, means).items()})
            if is_evaluation:
                metrics["goals"] = [goal_score(self.controller, self._trainer.reward_weights, [means])]

    def over_all_sets(self, metrics: Mapping[str, float], prefixes: list[str]) -> dict[str, float]:
        """`reward` and `goals` of several evaluation sets together, for choosing the best checkpoint."""
        totals = [total for prefix in prefixes if (total := metrics.get(f"{prefix}_reward")) is not None]
        keys = [{name: f"{prefix}_rewards/{name}/mean" for name in self.controller.names} for prefix in prefixes]
        sets = [{name: metrics[key] for name, key in each.items() if metrics.get(key) is not None} for each in keys]
        joint = {"reward": statistics.fmean(totals)} if totals else {}
        return joint | (
            {"goals": goal_score(self.controller, self._trainer.reward_weights, sets)} if self.goals else {}
        )
