"""Loads one source of prompts: a Hub id, a URL, a local file or folder, or the built-in task."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import datasets
from datasets import Dataset

from gd2po_trl import user_code
from gd2po_trl.column_names import column_key
from gd2po_trl.credentials import redact_urls
from gd2po_trl.data import quickstart
from gd2po_trl.data.exact_values import dataset_from_columns
from gd2po_trl.data.preprocessing import Data, preprocessed, with_constants, with_spellings
from gd2po_trl.data.prompt_formats import PROMPT_SOURCES, PromptOptions, to_prompt_layout
from gd2po_trl.data.source_files import Source, SplitFiles, find_files, is_saved_dataset
from gd2po_trl.data.tables import read_rows
from gd2po_trl.messages import UserError, first_line, safe_cause


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector: rows hold no cycles, and searching them takes nearly as long as reading them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_garbage_collection()
def load_source(source: Source, split: str, options: PromptOptions, streaming: bool = False) -> Data:
    """Load one source, preprocess it, and convert it to TRL's prompt layout.

    `split` applies where the source names none. A single file has no splits, and is read whole.
    """
    split = source.split or split
    label = redact_urls(source.path)
    if source.limit is not None and source.limit < 1:
        raise UserError(f"The limit of {label} must be 1 or more, not {source.limit}.")
    places: Sequence[str] | None = None
    if source.path == quickstart.NAME:
        if split not in ("train", "test"):
            raise UserError(f"{label} has the splits 'train' and 'test', not {split!r}.")
        dataset = Dataset.from_list(quickstart.tool_call_rows(split))
    elif found := find_files(source, split):
        dataset, places = _load_files(found, options, streaming)
    else:
        dataset = _load_with_datasets(source, split, streaming)
    if source.columns is not None:
        dataset = with_spellings(dataset, source.columns)
        if missing := sorted(set(source.columns) - set(dataset.column_names or source.columns)):
            raise UserError(f"{label} has no column {missing[0]!r}. Its columns: {dataset.column_names}.")
        dataset = dataset.select_columns(source.columns)
    if source.limit is not None:
        dataset = first_rows(dataset, source.limit)
    if preprocess := source.preprocess or options.preprocess:
        dataset, places = preprocessed(dataset, user_code.find(preprocess, options.folder, "preprocess"), label, places)
    dataset = to_prompt_layout(dataset, options, label, places)
    if source.data_source is not None:
        dataset = with_constants(dataset, {"data_source": source.data_source})
    dataset = with_spellings(dataset, ["data_source"])
    return dataset.to_iterable_dataset() if streaming and isinstance(dataset, Dataset) else dataset


def first_rows(dataset: Data, count: int) -> Data:
    return dataset.take(min(count, len(dataset)) if isinstance(dataset, Dataset) else count)


def _load_files(found: SplitFiles, options: PromptOptions, streaming: bool) -> tuple[Data, list[str] | None]:
    """Read the files' rows and their places. Text goes through our own reader, which keeps values as written."""
    if all(file.suffix == ".parquet" for file in found.files):
        for file in found.files:
            next(read_rows(file.path, suffix=file.suffix))  # raises if the file is broken or empty
        # Through `datasets`, so that a large file stays on disk and images stay images.
        paths = [str(file.path) for file in found.files]
        return _load_with_datasets(Source("parquet", data_files=paths), f"train{found.part}", streaming), None
    expected = {*PROMPT_SOURCES, column_key(options.column or "prompt")}
    rows = [
        (f"{file.path.name}, {place}" if len(found.files) > 1 else place, record)
        for file in found.files
        for place, record in read_rows(file.path, expected, file.suffix)
    ]
    rows = rows[found.rows_of(len(rows))]
    names = dict.fromkeys(name for _, record in rows for name in record)
    columns = {name: [record.get(name) for _, record in rows] for name in names}
    return dataset_from_columns(columns, str(found.files[0].path)), [place for place, _ in rows]


def _load_with_datasets(source: Source, split: str, streaming: bool) -> Data:
    try:
        if is_saved_dataset(Path(source.path)):
            saved = datasets.load_from_disk(source.path)
            return saved[split] if isinstance(saved, dict) else saved
        return datasets.load_dataset(
            source.path, source.name, source.data_dir, source.data_files, split, streaming=streaming
        )
    except Exception as error:  # the Hub client, fsspec and Arrow each raise their own kinds
        wrapped = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        cause = first_line(wrapped or error)
        raise UserError(f"Cannot load split {split!r} of the data set {source.path!r}: {cause}") from safe_cause(error)
