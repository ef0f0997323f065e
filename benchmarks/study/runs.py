"""One run of the comparison, with the real trainer. A finished run is read back, not repeated."""

import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from benchmarks.study import plan
from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.commands.startup import load_recipe
from gd2po_trl.commands.wiring import build_trainer
from gd2po_trl.data.splits import load_splits

Result = dict[str, Any]  # see `_result`


class CpuClock(TrainerCallback):
    """A step's CPU seconds, which depend less than wall time on the run beside it."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.process_time() - self._start)


def stored(folder: Path, name: tuple[object, ...], run: Callable[[], Result]) -> Result:
    path = folder / (re.sub(r"[^a-z0-9.]+", "-", " ".join(map(str, name)).lower()) + ".json")
    if not path.exists():
        torch.set_num_threads(1)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(run()))
        draft.replace(path)
    return json.loads(path.read_text())


def toy_run(folder: Path, task: str, arm: str, rate: float, seed: int) -> Result:
    return stored(folder, (task, arm, rate, seed), lambda: train_toy(plan.TASKS[task], plan.ARMS[arm], rate, seed))


def quickstart_run(folder: Path, arm: str, seed: int) -> Result:
    return stored(folder, ("quickstart", arm, seed), lambda: _train_quickstart(plan.QUICKSTART_ARMS[arm], seed))


def _as_reward(score: Callable[[str, str], float]) -> Callable[..., list[float]]:
    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return [score(prompt, text) for prompt, text in zip(prompts, completions, strict=True)]

    reward.__name__ = score.__name__
    return reward


def train_toy(task: plan.Task, arm: dict[str, Any], learning_rate: float, seed: int, steps: int = plan.STEPS) -> Result:
    torch.manual_seed(seed)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([".", *plan.LETTERS])}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=".", pad_token=".")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **shape))
    splits = {name: Dataset.from_dict({"prompt": prompts}) for name, prompts in plan.prompt_splits().items()}
    with tempfile.TemporaryDirectory() as folder:
        args = GD2POConfig(
            output_dir=folder,
            seed=seed,
            max_steps=steps,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            num_generations=plan.GROUP_SIZE,
            per_device_train_batch_size=plan.PROMPTS_A_STEP * plan.GROUP_SIZE,
            per_device_eval_batch_size=plan.HELD_OUT_PROMPTS * plan.GROUP_SIZE,
            max_completion_length=plan.LONGEST,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            share_prompts=False,
            **arm,
        )
        rewards = [_as_reward(score) for score in task.rewards]
        trainer = GD2POTrainer(model, rewards, args, splits["train"], processing_class=tokenizer)
        seconds = _train(trainer)
        trainer.evaluate(splits["tune" if seed == plan.TUNING_SEED else "test"])
    return _result(trainer, seconds, lambda entry: entry["reward"] / len(rewards))


def _train_quickstart(conflict_filter: str, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(
            "quickstart", [], conflict_filter=conflict_filter, seed=seed, output_dir=folder, disable_tqdm=True
        )
        trainer = build_trainer(recipe, *load_splits(recipe.data, train=True, evaluation=True))
        return _result(trainer, _train(trainer), lambda entry: entry["rewards/correctness/mean"])


def _train(trainer: GD2POTrainer) -> list[float]:
    clock = CpuClock()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    return clock.seconds


def _result(trainer: GD2POTrainer, seconds: list[float], score: Callable[[dict[str, Any]], float]) -> Result:
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    evaluations = [
        {name: entry[f"eval_rewards/{name}/mean"] for name in trainer.reward_func_names}
        for entry in trainer.state.log_history
        if "eval_reward" in entry
    ]
    return {
        "evaluations": evaluations,
        "held_out": evaluations[-1],
        "scores": [score(entry) for entry in steps],
        "conflict_rates": [entry["gd2po/conflict_rate"] for entry in steps],
        "rewards": {name: [entry[f"rewards/{name}/mean"] for entry in steps] for name in trainer.reward_func_names},
        "weights": {name: [entry.get(f"gd2po/weight/{name}") for entry in steps] for name in trainer.reward_func_names},
        "seconds": seconds,
        "kept": sum(entry["gd2po/keep_fraction"] for entry in steps) / len(steps),
    }
