"""`start` for the controller: each reward's mean on training prompts before the first update, also for each slice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from torch import Tensor

from gd2po_trl.common.messages import UserError, logger
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.language import check_no_contradiction
from gd2po_trl.goals.slices import Slices, describe_slice, split_rows

FEWEST_PROMPTS = 16  # from which a start counts as measured

_Place = tuple[str, str | None, str | None]  # a reward, a column of the data, and one of its slices


@dataclass
class _Sums:
    """The number of prompts, and the sum of their mean rewards."""

    prompts: int = 0
    means: float = 0.0


class Starts:
    """Holds the measured means. A slice that the measurement has missed gets the mean of its first training prompts."""

    def __init__(self, goals: Mapping[str, Goal]) -> None:
        self._goals = goals
        self._relative = [goal for goal in goals.values() if goal.needs_start]
        self._sums: dict[_Place, _Sums] = {}
        self.columns: list[str | None] = []  # that have been measured, with None for the data as a whole
        self._has_warned = False

    @property
    def is_due(self) -> bool:
        """Whether a goal needs `start`, and it has not been measured."""
        return bool(self._relative) and not self.columns

    def of(self, goal: Goal, slice_: str | None) -> float | None:
        """The start of `goal` on a slice, or None where the goal needs none or too few prompts have shown it."""
        sums = self._sums.get((goal.reward, goal.per, slice_), _Sums())
        return sums.means / sums.prompts if goal.needs_start and sums.prompts >= FEWEST_PROMPTS else None

    def measure(self, names: Sequence[str], rewards: Tensor, slices: Slices, drawn_for: Sequence[str | None]) -> None:
        """Take the (P, G, M) rewards of the model before training.

        `slices` has each prompt's. A prompt is `drawn_for` the column whose slice it fills up, or else None.
        """
        # Every reward is kept, so that a resumed run can have a goal for another one.
        skipped = {name for name, goal in self._goals.items() if goal.only_if and goal.is_maximized}
        skipped -= {goal.reward for goal in self._goals.values() if goal.bounds}  # a gated judge may not be called
        self.columns = [None, *slices]
        for column in self.columns:
            counts = [each in (None, column) for each in drawn_for]
            for slice_, rows in split_rows(slices, column, len(rewards)).items():
                of_slice = rewards[[row for row in rows if counts[row]]]
                for name in (name for name in names if name not in skipped):
                    self._add((name, column, slice_), of_slice[..., names.index(name)])
        self._check_levels()

    def fill_in(self, names: Sequence[str], rewards: Tensor, slices: Slices) -> None:
        """From a training batch of (P, G, M) rewards, add to the starts that have too few prompts so far."""
        for goal in {(goal.reward, goal.per): goal for goal in self._relative}.values():
            for slice_, rows in split_rows(slices, goal.per, len(rewards)).items():
                if self.of(goal, slice_) is None:
                    self._add((goal.reward, goal.per, slice_), rewards[rows, :, names.index(goal.reward)])
                    if self.of(goal, slice_) is not None and not self._has_warned:
                        self._has_warned = True
                        logger.warning(
                            f"Too few prompts showed the start of {goal.reward!r}{describe_slice(goal, slice_)} before "
                            f"training, so the controller goes by the first {FEWEST_PROMPTS} or so that training has "
                            "met, as for any other late slice. The verdict still goes by the model before training."
                        )

    def check_can_resume(self, is_outdated: Callable[[str], bool]) -> None:
        """Refuse goals whose start the checkpoint lacks, since that model is gone, and warn of outdated starts."""
        for goal in self._relative:
            if goal.per not in self.columns:
                raise UserError(
                    f"reward_goals of {goal.reward!r} has {goal.describe()}, but the run that is resumed has not "
                    "measured that start, and its model has changed since. State the level as a number, or begin a "
                    "new run."
                )
        if outdated := [name for name in dict.fromkeys(goal.reward for goal in self._relative) if is_outdated(name)]:
            logger.warning(
                f"The start of {', '.join(map(repr, outdated))} was measured with other rewards or decoding. Training "
                "goes on towards the same levels. A verdict samples the model before training anew, from its files."
            )

    def _add(self, place: _Place, groups: Tensor) -> None:
        groups = groups[~groups.isnan().all(1)].double()  # (P, G)
        if len(groups):
            sums = self._sums.setdefault(place, _Sums())
            sums.prompts += len(groups)
            sums.means += float(groups.nanmean(1).sum())

    def _check_levels(self) -> None:
        """Refuse goals that contradict each other at the measured start, which could not be told before."""
        for reward, column, slice_ in self._sums:
            goals = [goal for goal in self._goals.values() if (goal.reward, goal.per) == (reward, column)]
            if known := [(goal, start) for goal in goals if (start := self.of(goal, slice_)) is not None]:
                goal, start = known[0]
                where = f"reward_goals of {reward!r} contradict each other{describe_slice(goal, slice_)}"
                check_no_contradiction(f"{where}, at a start of {start:.4g}", [each.given(start) for each in goals])

    def state_dict(self) -> dict[str, Any]:
        sums = [[*place, *astuple(each)] for place, each in self._sums.items()]
        return {"columns": self.columns, "sums": sums, "has_warned": self._has_warned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.columns = state["columns"]
        self._sums = {(reward, column, slice_): _Sums(*sums[:2]) for reward, column, slice_, *sums in state["sums"]}
        self._has_warned = state["has_warned"]
