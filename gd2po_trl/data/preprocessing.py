"""Builds and changes data sets so that their values read back exactly: by a user's function, or by whole columns."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import pyarrow
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Json, Value, concatenate_datasets
from datasets.features.features import register_feature

from gd2po_trl.common.messages import RewardError, UserError, excerpt, logger
from gd2po_trl.common.rows import other_spellings

Data: TypeAlias = Dataset | IterableDataset
_DROPPED = "gd2po_dropped"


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


def row_place(places: Sequence[str] | None, index: int) -> str:
    """Where row `index` is in its file, for an error message: "line 7", or else "row 7"."""
    return places[index] if places else f"row {index + 1}"


def preprocessed(
    dataset: Data, preprocess: Callable[[dict[str, Any]], Any], source: str, places: Sequence[str] | None
) -> tuple[Data, Sequence[str] | None]:
    """Apply the user's `preprocess` to each row: merge in the columns that it returns, or drop the row on None.

    Returns the new data set, and each remaining row's place in its file (None for a stream).
    """

    def changes(row: dict[str, Any], index: int) -> Mapping[str, Any] | None:
        place = f"{source}, {row_place(places, index)}"
        try:
            result = preprocess(dict(row))
        except Exception as error:
            raise RewardError(f"{place}: preprocess raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping | None):
            raise UserError(f"{place}: preprocess must return a dict of columns, or None; not {excerpt(result)}.")
        return result

    if isinstance(dataset, IterableDataset):
        marked = dataset.map(
            lambda row, index: {_DROPPED: (new := changes(row, index)) is None, **(new or {})}, with_indices=True
        )
        return marked.filter(lambda row: not row[_DROPPED]).remove_columns(_DROPPED), None
    kept = {index: new for index, row in enumerate(dataset) if (new := changes(row, index)) is not None}
    if not kept:
        raise UserError(f"preprocess returned None for every row of {source}. It has to return the new columns.")
    if len(kept) < len(dataset):
        logger.info(f"preprocess has dropped {len(dataset) - len(kept):,} of the {len(dataset):,} rows of {source}.")
        dataset = dataset.select(kept)
    names = dict.fromkeys(name for new in kept.values() for name in new)
    before = {name: dataset[name][:] if name in dataset.column_names else [None] * len(kept) for name in names}
    columns = {
        name: [new.get(name, old) for new, old in zip(kept.values(), before[name], strict=True)] for name in names
    }
    return with_columns(dataset, columns, source), [row_place(places, index) for index in kept]


def with_constants(dataset: Data, values: Mapping[str, str | None]) -> Data:
    """`dataset` with a column for each of `values`, which holds that value in every row."""
    if not values:
        return dataset
    if isinstance(dataset, Dataset):
        return with_columns(dataset, {name: [value] * len(dataset) for name, value in values.items()}, "the data")
    added = {name: Value("string") for name in values}
    features = dataset.features and type(dataset.features)({**dataset.features, **added})
    return dataset.map(lambda _: dict(values), features=features)


def with_spellings(dataset: Data, names: Iterable[str]) -> Data:
    """`dataset` with a copy, under each of `names`, of the column that spells that name differently."""
    copies = other_spellings(names, dataset.column_names or list(next(iter(dataset), {})))
    if not copies:
        return dataset
    if isinstance(dataset, Dataset):
        added = [dataset.select_columns(column).rename_column(column, name) for name, column in copies.items()]
        return concatenate_datasets([dataset, *added], axis=1)
    known = dataset.features
    features = known and type(known)({**known, **{name: known[column] for name, column in copies.items()}})
    return dataset.map(lambda row: {name: row.get(column) for name, column in copies.items()}, features=features)


def with_gaps_of(training: Any, dataset: Any) -> Any:
    """Give `dataset` the optional columns of `training` that it lacks: from its own spelling, or as None.

    A column is optional if some training rows have None in it, as happens in a mixture of sources.
    """
    if not isinstance(training, Dataset | IterableDataset) or not isinstance(dataset, Dataset | IterableDataset):
        return dataset
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        return dataset
    first_row = next(iter(dataset), None)
    missing = [name for name in training.column_names or () if first_row and name not in first_row and name != "prompt"]
    if isinstance(training, Dataset):  # a stream's missing values cannot be counted
        missing = [name for name in missing if training.data.column(name).null_count]
    respelled = other_spellings(missing, list(first_row or ()))
    gaps = dict.fromkeys(name for name in missing if name not in respelled)
    return with_constants(with_spellings(dataset, respelled) if respelled else dataset, gaps)
