"""Turns the common layouts of prompt data into TRL's, which has a `prompt` column."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import IterableDataset

from gd2po_trl.common.messages import UserError, excerpt, suggest
from gd2po_trl.common.rows import matching_columns
from gd2po_trl.data.preprocessing import Data, row_place, with_columns

Row = dict[str, Any]
Messages = list[dict[str, Any]]

PROMPT_SOURCES = ("prompt", "instruction", "question", "chosen", "messages", "conversations")
_TURN = re.compile(r"\n\n(Human|Assistant):")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_ONE_NUMBER = re.compile(r"[^\d,(\[{]*[1-9]\d{0,2}(,\d{3})+(\.\d+)?[^\d,]*")  # perhaps with a sign or a unit
_BATCH_ROWS = 8192
_LOOKS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
# A quoted text, which stays as it is, or one of the things that numpy adds to Python's own spelling.
_NUMPY_SPELLING = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?P<gap>(?<=\})\s+(?=\{))|\b(?:array|np\.\w+)(?=\()|,\s*dtype=\w+"""
)


@dataclass(frozen=True)
class PromptOptions:
    """The recipe's settings for turning a source's rows into prompts."""

    column: str | None = None
    as_chat: bool = False
    system_prompt: str | None = None
    preprocess: str | None = None
    folder: Path = Path()  # where the file of `preprocess` is looked for, after the working directory


@dataclass(frozen=True)
class _Layout:
    reads: list[str]
    convert: Callable[[Row], Row]  # to the columns that it adds or replaces


def to_prompt_layout(dataset: Data, options: PromptOptions, source: str, places: Sequence[str] | None = None) -> Data:
    """Give `dataset` TRL's `prompt` column, and `ground_truth` where its layout has one. Other columns stay."""
    first = next(iter(dataset), None)
    columns = list(dataset.column_names or first or [])
    if first is None:
        raise UserError(f"{source} has no rows. Its columns: {columns}.")
    layout = _detect_layout(columns, options, source)

    def convert(row: Row, index: int) -> Row:
        try:
            converted = layout.convert(row)
            return {**converted, "prompt": _checked_prompt(converted["prompt"], options)}
        except UserError as error:
            raise UserError(f"{source}, {row_place(places, index)}: {error}") from None

    if isinstance(dataset, IterableDataset):
        return dataset.map(convert, with_indices=True)
    originals = [
        dict(zip(batch, values, strict=True))
        for batch in dataset.select_columns(list(dict.fromkeys(layout.reads))).iter(_BATCH_ROWS)
        for values in zip(*batch.values(), strict=True)
    ]
    rows = [convert(row, index) for index, row in enumerate(originals)]
    is_plain = [isinstance(row["prompt"], str) for row in rows]
    if len(set(is_plain)) > 1:
        index = is_plain.index(not is_plain[0])
        raise UserError(
            f"{source}, {row_place(places, index)}: some prompts are plain text and some are "
            "messages. Set chat_prompts to true to make a user message of each plain one."
        )
    changed = {
        name: [row[name] for row in rows]
        for name in rows[0]
        if any(new[name] is not old.get(name) for new, old in zip(rows, originals, strict=True))
    }
    return with_columns(dataset, changed, source)


def _detect_layout(columns: list[str], options: PromptOptions, source: str) -> _Layout:
    def find(name: str) -> str | None:
        matches = matching_columns(name, columns)
        if len(matches) > 1:
            raise UserError(f"{source} has the columns {matches}, any of which could be {name!r}. Rename them.")
        return matches[0] if matches else None

    prompt = _prompt_layout(find, options.column)
    if prompt is None:
        wanted = options.column or "prompt"
        raise UserError(
            f"{source} has no {wanted!r} column. Its columns: {columns}.{suggest(wanted, columns)} "
            "prompt_column names the one that holds the prompts."
        )
    if truth := find("ground_truth") or find("reward_model.ground_truth"):
        return _Layout([*prompt.reads, truth], lambda row: {**prompt.convert(row), "ground_truth": row[truth]})
    if verl := find("reward_model"):
        extra = list(filter(None, [find("extra_info")]))

        def convert(row: Row) -> Row:
            mappings = {name: _parse_mapping(row[name], name) for name in (verl, *extra)}
            truth = mappings[verl].get("ground_truth") if isinstance(mappings[verl], dict) else None
            return {**prompt.convert(row), **mappings, "ground_truth": truth}

        return _Layout([*prompt.reads, verl, *extra], convert)
    return prompt


def _prompt_layout(find: Callable[[str], str | None], chosen_column: str | None) -> _Layout | None:
    if column := find(chosen_column or "prompt"):
        is_pku = find("response_0") and find("response_1")
        return _Layout([column], lambda row: {"prompt": _as_chat(row[column]) if is_pku else row[column]})
    if chosen_column:
        return None
    if instruction := find("instruction"):  # Alpaca
        extra = find("input")
        reads = [instruction, extra] if extra else [instruction]
        return _Layout(reads, lambda row: {"prompt": _alpaca(row[instruction], row.get(extra) if extra else None)})
    if (question := find("question")) and (answer := find("answer")):  # GSM8K
        names = ["ground_truth"] if find("solution") else ["ground_truth", "solution"]
        return _Layout(
            [question, answer],
            lambda row: {"prompt": _as_chat(row[question]), **dict.fromkeys(names, _final_answer(row[answer]))},
        )
    if dialogue := find("chosen") or find("messages"):  # HH-RLHF, or a whole conversation
        return _Layout([dialogue], lambda row: {"prompt": _without_last_reply(row[dialogue])})
    if turns := find("conversations"):  # ShareGPT
        return _Layout([turns], lambda row: {"prompt": _without_last_reply(_from_sharegpt(row[turns]))})
    return None


def _as_chat(prompt: Any) -> Any:
    prompt = _parse_messages(prompt)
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

    turns = _parse_messages(turns)
    return [message(turn) for turn in turns] if isinstance(turns, list) else turns


def _without_last_reply(dialogue: Any) -> Any:
    dialogue = _parse_messages(dialogue)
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


def _parse_mapping(cell: Any, name: str) -> Any:
    return parse_cell(cell, name) if isinstance(cell, str) and re.match(r"""\s*\{\s*["'}]""", cell) else cell


def _parse_messages(prompt: Any) -> Any:
    is_serialized = isinstance(prompt, str) and _LOOKS_LIKE_MESSAGES.match(prompt)
    return parse_cell(prompt, "the prompt") if is_serialized else prompt


def _checked_prompt(prompt: Any, options: PromptOptions) -> str | Messages:
    prompt = _as_chat(prompt) if options.as_chat or options.system_prompt else _parse_messages(prompt)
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


def parse_cell(text: str, what: str) -> Any:
    """Parse a cell that holds JSON or a printed Python value. `what` names the cell in the error."""
    for parse in (json.loads, _parse_printed):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f"{what} begins like JSON but is not valid JSON: {excerpt(text)}.")


def _parse_printed(text: str) -> Any:
    """Parse a value as pandas prints it. A list that came from parquet is an array, printed without commas."""
    return ast.literal_eval(_NUMPY_SPELLING.sub(lambda match: match["text"] or ("," if match["gap"] else ""), text))
