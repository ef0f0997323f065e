"""Reads the entries of a trainer's log."""

import re
from typing import Any

from transformers import TrainerState, TrainingArguments

_REWARD_MEAN = re.compile(r"(?:eval_(?:(.*?)_)??)?rewards/(.+)/mean")


def reward_means(logs: dict[str, Any]) -> dict[tuple[str, str], float]:
    """The mean rewards of one log entry, by evaluation set ("" for none) and reward."""
    matches = ((_REWARD_MEAN.fullmatch(key), value) for key, value in logs.items() if value is not None)
    return {(match[1] or "", match[2]): value for match, value in matches if match}


def is_evaluation(logs: dict[str, Any]) -> bool:
    return any(key.startswith("eval_") for key in logs)


def history_of_final_model(args: TrainingArguments, state: TrainerState) -> list[dict[str, Any]]:
    """The log up to the step whose weights a finished run is left with."""
    best = re.search(r"checkpoint-(\d+)$", state.best_model_checkpoint or "") if args.load_best_model_at_end else None
    return [entry for entry in state.log_history if best is None or entry["step"] <= int(best[1])]
