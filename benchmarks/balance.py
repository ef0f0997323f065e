"""How evenly the planner loads simulated processes: python -m benchmarks.balance --help"""

import argparse
import random
import statistics
import time

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.workloads import read_prompts
from gd2po_trl.packing.layout import PackedLayout
from gd2po_trl.packing.planning import Capacity, MemoryModel, Rollout, describe, plan_packed

ROLLOUTS_A_PROCESS, GROUP, MICRO_BATCH, STEPS = 64, 4, 4, 20
SHAPE = {"hidden_size": 2048, "num_hidden_layers": 36, "vocab_size": 151_936}  # of Qwen2.5-3B


def simulate(prompts: list[list[int]], processes: int, budget: int | None, may_move: bool, seed: int) -> list[float]:
    """Of one step: the busiest processes' tokens over the mean, the same of its worst pass, passes, and seconds."""
    rng = random.Random(seed)

    def group() -> list[Rollout]:
        # A last token of its own, since a simulated step has more prompts than the file has.
        prompt = np.array([*rng.choice(prompts), rng.randrange(10**6)])
        return [Rollout(prompt, np.array(rng.choices(range(10**4), k=rng.randint(80, 120))), 0) for _ in range(GROUP)]

    rollouts = [[one for _ in range(ROLLOUTS_A_PROCESS // GROUP) for one in group()] for _ in range(processes)]
    rows = [describe(each, [rng.random() < 0.5 for _ in each]) for each in rollouts]
    memory = MemoryModel.for_model(AutoConfig.for_model("qwen2", **SHAPE), torch.device("cuda"), checkpointing=True)
    start = time.perf_counter()
    plan = plan_packed(rows, Capacity(memory, [r for each in rows for r in each], MICRO_BATCH, budget), False, may_move)
    seconds = time.perf_counter() - start

    def computed(places: list[tuple[int, int]]) -> int:
        sequences = [np.concatenate(rollouts[process][row][:2])[:-1] for process, row in places]
        return PackedLayout.of(sequences, torch.device("cpu")).size if places else 0

    tokens = np.array([[computed(places) for places in side_by_side] for side_by_side in plan])
    return [tokens.max(1).sum() / tokens.mean(1).sum(), (tokens.max(1) / tokens.mean(1)).max(), len(plan), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rlla", help="RLLA-4K's test.parquet; default: made-up prompts of its lengths")
    parser.add_argument("--processes", type=int, default=8)
    options, _ = parser.parse_known_args()  # `make bench` hands it the speed benchmark's too
    rng = random.Random(0)
    prompts = [rng.choices(range(10**4), k=int(rng.lognormvariate(6.75, 0.3))) for _ in range(80)]
    if options.rlla:
        prompts = read_prompts(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), options.rlla)
    print(f"{options.processes} processes, {ROLLOUTS_A_PROCESS} rollouts each, half dropped; mean of {STEPS} steps\n")
    print("| token_budget | Groups move | Busiest over the mean | In the worst pass | Passes | Planning, ms |")
    print("| --- " * 6 + "|")
    for budget in (None, 4096, 32_768):
        for may_move in (False, True):
            steps = [simulate(prompts, options.processes, budget, may_move, seed) for seed in range(STEPS)]
            ratio, worst, passes, seconds = map(statistics.mean, zip(*steps, strict=True))
            print(f"| {budget} | {may_move} | {ratio:.3f}× | {worst:.3f}× | {passes:.1f} | {1000 * seconds:.0f} |")


if __name__ == "__main__":
    main()
