"""Finds and loads one source of prompts: a Hub id, a URL, a file, a folder, a pattern, or the built-in task."""

import gc
import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import datasets
from datasets import Dataset
from datasets.data_files import DataFilesList, get_data_patterns, sanitize_patterns

from gd2po_trl.common import user_code
from gd2po_trl.common.credentials import redact_urls
from gd2po_trl.common.messages import UserError, first_line, logger, safe_cause
from gd2po_trl.common.rows import column_key
from gd2po_trl.data import quickstart
from gd2po_trl.data.preprocessing import Data, dataset_from_columns, preprocessed, with_constants, with_spellings
from gd2po_trl.data.prompt_formats import PROMPT_SOURCES, PromptOptions, to_prompt_layout
from gd2po_trl.data.tables import SUFFIXES, file_format, read_rows

_BUILDERS = ("csv", "json", "parquet")  # as in `load_dataset("csv", data_files=...)`


@dataclass
class Source:
    """One source of prompts in `datasets` or `eval_datasets`. The last three fields are ours, and the rest TRL's."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    split: str | None = None
    columns: list[str] | None = None
    fraction: float | None = None
    limit: int | None = None
    data_source: str | None = None
    preprocess: str | None = None

    @property
    def is_one_file(self) -> bool:
        return _is_url(self.path) or "*" in self.path or Path(self.path).expanduser().is_file()


class DataFile(NamedTuple):
    path: Path
    suffix: str | None


@dataclass(frozen=True)
class SplitFiles:
    """The files of a split, and the part of their rows to read."""

    files: list[DataFile]
    part: str = ""  # as in "train[:512]"

    def rows_of(self, count: int) -> slice:
        """The slice that `part` selects from `count` rows."""
        try:
            (rows,) = datasets.ReadInstruction.from_spec(f"train{self.part}").to_absolute({"train": count})
        except ValueError:
            raise UserError(f"{self.part} is not a part of a split, such as [:512] or [10%:].") from None
        return slice(rows.from_, rows.to)


def is_saved_dataset(folder: Path) -> bool:
    """Whether `folder` was written by `save_to_disk` of `datasets`."""
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def find_files(source: Source, split: str) -> SplitFiles | None:
    """Find the files of `split`, downloading those that are given by URL.

    Returns None where `datasets` has to find them: on the Hub, by a folder's own card, or in a format that we don't
    read.
    """
    name = source.path
    path = Path(name).expanduser()
    if name in _BUILDERS:
        return _match_split_files(Path(source.data_dir or "."), source, split, default_suffix=f".{name}")
    if "[" in split and source.is_one_file:
        logger.info(f"{name} is read whole, not as {split!r}: a file has no splits. See limit and test_split_size.")
    if _is_url(name):
        if (suffix := file_format(urlsplit(name).path)) is None:
            raise UserError(f"The format of {name} is not known. It must end in one of {', '.join(SUFFIXES)}.")
        return SplitFiles([DataFile(_local_copy(name), suffix)])
    if path.is_dir():
        card = path / "README.md"
        has_configs = card.is_file() and b"\nconfigs:" in card.read_bytes() and not source.data_files
        if has_configs or is_saved_dataset(path):
            return None
        return _match_split_files(path / (source.data_dir or ""), source, split, default_suffix=None)
    if "*" in name and not path.is_file():
        return _match_split_files(
            Path(), Source(name, data_files=str(path).replace("[", "[[]")), "train", default_suffix=None
        )
    if path.is_file() or file_format(name) or name.startswith((".", "/", "~")):
        return SplitFiles([DataFile(path, file_format(name))])
    return None


def _match_split_files(folder: Path, source: Source, split: str, default_suffix: str | None) -> SplitFiles | None:
    if not (spec := re.fullmatch(r"(\w+)(\[[^]]*\])?", split)):  # such as "train+test"
        return None
    base = glob.escape(str(folder.absolute()))
    try:
        by_split = sanitize_patterns(source.data_files) if source.data_files else get_data_patterns(base)
        # Files that are listed without a split are the one that is asked for.
        is_plain_list = bool(source.data_files) and not isinstance(source.data_files, dict)
        patterns = by_split.get("train" if is_plain_list else spec[1], [])
        names = [pattern for pattern in patterns if _is_url(pattern) and "*" not in pattern]
        if local := [pattern for pattern in patterns if pattern not in names]:
            found = DataFilesList.from_patterns(local, base)
            # Spark, for one, leaves a mark and empty parts among its shards.
            shards = [n for n in found if _is_url(n) or (Path(n).name != "_SUCCESS" and Path(n).stat().st_size)]
            names += shards or found
    except FileNotFoundError as error:
        raise UserError(f"Cannot find split {split!r} of {source.path}: {first_line(error)}") from None
    if not names and not source.data_files:  # a split of any name, such as dev.csv
        names = [str(file) for suffix in SUFFIXES if (file := folder / f"{spec[1]}{suffix}").is_file()]
    if not names:
        raise UserError(
            f"{source.path} has no files of split {spec[1]!r}, only of {[*map(str, by_split)]}. Splits go by the "
            "words in file names, such as train and test. A pattern with * takes files of any name."
        )
    suffixes = {name: file_format(urlsplit(name).path if _is_url(name) else name) for name in names}
    if source.data_files:
        suffixes = {name: suffix or _plain_suffix(name, default_suffix) for name, suffix in suffixes.items()}
    else:
        suffixes = _one_format_each({name: suffix for name, suffix in suffixes.items() if suffix})
    if not suffixes or not all(suffixes.values()):
        return None
    if len(suffixes) > 1:
        logger.info(f"Split {spec[1]!r} of {source.path} is {', '.join(Path(name).name for name in suffixes)}.")
    return SplitFiles([DataFile(_local_copy(name), suffix) for name, suffix in suffixes.items()], spec[2] or "")


def _plain_suffix(name: str, default: str | None) -> str | None:
    """`default` for a name such as rows.txt, unless `datasets` has to unpack it."""
    return None if Path(name).suffix.lower() in (".zip", ".zst", ".bz2", ".xz", ".lz4", ".tar") else default


def _one_format_each(suffixes: dict[str, str]) -> dict[str, str | None]:
    """Keep one format of each file, since train.csv beside train.parquet is the same rows twice."""
    chosen: dict[str, str] = {}
    for name in sorted(suffixes, key=lambda name: SUFFIXES.index(suffixes[name])):
        stem = name[: name.lower().rindex(suffixes[name])]
        if (first := chosen.setdefault(stem, name)) != name:
            logger.warning(f"{name} is not read, since {Path(first).name} is beside it.")
    return {name: suffix for name, suffix in suffixes.items() if name in chosen.values()}


def _is_url(path: str) -> bool:
    return path.startswith(("http://", "https://", "hf://"))


def _local_copy(name: str) -> Path:
    if not _is_url(name):
        return Path(name)
    try:
        return Path(datasets.DownloadManager().download_and_extract(name))
    except Exception as error:  # each protocol raises its own kinds
        raise UserError(f"Cannot download {name}: {first_line(error)}") from None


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
