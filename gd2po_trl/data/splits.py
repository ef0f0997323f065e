"""Loads a recipe's training data and evaluation sets: finds the files of each source, reads them, and mixes them.

A source is a Hub id, a URL, a file, a folder, a pattern, or the quickstart's built-in task.
"""

import gc
import glob
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import datasets
import numpy as np
from datasets import Dataset, concatenate_datasets
from datasets.data_files import DataFilesList, get_data_patterns, sanitize_patterns

from gd2po_trl.common import user_code
from gd2po_trl.common.credentials import redact_urls
from gd2po_trl.common.messages import UserError, first_line, logger, safe_cause
from gd2po_trl.common.rows import column_key
from gd2po_trl.config import option
from gd2po_trl.data import preprocessing
from gd2po_trl.data.preprocessing import Data, Places, Row, with_columns, with_constants, with_spellings
from gd2po_trl.data.prompt_formats import PROMPT_SOURCES, PromptOptions, apply_preprocess, to_prompt_layout
from gd2po_trl.data.tables import SUFFIXES, file_format, read_rows

Files = dict[Path, str | None]  # each with the suffix of its format

_BUILDERS = ("csv", "json", "parquet")  # as in `load_dataset("csv", data_files=...)`
_ARCHIVES = (".zip", ".zst", ".bz2", ".xz", ".lz4", ".tar")  # which `datasets` has to unpack
_BUILT_IN = "builtin:tool_calls"
_SPLIT_SEED = 0  # not the run's seed, so that every process and every seed holds out the same rows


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


@dataclass
class DataSettings(PromptOptions):
    """The data keys of a recipe. Those down to `test_split_size` are TRL's."""

    dataset_name: str | None = option(None, "A Hub id, a URL, or a local file or folder.")
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    datasets: list[Source] = field(default_factory=list, metadata={"help": "A mixture of sources, as in TRL."})
    streaming: bool = False
    test_split_size: int | float | None = option(None, "Hold out this share, or this many rows, of the training data.")
    eval_datasets: dict[str, str | Source] = field(
        default_factory=dict, metadata={"help": "Evaluation sets by name, each with its own metrics."}
    )
    max_eval_samples: int | None = option(None, "Use the first rows of each evaluation set.")
    has_environment: bool = field(default=False, init=False)  # which may show the model any column

    @property
    def hub_dataset(self) -> str | None:
        """`dataset_name`, where it is a Hub id that a model card can link to."""
        name = self.dataset_name or ""
        is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).exists()
        return name if is_hub_id and not self.datasets else None


def load_splits(settings: DataSettings, train: bool, evaluation: bool) -> tuple[Data | None, dict[str, Data]]:
    """Load the training data if `train`, and the evaluation sets by name if `evaluation`."""
    holds_out = settings.test_split_size is not None
    training, sets = None, {}
    if train or (evaluation and (holds_out or len(settings.datasets) > 1)):
        training, copies = _load_training(settings, is_for_training=train)
        if holds_out:  # before any row is repeated, or its copies would be on both sides
            kept, held_out = _hold_out(training, settings.test_split_size, settings.has_environment)
            training, sets["test"] = training.select(kept), training.select(held_out)
            copies = None if copies is None else copies[kept]
        if copies is not None:
            training = training.select(np.repeat(np.arange(len(copies)), copies))
    if not evaluation:
        return training, {}
    for name, source in settings.eval_datasets.items():
        if name in sets:
            raise UserError(f"eval_datasets cannot have a set named {name!r}: test_split_size makes one of that name.")
        sets[name] = load_source(Source(source) if isinstance(source, str) else source, "test", settings)
    if not sets:
        source = Source(settings.dataset_name or "", settings.dataset_config)
        if settings.datasets or not settings.dataset_name or source.is_one_file:
            raise UserError(
                "There is no data to evaluate on: set eval_datasets, or hold rows out with test_split_size."
            )
        sets["test"] = load_source(source, settings.dataset_test_split, settings, settings.dataset_streaming)
    sets = {name: _first_rows(data, settings.max_eval_samples, "max_eval_samples") for name, data in sets.items()}
    return training, {name: preprocessing.with_gaps_of(training, data) for name, data in sets.items()}


