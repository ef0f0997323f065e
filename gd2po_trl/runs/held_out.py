"""Each held-out prompt's mean rewards, which a run keeps so that it can be compared with another prompt by prompt."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from gd2po_trl.formats import stamped, unstamped
from gd2po_trl.messages import UserError
from gd2po_trl.runs.checkpoints import read_json

FOLDER = "held_out"


class PromptScores(NamedTuple):
    prompts: list[str]  # digests, so that no prompt's text is stored
    rewards: dict[str, list[float | None]]  # one value a prompt


def scores_file(run: Path, prefix: str, step: int, log_before: Sequence[Mapping[str, float]]) -> Path:
    """`prefix` is that of the evaluation's metrics, such as "eval" or "eval_gsm8k". It may come again at one step."""
    repeats = sum(entry.get("step") == step and f"{prefix}_runtime" in entry for entry in log_before)
    return run / FOLDER / f"{quote(prefix, safe='')}_{step:05d}{f'.{repeats + 1}' * bool(repeats)}.json"


def write_scores(path: Path, scores: PromptScores) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(stamped(scores._asdict())) + "\n", encoding="utf-8")
    draft.replace(path)


def read_scores(path: Path) -> PromptScores | None:
    if not path.is_file():
        return None
    content = unstamped(read_json(path) or {}, path)
    try:
        prompts = [str(prompt) for prompt in content["prompts"]]
        rewards = {
            name: [None if value is None else float(value) for _, value in zip(prompts, values, strict=True)]
            for name, values in content["rewards"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{path} is damaged. Without it, the run is compared by its logged means.") from None
    return PromptScores(prompts, rewards)


def without_nan(values: Sequence[float]) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values]
