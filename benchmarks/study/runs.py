"""One run of the comparison, with the real trainer. A finished run is read back, not repeated."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.study import plan

Result = dict[str, Any]  # "held_out": each reward's mean; "scores" and "seconds": one a step; "kept"


def _slug(*parts: object) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", " ".join(map(str, parts)).lower())


def toy_run(folder: Path, task: str, arm: str, learning_rate: float, seed: int) -> Result:
    path = folder / f"{_slug(task, arm, learning_rate, seed)}.json"
    if not path.exists():
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(_train_toy(plan.TASKS[task], plan.ARMS[arm], learning_rate, seed)))
        draft.replace(path)
    return json.loads(path.read_text())


def _as_reward(score: Callable[[str, str], float]) -> Callable[..., list[float]]:
    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return [score(prompt, text) for prompt, text in zip(prompts, completions, strict=True)]

    reward.__name__ = score.__name__
    return reward


def _train_toy(task: plan.Task, arm: dict[str, Any], learning_rate: float, seed: int) -> Result:
    import torch
    from datasets import Dataset
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback

    from gd2po_trl import GD2POConfig, GD2POTrainer

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([".", *plan.LETTERS])}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=".", pad_token=".")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **shape))
    splits = {name: Dataset.from_dict({"prompt": prompts}) for name, prompts in plan.prompt_splits().items()}
    with tempfile.TemporaryDirectory() as folder:
        args = GD2POConfig(
            output_dir=folder, seed=seed, max_steps=plan.STEPS, learning_rate=learning_rate, lr_scheduler_type="constant",
            num_generations=plan.GROUP_SIZE, per_device_train_batch_size=plan.PROMPTS_A_STEP * plan.GROUP_SIZE,
            per_device_eval_batch_size=plan.HELD_OUT_PROMPTS * plan.GROUP_SIZE, max_completion_length=plan.LONGEST,
            use_cpu=True, bf16=False, activation_checkpointing=False, logging_steps=1, save_strategy="no",
            disable_tqdm=True, dataloader_pin_memory=False, share_prompts=False, **arm,
        )  # fmt: skip
        rewards = [_as_reward(score) for score in task.rewards]
        trainer = GD2POTrainer(model, rewards, args, splits["train"], processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        trainer.evaluate(splits["tune" if seed == plan.TUNING_SEED else "test"])
    names = [score.__name__ for score in task.rewards]
    return _result(trainer.state.log_history, names, lambda entry: entry["reward"] / len(names))


def quickstart_run(folder: Path, arm: str, seed: int) -> Result:
    output = folder / _slug("quickstart", arm, seed)
    if not (output / "curves.png").exists():
        flags = ["--conflict_filter", plan.QUICKSTART_ARMS[arm], "--seed", str(seed), "--output_dir", str(output)]
        with output.with_suffix(".log").open("w") as log:
            subprocess.run(
                [sys.executable, "-m", "gd2po_trl", "train", "--config", "quickstart", *flags],
                env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, stderr=log, check=True,
            )  # fmt: skip
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    return _result(history, ["correctness", "format", "length"], lambda entry: entry["rewards/correctness/mean"])


def _result(history: list[dict[str, Any]], names: list[str], score: Callable[[dict[str, Any]], float]) -> Result:
    steps = [entry for entry in history if "reward" in entry]
    last_evaluation = [entry for entry in history if "eval_reward" in entry][-1]
    return {
        "held_out": {name: last_evaluation[f"eval_rewards/{name}/mean"] for name in names},
        "scores": [score(entry) for entry in steps],
        "seconds": [entry["step_time"] for entry in steps],
        "kept": sum(entry["gd2po/keep_fraction"] for entry in steps) / len(steps),
    }
