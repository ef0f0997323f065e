"""Refuses prompts that end in an unfinished assistant turn, where the model could not continue it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from datasets import Dataset

from gd2po_trl.common.messages import UserError, excerpt
from gd2po_trl.common.rows import prefill_of
from gd2po_trl.data.preprocessing import Data


def checked_for_prefills(dataset: Data, obstacle: str) -> Data:
    """`dataset`, once no prompt has a prefill. A stream is checked as it is read.

    `obstacle` ends the sentence "… cannot be continued", as in "by the async trainer".
    """
    if "prompt" not in (first := next(iter(dataset))):  # an environment writes them
        return dataset
    _refuse(obstacle, [first["prompt"]])
    if not isinstance(dataset, Dataset):
        return dataset.filter(partial(_is_finished, obstacle), input_columns="prompt")
    if dataset.format["type"] != "custom":  # a transform may be costly, and differ each time
        _refuse(obstacle, dataset["prompt"])
    return dataset


def refuse_prefills_beside(prompts: list[Any], has_environment: bool) -> None:
    """Refuse a batch's prefills if it also has environments or images."""
    if has_environment:
        _refuse("with an environment, whose observation is added to the last turn", prompts)
    contents = (turn.get("content") for prompt in prompts for turn in prompt)
    if any(block.get("type") == "image" for content in contents if isinstance(content, list) for block in content):
        _refuse("in a batch with images", prompts)


def _is_finished(obstacle: str, prompt: Any) -> bool:
    _refuse(obstacle, [prompt])
    return True


def _refuse(obstacle: str, prompts: Iterable[Any]) -> None:
    for prompt in prompts:
        if (prefill := prefill_of(prompt)) is not None:
            raise UserError(
                f"A prompt ends in an unfinished assistant turn, {excerpt(prefill)}, which cannot be continued "
                f"{obstacle}. End each prompt with the user's turn."
            )
