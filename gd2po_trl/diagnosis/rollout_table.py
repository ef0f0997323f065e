"""Reads logged rollouts into a reward matrix with groups. Texts stay on disk until a few are asked for."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from gd2po_trl.common.messages import UserError, excerpt, logger, suggest
from gd2po_trl.common.rows import column_key
from gd2po_trl.data.tables import read_rows
from gd2po_trl.goals.goal import Goal
from gd2po_trl.goals.slices import SliceReader
from gd2po_trl.runs.stored_run import FAILED_REWARDS, Entry, LoggedReward, LoggedRollouts

MAX_REWARDS = 64
_ROWS_SAMPLED = 2000  # to tell columns of text from those of numbers
_NOT_REWARDS = re.compile(
    r"advantages?|kept|keep|snr|(global_)?step|epoch|group|prompt|completion|input|output|response|seed|rank|row|rollout|sample|#|no\.?|"
    r"(.*_)?(id|idx|index)|unnamed.*|__index_level.*|(completion|prompt|response)_(length|tokens)|num_tokens|"
    rf"time(stamp)?|data_source|ground_truth|gts|answer|solution|{FAILED_REWARDS}"
)
_BETWEEN_NAMES = re.compile(r"""[\[\]'",;]""")  # in a list that a CSV file holds as text
_SUMS = ("reward", "total", "total_reward", "reward_total", "sum")
_MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"}
_TRUTH_VALUES = {
    **dict.fromkeys(["true", "yes", "pass", "passed", "correct", "wahr", "ja", "vrai", "oui"], 1.0),
    **dict.fromkeys(["false", "no", "fail", "failed", "incorrect", "wrong", "falsch", "nein", "faux", "non"], 0.0),
}
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?%?|[-+]?inf(?:inity)?")
_SPELLING = str.maketrans({"−": "-", " ": None, "\u00a0": None, "\u202f": None, "'": None, "’": None})
_THOUSANDS = {".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+"), ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")}
_OTHER_MARK = {".": ",", ",": "."}
_LONGEST_NUMBER = 400


@dataclass
class RolloutTable:
    """The rewards, groups and steps of N logged rollouts, and the files in which their texts lie."""

    files: list[Path]
    header_hints: set[str]
    file_starts: list[int] = field(default_factory=list)
    group_columns: list[str] = field(default_factory=list)
    reward_names: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # numeric columns that are not taken as rewards
    labels: list[str] = field(default_factory=list)  # text columns with two values, which may be meant as rewards
    rewards: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (N, M)
    groups: np.ndarray = field(default_factory=lambda: np.empty(0))  # (N,) numbered from 0
    steps: np.ndarray | None = None  # (N,)
    failed: np.ndarray | None = None  # (N, M) whether the call has failed, where the table tells
    slices: dict[str, np.ndarray] = field(default_factory=dict)  # by column that a goal has `per`, the (N,) names

    def scan(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of all files, and note the index at which each file starts."""
        count = 0
        for path in self.files:
            self.file_starts.append(count)
            for _, row in read_rows(path, self.header_hints):
                count += 1
                yield row

    def fetch(self, indices: Sequence[int]) -> dict[int, tuple[str, dict[str, Any]]]:
        """Read whole rows again by their index, each with its file and its place there."""
        by_file: dict[int, list[int]] = {}
        for index in sorted(indices):
            by_file.setdefault(bisect_right(self.file_starts, index) - 1, []).append(index)
        found = {}
        for number, wanted in by_file.items():
            path = self.files[number]
            start = self.file_starts[number]
            rows = read_rows(path, self.header_hints, only={index - start for index in wanted})
            found.update({index: (f"{path}, {place}", row) for index, (place, row) in zip(wanted, rows, strict=True)})
        return found

    def error_at(self, index: int, column: str, problem: str) -> UserError:
        """The error for a bad cell, which names its file, its place and its value."""
        place, row = self.fetch([index])[index]
        return UserError(f"{place}: {excerpt(row.get(column))} in column {column!r} {problem}.")


def read_rollouts(
    files: list[Path],
    reward_columns: Sequence[str] | None,
    group_by: Sequence[str] | None,
    decimal: str | None,
    goals: Mapping[str, Goal] | None = None,
) -> RolloutTable:
    """Read tables of rollouts, and infer the columns of rewards and groups where they are not given.

    A column with one of the `goals` is a reward even if its name, such as "rank", usually means something else.
    """
    hints = {"group", "group_id", "prompt", "input", *map(column_key, [*(group_by or []), *(reward_columns or [])])}
    table = RolloutTable(files, hints)
    rows = table.scan()
    sample = list(islice(rows, _ROWS_SAMPLED))
    columns = list(dict.fromkeys(name for row in sample for name in row))
    source = str(files[0] if len(files) == 1 else files[0].parent)
    step = find_column(columns, "step") or find_column(columns, "global_step")
    table.group_columns = _group_columns(columns, group_by, step, source)
    chosen = [_required_column(columns, name, source) for name in reward_columns or []]
    texts = {name for name in columns if not _may_be_numeric([row.get(name) for row in sample])}
    known = {name for name in columns if _NOT_REWARDS.fullmatch(column_key(name))} - {*(goals or ())}
    reader = SliceReader(goals or {})
    reader.check_columns(columns, f"table {source}")
    slice_cells: dict[str, list[Any]] = {name: [] for name in reader.spellings(columns).values()}
    known |= {*table.group_columns, *slice_cells}
    cells: dict[str, list[Any]] = {name: [] for name in chosen or (n for n in columns if n not in texts | known)}
    step_cells: list[Any] = []
    keys: list[int] = []
    seen = set(columns)
    failures = find_column(columns, FAILED_REWARDS)
    failure_cells: list[Any] = []

    count = 0
    for part in chain([sample], iter(lambda: list(islice(rows, _ROWS_SAMPLED)), [])):  # by columns, which is faster
        for row in () if chosen or seen.issuperset(chain.from_iterable(part)) else part:
            # JSON rows may leave out a reward that does not apply.
            new = [name for name in row if name not in seen and not _NOT_REWARDS.fullmatch(column_key(name))]
            cells.update({name: [None] * count for name in new if _may_be_numeric([row[name]])})
            seen.update(row)
        for name, column in (*cells.items(), *slice_cells.items(), (step, step_cells), (failures, failure_cells)):
            column += [row.get(name) for row in part] if name else ()
        keys += map(hash, zip(*(_group_parts(table, part, name, count) for name in table.group_columns), strict=True))
        count += len(part)

    if not chosen:
        is_verls = bool(find_column(columns, "input") and find_column(columns, "output"))  # its "score" is their sum
        present = {name: column for name, column in cells.items() if not all(map(is_missing, column))}
        cells = _without_sums(present, (*_SUMS, "score") if is_verls else _SUMS)
        table.labels = [name for name in columns if name in texts - known and _has_two_values(sample, name)]
    table.left_out = [
        name for name in columns if name not in {*texts, *cells, *slice_cells, *table.group_columns, step}
    ]
    if not 1 <= len(cells) <= MAX_REWARDS:
        raise UserError(
            f"{source} has {len(cells)} numeric columns that could be rewards; a report takes 1 to {MAX_REWARDS}. "
            f"Its columns: {excerpt(columns, 400)}. Name the rewards with --rewards."
        )
    table.reward_names = list(cells)
    table.rewards = _reward_matrix(table, cells, decimal)
    table.failed = _failure_matrix(table, failures, failure_cells, seen) if failures else None
    of_rows = (dict(zip(slice_cells, each, strict=True)) for each in zip(*slice_cells.values(), strict=True))
    table.slices = {
        name: np.array(each, dtype=object) for name, each in reader.read(of_rows, f"table {source}").items()
    }
    table.groups = np.unique(np.array(keys), return_inverse=True)[1]
    try:
        table.steps = to_numbers(step_cells, ".") if step else None
    except BadCell:  # such steps still tell groups apart, but have no order to plot
        table.steps = None
    return table


def _failure_matrix(table: RolloutTable, column: str, cells: Sequence[Any], columns: Set[str]) -> np.ndarray | None:
    """(N, M) whether each cell of `column` names each reward, or None where a cell names what is no column."""
    keys = [column_key(name) for name in table.reward_names]
    known = {"", *keys, *map(column_key, columns)}
    failed = np.zeros((len(cells), len(keys)), dtype=bool)
    for index, cell in enumerate(cells):
        if not cell or is_missing(cell):
            continue
        named = set(map(column_key, cell if isinstance(cell, list) else _BETWEEN_NAMES.split(str(cell))))
        if not named <= known:  # a misspelt reward would pass for one that does not apply
            logger.warning(table.error_at(index, column, "is no list of rewards, so that column is not used"))
            return None
        failed[index] = [key in named for key in keys]
    return failed


def find_column(columns: Sequence[str], name: str) -> str | None:
    """The column called `name`, or else one that only spells it differently, or None."""
    return name if name in columns else next((c for c in columns if column_key(c) == column_key(name)), None)


def _required_column(columns: Sequence[str], name: str, source: str) -> str:
    if found := find_column(columns, name):
        return found
    raise UserError(f"{source} has no column {name!r}.{suggest(name, columns)} Its columns: {list(columns)}.")


def _group_columns(columns: list[str], given: Sequence[str] | None, step: str | None, source: str) -> list[str]:
    if given:
        return [_required_column(columns, name, source) for name in given]
    for name in ("group", "group_id", "prompt", "prompt_id", "input"):
        if found := find_column(columns, name):
            return [found] if step is None else [step, found]
    raise UserError(f"{source} has no 'group' or 'prompt' column. Its columns: {columns}. Name one with --group_by.")


def _group_parts(table: RolloutTable, rows: list[dict[str, Any]], column: str, first_index: int) -> list[str]:
    """The cells of one of the columns that tell the groups apart, as text."""
    cells = [row.get(column) for row in rows]
    texts = [cell if isinstance(cell, str) else "" if cell is None else repr(cell) for cell in cells]
    parts = [unicodedata.normalize("NFKC", text).strip() for text in texts]  # one é or space, however typed
    if "" in parts:
        raise table.error_at(first_index + parts.index(""), column, "is empty, so the row has no group")
    return parts


def _may_be_numeric(cells: list[Any]) -> bool:
    """Whether most cells are numbers. Stray ones are then reported, so that no reward goes missing unnoticed."""
    present = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(looks_numeric, present)) >= len(present)


def _has_two_values(rows: list[dict[str, Any]], name: str) -> bool:
    return len({str(row.get(name)) for row in rows if not is_missing(row.get(name))}) == 2


def _without_sums(cells: dict[str, list[Any]], sums: Sequence[str]) -> dict[str, list[Any]]:
    parts = {name: column for name, column in cells.items() if column_key(name) not in sums}
    return parts if len(parts) >= 2 else cells


def _reward_matrix(table: RolloutTable, cells: dict[str, list[Any]], decimal: str | None) -> np.ndarray:
    mark = decimal or decimal_mark(cells.values())
    parsed = []
    for name, column in cells.items():
        try:
            parsed.append(to_numbers(column, mark))
        except BadCell as cell:
            raise table.error_at(cell.row, name, cell.problem) from None
    return np.stack(parsed, axis=1)


class BadCell(Exception):
    """A cell cannot be read as a number. `problem` completes a sentence about the cell."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


def _normalized(cell: str) -> str:
    text = cell.lower().strip().translate(_SPELLING)
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text  # the accountants' minus


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and _normalized(cell) in _MISSING)


def looks_numeric(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return len(cell) < _LONGEST_NUMBER and (
        _normalized(cell) in _TRUTH_VALUES or bool(_NUMBER.fullmatch(_normalized(cell)))
    )


def decimal_mark(columns: Iterable[list[Any]]) -> str | None:
    """The cells' decimal mark, or None when they have commas and none of them shows what a comma means."""
    has_comma = shows_point = False
    for cells in columns:
        texts = [cell for cell in cells if isinstance(cell, str)]
        with_comma = [cell for cell in texts if "," in cell]
        has_comma = has_comma or bool(with_comma)
        if any(_shows_decimal(cell, ",") for cell in with_comma):
            return ","
        shows_point = shows_point or any(_shows_decimal(cell, ".") for cell in texts if "." in cell)
    return "." if shows_point or not has_comma else None


def _shows_decimal(cell: str, mark: str) -> bool:
    if mark not in cell or not looks_numeric(cell):
        return False
    text = _normalized(cell).rstrip("%")
    return text.rfind(mark) > text.rfind(_OTHER_MARK[mark]) and not _THOUSANDS[mark].fullmatch(text)


def to_numbers(cells: list[Any], mark: str | None) -> np.ndarray:
    """Parse a column's cells, with NaN for a missing one. Raises `BadCell` for the first that is no finite number."""
    with suppress(TypeError, ValueError, OverflowError):  # a column of plain numbers, at once
        if mark != "," and not np.isinf(values := np.fromiter(map(float, cells), float, len(cells))).any():
            return values
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            try:
                values[row] = float(cell) if mark != "," or not isinstance(cell, str) else _parse(row, cell, mark)
            except (TypeError, ValueError):
                values[row] = _parse(row, cell, mark)
        except (ValueError, OverflowError):
            raise BadCell(row, "is not a number") from None
    if np.isinf(values).any():
        raise BadCell(int(np.isinf(values).argmax()), "is infinite")
    return values


def _parse(row: int, cell: Any, mark: str | None) -> float:
    if cell is None:
        return np.nan
    if not isinstance(cell, str):
        raise ValueError
    text = _normalized(cell)
    if text in _MISSING or text in _TRUTH_VALUES:
        return _TRUTH_VALUES.get(text, np.nan)
    if not _NUMBER.fullmatch(text):
        raise ValueError
    if mark is None and "," in text:
        raise BadCell(row, "may have a decimal comma or a thousands separator. Say which with --decimal")
    mark = mark or "."
    whole, point, fraction = text.removesuffix("%").partition(mark)
    if _OTHER_MARK[mark] in whole and not _THOUSANDS[_OTHER_MARK[mark]].fullmatch(whole):
        raise BadCell(row, f"does not have the decimal mark {mark!r} of the other cells")
    value = float(whole.replace(_OTHER_MARK[mark], "") + ("." if point else "") + fraction)
    return value / 100 if text.endswith("%") else value


def unscored_shares(
    table: RolloutTable, source: LoggedRollouts, first_step: float = -math.inf
) -> dict[str, float | None]:
    """By reward, the share of its calls from `first_step` on that have failed and left no score.

    It is None where values are missing and nothing records why.
    """
    steps = np.zeros(len(table.rewards)) if table.steps is None else table.steps
    rows = ~(steps < first_step)
    shares: dict[str, float | None] = {}
    for column, name in enumerate(table.reward_names):
        is_missing = np.isnan(table.rewards[rows, column])
        if not is_missing.any():
            shares[name] = 0.0
        elif table.failed is not None:
            unscored = int((table.failed[rows, column] & is_missing).sum())
            shares[name] = unscored / max(unscored + int((~is_missing).sum()), 1)
        else:
            shares[name] = _from_the_log(source.history, name, first_step, steps[rows][is_missing].max())
    return shares


def _from_the_log(history: Sequence[Entry], reward: str, first_step: float, last_missing: float) -> float | None:
    prefix = f"rewards/{reward}"
    entries = [entry for entry in history if f"{prefix}/failed" in entry]
    if history and not entries:  # a failure of this reward would have stopped the run
        return 0.0
    if any(shares := [LoggedReward.of(entry, prefix).unscored for entry in entries if entry["step"] >= first_step]):
        return fmean(shares)
    is_logged = any(entry["step"] >= last_missing for entry in history)  # a stopped run's tables outlast its log
    return 0.0 if is_logged else None
