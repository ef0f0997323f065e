"""Changes the rows of a data set: by a user's function, or by columns that are the same throughout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset, Value, concatenate_datasets

from gd2po_trl.column_names import other_spellings
from gd2po_trl.data.exact_values import with_columns
from gd2po_trl.messages import RewardError, UserError, excerpt, logger

Data: TypeAlias = Dataset | IterableDataset
_DROPPED = "gd2po_dropped"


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
