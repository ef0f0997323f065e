"""Holds a trainer to its `reward_goals`."""

import copy
import math
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import TrainerState

from gd2po_trl.advantages.grpo import on_common_scale
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.ranking import goal_score, weighted_total
from gd2po_trl.goals.standing import goal_metrics
from gd2po_trl.goals.watch import GoalWatch
from gd2po_trl.reporting.history import is_evaluation, reward_means
from gd2po_trl.runs.checkpoints import list_checkpoints, step_of
from gd2po_trl.scoped import replaced
from gd2po_trl.shared_config import SharedConfig, is_plain_grpo


class Steered(Protocol):
    args: SharedConfig
    state: TrainerState
    reward_func_names: list[str]
    reward_weights: Tensor


class Steering:
    """`trainer.reward_weights` holds the weights of the maximized rewards, so a callback can go on setting them."""

    def __init__(self, trainer: Steered) -> None:
        self._trainer = trainer
        goals: Any = trainer.args.reward_goals  # the config has read any text
        self.controller = GoalController(goals, trainer.reward_func_names)
        self.watch = GoalWatch(self.controller)
        self.goals = self.controller.goals
        for name, goal in self.goals.items():
            if goal.weight is not None:
                trainer.reward_weights[trainer.reward_func_names.index(name)] = goal.weight
        self._sets_to_come = 0
        self._sets_so_far: list[dict[str, float]] = []
        self.begin_batch()

    def begin_batch(self) -> None:
        """Before TRL logs `reward`, which with goals is the weighted sum of the maximized rewards."""
        trainer = self._trainer
        self.controller.names = trainer.reward_func_names
        if self.goals:
            trainer.reward_weights = self.controller.maximized_weights(
                trainer.state.global_step, trainer.reward_weights
            ).float()

    def observe(self, rewards: Tensor) -> None:
        """A training batch moves the controller. All processes have the same rewards, and so the same controller."""
        self.controller.update(rewards, self._trainer.state.global_step, self._trainer.reward_weights)
        self.watch.observe(rewards, self._trainer.reward_weights.tolist())

    def for_estimator(self, rewards: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        """The gated rewards and their weights."""
        trainer, controller = self._trainer, self.controller
        gated, weights = controller.gate(rewards), controller.weights(trainer.state.global_step, trainer.reward_weights)
        bounded = torch.tensor([name in self.goals and bool(self.goals[name].bounds) for name in controller.names])
        if is_plain_grpo(trainer.args) and bounded.any():
            gated = on_common_scale(gated, group_size, weights, bounded)
        return gated, weights

    def preview(self, rewards: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
        """What `for_estimator` would give after `observe`."""
        with replaced(self.controller, bound_states=copy.deepcopy(self.controller.bound_states)):
            self.controller.update(rewards, self._trainer.state.global_step, self._trainer.reward_weights)
            return self.for_estimator(rewards, group_size)

    def weight_metrics(self, weights: Tensor) -> dict[str, float]:
        named = zip(self.controller.names, weights.tolist(), strict=True)
        return {f"gd2po/weight/{name}": weight for name, weight in named} if self.goals else {}

    def add_metrics(self, metrics: MutableMapping[str, list[float]], is_held_out: bool) -> dict[str, float]:
        """From the means that are about to be logged, so that a gap always agrees with its reward's figure.

        Returns `eval_goals` or `eval_reward` over all evaluation sets, with the last of them.
        """
        present = {key: [value for value in values if not math.isnan(value)] for key, values in metrics.items()}
        logs = {key: sum(values) / len(values) for key, values in present.items() if values}
        means = self._means_by_set([logs]).get("", {})
        if self.goals and means:
            metrics.update({key: [value] for key, value in goal_metrics(self.goals, means).items()})
            if is_held_out:
                metrics["goals"] = [self._score("goals", [means])]
        if not (is_held_out and self._sets_to_come):
            return {}
        self._sets_to_come -= 1
        self._sets_so_far.append(means)
        name = "goals" if self.goals and self._best_by != "reward" else "reward"
        return {} if self._sets_to_come else {f"eval_{name}": self._score(name, self._sets_so_far)}

    def expect_sets(self, count: int) -> None:
        self._sets_to_come, self._sets_so_far = count, []

    def rank_checkpoints_anew(self) -> None:
        """The best one so far may have been chosen by another measure, with which new scores do not compare."""
        state, args, scores = self._trainer.state, self._trainer.args, {}
        for folder in list_checkpoints(Path(state.best_model_checkpoint).parent) if state.best_model_checkpoint else []:
            entries = [
                entry for entry in state.log_history if entry["step"] == step_of(folder) and is_evaluation(entry)
            ]
            if self._best_by in ("goals", "reward") and (sets := self._means_by_set(entries)):
                scores[folder] = self._score(self._best_by, list(sets.values()))
            elif logged := [entry[key] for entry in entries if entry.get(key := f"eval_{self._best_by}") is not None]:
                scores[folder] = logged[-1]
        best = (max if args.greater_is_better else min)(reversed(scores), key=scores.__getitem__, default=None)
        state.best_metric = None if best is None else scores[best]
        if best is not None:
            state.best_model_checkpoint, state.best_global_step = str(best), step_of(best)

    @property
    def _best_by(self) -> str:
        return str(self._trainer.args.metric_for_best_model).removeprefix("eval_")

    def _means_by_set(self, entries: list[dict[str, float]]) -> dict[str, dict[str, float]]:
        sets: dict[str, dict[str, float]] = {}
        for (set_name, name), mean in (item for entry in entries for item in reward_means(entry).items()):
            if name in self.controller.names:
                sets.setdefault(set_name, {})[name] = mean
        return sets

    def _score(self, measure: str, sets: list[dict[str, float]]) -> float:
        if measure == "goals":
            return goal_score(self.controller, self._trainer.reward_weights, sets)
        return weighted_total(self.controller, self._trainer.reward_weights, sets)
