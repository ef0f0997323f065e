"""Gives verl's kinds of `compute_score` TRL's signature."""

import asyncio
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gd2po_trl.rewards.calls import takes_any_keyword
from gd2po_trl.rewards.outputs import is_list, pick
from gd2po_trl.rewards.text import completion_text
from gd2po_trl.rewards.types import Completion, RewardFunc

VERL_TEXTS = ("solution_str", "predict_str", "solution_strs")
_COLUMNS = ("data_source", "ground_truth", "extra_info")


def text_parameter(func: RewardFunc) -> str | None:
    """The parameter through which `func` takes a completion's text, if it has one of verl's signatures."""
    try:
        parameters = inspect.signature(func).parameters
    except ValueError:  # written in C
        return None
    return None if "completions" in parameters else next((name for name in VERL_TEXTS if name in parameters), None)


@dataclass
class VerlReward:
    """A verl function as a TRL reward. Of a dict it takes "score" and of a tuple the first, or all of either."""

    compute_score: RewardFunc
    takes_all_scores: bool
    is_async: bool

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> Any:
        text = str(text_parameter(self.compute_score))
        parameters = inspect.signature(self.compute_score).parameters
        plural = "s" if text == "solution_strs" else ""
        wanted = [name for name in _COLUMNS if name + plural in parameters or takes_any_keyword(self.compute_score)]
        lists = {text: [*map(completion_text, completions)]}
        lists |= {name + plural: columns.get(name, [None] * len(completions)) for name in wanted}
        if plural:
            output = self.compute_score(**lists)
            return self._await_batch(output) if self.is_async else self._each_chosen(output)
        rows = [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        return self._score_together(rows) if self.is_async else [self._score(row, rows) for row in range(len(rows))]

    def _score(self, row: int, rows: list[dict[str, Any]]) -> Any:
        with noting_row(row if len(rows) > 1 else None):
            return self._chosen(self.compute_score(**rows[row]))

    async def _score_together(self, rows: list[dict[str, Any]]) -> list[Any]:
        async def score(row: int) -> Any:
            with noting_row(row if len(rows) > 1 else None):
                return self._chosen(await self.compute_score(**rows[row]))

        return await asyncio.gather(*map(score, range(len(rows))))

    async def _await_batch(self, output: Any) -> Any:
        return self._each_chosen(await output)

    def _each_chosen(self, output: Any) -> Any:
        return [*map(self._chosen, output)] if is_list(output) else output

    def _chosen(self, result: Any) -> Any:
        has_several = isinstance(result, Mapping | tuple | list) and not self.takes_all_scores
        return pick(result, "score", ["score"]) if has_several else result


@contextmanager
def noting_row(row: int | None) -> Iterator[None]:
    """Add the row of the batch to any error that is raised in the block."""
    try:
        yield
    except Exception as error:
        if row is not None:
            error.add_note(f"for row {row} of this process's batch")
        raise
