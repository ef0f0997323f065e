"""Finds the files of a split, however a recipe names them: by path, URL, folder, list or pattern."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import datasets
from datasets.data_files import DataFilesList, get_data_patterns, sanitize_patterns

from gd2po_trl.data.tables import SUFFIXES, file_format
from gd2po_trl.messages import UserError, first_line, logger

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