def _load_training(settings: DataSettings, is_for_training: bool) -> tuple[Data, np.ndarray | None]:
    """Load the training data with each row once. If a mixture repeats rows, also return each row's count."""
    streaming = settings.streaming or settings.dataset_streaming
    if not settings.datasets:
        if not settings.dataset_name:
            raise UserError("There is no training data: set dataset_name or datasets.")
        source = Source(settings.dataset_name, settings.dataset_config)
        return load_source(source, settings.dataset_train_split, settings, streaming), None
    if settings.dataset_name:
        logger.warning("dataset_name is ignored, because the recipe also has datasets.")
    parts = [load_source(source, "train", settings, streaming) for source in settings.datasets]
    if not (counts := _rows_by_fraction(parts, settings.datasets)):
        return _mix(parts), None
    if is_for_training and counts != [*map(len, parts)]:
        uses = [
            f"{count:,} from the {len(part):,} rows of {source.path}"
            + (", which are repeated" if count > len(part) else ", whose others are left out" * (count < len(part)))
            for part, source, count in zip(parts, settings.datasets, counts, strict=True)
        ]
        logger.warning(f"By the fractions of datasets, an epoch has {sum(counts):,} prompts: {'; '.join(uses)}.")
    used = [(part.take(min(count, len(part))), count) for part, count in zip(parts, counts, strict=True) if count]
    copies = np.concatenate([np.bincount(np.arange(count) % len(part)) for part, count in used])
    return _mix([part for part, _ in used]), copies if copies.max() > 1 else None


def _hold_out(data: Data, size: float | None, has_environment: bool) -> tuple[list[int], list[int]]:
    """Split the row numbers into those to train on and those to hold out, with all rows of a prompt on one side.

    `size` is a share or a count of rows, which the last held-out prompt may exceed.
    """
    if not isinstance(data, Dataset):
        raise UserError("test_split_size needs data with a length. With streaming, use eval_datasets.")
    try:
        parts = Dataset.from_dict({"row": range(len(data))}).train_test_split(test_size=size, seed=_SPLIT_SEED)
    except ValueError as error:
        raise UserError(f"test_split_size: {first_line(error)}") from None
    prompts = [preprocessing.prompt_identity(row, has_environment) for row in preprocessing.rows_of(data)]
    counts = Counter(prompts)
    held_out: set[str] = set()
    lacking = len(parts["test"])
    for row in parts["test"]["row"][:]:
        if lacking > 0 and prompts[row] not in held_out:
            held_out.add(prompts[row])
            lacking -= counts[prompts[row]]
    if len(held_out) == len(counts):
        raise UserError(f"test_split_size leaves nothing to train on: the data has {len(counts):,} different prompts.")
    order = [*parts["test"]["row"][:], *parts["train"]["row"][:]]
    return [row for row in order if prompts[row] not in held_out], [row for row in order if prompts[row] in held_out]


def _rows_by_fraction(parts: list[Any], sources: list[Source]) -> list[int] | None:
    """Count each source's prompts in an epoch, which has every row of the source with the largest fraction."""
    fractions = [source.fraction for source in sources if source.fraction is not None]
    if not fractions:
        return None
    if not isinstance(parts[0], Dataset):
        raise UserError("A fraction needs data with a length. With streaming, take each fraction out of datasets.")
    if len(fractions) < len(parts) or min(fractions) < 0 or not any(fractions):
        raise UserError("Give every entry of datasets a fraction of 0 or more, or give none of them one.")
    largest, rows = max(zip(fractions, map(len, parts), strict=True))
    return [round(rows / largest * fraction) for fraction in fractions]


def _mix(parts: list[Any]) -> Data:
    """Concatenate `parts`, with one spelling and one type for each column."""
    if len({isinstance(next(iter(part))["prompt"], str) for part in parts}) > 1:
        raise UserError("Some of the datasets have plain prompts and some have messages. Set chat_prompts to true.")
    # Each part gets the others' spellings of its columns, or `Answer` and `answer` would both have gaps.
    columns = [*map(preprocessing.column_names, parts)]
    told_apart = {key for names in columns for key, count in Counter(map(column_key, names)).items() if count > 1}
    wanted = dict.fromkeys(name for names in columns for name in names if column_key(name) not in told_apart)
    parts = [with_spellings(part, wanted) for part in parts]
    retyped = _columns_of_differing_types(parts) if isinstance(parts[0], Dataset) else {}
    try:
        mixed = concatenate_datasets([with_constants(part, dict.fromkeys(retyped)) for part in parts])
    except ValueError as error:
        raise UserError(f"The datasets cannot be mixed: {first_line(error)} Choose their columns.") from None
    if isinstance(mixed, Dataset) or all(part.features == mixed.features for part in parts):
        return with_columns(mixed, retyped, "datasets")
    # `datasets` leaves the gaps of later streams unfilled where the first one has every column.
    gaps = dict.fromkeys(mixed.features)
    return mixed.map(lambda row: gaps | dict(row), features=mixed.features)


