"""A policy over a few fixed answers, trained through the real pipeline. It needs no model, and a run takes a moment."""

import json

import torch

from gd2po_trl.pipeline.advantage_pipeline import AdvantagePipeline, BatchContext
from gd2po_trl.rewards.scorer import ScoredBatch
from tests.support import runs


def train(answers, goals, steps=100, rate=0.1, logits=None, prompts=8, group_size=8, noise=0.0, seed=0):
    """`answers` has each reward's value for each answer. Returns the pipeline, and the true means at the end."""
    generator = torch.Generator().manual_seed(seed)
    names = list(answers)
    table = torch.tensor(list(answers.values()), dtype=torch.float64).T
    logits = torch.tensor(logits or [0.0] * len(table), dtype=torch.float64)
    pipeline = AdvantagePipeline(runs.config(reward_goals=goals, lr_scheduler_type="linear"), names)
    size = prompts * group_size
    for step in range(steps):
        chances = logits.softmax(0)
        chosen = torch.multinomial(chances, size, replacement=True, generator=generator)
        rewards = table[chosen] + noise * torch.randn(size, len(names), generator=generator, dtype=torch.float64)
        batch = ScoredBatch(names, rewards, torch.ones(size), [None] * size)
        context = BatchContext(group_size, step, torch.ones(len(names)), max_steps=steps)
        advantages = pipeline.estimate(batch, context).result.advantages
        logits += rate * (1 - step / steps) * advantages @ (torch.eye(len(table))[chosen] - chances) / size
        for part in pipeline.stateful_parts.values() if step % 10 == 0 else ():  # as if the run were resumed
            part.load_state_dict(json.loads(json.dumps(part.state_dict())))
    return pipeline, dict(zip(names, (logits.softmax(0) @ table).tolist(), strict=True))
