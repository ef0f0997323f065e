"""API-Bank (Li et al.) as ToolRL has processed it: its rows, and how a completion of one is scored."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.data.tables import read_rows
from gd2po_trl.evaluation import intervals
from gd2po_trl.rewards.builtin.tool_calling import length_score, parse_json, tool_call_lines

LEVELS = (1, 2, 3)
CONTEXT_TOKENS = 4096
_TAGS = ("think", "tool_call", "response")
_ROWS_NAMED = 8

Place = tuple[int, int]  # level, and index from 0


@dataclass(frozen=True)
class Question:
    """One row of API-Bank: the chat so far, and the tool call that is the right answer."""

    messages: list[dict[str, str]]
    answer: dict[str, Any]


def load_questions(folder: Path) -> dict[Place, Question]:
    """Read the questions of all three levels from ToolRL's files in `folder`."""
    questions = {}
    for level in LEVELS:
        path = folder / f"level-{level}-api_processed.json"
        for index, (place, row) in enumerate(read_rows(path)):
            answer = row.get("answer")
            answer = answer[0] if isinstance(answer, list) and answer else answer
            if not all(isinstance(row.get(role), str) for role in ("system", "user")):
                raise UserError(f"{path}, {place}: 'system' and 'user' must be text. Its keys: {list(row)}.")
            if not isinstance(answer, dict) or not {"name", "parameters"} <= answer.keys():
                raise UserError(f"{path}, {place}: 'answer' must be a call with a name and parameters.")
            questions[level, index] = Question([{"role": r, "content": row[r]} for r in ("system", "user")], answer)
    return questions


def read_completions(path: Path, wanted: Collection[Place], existing: Collection[Place]) -> dict[Place, str]:
    """Read exactly one completion for each `wanted` row from a file. Other `existing` rows are passed over."""
    found = []
    for place, row in read_rows(
        path, expected=["completion"], suffix=None if path.suffix in (".csv", ".tsv") else ".jsonl"
    ):
        level, index = (
            re.fullmatch(r"(?:level-)?(\d{1,9})(?:\.0)?", str(row.get(key)).strip()) for key in ("level", "index")
        )
        if not level or not index or not isinstance(row.get("completion"), str):
            raise UserError(f"{path}, {place}: a row needs a level, an index and a completion's text: {excerpt(row)}.")
        found.append(((int(level[1]), int(index[1])), row["completion"]))
    counts = Counter(row_id for row_id, _ in found)
    problems = {
        "missing": [row_id for row_id in wanted if row_id not in counts],
        "repeated": [row_id for row_id, count in counts.items() if count > 1],
        "not in the data (index counts from 0)": [row_id for row_id in counts if row_id not in existing],
    }
    if any(problems.values()):
        listed = (f"{len(rows)} {problem}: {_name_rows(rows)}" for problem, rows in problems.items() if rows)
        raise UserError(f"{path} must have one completion for each row. {'. '.join(listed)}.")
    return {row_id: text for row_id, text in found if row_id in wanted}


def _name_rows(rows: list[Place]) -> str:
    names = [f"level {level} index {index}" for level, index in rows[:_ROWS_NAMED]]
    return ", ".join(names) + (", …" if len(rows) > _ROWS_NAMED else "")


def is_correct(completion: str, answer: dict[str, Any]) -> bool:
    """Whether any tool call in the completion has the answer's name and exactly its parameters."""
    for call in map(parse_json, tool_call_lines(completion) or []):
        if not isinstance(call, dict):
            continue
        if "name" not in call or "parameters" not in call:  # bare parameters count for the right name
            call = {"name": answer["name"], "parameters": call}
        if call["name"] == answer["name"] and call["parameters"] == answer["parameters"]:
            return True
    return False


def is_well_formed(completion: str) -> bool:
    """Whether a think block precedes a tool call, a response, or both in that order. Looser than training's reward."""
    places = []
    for tag in _TAGS:
        marks = (f"<{tag}>", f"</{tag}>")
        counts = [completion.count(mark) for mark in marks]
        if counts == [1, 1]:
            places += [completion.index(mark) for mark in marks]
        elif counts != [0, 0] or tag == "think":
            return False
    return len(places) > 2 and places == sorted(places)


def think_length(completion: str) -> float:
    """The length score of the completion's think block, or 0 where that is missing or not closed."""
    thought, closed, _ = completion.partition("<think>")[2].partition("</think>")
    return length_score(thought) if closed else 0.0


def scores(completion: str, question: Question) -> dict[str, float]:
    return {
        "accuracy": float(is_correct(completion, question.answer)),
        "format": float(is_well_formed(completion)),
        "length": think_length(completion),
    }


def estimates(scored: Collection[dict[str, float]]) -> dict[str, intervals.Estimate]:
    """The mean of each score over the completions, with its confidence interval."""
    kinds = {"accuracy": intervals.share, "format": intervals.share, "length": intervals.mean}
    return {name: estimate([each[name] for each in scored]) for name, estimate in kinds.items()}
