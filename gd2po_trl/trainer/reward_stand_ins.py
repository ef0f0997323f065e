"""Lets TRL's `_calculate_rewards` get its scores from the `Scorer`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gd2po_trl.rewards.outputs import RewardLog
from gd2po_trl.rewards.scorer import ScoredBatch, Scorer, Scoring
from gd2po_trl.rewards.text import RewardFunc, Rollouts, Scores


class RewardStandIns:
    """Functions for TRL to call in place of the scorer's rewards, during one batch.

    TRL's method thus stays in charge of the keywords, of bare reward models, of profiling and of gathering.
    """

    def __init__(self, scorer: Scorer, when: str, first_row: int) -> None:
        self._scorer = scorer
        self._when = when
        self._first_row = first_row
        self._scorings: list[tuple[Scoring, Mapping[str, Any]]] = []  # each with TRL's hooks for logging
        scorer.start_workers()  # on this thread, and before any other is at work

    def function(self, index: int) -> RewardFunc:
        """The stand-in for the scorer's reward at `index`."""

        def scores(**keywords: Any) -> Scores:
            return self._scoring(**keywords).scores(index)

        async def scores_async(**keywords: Any) -> Scores:
            return await self._scoring(**keywords).scores_async(index)

        return scores_async if self._scorer.columns[index].runner.is_async else scores

    def finish(self, is_training: bool) -> list[ScoredBatch]:
        """Raise the first error of any process, hand TRL what the rewards have logged, and return what was scored."""
        batches = []
        for scoring, hooks in self._scorings:
            scored = scoring.finish(is_training)
            scored.log.send_to(hooks)
            batches.append(replace(scored, log=RewardLog()))
        return batches

    def close(self) -> None:
        for scoring, _ in self._scorings:
            scoring.cancel()

    def _scoring(self, prompts: Any, completions: Any, completion_ids: Any, trainer_state: Any, **more: Any) -> Scoring:
        """Start all rewards on `completions` at the first call with that list.

        TRL has one list a batch. A mixin that comes between us and TRL may have it score several.
        """
        if not self._scorings or self._scorings[-1][0].rollouts.completions is not completions:
            hooks = {name: more.pop(name) for name in RewardLog().hooks}
            rollouts = Rollouts(prompts, completions, completion_ids, more)
            self._scorings.append((self._scorer.start(rollouts, self._when, trainer_state, self._first_row), hooks))
        return self._scorings[-1][0]
