"""Times one optimizer step of ours and of two baselines, in turn: python -m benchmarks.speed --help"""

import argparse
import gc
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import families
from benchmarks.workloads import Workload, build_workloads
from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.commands.startup import cpu_has_fast_bfloat16

ON_GPU = torch.cuda.is_available()
# A GPU's first step compiles kernels. On a CPU a step takes too long to throw one away.
STEPS = 2 if ON_GPU else 1
DTYPE = torch.bfloat16 if ON_GPU or cpu_has_fast_bfloat16() else torch.float32


class FairGRPOTrainer(GRPOTrainer):
    """TRL with its head on the completion tokens only, which is what it does on a GPU."""

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, batch_size: Any = None, **given: Any
    ) -> tuple[Any, Any, Any]:
        def keep_completion(_module: Any, _args: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[:, -logits_to_keep - 1 : -1]

        options = {"fused_lm_head": True} | ({"output_router_logits": True} if given.get("compute_aux_loss") else {})
        outputs = []
        with model.get_base_model().base_model.register_forward_hook(keep_completion), self.accelerator.autocast():
            for ids, mask in zip(*(x.split(batch_size or len(x)) for x in (input_ids, attention_mask)), strict=True):
                labels = ids.masked_fill(mask == 0, -100)[:, -logits_to_keep:]
                outputs.append(model(input_ids=ids, attention_mask=mask, shift_labels=labels, **options))
        log_probs, entropy = (torch.cat([getattr(each, name) for each in outputs]) for name in ("log_probs", "entropy"))
        return log_probs, entropy, outputs[0].aux_loss  # the update comes one micro-batch at a time


ARMS = {"plain": GRPOTrainer, "fair": FairGRPOTrainer, "ours": GD2POTrainer}


class Result(NamedTuple):
    seconds: float  # of a step, with its generation, rewards and log entry
    decoding: float  # the part of those after the prompts were read
    tokens: int  # through the model in the update
    peak: float  # GB


class Meter(TrainerCallback):
    """Measures a step. As a logits processor it also ends each sampled completion at its given length."""

    def __init__(self, lengths: list[int], stop: int) -> None:
        self.seconds = self.decoding = 0.0
        self.tokens = self._sampled = 0
        self._lengths = torch.tensor(lengths)
        self._stop = stop
        self._is_measuring = False

    def count(self, _module: Any, inputs: Any) -> None:
        self.tokens += inputs[0].numel() * torch.is_grad_enabled()

    def __call__(self, _ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._sampled += 1
        if self._sampled == 1:
            self._first_token = time.perf_counter()
        self.decoding = time.perf_counter() - self._first_token
        self._lengths = self._lengths.to(scores.device)
        ends = self._sampled >= (self._lengths if self._is_measuring else self._lengths.new_ones(len(scores)))
        scores[:, self._stop] = torch.where(ends, 1e4, -torch.inf)
        return scores

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.tokens = self._sampled = 0
        self._is_measuring = True
        self._start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        if "loss" in logs:
            self.seconds = time.perf_counter() - self._start


def load_model(work: Workload, tokenizer: Any, options: argparse.Namespace) -> tuple[Any, Any]:
    if not options.random_weights and not work.family:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE), tokenizer
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        if work.family and not (work.family == "dense" and options.random_weights):
            return families.build(work.family, tokenizer, DTYPE)
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=DTYPE), tokenizer


def measure(arm: str, work: Workload, options: argparse.Namespace) -> Result:
    tokenizer, (first, second) = AutoTokenizer.from_pretrained(options.model), work.rewards()
    prompts = Dataset.from_dict({"prompt": tokenizer.batch_decode(work.prompts[:: work.group_size])})
    fixed = {"prompt_ids": work.prompts, "completion_ids": work.completions, "logprobs": None}
    model, processor = load_model(work, tokenizer, options)
    own = {"token_budget": options.token_budget or work.token_budget} if arm == "ours" else {}
    size = options.batch_size
    with tempfile.TemporaryDirectory() as folder:
        args = (GD2POConfig if arm == "ours" else GRPOConfig)(
            output_dir=folder,
            num_generations=work.group_size,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(work.prompts) // size,
            max_steps=STEPS,
            max_completion_length=max(256, *map(len, work.completions)),
            logging_steps=1,
            activation_checkpointing=True,
            multi_objective_aggregation="normalize_then_sum",
            use_cpu=not ON_GPU,
            shuffle_dataset=False,
            bf16=DTYPE is torch.bfloat16,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **work.settings | own,
        )
        meter = Meter([*map(len, work.completions)], tokenizer.eos_token_id)
        trainer = ARMS[arm](
            model,
            [lambda **_: first, lambda **_: second],
            args,
            prompts,
            processing_class=processor,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[meter],
            rollout_func=None if work.is_sampled else lambda *_: fixed,
        )
        processors = model._get_logits_processor
        model._get_logits_processor = lambda *a, **k: type(found := processors(*a, **k))([*found, meter])

        def start_up(*_: Any, **__: Any) -> None:
            """Our checks of the model are no part of a step."""
            if arm == "ours":
                trainer._speed_ups.choose()
            if work.is_sampled:
                trainer._generate_single_turn([work.prompts[0][:8]], None, {})

        meter.on_train_begin = start_up
        trainer.remove_callback(PrinterCallback)
        trainer.model.get_input_embeddings().register_forward_pre_hook(meter.count)
        trainer.train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resident
    return Result(meter.seconds, meter.decoding, meter.tokens, peak / 1e9)


def measure_apart(*arguments: Any) -> Result:
    """So that no arm's peak memory includes another's."""
    if ON_GPU:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        return measure(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure, arguments)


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
        rounds = [{arm: measure_apart(arm, work, options) for arm in order} for order in orders]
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
