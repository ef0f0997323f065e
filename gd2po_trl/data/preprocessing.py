"""Operations on data sets and streams: building them with exact values, changing their columns, and reading them."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

import pyarrow
import torch
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Json, Value, concatenate_datasets
from datasets.features.features import register_feature
from datasets.fingerprint import Hasher

from gd2po_trl.common.files import digest
from gd2po_trl.common.messages import RewardError, UserError, logger
from gd2po_trl.common.rows import other_spellings
from gd2po_trl.goals.controller import HeldOutPrompts
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import MOST_SLICES, SliceReader

Data: TypeAlias = Dataset | IterableDataset
Row: TypeAlias = dict[str, Any]
RowChange: TypeAlias = Callable[[Row], Mapping[str, Any] | None]
Places: TypeAlias = Sequence[str] | None  # where each row is in its file, such as "line 7"

_DROPPED = "gd2po_dropped"
_ROWS_AT_ONCE = 10_000
_STREAMED_ROWS = 2 * MOST_SLICES  # enough to find a column of ids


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
    try:
        return pyarrow.array(values) if _is_uniform(values) else None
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
    """Add or replace `columns` in `dataset`, keeping their values exactly."""
    if not columns:
        return dataset
    added = dataset_from_columns(columns, source)
    others = [name for name in dataset.column_names if name not in columns]
    return concatenate_datasets([added, dataset.select_columns(others)], axis=1) if others else added


def change_rows(
    dataset: Data, change: RowChange, source: str, places: Places, reads: Sequence[str] | None = None
) -> tuple[Data, Places]:
    """Merge into each row the columns that `change` returns, or drop the row where it returns None.

    `reads` names the columns that `change` needs, so that others, such as images, are not decoded. An error gets the
    row's place in `source`. Returns the new data set, and the places of its rows.
    """

    def place_of(index: int) -> str:
        return places[index] if places else f"row {index + 1}"

    def changes(row: Row, index: int) -> Mapping[str, Any] | None:
        try:
            return change(dict(row))
        except (UserError, RewardError) as error:
            raise type(error)(f"{source}, {place_of(index)}: {error}") from error.__cause__

    if isinstance(dataset, IterableDataset):
        marked = dataset.map(
            lambda row, index: {_DROPPED: (new := changes(row, index)) is None, **(new or {})}, with_indices=True
        )
        return marked.filter(lambda row: not row[_DROPPED]).remove_columns(_DROPPED), None
    rows = rows_of(dataset.select_columns(reads)) if reads else dataset
    kept = {index: new for index, row in enumerate(rows) if (new := changes(row, index)) is not None}
    if len(kept) < len(dataset):
        logger.info(f"preprocess has dropped {len(dataset) - len(kept):,} of the {len(dataset):,} rows of {source}.")
        dataset, places = dataset.select(kept), [*map(place_of, kept)]
    columns = {}
    for name in dict.fromkeys(name for new in kept.values() for name in new):
        before = dataset[name][:] if name in dataset.column_names else [None] * len(kept)
        columns[name] = [new.get(name, old) for new, old in zip(kept.values(), before, strict=True)]
    return with_columns(dataset, columns, source), places


def column_names(dataset: Data) -> list[str]:
    """The names of the columns. A stream that does not declare them shows them in its first row."""
    return dataset.column_names or list(next(iter(dataset), {}))


def with_constants(dataset: Data, values: Mapping[str, str | None]) -> Data:
    """Add a constant column to `dataset` for each of `values`."""
    if not values:
        return dataset
    if isinstance(dataset, Dataset):
        return with_columns(dataset, {name: [value] * len(dataset) for name, value in values.items()}, "the data")
    features = dataset.features and Features({**dataset.features, **{name: Value("string") for name in values}})
    return dataset.map(lambda _: dict(values), features=features)


def with_spellings(dataset: Data, names: Iterable[str]) -> Data:
    """Copy a column such as `Ground Truth` under the spelling that `names` asks for, such as `ground_truth`."""
    if not (copies := other_spellings(names, column_names(dataset))):
        return dataset
    if isinstance(dataset, Dataset):
        added = [dataset.select_columns(column).rename_column(column, name) for name, column in copies.items()]
        return concatenate_datasets([dataset, *added], axis=1)
    known = dataset.features
    features = known and Features({**known, **{name: known[column] for name, column in copies.items()}})
    return dataset.map(lambda row: {name: row.get(column) for name, column in copies.items()}, features=features)


def with_gaps_of(training: Any, dataset: Any) -> Any:
    """Give an evaluation set the optional columns of `training` that it lacks: from its own spelling, or as None.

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
    return with_constants(with_spellings(dataset, respelled), gaps)


