"""What a judge's criteria score when its provider refuses to grade a reply."""

from collections.abc import Mapping, Sequence
from numbers import Real

from gd2po_trl.goals.goal import Goal
from gd2po_trl.messages import UserError, excerpt, logger, suggest

OnRefusal = str | float | Mapping[str, str | float]


class Refusal(Exception):
    """The provider has refused or filtered a request. Unlike a failure, that says something about the reply."""


class RefusalScores:
    """A judge's `on_refusal`, as a score for each criterion. "worst" is 0 until `fit_to_run` has seen the run's aim."""

    def __init__(self, on_refusal: OnRefusal, criteria: Sequence[str]) -> None:
        self.is_failure = on_refusal == "error"
        if isinstance(on_refusal, Mapping):
            for name in set(on_refusal) - set(criteria):
                raise UserError(f"on_refusal names {name!r}, which is no criterion.{suggest(name, criteria)}")
            self._stated = {name: on_refusal.get(name, "worst") for name in criteria}
        else:
            self._stated = dict.fromkeys(criteria, "missing" if self.is_failure else on_refusal)
        for stated in self._stated.values():
            if stated not in ("worst", "missing") and not _is_score(stated):
                raise UserError(
                    "on_refusal must be 'worst', 'missing' or a number, for all criteria or in a mapping by criterion, "
                    f"or else 'error'; not {excerpt(on_refusal)}."
                )
        self._worst = dict.fromkeys(criteria, 0.0)

    @property
    def range(self) -> tuple[float, float]:
        """The range of the judge's scores, which a stated score for a refusal may widen."""
        scores = [0.0, 1.0, *(float(stated) for stated in self._stated.values() if _is_score(stated))]
        return min(scores), max(scores)

    def of(self, criterion: str) -> float | None:
        stated = self._stated[criterion]
        return self._worst[criterion] if stated == "worst" else None if stated == "missing" else float(stated)

    def fit_to_run(self, index: int, reward: str, weight: float, goals: Sequence[Goal]) -> None:
        """Find the worst score of the criterion at `index`, which the run knows as `reward`, from its aim for it."""
        criterion, stated = list(self._stated.items())[index]
        goal = next((each for each in goals if not each.bounds), Goal(is_placeholder=bool(goals)))
        directions = [bound.direction for each in goals for bound in each.bounds]
        if stated == "missing" and directions and not self.is_failure:
            raise UserError(
                f"Reward {reward!r} has a bound, which could be met with on_refusal: missing however many replies the "
                "judge refuses. Give on_refusal a score for it, or 'error'."
            )
        weights = [*goal.schedule.values()] or [weight if goal.weight is None else goal.weight]
        is_high_good = {each > 0 for each in [*directions, *weights * goal.is_maximized] if each}
        self._worst[criterion] = 1.0 if is_high_good == {False} else 0.0
        if stated == "worst" and len(is_high_good) == 2:
            logger.warning(
                f"Reward {reward!r} has no worst score, since its goal may push it either way. A reply that the judge "
                f"refuses gets 0. To choose, set the judge's on_refusal to {{{criterion}: SCORE}}."
            )


def _is_score(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and abs(float(value)) < 1e38
