"""Turns rows into TRL's layout, which has a `prompt` column: by the user's `preprocess`, and from common layouts."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datasets import IterableDataset

from gd2po_trl.common.messages import RewardError, UserError, excerpt, suggest
from gd2po_trl.common.rows import matching_columns
from gd2po_trl.config import option
from gd2po_trl.data.preprocessing import Data, Places, Row, RowChange, change_rows, column_names

Messages = list[dict[str, Any]]
Layout = Callable[[Row], Row]  # from a row to the columns that it adds or replaces
FindColumn = Callable[[str], str | None]  # from a name to the column that spells it, if there is one

PROMPT_SOURCES = ("prompt", "instruction", "question", "chosen", "messages", "conversations")
_TURN = re.compile(r"\n\n(Human|Assistant):")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_ONE_NUMBER = re.compile(r"[^\d,(\[{]*[1-9]\d{0,2}(,\d{3})+(\.\d+)?[^\d,]*")  # perhaps with a sign or a unit
_LOOKS_LIKE_A_MAPPING = re.compile(r"""\s*\{\s*["'}]""")
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
# A quoted text, which stays as it is, or one of the things that numpy adds to Python's own spelling.
_NUMPY_SPELLING = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<gap>(?<=\})\s+(?=\{))|\b(?:array|np\.\w+)(?=\()|,\s*dtype=\w+"""
)


@dataclass
class PromptOptions:
    """The recipe keys that turn a source's rows into prompts."""

    prompt_column: str | None = option(None, "The column that holds the prompts.")
    chat_prompts: bool = option(False, "Make a user message of each plain prompt, so that the chat template applies.")
    system_prompt: str | None = option(None, "Added to each prompt that has none.")
    preprocess: str | None = option(None, "file.py:function, from a row to its new columns, or to None to drop it.")
    folder: Path = field(default=Path(), init=False)  # of the recipe, where the file of `preprocess` may be


def apply_preprocess(dataset: Data, preprocess: RowChange, source: str, places: Places) -> tuple[Data, Places]:
    """Apply the user's `preprocess` to each row. Returns the new data set, and the places of its rows."""

    def checked(row: Row) -> Mapping[str, Any] | None:
        try:
            result = preprocess(row)
        except Exception as error:
            raise RewardError(f"preprocess raised {type(error).__name__}: {error}") from error
        if not isinstance(result, Mapping | None):
            raise UserError(f"preprocess must return a dict of columns, or None; not {excerpt(result)}.")
        return result

    dataset, places = change_rows(dataset, checked, source, places)
    if places == []:
        raise UserError(f"preprocess returned None for every row of {source}. It has to return the new columns.")
    return dataset, places


def to_prompt_layout(dataset: Data, options: PromptOptions, source: str, places: Places = None) -> Data:
    """Give `dataset` TRL's `prompt` column, and `ground_truth` where its layout has one. Other columns stay."""
    columns = column_names(dataset)
    if next(iter(dataset), None) is None:
        raise UserError(f"{source} has no rows. Its columns: {columns}.")
    needed: set[str] = set()
    kinds: set[type] = set()  # of the prompts so far

    def find(name: str) -> str | None:
        matches = matching_columns(name, columns)
        if len(matches) > 1:
            raise UserError(f"{source} has the columns {matches}, any of which could be {name!r}. Rename them.")
        needed.update(matches)
        return matches[0] if matches else None

    if (prompt_of := _prompt_layout(find, options.prompt_column)) is None:
        wanted = options.prompt_column or "prompt"
        raise UserError(
            f"{source} has no {wanted!r} column. Its columns: {columns}.{suggest(wanted, columns)} "
            "prompt_column names the one that holds the prompts."
        )
    truth_of = _truth_layout(find)

    def convert(row: Row) -> Row:
        new = prompt_of(row) | truth_of(row)
        new["prompt"] = _checked_prompt(new["prompt"], options)
        kinds.add(type(new["prompt"]))
        if len(kinds) > 1:
            raise UserError("some prompts are plain text and some are messages. Set chat_prompts to true.")
        if isinstance(dataset, IterableDataset):
            return new
        return {name: value for name, value in new.items() if value is not row.get(name)}  # spares a table's copy

    return change_rows(dataset, convert, source, places, reads=sorted(needed))[0]


def _prompt_layout(find: FindColumn, chosen_column: str | None) -> Layout | None:
    """Choose how a row gets its `prompt`, by the first known layout that fits the columns."""
    if column := find(chosen_column or "prompt"):
        is_pku = find("response_0") and find("response_1")
        return lambda row: {"prompt": _as_chat(row[column]) if is_pku else row[column]}
    if chosen_column:
        return None
    if instruction := find("instruction"):  # Alpaca
        extra = find("input")
        return lambda row: {"prompt": _alpaca(row[instruction], row.get(extra) if extra else None)}
    if (question := find("question")) and (answer := find("answer")):  # GSM8K
        names = ["ground_truth"] if find("solution") else ["ground_truth", "solution"]
        return lambda row: {"prompt": _as_chat(row[question]), **dict.fromkeys(names, _final_answer(row[answer]))}
    if dialogue := find("chosen") or find("messages"):  # HH-RLHF, or a whole conversation
        return lambda row: {"prompt": _without_last_reply(row[dialogue])}
    if turns := find("conversations"):  # ShareGPT
        return lambda row: {"prompt": _without_last_reply(_from_sharegpt(row[turns]))}
    return None


def _truth_layout(find: FindColumn) -> Layout:
    """Choose how a row gets its `ground_truth`: from a column of that name or from verl's `reward_model`."""
    if truth := find("ground_truth") or find("reward_model.ground_truth"):
        return lambda row: {"ground_truth": row[truth]}
    if not (verl := find("reward_model")):
        return lambda _: {}
    names = list(filter(None, [verl, find("extra_info")]))

    def from_verl(row: Row) -> Row:
        cells = {name: _parsed(row[name], _LOOKS_LIKE_A_MAPPING, name) for name in names}
        return cells | {"ground_truth": cells[verl].get("ground_truth") if isinstance(cells[verl], dict) else None}

    return from_verl


def _as_chat(prompt: Any) -> Any:
    prompt = _parsed(prompt)
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and prompt.strip() else prompt


def _alpaca(instruction: Any, task_input: Any) -> Any:
    if isinstance(instruction, str) and instruction.strip() and task_input not in (None, ""):
        instruction = f"{instruction}\n\n{task_input}"
    return _as_chat(instruction)


def _final_answer(answer: Any) -> Any:
    if not isinstance(answer, str) or "####" not in answer:
        return answer
    final = answer.rpartition("####")[2].strip()
    return final.replace(",", "") if _ONE_NUMBER.fullmatch(final) else final


def _from_sharegpt(turns: Any) -> Any:
    def message(turn: Any) -> Any:
        if not isinstance(turn, dict) or not isinstance(turn.get("from"), str):
            return turn
        return {"role": _SHAREGPT_ROLES.get(turn["from"].lower(), turn["from"].lower()), "content": turn.get("value")}

    turns = _parsed(turns)
    return [message(turn) for turn in turns] if isinstance(turns, list) else turns


def _without_last_reply(dialogue: Any) -> Any:
    dialogue = _parsed(dialogue)
    if isinstance(dialogue, str):
        before, *parts = _TURN.split("\n\n" + dialogue.lstrip())
        if before.strip() or not parts:
            raise UserError(f"this is no transcript of 'Human:' and 'Assistant:' turns: {excerpt(dialogue)}.")
        turns: Messages = []
        for speaker, text in zip(parts[::2], parts[1::2], strict=True):
            role = "user" if speaker == "Human" else "assistant"
            if turns and turns[-1]["role"] == role:  # most chat templates want the roles to alternate
                turns[-1]["content"] += f"\n\n{text.strip()}"
            else:
                turns.append({"role": role, "content": text.strip()})
        dialogue = turns
    ends_in_reply = isinstance(dialogue, list) and dialogue and isinstance(dialogue[-1], dict)
    return dialogue[:-1] if ends_in_reply and dialogue[-1].get("role") == "assistant" else dialogue


def _checked_prompt(prompt: Any, options: PromptOptions) -> str | Messages:
    prompt = _as_chat(prompt) if options.chat_prompts or options.system_prompt else _parsed(prompt)
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise UserError("the prompt is empty.")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list):
        raise UserError(f"a prompt must be text or a list of messages, not {excerpt(prompt)}.")
    for message in prompt:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise UserError(f"each message of a prompt needs a 'role' and a 'content': {excerpt(message)}.")
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise UserError(f"the 'content' of a message must be text: {excerpt(message)}.")
    if options.system_prompt and prompt[0]["role"] != "system":
        return [{"role": "system", "content": options.system_prompt}, *prompt]
    return prompt


def _parsed(cell: Any, start: re.Pattern[str] = _LOOKS_LIKE_MESSAGES, what: str = "the prompt") -> Any:
    """Parse a cell as JSON or as a printed Python value, if it is text that begins with `start`."""
    if not isinstance(cell, str) or not start.match(cell):
        return cell
    for parse in (json.loads, _parse_printed):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise UserError(f"{what} begins like JSON but is not valid JSON: {excerpt(cell)}.")


def _parse_printed(text: str) -> Any:
    """Parse a value as pandas prints it. A list that came from parquet is an array, printed without commas."""
    return ast.literal_eval(_NUMPY_SPELLING.sub(lambda match: match["text"] or ("," if match["gap"] else ""), text))
