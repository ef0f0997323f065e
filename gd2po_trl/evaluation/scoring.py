"""Calls rewards outside a trainer, with the arguments that a trainer would give them."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import trange
from transformers import TrainerState

from gd2po_trl.rewards.guard import RewardGuard

_ROLLOUTS_A_CALL = 64


def score_completions(
    funcs: Sequence[Any], names: Sequence[str], rows: Sequence[dict[str, Any]], texts: Sequence[str],
    tokens: Sequence[list[int]], when: str,
) -> torch.Tensor:  # fmt: skip
    """(N, M), with NaN for a missing reward. `rows` has each completion's row of the data."""
    scores = []
    with asyncio.Runner() as runner:  # one loop for all calls, since a reward may keep a client that is bound to it
        for start in trange(0, len(rows), _ROLLOUTS_A_CALL, desc="Scoring", leave=False):
            part = slice(start, start + _ROLLOUTS_A_CALL)
            arguments = _arguments(rows[part], texts[part], tokens[part])
            guard = RewardGuard(names, arguments["prompts"], when)
            outputs = [func(**arguments) for func in guard.wrap(funcs)]
            outputs = [runner.run(output) if inspect.iscoroutine(output) else output for output in outputs]
            scores.append(torch.tensor([[torch.nan if v is None else v for v in output] for output in outputs]).T)
            guard.raise_on_every_process(scores[-1])
    return torch.cat(scores).double()


def _arguments(rows: Sequence[dict[str, Any]], texts: Sequence[str], tokens: Sequence[list[int]]) -> dict[str, Any]:
    is_chat = not isinstance(rows[0]["prompt"], str)
    return {
        **{name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")},
        "prompts": [row["prompt"] for row in rows],
        "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
        "completion_ids": list(tokens),
        "trainer_state": TrainerState(),
        "log_extra": lambda column, values: None,
        "log_metric": lambda name, value: None,
    }
