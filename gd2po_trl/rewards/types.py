"""What rewards are given, in TRL's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]
Completion = str | list[Message]
RewardFunc = Callable[..., Any]  # keywords in, one score a completion out; may be async
Scores = list[float | None]


@dataclass(frozen=True)
class Rollout:
    row: dict[str, Any]  # of the data, with its "prompt"
    completion: Completion
    completion_ids: list[int]


def as_columns(rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
    """The keywords that describe `rollouts` to a reward."""
    further = (name for name in rollouts[0].row if name not in ("prompt", "completion"))
    return {
        **{name: [rollout.row[name] for rollout in rollouts] for name in further},
        "prompts": [rollout.row["prompt"] for rollout in rollouts],
        "completions": [rollout.completion for rollout in rollouts],
        "completion_ids": [rollout.completion_ids for rollout in rollouts],
    }
