"""Counts the failures that `on_error: missing` lets pass, and stops a run in which they have become the rule."""

from collections import Counter
from collections.abc import Mapping

from accelerate.utils import gather_object

from gd2po_trl.messages import RewardError, logger
from gd2po_trl.rewards.runner import Tally

PATIENCE = 3  # generation batches in a row


class FailureWatch:
    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()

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
            if failed and name not in self._said:
                self._said.add(name)
                logger.warning(
                    f"Reward {name!r} failed for {failed} of {asked} rollouts at {when}, which count as missing. Later "
                    f"failures are counted in rewards/{name}/failed. The cause: {cause}"
                )
            if is_training:
                self._streaks[name] = self._streaks[name] + 1 if 2 * failed > asked else 0
                if self._streaks[name] >= PATIENCE:
                    self._streaks.clear()
                    raise RewardError(
                        f"Reward {name!r} has failed for over half of its rollouts in {PATIENCE} generation batches "
                        f"in a row, at {when} for {failed} of {asked}. The cause: {cause}"
                    )
        return shares