def rows_of(dataset: Dataset) -> Iterator[Row]:
    """Iterate over the rows of `dataset` in batches, which is several times faster than its own iterator."""
    has_images = not {"image", "images"}.isdisjoint(dataset.column_names)
    for batch in dataset.iter(1 if has_images else _ROWS_AT_ONCE):
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))


def is_chat(rows: Iterable[Mapping[str, Any]]) -> bool:
    """Whether the prompts of `rows` are messages, as they also are where an environment writes them."""
    first = next(iter(rows), None)
    return not (isinstance(first, Mapping) and isinstance(first.get("prompt"), str))


def row_digest(row: Mapping[str, Any]) -> str:
    """A digest of all columns of a row, with its images' pixels."""
    return _with_images(digest({name: value for name, value in row.items() if name not in ("image", "images")}), row)


def prompt_identity(row: Mapping[str, Any], has_environment: bool) -> str:
    """A digest of all that the model sees of a row. An environment may show it any column."""
    return row_digest(row) if has_environment else _with_images(digest(row.get("prompt")), row)


def _with_images(of_text: str, row: Mapping[str, Any]) -> str:
    images = (each for each in [row.get("image"), *(row.get("images") or ())] if each is not None)
    pixels = [Hasher.hash(each.tobytes() if hasattr(each, "tobytes") else each) for each in images]
    return digest([of_text, *pixels]) if pixels else of_text


def read_slices(reader: SliceReader, rows: Iterable[Mapping[str, Any]], label: str) -> dict[str, list[str]]:
    """Return each row's slice, for each column that a goal's `per` names. Of a stream, only the start is read."""
    if not reader.columns:
        return {}
    columns = list(next(iter(rows)))
    reader.check_columns(columns, label)
    if isinstance(rows, IterableDataset):
        rows = islice(rows, _STREAMED_ROWS)
    elif isinstance(rows, Dataset) and rows.format["type"] != "custom" and reader.spellings(columns):
        rows = rows_of(rows.select_columns(list(reader.spellings(columns).values())).with_format(None))
    return reader.read(rows, label)


def count_prompts(goals: Mapping[str, Goal], sets: Iterable[object]) -> HeldOutPrompts:
    """Count the prompts of the smallest of `sets`, and of each slice where it is smallest. Streams are left out."""
    smallest: dict[tuple[str | None, str | None], int] = {}
    for dataset in (each for each in sets if isinstance(each, Dataset)):
        slices = read_slices(SliceReader(goals), dataset, "evaluation data")
        counts = Counter((column, name) for column, names in slices.items() for name in names)
        for place, count in [((None, None), len(dataset)), *counts.items()]:
            smallest[place] = min(count, smallest.get(place, count))
    return smallest


class WholeStream(torch.utils.data.IterableDataset):
    """A stream that every process reads in full, so that accelerate gives each its slice of every batch.

    Of a `datasets` stream with several shards, accelerate would give each process its own shards. But TRL has already
    repeated each prompt for its group, so groups would mix prompts, and the processes would end at different batches.
    """

    def __init__(self, stream: IterableDataset) -> None:
        self._stream = stream
        self.rows_read = 0  # in the latest pass, without the repeats that accelerate adds to fill its last batch

    def __iter__(self) -> Iterator[Row]:
        self.rows_read = 0
        for row in self._stream:
            self.rows_read += 1
            yield row

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)
