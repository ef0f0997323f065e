"""The evaluations of a run: their `Scores`, the bounds' metrics, the best checkpoint, and the closing results."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from gd2po_trl.common.messages import warn_on_error
from gd2po_trl.common.processes import on_main_process
from gd2po_trl.config import SharedConfig
from gd2po_trl.evaluation.metrics import goal_metrics, goal_score
from gd2po_trl.evaluation.scores import RowId, Scores, read_scores, read_set, write_scores
from gd2po_trl.evaluation.verdict import EARLIER_MODEL, NOT_HELD_OUT, BoundResult, judge_set, with_unjudged_bounds
from gd2po_trl.goals.controller import GoalController
from gd2po_trl.goals.goal import Range
from gd2po_trl.reporting.bounds import CHOSE_THE_CHECKPOINT, Explain, advice_on
from gd2po_trl.reporting.history import Results, bounds_at_the_end, bounds_of_means, set_label
from gd2po_trl.rewards.scorer import ScoredBatch
from gd2po_trl.runs import layout
from gd2po_trl.runs.stored_run import LoggedEvaluation, LoggedReward, logged_evaluations, logged_rewards
from gd2po_trl.runs.verdict_record import read_trained_on, run_of, write_trained_on

EvaluatedBatch = tuple[list[RowId], ScoredBatch]  # of all processes, with each rollout's row


class Evaluations:
    """Keeps the scores of `start` and of each evaluation, which are the same on every process.

    Where a method takes `weights`, they are those of the maximized rewards.
    """

    def __init__(self, args: SharedConfig, controller: GoalController) -> None:
        self._args = args
        self._controller = controller
        self.start: dict[str, Scores] = {}  # by set, of the model before training
        self.trained_on: set[str] = set()  # the `prompt_identity` of each prompt that training has drawn
        self.latest: list[BoundResult] = []  # of the set that was evaluated last
        self._scores: dict[str, Scores] = {}  # by `LoggedEvaluation.scores_file`
        self._folder: Path | None = None  # until training starts, output_dir may hold another run
        self.expect_sets(0)

    def start_run(
        self, model: str, checkpoint: Path | None, state: TrainerState, is_outdated: Callable[[str], bool]
    ) -> None:
        """Begin afresh from `model`, or read what the run of `checkpoint` has stored. An outdated start is left out."""

        def read(checkpoint: Path) -> tuple[dict[str, Scores], dict[str, Scores], set[str]]:
            scores = {}
            for each in logged_evaluations(state.log_history):
                with warn_on_error(f"Only the means of the evaluation at step {each.step} are known"):
                    if stored := read_set(checkpoint.parent / each.scores_file):
                        scores[each.scores_file] = stored
            start = read_scores(checkpoint / layout.START) or read_scores(checkpoint.parent / layout.START)
            start = {name: each.without_rewards(is_outdated) for name, each in start.items()}
            return scores, start, read_trained_on(checkpoint.parent)

        self._folder = Path(self._args.output_dir)
        stored = on_main_process(lambda: read(checkpoint)) if checkpoint else ({}, {}, self.trained_on)
        self._scores, self.start, self.trained_on = stored
        if model and (earlier_stage := run_of(model)):
            self.trained_on |= read_trained_on(earlier_stage)

    def keep_start(self, start: dict[str, Scores]) -> None:
        """Take the scores of the model before training, and store them for `gd2po verify`."""
        self.start = start
        if self._folder:
            self.save_start(self._folder)

    def save_prompts(self) -> None:
        if self._folder and self._args.should_save:
            with warn_on_error(f"The record of this run in {self._folder} is incomplete"):
                write_trained_on(self._folder, self.trained_on)

    def save_start(self, folder: Path) -> None:
        if self.start and self._args.should_save:
            write_scores(folder / layout.START, self.start)

    # One evaluation. transformers runs the loop, so that it also has TRL's loss and metrics.

    def expect_sets(self, count: int) -> None:
        """Announce an evaluation on `count` named sets."""
        self._set_count = count
        self._sets_so_far: list[tuple[Mapping[str, LoggedReward], list[BoundResult]]] = []

    def add_set(
        self, prefix: str, scores: Scores, means: Mapping[str, float], state: TrainerState, weights: Tensor
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Store and judge a set. Returns its bounds' metrics, and after the last set the score of all."""
        scores = scores.with_start(self.start.values())
        step = state.global_step
        repeats = sum(entry.get("step") == step and f"{prefix}_runtime" in entry for entry in state.log_history)
        path = layout.scores_file(prefix, step, repeats + 1)
        self._scores[path] = scores
        if self._folder and self._args.should_save:
            with warn_on_error(f"The record of this run in {self._folder} is incomplete"):
                write_scores(self._folder / path, {layout.set_name(prefix): scores})
        goals = self._controller.judged_goals
        self.latest = judge_set(goals, prefix, scores, self._set_count)
        self._sets_so_far.append((logged_rewards(means), self.latest))
        own = goal_metrics(self.latest, is_held_out=True)
        own |= {"goals": self._score("goals", weights, self._sets_so_far[-1:])} if goals else {}
        if len(self._sets_so_far) != self._set_count:
            return own, {}
        measure = "goals" if goals and self._measure != "reward" else "reward"
        return own, {f"eval_{measure}": self._score(measure, weights, self._sets_so_far)}

    # The best checkpoint.

    def consider(self, checkpoint: Path, state: TrainerState, weights: Tensor) -> None:
        """Let `checkpoint` become the best one, where the best score so far is of a step that was not saved.

        transformers would compare it with that score. `best_metric` stays as it is, since early stopping goes by it.
        """
        if state.best_global_step not in (None, layout.best_step(state.best_model_checkpoint)):
            rivals = [Path(state.best_model_checkpoint)] if state.best_model_checkpoint else []
            if best := self._best_of([*rivals, checkpoint], state, weights):
                state.best_model_checkpoint = str(best[0])

    def rank_checkpoints_anew(self, state: TrainerState, weights: Tensor) -> None:
        """Choose the best checkpoint again, where a resumed run has another measure than the one that chose it."""
        best_before = state.best_model_checkpoint
        folders = layout.list_checkpoints(Path(best_before).parent) if best_before else []
        state.best_metric = None
        if best := self._best_of(folders[::-1], state, weights):
            folder, state.best_metric = best
            state.best_model_checkpoint = str(folder)
            state.best_global_step = layout.step_of(folder)

    def _best_of(self, folders: Sequence[Path], state: TrainerState, weights: Tensor) -> tuple[Path, float] | None:
        """The first of the best checkpoints and its score, among those whose step has been evaluated."""
        key = f"eval_{self._measure}"
        evaluations = logged_evaluations(state.log_history)
        scores = {}
        for folder in folders:
            sets = {each.set: each for each in evaluations if each.step == layout.step_of(folder)}
            if sets and self._measure in ("goals", "reward"):
                judged = [(each.rewards, self._judge(each, len(sets))) for each in sets.values()]
                scores[folder] = self._score(self._measure, weights, judged)
            elif logged := [each.entry[key] for each in sets.values() if each.entry.get(key) is not None]:
                scores[folder] = logged[-1]
        return (max if self._args.greater_is_better else min)(scores.items(), key=lambda item: item[1], default=None)

    @property
    def _measure(self) -> str:
        return str(self._args.metric_for_best_model).removeprefix("eval_")

    def _score(
        self, measure: str, weights: Tensor, sets: Sequence[tuple[Mapping[str, LoggedReward], list[BoundResult]]]
    ) -> float:
        """The weighted sum of the maximized rewards, with each schedule at its end, or the `goal_score` with that."""
        controller = self._controller
        by_name = dict(zip(controller.names, controller.maximized_weights(math.inf, weights).tolist(), strict=True))
        total = fmean(sum(by_name.get(name, 0) * (each.mean or 0) for name, each in means.items()) for means, _ in sets)
        steering = {name for name, goal in controller.goals.items() if goal.bounds}
        results = [result for _, of_set in sets for result in of_set if result.goal in steering]
        return goal_score(controller, results, total) if measure == "goals" else total

    def _judge(self, evaluation: LoggedEvaluation, set_count: int, drawn: Container[str] = ()) -> list[BoundResult]:
        """Judge an earlier evaluation by today's goals, without the prompts that training has `drawn`."""
        goals = self._controller.judged_goals
        name = f"{set_label(evaluation.set)}, step {evaluation.step}"
        if not (scores := self._scores.get(evaluation.scores_file)):  # as of a checkpoint that was copied alone
            return bounds_of_means(goals, name, evaluation.rewards)
        if held_out := [index for index, row in enumerate(scores.rows) if row.identity not in drawn]:
            return judge_set(goals, name, scores.only(held_out), set_count)
        return [result.doubted(NOT_HELD_OUT) for result in judge_set(goals, name, scores, set_count)]

    def results(self, state: TrainerState, is_in_train: bool, rewards: Mapping[str, Any], explain: Explain) -> Results:
        """How the model stands: on each set's last evaluation, and on the end of training for what no set has."""
        has_kept_best = self._args.load_best_model_at_end and not is_in_train
        best = layout.best_step(state.best_model_checkpoint) if has_kept_best else None
        step = state.global_step if best is None else best
        history = [entry for entry in state.log_history if entry["step"] <= step]
        # An evaluation before training says nothing of the trained model.
        sets = {each.set: each for each in logged_evaluations(history) if each.step > 0 or step == 0}
        results = [
            result.doubted(EARLIER_MODEL if each.step < step else None)
            for each in sets.values()
            for result in self._judge(each, len(sets), self.trained_on)
        ]
        judged = {result.label for result in results}
        goals = self._controller.judged_goals
        results += [each for each in bounds_at_the_end(goals, history, step) if each.label not in judged]
        results = with_unjudged_bounds(goals, results, ["training"])
        results = [each if sets or goals[each.goal].train else replace(each, doubt=NOT_HELD_OUT) for each in results]
        is_too_kind = best is not None and any(result.verdict == "pass" for result in results)
        remarks = [] if self._controller.main_skill.has_collapsed else advice_on(results, rewards, explain)
        remarks += [CHOSE_THE_CHECKPOINT] * is_too_kind
        return Results(history, results, [*self._controller.notes, *remarks])


def scores_of(batches: Sequence[EvaluatedBatch], samples: int, ranges: Mapping[str, Range | None]) -> Scores:
    """Join the batches of one set, in which each row has `samples` consecutive rollouts."""
    rows = [row for of_batch, _ in batches for row in of_batch]
    joined = ScoredBatch.join([scored for _, scored in batches])
    failures = torch.cat([scored.failures for _, scored in batches])
    shape = (-1, samples, len(ranges))
    slices = {column: [*map(str, names[::samples])] for column, names in joined.slices.items()}
    return Scores(rows[::samples], ranges, joined.rewards.view(shape).numpy(), failures.view(shape).numpy(), slices)
