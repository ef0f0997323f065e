"""Counts the failures that `on_error: missing` lets pass, and stops a run in which they have become the rule."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from accelerate.utils import gather_object

from gd2po_trl.messages import RewardError, logger
from gd2po_trl.rewards.runner import Tally

PATIENCE = 3  # generation batches in a row
_CALLS_THAT_TELL = 8  # fewer may all fail by chance


class FailureWatch:
    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()
        self._totals: dict[str, Tally] = {}
        self._unjudged: dict[str, Tally] = {}
        self.rollouts_a_batch = 0  # where they come a few at a time, so many are judged together

    def state_dict(self) -> dict[str, Any]:
        """Or each restart during an outage would train on more batches without the reward."""
        return dict(self._streaks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks = Counter(state)

    def counts(self) -> Counter[str]:
        """The rollouts for which each reward has failed so far."""
        return Counter({name: total.failed for name, total in self._totals.items()})

    def check_all_have_answered(self) -> None:
        """For a report, which would take a reward that is out of order for one that has nothing to say."""
        for name, total in self._totals.items():
            if total.failed == total.asked >= _CALLS_THAT_TELL:
                raise RewardError(
                    f"Reward {name!r} has failed for all {total.asked} rollouts. The cause: {total.cause}"
                )

    def observe(self, own_tallies: Mapping[str, Tally], when: str, is_training: bool) -> dict[str, float]:
        """The failed share of each reward's rollouts, over all processes. All of them have to call."""
        everyones = gather_object([own_tallies]) if own_tallies else []
        shares = {}
        for name in own_tallies:
            tallies = [each[name] for each in everyones]
            if not (asked := sum(tally.asked for tally in tallies)):
                continue
            failed = sum(tally.failed for tally in tallies)
            shares[name], cause = failed / asked, next((tally.cause for tally in tallies if tally.cause), "")
            total = self._totals.get(name, Tally())
            self._totals[name] = Tally(total.asked + asked, total.failed + failed, cause)
            if failed and name not in self._said:
                self._said.add(name)
                logger.warning(
                    f"Reward {name!r} failed for {failed} of {asked} rollouts at {when}, which count as missing. Later "
                    f"failures are counted in rewards/{name}/failed. The cause: {cause}"
                )
            if not is_training:
                continue
            before = self._unjudged.pop(name, Tally())
            asked, failed, cause = before.asked + asked, before.failed + failed, cause or before.cause
            if asked < self.rollouts_a_batch:
                self._unjudged[name] = Tally(asked, failed, cause)
            else:
                self._streaks[name] = self._streaks[name] + 1 if 2 * failed > asked else 0
                if self._streaks[name] >= PATIENCE:
                    self._streaks.clear()
                    raise RewardError(
                        f"Reward {name!r} has failed for over half of its rollouts in {PATIENCE} generation batches "
                        f"in a row, at {when} for {failed} of {asked}. The cause: {cause}"
                    )
        return shares
