"""Gives verl's kinds of `compute_score` TRL's signature."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gd2po_trl.rewards.failures import noting_row
from gd2po_trl.rewards.runner import is_list, parameters_of, pick, required_parameters, takes_any_keyword
from gd2po_trl.rewards.text import FROM_TRAINER, Completion, RewardFunc, completion_text

_VERLS_TEXTS = ("solution_str", "predict_str", "solution_strs")
# What other scoring functions call the text. A TRL reward might take a column of the data by such a name.
_OTHER_TEXTS = ("model_output", "model_response", "completion", "response", "output", "prediction", "predict", "pred")
_COLUMNS = ("data_source", "ground_truth", "extra_info")
_PLURAL_COLUMNS = tuple(f"{name}s" for name in _COLUMNS)


def text_parameter(func: RewardFunc) -> str | None:
    """The parameter through which `func` takes a completion's text, if it has one of verl's signatures."""
    parameters = parameters_of(func)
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
    return [name for name in required_parameters(func) if name not in _COLUMNS + _PLURAL_COLUMNS]


@dataclass
class VerlReward:
    """Calls a verl function as a TRL reward. Without `keys`, its score is a dict's "score" or a tuple's first item."""

    compute_score: RewardFunc
    takes_all_scores: bool
    is_async: bool

    def __post_init__(self) -> None:
        parameters = parameters_of(self.compute_score)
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
        """The names of the columns that the function needs, in data that has `columns`.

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
        rows = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
        calls = [lists] if self._is_batched else list(rows)
        if self.is_async:
            return self._call_together(calls)
        outputs = []
        for row, arguments in enumerate(calls):
            with noting_row(row if len(calls) > 1 else None):
                outputs.append(self.compute_score(**arguments))
        return self._scores(outputs)

    async def _call_together(self, calls: Sequence[dict[str, Any]]) -> Any:
        async def call(row: int) -> Any:
            with noting_row(row if len(calls) > 1 else None):
                return await self.compute_score(**calls[row])

        return self._scores(await asyncio.gather(*map(call, range(len(calls)))))

    def _scores(self, outputs: list[Any]) -> Any:
        """Turn the outputs of the calls into one score for each rollout, or all of its scores."""
        results = outputs[0] if self._is_batched else outputs
        return [*map(self._chosen, results)] if is_list(results) else results

    def _chosen(self, result: Any) -> Any:
        has_several = isinstance(result, Mapping | tuple | list) and not self.takes_all_scores
        return pick(result, "score", ["score"]) if has_several else result
