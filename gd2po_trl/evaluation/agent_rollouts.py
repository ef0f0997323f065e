"""The rollouts of a recipe with tools or environments. Only a trainer can run TRL's loop of turns, so one is lent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import set_seed

from gd2po_trl.common.files import digest
from gd2po_trl.common.processes import with_progress
from gd2po_trl.data.preprocessing import Data
from gd2po_trl.evaluation.completion_store import Store
from gd2po_trl.evaluation.sampler import Draw, Row
from gd2po_trl.evaluation.sampling_options import Sampling
from gd2po_trl.goals.goal import Range
from gd2po_trl.rewards.scored_set import ScoredRollout, identity_of
from gd2po_trl.runs.policy import Policy


@dataclass
class AgentRollouts:
    """A `Sampler` that stores each episode with its rewards, since an environment cannot be asked again afterwards."""

    policy: Policy
    sampling: Sampling
    rewards: dict[str, Any]
    find_ranges: Callable[[], dict[str, Range | None]]
    returns_bool: dict[str, bool]  # the scorer's own, to which stored episodes add
    has_environment: bool
    usable: Callable[[Data, str], Data]
    play: Callable[[Sequence[Row]], Iterator[ScoredRollout]]  # one episode for each row, as they end
    settings: dict[str, Any]  # all else that the stored episodes depend on

    @property
    def ranges(self) -> dict[str, Range | None]:
        return self.find_ranges()

    def roll_out(self, rows: Sequence[Row]) -> list[ScoredRollout]:
        set_seed(self.sampling.seed)
        return list(with_progress(self.play(rows), "Episodes", len(rows)))

    def load_or_roll_out(
        self, sets: Mapping[str, Sequence[Row]], draws: Sequence[Draw], store: Store
    ) -> list[ScoredRollout]:
        def play(waiting: list[int], already_done: int) -> Iterator[tuple[int, dict[str, Any]]]:
            set_seed(self.sampling.seed_after(already_done))
            for name, rows in sets.items():  # their columns may differ, so no batch mixes them
                places = [place for place in waiting if draws[place].set == name]
                episodes = self.play([rows[draws[place].index] for place in places])
                records = (episode._asdict() | {"returns_bool": dict(self.returns_bool)} for episode in episodes)
                yield from zip(places, records, strict=True)

        data = digest({name: [identity_of(row, True) for row in rows] for name, rows in sets.items()})
        settings = {"data": data, **self.settings, **self.sampling.recorded}
        records = store.load_or_make([draw.key for draw in draws], ScoredRollout._fields, settings, play, "Episodes")
        for record in records:
            answered = {name for name, value in record["rewards"].items() if value is not None} - {*record["failed"]}
            for name in answered:
                is_bool = record.get("returns_bool", {}).get(name, False)
                self.returns_bool[name] = is_bool and self.returns_bool.get(name, True)
        return [ScoredRollout(*(record[name] for name in ScoredRollout._fields)) for record in records]
