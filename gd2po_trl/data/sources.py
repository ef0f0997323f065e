"""Loads one source of prompts: a Hub id, a URL, a local file or folder, or the built-in task."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import datasets
from datasets import Dataset, IterableDataset

from gd2po_trl.credentials import redact
from gd2po_trl.data import quickstart
from gd2po_trl.data.delimited import column_key
from gd2po_trl.data.exact_values import dataset_from_columns
from gd2po_trl.data.prompt_formats import PROMPT_SOURCES, PromptOptions, to_prompt_layout
from gd2po_trl.data.tables import SUFFIXES, file_format, read_rows
from gd2po_trl.messages import UserError, first_line


@dataclass
class Source:
    """An entry of `datasets` or `eval_datasets`: TRL's fields, and `limit`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str | None = None
    columns: list[str] | None = None
    fraction: float | None = None
    limit: int | None = None

    @property
    def is_one_file(self) -> bool:
        return _is_url(self.path) or Path(self.path).expanduser().is_file()


def load_source(
    source: Source, split: str, options: PromptOptions, streaming: bool = False
) -> Dataset | IterableDataset:
    """`split` counts where the source names none, and a single file is its own only split."""
    split, label = source.split or split, redact(source.path)
    if source.limit is not None and source.limit < 1:
        raise UserError(f"The limit of {label} must be 1 or more, not {source.limit}.")
    places = None
    if source.path == quickstart.NAME:
        if split not in ("train", "test"):
            raise UserError(f"{label} has the splits 'train' and 'test', not {split!r}.")
        dataset = Dataset.from_list(quickstart.tool_call_rows(split))
    elif found := _single_file(source, split):
        dataset, places = _load_file(*found, options, streaming)
    else:
        dataset = _load_with_datasets(source, split, streaming)
    if source.columns is not None:
        if missing := sorted(set(source.columns) - set(dataset.column_names or source.columns)):
            raise UserError(f"{label} has no column {missing[0]!r}. Its columns: {dataset.column_names}.")
        dataset = dataset.select_columns(source.columns)
    if source.limit is not None:
        dataset = dataset.take(min(source.limit, len(dataset)) if isinstance(dataset, Dataset) else source.limit)
    dataset = to_prompt_layout(dataset, options, label, places)
    return dataset.to_iterable_dataset() if streaming and isinstance(dataset, Dataset) else dataset


def _is_url(path: str) -> bool:
    return path.startswith(("http://", "https://", "hf://"))


def _single_file(source: Source, split: str) -> tuple[Path, str | None] | None:
    """The one file that holds the rows, and its format. These go through our own reader, which keeps text as text."""
    name = source.path
    if name in ("csv", "json", "parquet"):  # as in `load_dataset("csv", data_files=...)`
        files = source.data_files.get(split) if isinstance(source.data_files, dict) else source.data_files
        file = files[0] if isinstance(files, list) and len(files) == 1 else files
        if not isinstance(file, str) or not (_is_url(file) or Path(file).is_file()):
            return None
        return _local_copy(file), file_format(urlsplit(file).path) or f".{name}"
    if _is_url(name):
        if (suffix := file_format(urlsplit(name).path)) is None:
            raise UserError(f"The format of {redact(name)} is not known. It must end in one of {', '.join(SUFFIXES)}.")
        return _local_copy(name), suffix
    path = Path(name).expanduser()
    if path.is_dir():
        in_folder = [path / f"{split}{suffix}" for suffix in SUFFIXES if not source.data_files and not source.data_dir]
        return next(((file, file_format(file.name)) for file in in_folder if file.is_file()), None)
    if path.is_file() or file_format(name) or name.startswith((".", "/", "~")):
        return path, file_format(name)
    return None


def _local_copy(name: str) -> Path:
    if not _is_url(name):
        return Path(name)
    try:
        return Path(datasets.DownloadManager().download_and_extract(name))
    except Exception as error:  # each protocol raises its own kinds
        raise UserError(f"Cannot download {redact(name)}: {redact(first_line(error))}") from error


def _load_file(path: Path, suffix: str | None, options: PromptOptions, streaming: bool) -> tuple[Any, list[str] | None]:
    rows = read_rows(path, {*PROMPT_SOURCES, column_key(options.column or "prompt")}, suffix)
    if suffix == ".parquet":
        next(rows)  # says so when the file is broken or empty
        # Through `datasets`, so that a large file stays on disk and images stay images.
        return datasets.load_dataset("parquet", data_files=str(path), split="train", streaming=streaming), None
    places, records = zip(*rows, strict=True)
    names = dict.fromkeys(name for record in records for name in record)
    return dataset_from_columns({name: [record.get(name) for record in records] for name in names}, str(path)), list(
        places
    )


def _load_with_datasets(source: Source, split: str, streaming: bool) -> Dataset | IterableDataset:
    try:
        if any((Path(source.path) / name).is_file() for name in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(source.path)
            return saved[split] if isinstance(saved, dict) else saved
        return datasets.load_dataset(
            source.path, source.name, source.data_dir, source.data_files, split, streaming=streaming
        )
    except Exception as error:  # the Hub client, fsspec and Arrow each raise their own kinds
        cause = first_line(
            error.__cause__
            if isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__
            else error
        )
        raise UserError(f"Cannot load split {split!r} of the data set {source.path!r}: {cause}") from error
