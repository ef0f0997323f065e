"""Builds a `Dataset` whose values read back exactly as they were given."""

import json
from typing import Any

import pyarrow
from datasets import Dataset, DatasetInfo, Features, Json

from gd2po_trl.messages import UserError


def dataset_from_columns(columns: dict[str, list[Any]], source: str) -> Dataset:
    """Arrow would turn 1 into 1.0 beside 2.5, and pad dicts with each other's keys. Such columns are kept as JSON."""
    arrays, as_json = {}, []
    for name, values in columns.items():
        try:
            if (array := _exact_array(values)) is None:
                array = pyarrow.array([None if v is None else json.dumps(v) for v in values], pyarrow.json_())
                as_json.append(name)
        except (RecursionError, TypeError, ValueError) as error:
            raise UserError(f"{source}: column {name!r} cannot be stored: {error}.") from None
        arrays[name] = array
    table = pyarrow.table(arrays)
    features = Features({**Features.from_arrow_schema(table.schema), **{name: Json() for name in as_json}})
    return Dataset(table, info=DatasetInfo(features=features))


def _exact_array(values: list[Any]) -> pyarrow.Array | None:
    try:
        array = pyarrow.array(values)
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    same = json.dumps(array.to_pylist(), sort_keys=True, default=repr) == json.dumps(
        values, sort_keys=True, default=repr
    )
    return array if same else None