def _columns_of_differing_types(parts: list[Dataset]) -> dict[str, list[Any]]:
    """Collect the values of each column whose type differs between the parts, such as verl's `extra_info`."""
    return {
        name: [value for part in parts for value in (part[name] if name in part.features else [None] * len(part))]
        for name in dict.fromkeys(name for part in parts for name in part.column_names)
        if len({repr(part.features[name]) for part in parts if name in part.features}) > 1
    }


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
    label = redact_urls(source.path)
    dataset, places = _load_rows(source, source.split or split, options, streaming)
    if source.columns is not None:
        dataset = with_spellings(dataset, source.columns)
        if missing := sorted(set(source.columns) - set(dataset.column_names or source.columns)):
            raise UserError(f"{label} has no column {missing[0]!r}. Its columns: {dataset.column_names}.")
        dataset = dataset.select_columns(source.columns)
    dataset = _first_rows(dataset, source.limit, f"The limit of {label}")
    if preprocess := source.preprocess or options.preprocess:
        function = user_code.find(preprocess, options.folder, "preprocess")
        dataset, places = apply_preprocess(dataset, function, label, places)
    dataset = to_prompt_layout(dataset, options, label, places)
    if source.data_source is not None:
        dataset = with_constants(dataset, {"data_source": source.data_source})
    dataset = with_spellings(dataset, ["data_source"])
    return dataset.to_iterable_dataset() if streaming and isinstance(dataset, Dataset) else dataset


def _first_rows(dataset: Data, count: int | None, setting: str) -> Data:
    if count is None:
        return dataset
    if count < 1:
        raise UserError(f"{setting} must be 1 or more, not {count}.")
    return dataset.take(min(count, len(dataset)) if isinstance(dataset, Dataset) else count)


def _load_rows(source: Source, split: str, options: PromptOptions, streaming: bool) -> tuple[Data, Places]:
    """Load a split as it is stored. Text files go through our own reader, which keeps values as they were written."""
    if source.path == _BUILT_IN:
        return Dataset.from_list(tool_call_rows(split)), None
    if not (files := _find_files(source, split)):
        return _load_with_datasets(source, split, streaming), None
    part = "".join(split.partition("[")[1:])  # as in "train[:512]"
    if part and source.is_one_file:
        logger.info(f"{source.path} has no splits, so {part} is ignored. See limit and test_split_size.")
        part = ""
    if set(files.values()) == {".parquet"}:
        for path in files:
            next(read_rows(path, suffix=".parquet"))  # raises if the file is broken or empty
        # Through `datasets`, so that a large file stays on disk and images stay images.
        return _load_with_datasets(Source("parquet", data_files=[*map(str, files)]), f"train{part}", streaming), None
    expected = {*PROMPT_SOURCES, column_key(options.prompt_column or "prompt")}
    rows = [
        (f"{path.name}, {place}" if len(files) > 1 else place, record)
        for path, suffix in files.items()
        for place, record in read_rows(path, expected, suffix)
    ]
    try:
        (wanted,) = datasets.ReadInstruction.from_spec(f"train{part}").to_absolute({"train": len(rows)})
    except ValueError:
        raise UserError(f"{part} is not a part of a split, such as [:512] or [10%:].") from None
    rows = rows[wanted.from_ : wanted.to]
    names = dict.fromkeys(name for _, record in rows for name in record)
    columns = {name: [record.get(name) for _, record in rows] for name in names}
    return preprocessing.dataset_from_columns(columns, source.path), [place for place, _ in rows]


def _load_with_datasets(source: Source, split: str, streaming: bool) -> Data:
    try:
        if _is_saved_dataset(Path(source.path)):
            saved = datasets.load_from_disk(source.path)
            return saved[split] if isinstance(saved, dict) else saved
        return datasets.load_dataset(
            source.path, source.name, source.data_dir, source.data_files, split, streaming=streaming
        )
    except Exception as error:  # the Hub client, fsspec and Arrow each raise their own kinds
        wrapped = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        cause = first_line(wrapped or error)
        raise UserError(f"Cannot load split {split!r} of the data set {source.path!r}: {cause}") from safe_cause(error)


def _find_files(source: Source, split: str) -> Files:
    """Find the files of `split`, downloading those that are given by URL.

    There are none where `datasets` has to find them: on the Hub, by a folder's card, or in a format that we don't read.
    """
    name = source.path
    path = Path(name).expanduser()
    if name in _BUILDERS:
        return _files_of_split(Path(source.data_dir or "."), source, split, default_suffix=f".{name}")
    if _is_url(name):
        if (suffix := _suffix_of(name)) is None:
            raise UserError(f"The format of {name} is not known. It must end in one of {', '.join(SUFFIXES)}.")
        return {_local_copy(name): suffix}
    if path.is_dir():
        card = path / "README.md"
        has_configs = card.is_file() and b"\nconfigs:" in card.read_bytes() and not source.data_files
        if has_configs or _is_saved_dataset(path):
            return {}
        return _files_of_split(path / (source.data_dir or ""), source, split)
    if "*" in name and not path.is_file():
        return _files_of_split(Path(), Source(name, data_files=str(path).replace("[", "[[]")), "train")
    is_local = path.is_file() or file_format(name) or name.startswith((".", "/", "~"))
    return {path: file_format(name)} if is_local else {}


