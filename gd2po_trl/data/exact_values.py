"""Builds a `Dataset` whose values read back exactly as they were given."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import pyarrow
from datasets import Dataset, DatasetInfo, Features, Json, concatenate_datasets
from datasets.features.features import register_feature

from gd2po_trl.messages import UserError


@dataclass
class ExactJson(Json):
    """A lossless JSON column. `Json` parses with pandas, which rounds 0.3 to its neighbour and overflows 64 bits."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def encode_example(self, example_data: Any) -> str | None:
        return None if example_data is None else json.dumps(example_data)

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Any:
        return None if example_data is None else json.loads(example_data)


with warnings.catch_warnings(action="ignore"):  # register_feature warns that it is experimental
    register_feature(ExactJson, "ExactJson")


def dataset_from_columns(columns: dict[str, list[Any]], source: str) -> Dataset:
    """Build a `Dataset`, storing as JSON each column whose values Arrow would alter.

    Arrow turns 1 into 1.0 beside 2.5, and pads dicts with each other's keys. `source` names the data in errors.
    """
    arrays = {}
    as_json = []
    for name, values in columns.items():
        try:
            if (array := _exact_array(values)) is None:
                array = pyarrow.array([*map(ExactJson().encode_example, values)], pyarrow.json_())
                as_json.append(name)
        except (RecursionError, TypeError, ValueError) as error:
            raise UserError(f"{source}: column {name!r} cannot be stored: {error}.") from None
        arrays[name] = array
    table = pyarrow.table(arrays)
    features = Features({**Features.from_arrow_schema(table.schema), **{name: ExactJson() for name in as_json}})
    return Dataset(table, info=DatasetInfo(features=features))


def _exact_array(values: list[Any]) -> pyarrow.Array | None:
    if not _is_uniform(values):
        return None
    try:
        return pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None


def _is_uniform(values: list[Any]) -> bool:
    """Whether all but the missing values have one type and the same keys, at every depth."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        return _is_uniform([item for value in values if value for item in value])
    if kinds == {dict}:
        first, *others = present = [value for value in values if value is not None]
        same_keys = all(type(key) is str for key in first) and all(other.keys() == first.keys() for other in others)
        return bool(first) and same_keys and all(_is_uniform([value[key] for value in present]) for key in first)
    return len(kinds) <= 1


def with_columns(dataset: Dataset, columns: dict[str, list[Any]], source: str) -> Dataset:
    """`dataset` with `columns` added or replaced, and their values kept exactly."""
    if not columns:
        return dataset
    added = dataset_from_columns(columns, source)
    others = [name for name in dataset.column_names if name not in columns]
    return concatenate_datasets([added, dataset.select_columns(others)], axis=1) if others else added
