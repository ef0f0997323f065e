"""The parts of the GPU checks. Each yields rows of the table: the check, what was measured and wanted, the result."""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from benchmarks.gpu.__main__ import FAIL
from benchmarks.gpu.setup import Size, tokenizer_of, trainer_for
from benchmarks.step import DTYPE, measure_apart
from benchmarks.workloads import Workload, build_workloads

Rows = Iterator[tuple[str, str, str, str]]

_SPEED_GOALS = {"rlla": 3.0, "alpaca": None, "nothing": 0.98, "step": None, "step_uneven": None}


def _result(holds: bool) -> str:
    return "PASS" if holds else FAIL


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that is the same for the last quarter of a batch, so that there is something to skip."""
    return [float(ids[0] % 2) if 4 * row < 3 * len(completion_ids) else 0.0 for row, ids in enumerate(completion_ids)]


class _Gradient(TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        self.value = torch.cat([each.flatten().float() for each in parts])


def _gradient(size: Size, family: str, work: Workload, is_ours: bool, bf16: bool) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(is_ours, size.small_model(family), work, _parity, folder, bf16=bf16)
        trainer.add_callback(recorder := _Gradient())
        trainer.train()
    return recorder.value


def gradients(size: Size) -> Rows:
    """bfloat16 has errors of its own, so ours is held to TRL's, each against TRL's gradient in float32."""
    logging.getLogger("gd2po_trl").addHandler(notices := BufferingHandler(10_000))
    notices.setLevel(logging.WARNING)
    works = {
        "G = 4": size.work(4, 4, 300, (20, 150)),
        # These share so much that attention merges, where it copies the keys of the others.
        "G = 16": size.work(4, 16, 600, (2, 24), token_budget=16_384),
    }
    for family in ("dense", "moe", "hybrid"):
        for title, work in works.items():
            work = replace(work, settings={"router_aux_loss_coef": 0.0} if family == "moe" else {})
            arms = ((False, False), (False, True), (True, True))
            exact, theirs, ours = (_gradient(size, family, work, *arm) for arm in arms)
            errors = _error(ours, exact), _error(theirs, exact)
            measured = "error {:.2%}, and TRL's {:.2%}".format(*errors)
            holds = errors[0] < min(2 * errors[1], 0.3)
            yield f"Gradient in bfloat16: {family}, {title}", measured, "under twice TRL's, and 30%", _result(holds)
    yield _same_samples(size)
    said = [record.getMessage() for record in notices.buffer]
    yield "Fallbacks in those runs", said[0] if said else "none", "none", _result(not said)


def _same_samples(size: Size) -> tuple[str, str, str, str]:
    samples = []

    def record(completion_ids: list[list[int]], **_: Any) -> list[float]:
        samples.append(completion_ids)
        return _parity(completion_ids)

    for is_ours in (False, True):
        model, tokenizer = size.small_model("dense")
        model.generation_config.eos_token_id = list(range(1, 16))  # so that completions end at many lengths
        work = size.work(4, 8, 100, (2, 2), is_sampled=True)
        with tempfile.TemporaryDirectory() as folder:
            trainer_for(is_ours, (model, tokenizer), work, record, folder, bf16=False, max_completion_length=80).train()
    same = sum(theirs == ours for theirs, ours in zip(*samples, strict=True))
    return "Sampling in float32", f"{same} of 32 completions are TRL's", "30 or more", _result(same >= 30)


def memory(size: Size) -> Rows:
    """Two passes of about 12,000 tokens. With a copy of the keys for each rollout, the first would take 26 GB more."""
    load = partial(size.large_model, 4, DTYPE)
    options = {"drops_half": False, "token_budget": 16_384}
    shared, apart = (
        measure_apart("ours", work, load).peak
        for work in (size.work(1, 256, 4096, (32, 32), **options), size.work(1, 8, 4096, (1024, 1024), **options))
    )
    check = "Peak memory: 256 rollouts of 32 tokens after one prompt of 4,096, in 4 layers of an 8B"
    measured = f"{shared:.1f} GB, and {apart:.1f} GB for 8 rollouts of 1,024"
    yield check, measured, "at most 1.25 times that", _result(shared <= 1.25 * apart)


def resume(size: Size) -> Rows:
    """A GPU adds gradients up in no fixed order, so the runs agree only nearly."""
    work = size.work(4, 4, 100, (20, 60))
    settings = {"bf16": True, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-3}
    settings |= {"adam_epsilon": 1e-2}  # so that an update follows the gradient's size, and not just its sign

    def weights(model: torch.nn.Module) -> Tensor:
        return torch.cat([p.detach().flatten() for p in model.parameters()])

    start = weights(size.small_model("dense")[0])
    changes = []
    with tempfile.TemporaryDirectory() as folder:
        for name, checkpoint in (("unbroken", None), ("resumed", f"{folder}/unbroken/checkpoint-2")):
            trainer = trainer_for(True, size.small_model("dense"), work, _parity, f"{folder}/{name}", **settings)
            trainer.train(checkpoint)
            changes.append(weights(trainer.model) - start)
    error = _error(changes[1], changes[0])
    yield "Resuming at step 2 of 4", f"the weights' change differs by {error:.2%}", "under 3%", _result(error < 0.03)


def speed(size: Size) -> Rows:
    """Random weights in the shape of an 8B Llama, with LoRA."""
    load = partial(size.large_model, 32, DTYPE)
    works = build_workloads(
        tokenizer_of(512 if size.is_tiny else 20_000), None, None, 1 if size.is_tiny else 4, size.shrink
    )
    for name, goal in _SPEED_GOALS.items():
        theirs, ours = (measure_apart(arm, works[name], load) for arm in ("plain", "ours"))
        ratio = theirs.seconds / ours.seconds
        measured = "{:.2f}×: {}, and TRL {}".format(
            ratio, *(f"{r.seconds:.2f} s in {r.peak:.1f} GB" for r in (ours, theirs))
        )
        result = "" if goal is None else "goal reached" if ratio >= goal else "goal missed"
        yield works[name].title, measured, "" if goal is None else f"{goal:g}× TRL's speed", result


def main() -> None:
    parts = {part.__name__: part for part in (gradients, memory, resume, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("report", type=Path, help="gets a line of JSON for each row, as soon as it is known")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    for row in parts[options.part](Size(options.tiny)):
        with options.report.open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
