"""What rewards are given, in TRL's terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

Message = dict[str, Any]
Prompt = str | list[Message]
Completion = str | list[Message]
RewardFunc = Callable[..., Any]  # keywords in, one score a completion out; may be async
Scores = list[float | None]  # one a rollout; None is a missing reward

FROM_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class Rollouts:
    """Rollouts that are yet to be scored. Every list has one item a rollout."""

    prompts: list[Prompt]
    completions: list[Completion]
    completion_ids: list[list[int]]
    columns: Mapping[str, list[Any]]  # the other columns of the data

    @classmethod
    def of_rows(
        cls, rows: Sequence[Mapping[str, Any]], completions: Sequence[Completion], completion_ids: Sequence[list[int]]
    ) -> Self:
        """From each rollout's row of the data, which has its "prompt"."""
        columns = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
        return cls([row["prompt"] for row in rows], list(completions), list(completion_ids), columns)

    def as_keywords(self) -> dict[str, list[Any]]:
        """The keywords that describe these rollouts to a reward."""
        own: dict[str, Any] = {
            "prompts": self.prompts,
            "completions": self.completions,
            "completion_ids": self.completion_ids,
        }
        return {**self.columns, **own}
