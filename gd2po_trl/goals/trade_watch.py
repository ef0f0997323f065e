"""Warns once when one maximized reward is being given up for another."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from gd2po_trl.common.messages import logger
from gd2po_trl.goals.goal import Bound

_WINDOW = 5  # batches
_FALL = 0.5  # of the spread that the reward had at its best
_ERRORS = 7  # the highest and the lowest window of a long run lie some 6 standard errors apart by chance
_SATURATED = 0.25  # of the largest spread that the reward has had


@dataclass
class _RewardTrend:
    """The recent and the best means of one maximized reward, signed so that more is better."""

    recent: list[list[float]] = field(default_factory=list)  # mean, std and count of the last batches
    best: float | None = None  # of the means over a window
    spread_at_best: float = 0.0
    widest: float = 0.0
    batches: int = 0
    squared_jumps: float = 0.0

    def add(self, values: Tensor) -> None:
        self.batches += 1
        self.squared_jumps += (float(values.mean()) - self.recent[-1][0]) ** 2 if self.recent else 0
        self.recent = [*self.recent, [float(values.mean()), float(values.std()), len(values)]][-_WINDOW:]
        self.widest = max(self.widest, self.spread)
        if len(self.recent) == _WINDOW and (self.best is None or self.mean > self.best):
            self.best, self.spread_at_best = self.mean, self.spread

    @property
    def mean(self) -> float:
        return statistics.fmean(mean for mean, _, _ in self.recent)

    @property
    def spread(self) -> float:
        return statistics.fmean(std for _, std, _ in self.recent)

    @property
    def has_fallen(self) -> bool:
        # The rollouts of a prompt are alike, so chance is also measured by how one batch differs from the next.
        noise = max(
            max(self.spread, self.spread_at_best) / math.sqrt(sum(count for _, _, count in self.recent)),
            math.sqrt(self.squared_jumps / (2 * self.batches * _WINDOW)),
        )
        return self.best is not None and self.best - self.mean > max(_FALL * self.spread_at_best, _ERRORS * noise)

    @property
    def is_saturated(self) -> bool:
        return (
            self.best is not None
            and self.spread < _SATURATED * self.widest
            and self.best - self.mean <= 0.1 * self.widest
        )


class TradeWatch:
    """Follows the maximized rewards over the training batches, and gives each warning once."""

    def __init__(self) -> None:
        self._trends: dict[str, _RewardTrend] = {}
        self._said: set[str] = set()

    def observe(self, names: Sequence[str], rewards: Tensor, maximized_weights: Sequence[float]) -> None:
        """Take note of one training batch of ungated rewards."""
        signs = {}
        for name, column, weight in zip(names, rewards.T, maximized_weights, strict=True):
            if weight and len(values := column[~column.isnan()]) > 1:
                signs[name] = 1 if weight > 0 else -1
                self._trend(name, signs[name]).add(values * signs[name])
        self._watch_trade(signs)

    def _trend(self, name: str, sign: int) -> _RewardTrend:
        return self._trends.setdefault(f"{sign:+d} {name}", _RewardTrend())

    def _watch_trade(self, signs: dict[str, int]) -> None:
        trends = {name: self._trend(name, sign) for name, sign in signs.items()}
        for name, trend in trends.items():
            winner = next((other for other in trends if other != name and trends[other].is_saturated), None)
            if winner is None or trend.best is None or not trend.has_fallen:
                continue
            best, now = signs[name] * trend.best, signs[name] * trend.mean
            level = float(f"{best:.3g}")
            goal = f"{{{json.dumps(name, ensure_ascii=False)}: {{{Bound(signs[name], level).key}: {level!r}}}}}"
            self._say_once(
                name,
                f"Reward {name!r} has gone from {best:.3g} at its best to {now:.3g}, while {winner!r} has saturated at "
                f"{signs[winner] * trends[winner].mean:.3g}: the model gives up one for the other. To stop that, "
                f"train with reward_goals: {goal}",
            )

    def _say_once(self, subject: str, warning: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            logger.warning(warning)

    def state_dict(self) -> dict[str, Any]:
        return {
            "courses": {key: asdict(trend) for key, trend in self._trends.items()},
            "said": sorted(self._said),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trends = {key: _RewardTrend(**trend) for key, trend in state["courses"].items()}
        self._said = set(state["said"])
