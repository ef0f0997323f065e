"""Reads logged rollouts into a reward matrix with groups. Texts stay on disk until a few are asked for."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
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
_OTHER_MARK = {",": ".", ".": ","}
_LONGEST_NUMBER = 400


@dataclass
class RolloutTable:
    """The rewards, groups and steps of N logged rollouts, and the files in which their texts lie."""

    files: list[Path]
    header_hints: set[str]
    group_columns: list[str] = field(default_factory=list)
    reward_names: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the columns that might have been rewards
    rewards: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (N, M)
    groups: np.ndarray = field(default_factory=lambda: np.empty(0))  # (N,) numbered from 0
    steps: np.ndarray = field(default_factory=lambda: np.empty(0))  # (N,) all 0 where the table has none
    failed: np.ndarray | None = None  # (N, M) whether the call has failed, where the table tells
    slices: dict[str, np.ndarray] = field(default_factory=dict)  # by column that a goal has `per`, the (N,) names

    def fetch(self, indices: Collection[int]) -> dict[int, tuple[str, dict[str, Any]]]:
        """Read whole rows again by their index, each with its file and its place there."""
        rows = ((path, *each) for path in self.files for each in read_rows(path, self.header_hints, warn=logger.debug))
        numbered = enumerate(islice(rows, max(indices, default=-1) + 1))
        return {index: (f"{path}, {place}", row) for index, (path, place, row) in numbered if index in indices}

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
    rows = (row for path in files for _, row in read_rows(path, hints))
    sample = list(islice(rows, _ROWS_SAMPLED))
    columns = list(dict.fromkeys(name for row in sample for name in row))
    source = str(files[0] if len(files) == 1 else files[0].parent)
    step = find_column(columns, "step") or find_column(columns, "global_step")
    failures = find_column(columns, FAILED_REWARDS)
    table.group_columns = _group_columns(columns, group_by, step, source)
    chosen = [_required_column(columns, name, source) for name in reward_columns or []]
    reader = SliceReader(goals or {})
    reader.check_columns(columns, f"table {source}")
    slice_columns = list(reader.spellings(columns).values())
    texts = [name for name in columns if not _is_numeric(row.get(name) for row in sample)]

    def may_be_reward(name: str) -> bool:
        is_known = _NOT_REWARDS.fullmatch(column_key(name)) and name not in (goals or ())
        return not is_known and name not in (*table.group_columns, *slice_columns)

    cells: dict[str, list[Any]] = {}
    keys: list[int] = []
    for part in chain([sample], iter(lambda: list(islice(rows, _ROWS_SAMPLED)), [])):  # by columns, which is faster
        for name in dict.fromkeys(chain.from_iterable(part)):  # JSON rows may leave out a reward that does not apply
            is_candidate = not chosen and name not in texts and may_be_reward(name)
            if name not in cells and (is_candidate or name in (*chosen, *slice_columns, step, failures)):
                cells[name] = [None] * len(keys)
        for name, column in cells.items():
            column += [row.get(name) for row in part]
        group_cells = [_group_cells(table, part, name, len(keys)) for name in table.group_columns]
        keys += map(hash, zip(*group_cells, strict=True))
    table.groups = np.unique(keys, return_inverse=True)[1]

    candidates = {name: column for name, column in cells.items() if may_be_reward(name)}
    table.reward_names = list(dict.fromkeys(chosen)) or _infer_rewards(candidates, columns)
    if not 1 <= len(table.reward_names) <= MAX_REWARDS:
        raise UserError(
            f"{source} has {len(table.reward_names)} numeric columns that could be rewards; a report takes 1 to "
            f"{MAX_REWARDS}. Its columns: {excerpt(columns, 400)}. Name the rewards with --rewards."
        )
    used = {*table.reward_names, *slice_columns, *table.group_columns, step}
    table.left_out = [n for n in columns if n not in used and (n not in texts or (not chosen and may_be_reward(n)))]
    mark = decimal or _decimal_mark(cells[name] for name in table.reward_names)
    table.rewards = np.stack([_to_numbers(table, name, cells[name], mark) for name in table.reward_names], axis=1)
    table.failed = _failure_matrix(table, failures, cells[failures], {*columns, *cells}) if failures else None
    of_rows = ({name: cells[name][row] for name in slice_columns} for row in range(len(table.groups)))
    table.slices = {name: np.array(each, object) for name, each in reader.read(of_rows, f"table {source}").items()}
    table.steps = np.zeros(len(table.groups))
    with suppress(UserError):  # steps that are no numbers still tell groups apart, but have no order to plot
        table.steps = _to_numbers(table, step, cells[step], ".") if step else table.steps
    return table


def _infer_rewards(cells: dict[str, list[Any]], columns: list[str]) -> list[str]:
    """Choose the numeric columns as rewards, except one such as `total` beside two or more others."""
    starts = {name: list(islice(filterfalse(_is_missing, column), _ROWS_SAMPLED)) for name, column in cells.items()}
    names = [name for name, start in starts.items() if start and _is_numeric(start)]
    is_verls = find_column(columns, "input") and find_column(columns, "output")  # its "score" is the sum
    parts = [name for name in names if column_key(name) not in ((*_SUMS, "score") if is_verls else _SUMS)]
    return parts if len(parts) >= 2 else names


def _failure_matrix(table: RolloutTable, column: str, cells: Sequence[Any], columns: Set[str]) -> np.ndarray | None:
    """Parse the `failed_rewards` column into (N, M) flags. Returns None if a cell names an unknown reward."""
    keys = [column_key(name) for name in table.reward_names]
    known = {"", *keys, *map(column_key, columns)}
    failed = np.zeros((len(cells), len(keys)), dtype=bool)
    for index, cell in enumerate(cells):
        if not cell or _is_missing(cell):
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


def _group_cells(table: RolloutTable, rows: list[dict[str, Any]], column: str, first_index: int) -> list[str]:
    """Read the cells of a grouping column as normalized text."""
    cells = [row.get(column) for row in rows]
    texts = [cell if isinstance(cell, str) else "" if cell is None else repr(cell) for cell in cells]
    parts = [unicodedata.normalize("NFKC", text).strip() for text in texts]  # one é or space, however typed
    if "" in parts:
        raise table.error_at(first_index + parts.index(""), column, "is empty, so the row has no group")
    return parts


def _is_numeric(cells: Iterable[Any]) -> bool:
    """Whether most cells are numbers. Stray ones are then reported, so that no reward goes missing unnoticed."""
    present = list(filterfalse(_is_missing, cells))
    return 2 * sum(map(_looks_numeric, present)) >= len(present)


def _normalized(cell: str) -> str:
    text = cell.lower().strip().translate(_SPELLING)
    return f"-{text[1:-1]}" if text.startswith("(") and text.endswith(")") else text  # the accountants' minus


def _is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and _normalized(cell) in _MISSING)


def _looks_numeric(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, int | float)
    return len(cell) < _LONGEST_NUMBER and (
        (text := _normalized(cell)) in _TRUTH_VALUES or bool(_NUMBER.fullmatch(text))
    )


def _decimal_mark(columns: Iterable[list[Any]]) -> str | None:
    """Infer the decimal mark. Returns None where the only commas are ambiguous, as in `1,234`."""
    texts = [cell for cells in columns for cell in cells if isinstance(cell, str)]
    if not any("," in cell for cell in texts):
        return "."
    for mark, other in _OTHER_MARK.items():
        numbers = (_normalized(cell).rstrip("%") for cell in texts if mark in cell and _looks_numeric(cell))
        if any(text.rfind(mark) > text.rfind(other) and not _THOUSANDS[mark].fullmatch(text) for text in numbers):
            return mark
    return None


def _to_numbers(table: RolloutTable, column: str, cells: list[Any], mark: str | None) -> np.ndarray:
    """Parse a column's cells, with NaN for a missing one. The first that is no finite number is an error."""
    values = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            values[row] = _to_number(cell, mark)
        except (TypeError, ValueError, OverflowError) as error:
            problem = str(error) if isinstance(error, UserError) else "is not a number"
            raise table.error_at(row, column, problem) from None
    if np.isinf(values).any():
        raise table.error_at(int(np.isinf(values).argmax()), column, "is infinite")
    return values


