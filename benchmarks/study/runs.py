"""One run of the study, with the real trainer, in a folder of its own. A finished run is read back, not repeated."""

import json
import logging
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback

from benchmarks.study import plan
from benchmarks.study.base_models import pretrain, prompt_splits
from benchmarks.study.tasks import TASKS, Score
from gd2po_trl import GD2POConfig, GD2POTrainer, compute_advantages
from gd2po_trl.advantages.estimator import batch_stage

_RESULT = "result.json"


@dataclass(frozen=True)
class Run:
    task: str
    arm: str
    weights: tuple[float, ...]  # of the bounded rewards; none with goals
    learning_rate: float
    seed: int

    def folder(self, root: Path) -> Path:
        weights = ",".join(f"{weight:g}" for weight in self.weights) or "goals"
        return root / self.task / self.arm / f"{weights}_rate-{self.learning_rate:g}_seed-{self.seed}"


class DARATrainer(GD2POTrainer):
    """arXiv 2610.00574: GDPO, with the positive advantages of rewards that seldom vary scaled up."""

    def compute_advantages(self, rewards, num_generations, reward_weights, lengths):
        gdpo = compute_advantages(rewards, num_generations, reward_weights, conflict_filter="none")
        each = gdpo.reward_advantages  # (N, M)
        varies = each.view(-1, num_generations, each.size(1)).any(1).double().mean(0)  # (M,)
        boost = torch.where(varies > 0, (varies.max() / varies).sqrt().clamp(max=5), 1)
        total = torch.where(gdpo.signals > 0, gdpo.signals * boost, gdpo.signals).sum(1)
        return batch_stage(total, gdpo.keep, lengths, self.args.advantage_normalization)


class CpuClock(TrainerCallback):
    """The CPU seconds of the steps, which depend less than wall time on the run beside this one."""

    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds += time.process_time() - self._start


def prepare_worker() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    logging.getLogger("gd2po_trl").setLevel(logging.ERROR)  # most arms earn warnings, as they should


def base_model(root: Path, task: str) -> Path:
    folder = root / task / "base"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        pretrain(TASKS[task], prompt_splits(TASKS[task], plan.HELD_OUT_PROMPTS)["train"], draft)
        draft.rename(folder)
    return folder


def result_of(root: Path, run: Run) -> dict[str, Any]:
    """The held-out means, and the CPU seconds."""
    folder = run.folder(root)
    if not (folder / _RESULT).exists():
        shutil.rmtree(folder, ignore_errors=True)
        trainer = _trainer(root, run)
        trainer.add_callback(clock := CpuClock())
        trainer.train()
        (folder / "result.draft").write_text(
            json.dumps({"held_out": held_out_means(trainer), "cpu_seconds": clock.seconds})
        )
        (folder / "result.draft").rename(folder / _RESULT)
    return json.loads((folder / _RESULT).read_text())


def before_training(root: Path, task: str) -> dict[str, float]:
    """The base model's means on the test prompts."""
    trainer = _trainer(root, Run(task, "goals", (), 0.0, plan.SEEDS[0]))
    trainer.evaluate()
    shutil.rmtree(trainer.args.output_dir, ignore_errors=True)
    return held_out_means(trainer)


def _trainer(root: Path, run: Run) -> GD2POTrainer:
    task, arm = TASKS[run.task], plan.ARMS[run.arm]
    args = GD2POConfig(
        output_dir=str(run.folder(root)),
        seed=run.seed,
        max_steps=plan.STEPS,
        learning_rate=run.learning_rate,
        num_generations=plan.GROUP_SIZE,
        per_device_train_batch_size=plan.PROMPTS_A_STEP * plan.GROUP_SIZE,
        max_completion_length=task.longest,
        eval_strategy="steps",
        eval_steps=plan.STEPS,
        num_generations_eval=plan.HELD_OUT_SAMPLES,
        per_device_eval_batch_size=plan.HELD_OUT_PROMPTS * plan.HELD_OUT_SAMPLES // 2,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=2,
        save_strategy="no",
        disable_tqdm=True,
        **{"reward_goals": task.bounds} if arm.has_goals else {"reward_weights": [1, *run.weights]},
        **arm.settings,
    )
    prompts, noise = prompt_splits(task, plan.HELD_OUT_PROMPTS), random.Random(run.seed)
    held_out = "tune" if run.seed == plan.TUNING_SEED else "test"
    trainer = (DARATrainer if run.arm == "dara" else GD2POTrainer)(
        str(base_model(root, run.task)),
        [as_reward(score, noise) for score in task.rewards],
        args,
        *(Dataset.from_dict({"prompt": prompts[split]}) for split in ("train", held_out)),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def held_out_means(trainer: GD2POTrainer) -> dict[str, float]:
    (evaluation,) = (entry for entry in trainer.state.log_history if "eval_reward" in entry)
    return {name: evaluation[f"eval_rewards/{name}/mean"] for name in trainer.reward_func_names}


def as_reward(score: Score, noise: random.Random) -> Callable[..., list[float]]:
    def reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        return [score(prompt, text, noise) for prompt, text in zip(prompts, completions, strict=True)]

    reward.__name__ = reward.__qualname__ = score.__name__
    return reward
