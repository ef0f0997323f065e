"""Gives verl's kinds of `compute_score` TRL's signature."""

import asyncio
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gd2po_trl.rewards.outputs import is_list, pick, takes_any_keyword
from gd2po_trl.rewards.text import FROM_TRAINER, Completion, RewardFunc, completion_text

_VERLS_TEXTS = ("solution_str", "predict_str", "solution_strs")
# What other scoring functions call the text. A TRL reward might take a column of the data by such a name.
_OTHER_TEXTS = ("model_output", "model_response", "completion", "response", "output", "prediction", "predict", "pred")
_COLUMNS = ("data_source", "ground_truth", "extra_info")
_PLURAL_COLUMNS = tuple(f"{name}s" for name in _COLUMNS)


def text_parameter(func: RewardFunc) -> str | None:
    """The parameter through which `func` takes a completion's text, if it has one of verl's signatures."""
    try:
        parameters = inspect.signature(func).parameters
    except ValueError:  # written in C
        return None
    if "completions" in parameters:
        return None
    if named := next((name for name in _VERLS_TEXTS if name in parameters), None):
        return named
    if parameters.keys() & FROM_TRAINER or not (required := _own_parameters(func)):
        return None
    is_batched = "ground_truths" in parameters
    has_truth = is_batched or "ground_truth" in parameters
    known = [name for name in required if (name.removesuffix("s") if is_batched else name) in _OTHER_TEXTS]
    if has_truth and len(required) == 1 and not takes_any_keyword(func):  # with **kwargs it may be TRL's kind
        return required[0]
    if has_truth or (len(required) > 1 and not takes_any_keyword(func)):
        return next(iter(known), None)
    return None


def _own_parameters(func: RewardFunc) -> list[str]:
    """The required parameters of `func` that are not named after one of verl's columns."""
    return [
        name
        for name, each in inspect.signature(func).parameters.items()
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and name not in _COLUMNS + _PLURAL_COLUMNS
    ]


@dataclass
class VerlReward:
    """A verl function as a TRL reward. Of a dict it takes "score" and of a tuple the first, or all of either."""

    compute_score: RewardFunc
    takes_all_scores: bool
    is_async: bool

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.compute_score).parameters
        self._text = str(text_parameter(self.compute_score))
        self._is_batched = self._text == "solution_strs" or (
            self._text not in _VERLS_TEXTS and "ground_truths" in parameters
        )
        self._takes_any = takes_any_keyword(self.compute_score)
        plural = "s" if self._is_batched else ""
        self._verls = {name + plural: name for name in _COLUMNS if name + plural in parameters or self._takes_any}
        self._others = [name for name in _own_parameters(self.compute_score) if name != self._text]
        truth = parameters.get(f"ground_truth{plural}")
        # verl's dispatcher passes the ground truth right after the text, to a parameter such as `test_cases`.
        after_text = dict(pairwise(parameters)).get(self._text)
        self._truth_by_position = after_text if truth is None and after_text in self._others else None
        self._needs_truth = self._text not in _VERLS_TEXTS and truth is not None and truth.default is truth.empty
        self.reads = [*self._verls.values(), *self._others, *(["ground_truth"] if self._truth_by_position else [])]

    def required_columns(self, columns: Collection[str]) -> list[str]:
        """The columns that the data must have, given that it has `columns`.

        With verl's own name for the text, verl's three columns may be missing: its signature lists them in any case.
        """
        own = [self._column_for(name, columns) for name in self._others]
        return [*own, "ground_truth"] if self._needs_truth else own

    def _column_for(self, parameter: str, columns: Collection[str]) -> str:
        is_truth = parameter == self._truth_by_position and parameter not in columns and "ground_truth" in columns
        return "ground_truth" if is_truth else parameter

    def __call__(
        self, completions: Sequence[Completion], written_texts: list[str] | None = None, **columns: Any
    ) -> Any:
        if self._takes_any and self._text in columns and self._text not in _VERLS_TEXTS:
            return self.compute_score(completions=completions, **columns)  # a TRL reward, which reads that column
        lists = {self._text: written_texts or [*map(completion_text, completions)]}
        lists |= {name: columns.get(column, [None] * len(completions)) for name, column in self._verls.items()}
        lists |= {name: columns[self._column_for(name, columns)] for name in self._others}
        if self._is_batched:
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
