"""Loads the training data and the evaluation sets that a recipe's data settings describe."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, concatenate_datasets
from numpy.typing import NDArray

from gd2po_trl.common.messages import UserError, first_line, logger
from gd2po_trl.common.rows import column_key
from gd2po_trl.config import option
from gd2po_trl.data.preprocessing import Data, dataset_from_columns, with_gaps_of, with_spellings
from gd2po_trl.data.prompt_formats import PromptOptions
from gd2po_trl.data.sources import Source, first_rows, load_source

_SPLIT_SEED = 0  # not the run's seed, so that every process and every seed holds out the same rows


@dataclass
class DataSettings:
    """The data keys of a recipe. The first eight are TRL's."""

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
    prompt_column: str | None = option(None, "The column that holds the prompts.")
    chat_prompts: bool = option(False, "Make a user message of each plain prompt, so that the chat template applies.")
    system_prompt: str | None = option(None, "Added to each prompt that has none.")
    preprocess: str | None = option(None, "file.py:function, from a row to its new columns, or to None to drop it.")
    folder: Path = field(default=Path(), init=False)  # of the recipe

    @property
    def hub_dataset(self) -> str | None:
        """`dataset_name`, where it is a Hub id that a model card can link to."""
        name = self.dataset_name or ""
        is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", name) and not Path(name).exists()
        return name if is_hub_id and not self.datasets else None

    @property
    def prompt_options(self) -> PromptOptions:
        return PromptOptions(self.prompt_column, self.chat_prompts, self.system_prompt, self.preprocess, self.folder)


def load_splits(settings: DataSettings, train: bool, evaluation: bool) -> tuple[Data | None, dict[str, Data]]:
    """Load the training data if `train`, and the evaluation sets by name if `evaluation`."""
    holds_out = settings.test_split_size is not None
    is_needed = train or (evaluation and (holds_out or len(settings.datasets) > 1))
    training, copies = _load_training(settings, is_for_training=train) if is_needed else (None, None)
    sets: dict[str, Data] = {}
    if training is not None and holds_out:  # before any row is repeated, or its copies would be on both sides
        kept, held_out = _hold_out(training, settings)
        sets["test"] = training.select(held_out)
        training = training.select(kept if copies is None else np.repeat(kept, copies[kept]))
    elif training is not None and copies is not None:
        training = training.select(np.repeat(np.arange(len(copies)), copies))
    if not evaluation:
        return training, {}
    for name, source in settings.eval_datasets.items():
        if name in sets:
            raise UserError(f"eval_datasets cannot have a set named {name!r}: test_split_size makes one of that name.")
        sets[name] = load_source(Source(source) if isinstance(source, str) else source, "test", settings.prompt_options)
    if not sets:
        sets["test"] = _load_test_split(settings)
    if (limit := settings.max_eval_samples) is not None:
        if limit < 1:
            raise UserError(f"max_eval_samples must be 1 or more, not {limit}.")
        sets = {name: first_rows(data, limit) for name, data in sets.items()}
    return training, {name: with_gaps_of(training, data) for name, data in sets.items()}


def _load_training(settings: DataSettings, is_for_training: bool) -> tuple[Data, NDArray[np.int64] | None]:
    """The training data with each row once, and where a mixture repeats some, how often an epoch has each."""
    streaming = settings.streaming or settings.dataset_streaming
    if settings.datasets:
        if settings.dataset_name:
            logger.warning("dataset_name is ignored, because the recipe also has datasets.")
        parts = [load_source(source, "train", settings.prompt_options, streaming) for source in settings.datasets]
        if not (counts := _rows_by_fraction(parts, settings.datasets)):
            return _mix(parts), None
        if is_for_training:
            _tell_of_epoch(parts, settings.datasets, counts)
        used = [(part.take(min(count, len(part))), count) for part, count in zip(parts, counts, strict=True) if count]
        copies = np.concatenate([np.bincount(np.arange(count) % len(part)) for part, count in used])
        return _mix([part for part, _ in used]), copies if copies.max() > 1 else None
    if not settings.dataset_name:
        raise UserError("There is no training data: set dataset_name or datasets.")
    source = Source(settings.dataset_name, settings.dataset_config)
    return load_source(source, settings.dataset_train_split, settings.prompt_options, streaming), None


