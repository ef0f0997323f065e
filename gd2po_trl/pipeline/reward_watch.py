"""Warns once when a reward, or the whole run, has given nothing to learn from for a while."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor

from gd2po_trl.advantages.estimator import AdvantageResult
from gd2po_trl.common.messages import logger

PATIENCE = 10  # generation batches in a row


class RewardWatch:
    """Counts the training batches in a row for which each warning has held."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

    def observe(
        self,
        names: Sequence[str],
        weights: Tensor,
        rewards: Tensor,
        result: AdvantageResult,
        gated: Container[str] = (),
    ) -> None:
        lasting = f"for {PATIENCE} generation batches in a row"
        missing = rewards.isnan().all(0).tolist()
        varies = result.reward_advantages.any(0).tolist()
        for index, name in enumerate(names):
            why = ", or its only_if has failed," * (name in gated)
            self._track(
                f"missing {name!r}", missing[index], f"Reward {name!r} has been None{why} for every rollout {lasting}."
            )
            self._track(
                f"constant {name!r}",
                bool(weights[index]) and not missing[index] and not varies[index],
                f"Reward {name!r} has not varied within any group {lasting}, so it teaches nothing at present.",
            )
        self._track(
            "all_dropped",
            bool(result.conflict.any()) and not result.signals[result.keep].any(),
            f"The rewards conflict on every rollout that has a signal, and the filter has dropped them all {lasting}, "
            "so nothing is being learnt. Lower snr_threshold, set target_keep_fraction, or check the rewards' signs.",
        )

    def state_dict(self) -> dict[str, Any]:
        return {"streaks": dict(+self._streaks), "said": sorted(self._said)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks = Counter({_as_key(stored): streak for stored, streak in state["streaks"].items()})
        self._said = {_as_key(stored) for stored in state["said"]}

    def _track(self, key: str, holds: bool, warning: str) -> None:
        self._streaks[key] = self._streaks[key] + 1 if holds else 0
        if self._streaks[key] == PATIENCE and key not in self._said:
            self._said.add(key)
            logger.warning(warning)


def _as_key(stored: str) -> str:
    """The releases up to 36e8b51 have stored each warning's text in place of its key."""
    if match := re.match(r"Reward (.+) has (been None|not varied) ", stored):
        return f"{'missing' if match[2] == 'been None' else 'constant'} {match[1]}"
    return "all_dropped" if stored.startswith("The rewards conflict") else stored