def _files_of_split(folder: Path, source: Source, split: str, default_suffix: str | None = None) -> Files:
    """Match a split's files in `folder` as `datasets` does. `default_suffix` is the format of a name like rows.txt."""
    if not (spec := re.fullmatch(r"(\w+)(\[[^]]*\])?", split)):  # such as "train+test"
        return {}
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
    names = names if source.data_files else _one_format_each(names)
    suffixes = {name: _suffix_of(name) or default_suffix for name in names if not name.lower().endswith(_ARCHIVES)}
    if len(suffixes) < len(set(names)) or not all(suffixes.values()):
        return {}
    if len(suffixes) > 1:
        logger.info(f"Split {spec[1]!r} of {source.path} is {', '.join(Path(name).name for name in suffixes)}.")
    return {_local_copy(name): suffix for name, suffix in suffixes.items()}


def _one_format_each(names: list[str]) -> list[str]:
    """Keep the files that we read, in one format each: train.csv beside train.parquet is the same rows twice."""
    chosen: dict[str, str] = {}
    for suffix in SUFFIXES:
        for name in (name for name in names if file_format(name) == suffix):
            if (first := chosen.setdefault(name[: name.lower().rindex(suffix)], name)) != name:
                logger.warning(f"{name} is not read, since {Path(first).name} is beside it.")
    return [name for name in names if name in chosen.values()]


def _is_saved_dataset(folder: Path) -> bool:
    """Whether `folder` was written by `save_to_disk` of `datasets`."""
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://", "hf://"))


def _suffix_of(name: str) -> str | None:
    return file_format(urlsplit(name).path if _is_url(name) else name)


def _local_copy(name: str) -> Path:
    try:
        return Path(datasets.DownloadManager().download_and_extract(name) if _is_url(name) else name)
    except Exception as error:  # each protocol raises its own kinds
        raise UserError(f"Cannot download {name}: {first_line(error)}") from None


# The quickstart's task: turn a one-line request into a tool call.
_CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Madrid", "Dublin", "Vienna", "Seoul", "Prague", "Boston", "Delhi", "Rome"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_REQUESTS = {
    "weather": ["Check the weather in {city} on {day}.", "I am in {other}. What is {day}'s weather in {city}?"],
    "hotel": ["Find a hotel in {city} for {day}.", "After {other}, I need a hotel on {day} in {city}."],
    "flight": ["Get a flight to {city} on {day}.", "I want a {day} flight from {other} to {city}."],
    "taxi": ["Call a taxi in {city} on {day}.", "On {day} I need a taxi in {city}, not in {other}."],
}
_HELD_OUT_SHARE = 0.2


def tool_call_rows(split: str) -> list[Row]:
    """Generate the quickstart's "train" or "test" split, the same on every machine. No call occurs in both."""
    if split not in ("train", "test"):
        raise UserError(f"{_BUILT_IN} has the splits 'train' and 'test', not {split!r}.")
    rng = random.Random(0)
    calls = list(product(_REQUESTS, _CITIES, _DAYS))
    rng.shuffle(calls)
    rows = [_tool_call_row(tool, city, day, rng) for tool, city, day in calls]
    held_out = round(len(rows) * _HELD_OUT_SHARE)
    return rows[:held_out] if split == "test" else rows[held_out:]


def _tool_call(thought: str, tool: str, city: str, day: str) -> str:
    call = json.dumps({"name": tool, "parameters": {"city": city, "day": day}})
    return f"<think>{thought}</think>\n<tool_call>\n{call}\n</tool_call>"


def _tool_call_row(tool: str, city: str, day: str, rng: random.Random) -> Row:
    other = rng.choice([name for name in _CITIES if name != city])
    return {
        "prompt": [
            {"role": "system", "content": f"Think, then call one tool: {', '.join(_REQUESTS)}."},
            {"role": "user", "content": "Check the weather in Paris on Friday."},
            {"role": "assistant", "content": _tool_call("I need the weather tool.", "weather", "Paris", "Friday")},
            {"role": "user", "content": rng.choice(_REQUESTS[tool]).format(city=city, day=day, other=other)},
        ],
        "ground_truth": _tool_call("", tool, city, day),
    }
