"""Scores each evaluation by the goals or the reward, so that transformers can tell the best checkpoint."""

from collections.abc import MutableMapping
from pathlib import Path

from torch import Tensor
from transformers import TrainerState

from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.ranking import goal_score, weighted_total
from gd2po_trl.goals.standing import goal_metrics
from gd2po_trl.pipeline.metrics import pending_reward_means
from gd2po_trl.reporting.history import is_evaluation, reward_means
from gd2po_trl.runs.layout import list_checkpoints, step_of
from gd2po_trl.shared_config import SharedConfig

Means = dict[str, float]  # by reward


class ModelRanking:
    """Adds the goals' metrics to each log entry. Its methods take `weights`, those of the maximized rewards."""

    def __init__(self, args: SharedConfig, controller: GoalController) -> None:
        self._args = args
        self._controller = controller
        self.expect_sets(0)

    def expect_sets(self, count: int) -> None:
        """Announce an evaluation on `count` named sets."""
        self._sets_to_come = count
        self._sets_so_far: list[Means] = []

    def add_metrics(
        self, metrics: MutableMapping[str, list[float]], weights: Tensor, is_held_out: bool
    ) -> dict[str, float]:
        """Add the goals' metrics to those that are about to be logged, so that a gap agrees with its reward's mean.

        With the last of the announced sets, this returns `eval_goals` or `eval_reward` over all of them.
        """
        goals = self._controller.goals
        means = pending_reward_means(metrics, self._controller.names)
        if goals and means:
            metrics.update({key: [value] for key, value in goal_metrics(goals, means).items()})
            if is_held_out:
                metrics["goals"] = [self._score("goals", weights, [means])]
        if not (is_held_out and self._sets_to_come):
            return {}
        self._sets_to_come -= 1
        self._sets_so_far.append(means)
        measure = "goals" if goals and self._measure != "reward" else "reward"
        return {} if self._sets_to_come else {f"eval_{measure}": self._score(measure, weights, self._sets_so_far)}

    def rank_checkpoints_anew(self, state: TrainerState, weights: Tensor) -> None:
        """Choose the best checkpoint again, where a resumed run has another measure than the one that chose it."""
        key = f"eval_{self._measure}"
        scores = {}
        for folder in list_checkpoints(Path(state.best_model_checkpoint).parent) if state.best_model_checkpoint else []:
            entries = [each for each in state.log_history if each["step"] == step_of(folder) and is_evaluation(each)]
            if self._measure in ("goals", "reward") and (sets := self._means_of_sets(entries)):
                scores[folder] = self._score(self._measure, weights, sets)
            elif logged := [entry[key] for entry in entries if entry.get(key) is not None]:
                scores[folder] = logged[-1]
        best = (max if self._args.greater_is_better else min)(reversed(scores), key=scores.__getitem__, default=None)
        state.best_metric = None if best is None else scores[best]
        if best is not None:
            state.best_model_checkpoint = str(best)
            state.best_global_step = step_of(best)

    @property
    def _measure(self) -> str:
        return str(self._args.metric_for_best_model).removeprefix("eval_")

    def _means_of_sets(self, entries: list[dict[str, float]]) -> list[Means]:
        sets: dict[str, Means] = {}
        for (set_name, name), mean in (item for entry in entries for item in reward_means(entry).items()):
            if name in self._controller.names:
                sets.setdefault(set_name, {})[name] = mean
        return list(sets.values())

    def _score(self, measure: str, weights: Tensor, sets: list[Means]) -> float:
        return (goal_score if measure == "goals" else weighted_total)(self._controller, weights, sets)