def _load_test_split(settings: DataSettings) -> Data:
    source = Source(settings.dataset_name or "", settings.dataset_config, split=settings.dataset_test_split)
    if settings.datasets or not settings.dataset_name or source.is_one_file:
        raise UserError("There is no data to evaluate on: set eval_datasets, or hold rows out with test_split_size.")
    return load_source(source, "test", settings.prompt_options, settings.dataset_streaming)


def _hold_out(data: Data, settings: DataSettings) -> tuple[list[int], list[int]]:
    """The numbers of the rows to train on, and of those that `test_split_size` holds out."""
    if not isinstance(data, Dataset):
        raise UserError("test_split_size needs data with a length. With streaming, use eval_datasets.")
    try:
        parts = Dataset.from_dict({"row": range(len(data))}).train_test_split(
            test_size=settings.test_split_size, seed=_SPLIT_SEED
        )
    except ValueError as error:
        raise UserError(f"test_split_size: {first_line(error)}") from None
    return parts["train"]["row"][:], parts["test"]["row"][:]


def _rows_by_fraction(parts: list[Any], sources: list[Source]) -> list[int] | None:
    """Each source's prompts in an epoch: every row of the one with the largest fraction, and the others to match."""
    fractions = [source.fraction for source in sources if source.fraction is not None]
    if not fractions:
        return None
    if not isinstance(parts[0], Dataset):
        raise UserError("A fraction needs data with a length. With streaming, take each fraction out of datasets.")
    if len(fractions) < len(parts) or min(fractions) < 0 or not any(fractions):
        raise UserError("Give every entry of datasets a fraction of 0 or more, or give none of them one.")
    largest, rows = max(zip(fractions, map(len, parts), strict=True))
    return [round(rows / largest * fraction) for fraction in fractions]


def _tell_of_epoch(parts: list[Any], sources: list[Source], counts: list[int]) -> None:
    uses = [
        f"{count:,} from the {len(part):,} rows of {source.path}"
        + (", which are repeated" if count > len(part) else ", whose others are left out" * (count < len(part)))
        for part, source, count in zip(parts, sources, counts, strict=True)
    ]
    if counts != [*map(len, parts)]:
        logger.warning(f"By the fractions of datasets, an epoch has {sum(counts):,} prompts: {'; '.join(uses)}.")


def _mix(parts: list[Any]) -> Data:
    """Concatenate `parts`, with one spelling and one type for each column."""
    if len({isinstance(next(iter(part))["prompt"], str) for part in parts}) > 1:
        raise UserError("Some of the datasets have plain prompts and some have messages. Set chat_prompts to true.")
    parts = _with_common_spellings(parts)
    if isinstance(parts[0], Dataset):
        parts = _with_common_types(parts)
    try:
        mixed = concatenate_datasets(parts)
    except ValueError as error:
        raise UserError(f"The datasets cannot be mixed: {first_line(error)} Choose their columns.") from None
    if isinstance(mixed, Dataset) or all(part.features == mixed.features for part in parts):
        return mixed
    # `datasets` leaves the gaps of later streams unfilled where the first one has every column.
    gaps = dict.fromkeys(mixed.features)
    return mixed.map(lambda row: gaps | dict(row), features=mixed.features)


def _with_common_spellings(parts: list[Data]) -> list[Data]:
    """Give each part the others' spellings of its columns, or `Answer` and `answer` would both have gaps."""
    columns = [part.column_names or list(next(iter(part))) for part in parts]
    told_apart = {key for names in columns for key, count in Counter(map(column_key, names)).items() if count > 1}
    wanted = dict.fromkeys(name for names in columns for name in names if column_key(name) not in told_apart)
    return [with_spellings(part, wanted) for part in parts]


def _with_common_types(parts: list[Dataset]) -> list[Dataset]:
    """Stores a column whose type differs between the parts, such as verl's `extra_info`, in one type for all."""
    names = dict.fromkeys(name for part in parts for name in part.column_names)
    differing = [n for n in names if len({repr(part.features[n]) for part in parts if n in part.features}) > 1]
    if not differing:
        return parts
    values = {
        n: [v for part in parts for v in (part[n] if n in part.features else [None] * len(part))] for n in differing
    }
    joined = dataset_from_columns(values, "datasets")
    unified = []
    for part, stop in zip(parts, accumulate(map(len, parts)), strict=True):
        retyped = joined.select(range(stop - len(part), stop))
        others = part.remove_columns([name for name in differing if name in part.features])
        unified.append(concatenate_datasets([retyped, others], axis=1) if others.column_names else retyped)
    return unified