def _to_number(cell: Any, mark: str | None) -> float:
    if not isinstance(cell, str):
        return math.nan if cell is None else float(cell)
    if mark != ",":
        with suppress(ValueError):  # nearly all cells are plain numbers
            return float(cell)
    if (text := _normalized(cell)) in _MISSING or text in _TRUTH_VALUES:
        return _TRUTH_VALUES.get(text, math.nan)
    if not _NUMBER.fullmatch(text):
        raise ValueError
    if mark is None and "," in text:
        raise UserError("may have a decimal comma or a thousands separator. Say which with --decimal")
    mark = mark or "."
    whole, point, fraction = text.removesuffix("%").partition(mark)
    if _OTHER_MARK[mark] in whole and not _THOUSANDS[_OTHER_MARK[mark]].fullmatch(whole):
        raise UserError(f"does not have the decimal mark {mark!r} of the other cells")
    value = float(whole.replace(_OTHER_MARK[mark], "") + ("." if point else "") + fraction)
    return value / 100 if text.endswith("%") else value


def unscored_shares(
    table: RolloutTable, source: LoggedRollouts, first_step: float = -math.inf
) -> dict[str, float | None]:
    """Compute each reward's share of calls, from `first_step` on, that have failed and left no score.

    A share is None where values are missing and nothing records why.
    """
    rows = ~(table.steps < first_step)
    shares: dict[str, float | None] = {}
    for column, name in enumerate(table.reward_names):
        is_missing = np.isnan(table.rewards[rows, column])
        if not is_missing.any():
            shares[name] = 0.0
        elif table.failed is not None:
            unscored = int((table.failed[rows, column] & is_missing).sum())
            shares[name] = unscored / max(unscored + int((~is_missing).sum()), 1)
        else:
            shares[name] = _from_the_log(source.history, name, first_step, table.steps[rows][is_missing].max())
    return shares


def _from_the_log(history: Sequence[Entry], reward: str, first_step: float, last_missing: float) -> float | None:
    """The share of unscored calls that a run's log records, or None if the log ends before the missing values do."""
    prefix = f"rewards/{reward}"
    entries = [entry for entry in history if f"{prefix}/failed" in entry]
    if history and not entries:  # a failure of this reward would have stopped the run
        return 0.0
    if any(shares := [LoggedReward.of(entry, prefix).unscored for entry in entries if entry["step"] >= first_step]):
        return fmean(shares)
    is_logged = any(entry["step"] >= last_missing for entry in history)  # a stopped run's tables outlast its log
    return 0.0 if is_logged else None
