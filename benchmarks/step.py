"""Measures one optimizer step of ours or of a baseline."""

import gc
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workloads import Workload
from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.commands.startup import cpu_has_fast_bfloat16

ON_GPU = torch.cuda.is_available()
# A GPU's first step compiles kernels. On a CPU a step takes too long to throw one away.
STEPS = 2 if ON_GPU else 1
DTYPE = torch.bfloat16 if ON_GPU or cpu_has_fast_bfloat16() else torch.float32

Load = Callable[[Workload], tuple[Any, Any]]  # gives a model, and its tokenizer or processor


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

    def __init__(self, steps: list[Workload], stop: int) -> None:
        self.seconds = self.decoding = 0.0
        self.tokens = self._sampled = 0
        self._steps = steps
        self._lengths = torch.ones(1)  # before the first step, one token is enough
        self._stop = stop

    def count(self, _module: Any, inputs: Any) -> None:
        self.tokens += inputs[0].numel() * torch.is_grad_enabled()

    def __call__(self, _ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._sampled += 1
        if self._sampled == 1:
            self._first_token = time.perf_counter()
        self.decoding = time.perf_counter() - self._first_token
        self._lengths = self._lengths.to(scores.device)
        scores[:, self._stop] = torch.where(self._sampled >= self._lengths, 1e4, -torch.inf)
        return scores

    def on_step_begin(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.tokens = self._sampled = 0
        self._lengths = torch.tensor([*map(len, self._steps[state.global_step].completions)])
        self._start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        if "loss" in logs:
            self.seconds = time.perf_counter() - self._start


def measure(arm: str, work: Workload, load: Load, batch_size: int = 4, token_budget: int | None = None) -> Result:
    """Train a new model for a step of `work`. `token_budget` is for ours, in place of the work's."""
    model, processor = load(work)
    tokenizer = getattr(processor, "tokenizer", processor)
    first, second = work.rewards()
    steps = [work.warm_up()] * (STEPS - 1) + [work]
    distinct = [prompt for each in steps for prompt in each.prompts[:: work.group_size]]
    prompts = Dataset.from_dict({"prompt": tokenizer.batch_decode(distinct)})
    fixed = ({"prompt_ids": each.prompts, "completion_ids": each.completions, "logprobs": None} for each in steps)
    batch_size = work.batch_size or batch_size
    own = {"token_budget": token_budget or work.token_budget} if arm == "ours" else {}
    with tempfile.TemporaryDirectory() as folder:
        args = (GD2POConfig if arm == "ours" else GRPOConfig)(
            output_dir=folder,
            num_generations=work.group_size,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=len(work.prompts) // batch_size,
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
        meter = Meter(steps, tokenizer.eos_token_id)
        trainer = ARMS[arm](
            model,
            [lambda **_: first, lambda **_: second],
            args,
            prompts,
            processing_class=processor,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[meter],
            rollout_func=None if work.is_sampled else lambda *_: next(fixed),
        )
        processors = model._get_logits_processor
        model._get_logits_processor = lambda *a, **k: type(found := processors(*a, **k))([*found, meter])

        def start_up(*_: Any, **__: Any) -> None:
            """Our checks of the model are no part of a step."""
            if arm == "ours":
                trainer._speed_ups.choose()
            if work.is_sampled:
                trainer._generate_single_turn([work.prompts[0][:8]], None, num_generations=1)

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
