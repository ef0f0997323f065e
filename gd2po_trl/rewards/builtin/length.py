"""The length of a completion, as something to bound."""

from collections.abc import Sequence
from typing import Any


def completion_length(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
    """Count each completion's tokens, with its end token and tool results. Give it `at_most`, or a negative weight."""
    return [float(len(ids)) for ids in completion_ids]
