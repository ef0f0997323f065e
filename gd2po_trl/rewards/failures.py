"""When a reward fails: the error that names it, and the count of the failures that `on_error` lets pass."""

import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from accelerate.utils import gather_object
from trl.trainer.utils import redact_secrets

from gd2po_trl.common.messages import RewardError, UserError, excerpt, logger
from gd2po_trl.rewards.guard import GivenUp, Raised
from gd2po_trl.rewards.outputs import BadOutput
from gd2po_trl.rewards.runner import Tally
from gd2po_trl.rewards.text import Prompt, content_text
from gd2po_trl.rewards.workers.pool import WorkerDied

PATIENCE = 3  # generation batches in a row
_CALLS_THAT_TELL = 8  # fewer may all fail by chance


class WorkerTraceback(Exception):
    """The traceback of an error in a worker process, as text."""


def explained(error: Exception, name: str, when: str, prompts: Sequence[Prompt], first_row: int) -> Exception:
    """The error to show for one that the reward `name` has caused. `prompts` begin at `first_row` of the batch."""
    if isinstance(error, BadOutput):
        if error.row is not None:
            prompt = prompts[error.row]
            text = prompt if isinstance(prompt, str) else content_text(prompt[-1].get("content"))
            when += f", for row {first_row + error.row} of the batch (prompt {excerpt(redact_secrets(text))})"
        return UserError(f"Reward {name!r} returned {error.returned} at {when}. {error.advice}")
    if isinstance(error, UserError | GivenUp):
        return UserError(f"Reward {name!r} failed at {when}: {error}")
    where = ", ".join([when, *getattr(error, "__notes__", [])])
    if isinstance(error, WorkerDied):
        return RewardError(f"Reward {name!r} failed at {where}: {error}")
    if not isinstance(error, Raised):
        failure = RewardError(f"Reward {name!r} raised {type(error).__name__} at {where}: {error}")
        failure.__cause__ = error
        return failure
    failure = RewardError(f"Reward {name!r} raised {error.kind} at {where}: {error.message}")
    failure.__cause__ = WorkerTraceback(f"\n{error.traceback_text}") if error.__cause__ is None else error.__cause__
    return failure


def for_another_process(error: Exception) -> Exception:
    """`error` with the traceback of its cause in the message, since pickling loses that."""
    if not isinstance(error, RewardError) or error.__cause__ is None:
        return (RewardError if isinstance(error, RewardError) else UserError)(str(error))
    return RewardError(
        f"{error}\nOn the process where it failed:\n{''.join(traceback.format_exception(error.__cause__))}"
    )


class FailureWatch:
    """Counts each reward's tolerated failures, warns of the first, and stops a run in which they are the rule."""

    def __init__(self) -> None:
        self._streaks: Counter[str] = Counter()
        self._said: set[str] = set()
        self._totals: dict[str, Tally] = {}
        self._unjudged: dict[str, Tally] = {}
        self.rollouts_a_batch = 0  # where they come a few at a time, so many are judged together

    def state_dict(self) -> dict[str, Any]:
        """The batches in a row that have mostly failed, or each restart during an outage would train on more."""
        return dict(self._streaks)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks = Counter(state)

    def check_all_have_answered(self) -> None:
        """Refuse to report on a reward whose every call has failed, which would look like one that never applies."""
        for name, total in self._totals.items():
            if total.failed == total.asked >= _CALLS_THAT_TELL:
                raise RewardError(
                    f"Reward {name!r} has failed for all {total.asked} rollouts. The cause: {total.cause}"
                )

    def observe(self, own_tallies: Mapping[str, Tally], when: str, is_training: bool) -> dict[str, float]:
        """Count one batch, and return each reward's failed share over all processes. All of them have to call."""
        of_all_processes = gather_object([own_tallies]) if own_tallies else []
        shares = {}
        for name, own in own_tallies.items():
            tallies = [each[name] for each in of_all_processes]
            if not (asked := sum(tally.asked for tally in tallies)):
                continue
            failed = sum(tally.failed for tally in tallies)
            shares[name] = failed / asked
            cause = next((tally.cause for tally in tallies if tally.cause), "")
            total = self._totals.get(name, Tally())
            self._totals[name] = Tally(total.asked + asked, total.failed + failed, cause)
            if failed and name not in self._said:
                self._said.add(name)
                counted = "missing" if own.failure_score is None else f"a score of {own.failure_score:g}"
                logger.warning(
                    f"Reward {name!r} failed for {failed} of {asked} rollouts at {when}, which count as {counted}. "
                    f"Later failures are counted in rewards/{name}/failed. The cause: {cause}"
                )
            if is_training:
                self._extend_streak(name, Tally(asked, failed, cause), when)
        return shares

    def _extend_streak(self, name: str, tally: Tally, when: str) -> None:
        before = self._unjudged.pop(name, Tally())
        tally = Tally(before.asked + tally.asked, before.failed + tally.failed, tally.cause or before.cause)
        if tally.asked < self.rollouts_a_batch:
            self._unjudged[name] = tally
            return
        self._streaks[name] = self._streaks[name] + 1 if 2 * tally.failed > tally.asked else 0
        if self._streaks[name] >= PATIENCE:
            self._streaks.clear()
            raise RewardError(
                f"Reward {name!r} has failed for over half of its rollouts in {PATIENCE} generation batches "
                f"in a row, at {when} for {tally.failed} of {tally.asked}. The cause: {tally.cause}"
            )
