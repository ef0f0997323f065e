"""Trains and evaluates on streams of one and of several shards, under a launcher, for test_distributed.py."""

import json
import sys
from pathlib import Path

import torch
from accelerate.utils import gather_object
from datasets import Dataset

from tests.support import runs


def stream(rows, shards):
    numbers = list(range(rows))
    return Dataset.from_dict({"prompt": [f"p{n}" for n in numbers], "n": numbers}).to_iterable_dataset(shards)


def run(model, shards):
    """The rows of each training batch, and the metrics of seven held-out rows. Groups span the processes."""
    batches = []

    def number(n, **_):
        batches.append(gather_object(n))
        return n

    sizes = {"num_generations": 2, "per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    args = runs.config(
        output_dir=f"shards_{shards}", gradient_accumulation_steps=1, max_steps=2, max_completion_length=2, **sizes
    )
    trainer = runs.GD2POTrainer(model, [number], args, stream(24, shards))
    trainer.train()
    return {"batches": list(batches), "held_out": trainer.evaluate(stream(7, shards))}


if __name__ == "__main__":
    results = {shards: run(sys.argv[1], shards) for shards in (1, 4)}
    if torch.distributed.get_rank() == 0:
        Path("streams.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
