"""What a verdict needs to know of the training data: its prompts, which it leaves out, and its slices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from datasets import Dataset

from gd2po_trl.common.rows import other_spellings
from gd2po_trl.data.preprocessing import Row, prompt_identity, rows_of
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import SliceReader, slice_name
from gd2po_trl.rewards.reward import RewardColumn
from gd2po_trl.rewards.runner import matching_rows

_STREAMED_ROWS = 10_000  # a stream may have no end. A run itself records each prompt that it draws


class Seen(NamedTuple):
    """The prompts and the slices of some data."""

    prompts: frozenset[str] = frozenset()  # each one's `prompt_identity`
    slices: Mapping[str, set[str]] = {}  # by goal with `per`, those in which its reward's `when` selects a row

    @classmethod
    def of(
        cls, data: Iterable[Row] | None, goals: Mapping[str, Goal], rewards: Mapping[str, Any], has_environment: bool
    ) -> "Seen":
        rows = rows_of(data) if isinstance(data, Dataset) else data or ()
        reader = SliceReader(goals)
        prompts = set()
        slices: dict[str, set[str]] = defaultdict(set)
        for row in rows if isinstance(data, Dataset | list) else islice(rows, _STREAMED_ROWS):
            prompts.add(prompt_identity(row, has_environment))
            cells = reader.cells(row)
            for name, goal in goals.items():
                slice_ = slice_name(cells.get(goal.per)) if goal.per else None
                if slice_ is not None and slice_ not in slices[name] and is_selected(rewards.get(goal.reward), row):
                    slices[name].add(slice_)
        return cls(frozenset(prompts), dict(slices))

    def with_prompts(self, more: Iterable[str]) -> "Seen":
        return self._replace(prompts=self.prompts.union(more))

    def with_slices(self, other: "Seen") -> "Seen":
        names = {**self.slices, **other.slices}
        return self._replace(slices={n: {*self.slices.get(n, ()), *other.slices.get(n, ())} for n in names})

    def slices_by_column(self, goals: Mapping[str, Goal]) -> dict[str, set[str]]:
        columns: dict[str, set[str]] = defaultdict(set)
        for name, slices in self.slices.items():
            columns[str(goals[name].per)] |= slices
        return columns


def is_selected(func: Any, row: Row) -> bool:
    """Whether a row matches the `when` of an item of `reward_funcs`."""
    when = func.runner.options.when if isinstance(func, RewardColumn) else {}
    spelt = other_spellings(when, row)
    return bool(matching_rows(when, {name: [row.get(spelt.get(name, name))] for name in when}, 1))
