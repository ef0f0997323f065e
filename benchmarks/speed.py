"""Times one optimizer step of ours and of two baselines, in turn: python -m benchmarks.speed --help"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import families
from benchmarks.step import DTYPE, ON_GPU, measure_apart
from benchmarks.workloads import Workload, build_workloads


def load_model(options: argparse.Namespace, work: Workload) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not options.random_weights and not work.family:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE), tokenizer
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        if work.family and not (work.family == "dense" and options.random_weights):
            longer = {"max_position_embeddings": 16_384} if max(map(len, work.prompts)) > 1500 else {}
            return families.build(work.family, tokenizer, DTYPE, **longer)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=DTYPE)
        return families.with_default_kernels(model), tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--random_weights", action="store_true", help="take only the model's config and tokenizer, for all dense work"
    )
    parser.add_argument("--rlla", help="RLLA-4K's test.parquet; default: made-up prompts of its lengths")
    parser.add_argument("--alpaca", help="a file of Alpaca prompts; default: made-up prompts of its lengths")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the prompts of a step")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=4, help="per_device_train_batch_size, for every arm")
    parser.add_argument("--token_budget", type=int, help="for ours")
    parser.add_argument("--only", nargs="+", metavar="WORK", help="keys of build_workloads, such as rlla or moe")
    options = parser.parse_args()
    workloads = build_workloads(
        AutoTokenizer.from_pretrained(options.model), options.rlla, options.alpaca, options.scale
    )

    given = (partial(load_model, options), options.batch_size, options.token_budget)
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.model} in {DTYPE} on {device}, torch {torch.__version__}; median (range) of {options.repeats}\n")
    print(
        "| Work | Arm | Seconds | Ours is | Decoding | Tokens in the update | Of the prefix tree | Peak GB |\n"
        + "| --- " * 8
        + "|"
    )
    for name in options.only or workloads:
        work = workloads[name]
        arms = [*(["plain"] if ON_GPU else work.baselines), "ours"]  # on a GPU both baselines do the same work
        orders = [arms[:: (-1) ** repeat] for repeat in range(options.repeats)]
        rounds = [{arm: measure_apart(arm, work, *given) for arm in order} for order in orders]
        ours = statistics.median(each["ours"].seconds for each in rounds)
        for arm in arms:
            seconds, decoding, tokens, peaks = zip(*(each[arm] for each in rounds), strict=True)
            middle = statistics.median(seconds)
            cells = [
                work.title,
                arm,
                f"{middle:.2f} ({min(seconds):.2f}–{max(seconds):.2f})",
                "" if arm == "ours" else f"{middle / ours:.2f}×",
                f"{statistics.median(decoding):.2f}" if work.is_sampled else "",
                f"{tokens[0]:,}",
                f"{tokens[0] / work.least_tokens():.2f}×",
                f"{max(peaks):.2f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
