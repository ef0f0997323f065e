"""Scores each evaluation by the goals or the reward, so that transformers can tell the best checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerState

from gd2po_trl.config import SharedConfig
from gd2po_trl.goals.checks import LoggedSet, goal_metrics, held_out_checks
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.evidence import Evidence
from gd2po_trl.goals.ranking import goal_score, weighted_total
from gd2po_trl.reporting.history import logged_sets
from gd2po_trl.runs.layout import best_step, list_checkpoints, step_of
from gd2po_trl.runs.stored_run import is_evaluation


class ModelRanking:
    """Adds the goals' metrics to each log entry. Its methods take `weights`, those of the maximized rewards."""

    def __init__(self, args: SharedConfig, controller: GoalController) -> None:
        self._args = args
        self._controller = controller
        self.expect_sets(0)

    def expect_sets(self, count: int) -> None:
        """Announce an evaluation on `count` named sets."""
        self._sets_to_come = count
        self._set_count = count
        self._sets_so_far: list[LoggedSet] = []

    def limit_metrics(self, evidence: Mapping[str, Evidence]) -> dict[str, float]:
        """The limits of each bound on one set of the announced evaluation, as metrics."""
        checks = held_out_checks(self._controller.goals, evidence, self._set_count)
        return {key: value for check in checks for key, value in check.as_metrics().items()}

    def metrics_of(self, entry: Mapping[str, float], weights: Tensor, is_held_out: bool) -> dict[str, float]:
        """The goals' metrics for a log entry, whose keys have no prefix yet."""
        goals = self._controller.goals
        sets = self._sets_in([entry])
        score = {"goals": self._score("goals", weights, sets)} if goals and sets and is_held_out else {}
        return goal_metrics(goals, sets[0] if sets else {}, is_held_out) | score

    def over_all_sets(self, entry: Mapping[str, float], weights: Tensor) -> dict[str, float]:
        """Note one set's log entry. With the last of the announced sets, return `eval_goals` or `eval_reward`."""
        if not self._sets_to_come:
            return {}
        self._sets_to_come -= 1
        self._sets_so_far += self._sets_in([entry]) or [{}]
        measure = "goals" if self._controller.goals and self._measure != "reward" else "reward"
        return {} if self._sets_to_come else {f"eval_{measure}": self._score(measure, weights, self._sets_so_far)}

    def consider(self, checkpoint: Path, state: TrainerState, weights: Tensor) -> None:
        """Let `checkpoint` become the best one, where the best score so far is of a step that was not saved.

        transformers would compare it with that score. `best_metric` stays as it is, since early stopping goes by it.
        """
        if state.best_global_step not in (None, best_step(state.best_model_checkpoint)):
            rivals = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
            if best := self._best_of([*rivals, checkpoint], state, weights):
                state.best_model_checkpoint = str(best[0])

    def rank_checkpoints_anew(self, state: TrainerState, weights: Tensor) -> None:
        """Choose the best checkpoint again, where a resumed run has another measure than the one that chose it."""
        folders = list_checkpoints(Path(state.best_model_checkpoint).parent) if state.best_model_checkpoint else []
        state.best_metric = None
        if best := self._best_of(folders[::-1], state, weights):
            folder, state.best_metric = best
            state.best_model_checkpoint = str(folder)
            state.best_global_step = step_of(folder)

    def _best_of(self, folders: Sequence[Path], state: TrainerState, weights: Tensor) -> tuple[Path, float] | None:
        """The first of the best checkpoints and its score, among those whose step has been evaluated."""
        key = f"eval_{self._measure}"
        scores = {}
        for folder in folders:
            entries = [each for each in state.log_history if each["step"] == step_of(folder) and is_evaluation(each)]
            if self._measure in ("goals", "reward") and (sets := self._sets_in(entries)):
                scores[folder] = self._score(self._measure, weights, sets)
            elif logged := [entry[key] for entry in entries if entry.get(key) is not None]:
                scores[folder] = logged[-1]
        return (max if self._args.greater_is_better else min)(scores.items(), key=lambda item: item[1], default=None)

    @property
    def _measure(self) -> str:
        return str(self._args.metric_for_best_model).removeprefix("eval_")

    def _sets_in(self, entries: Sequence[Mapping[str, Any]]) -> list[LoggedSet]:
        sets: dict[str, LoggedSet] = {}
        for name, logged in (item for entry in entries for item in logged_sets(entry).items()):
            if logged.keys() & self._controller.names:
                sets[name] = logged
        return list(sets.values())

    def _score(self, measure: str, weights: Tensor, sets: Sequence[LoggedSet]) -> float:
        return (goal_score if measure == "goals" else weighted_total)(self._controller, weights, sets)
