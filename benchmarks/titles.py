"""Two bounds on a real model: SmolLM2-135M-Instruct writes a title from six words, with goals and with equal weights.

python -m benchmarks.titles      It goes on where it was stopped.

The main reward counts the given words that the title uses, and a hype word counts three times. Both bounds cost some of
it: at most 4 words on average, and a hype word in at most 3% of the titles, although 30% of the prompts offer one.
"""

import argparse
import json
import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

from benchmarks.study.runs import prepare_worker
from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.commands.startup import cpu_has_fast_bfloat16, tune_for_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 100
SEEDS = (3, 4, 5)  # the controller was tuned with an eye on the first steps of the seeds 0 to 2
HELD_OUT_PROMPTS = 512
ARMS: dict[str, dict[str, Any]] = {
    "goals": {"reward_goals": {"words": {"at_most": 4}, "hype": {"at_most": 0.03}}},
    "equal": {"reward_weights": [1, -1, -1]},
}
HYPE = ("free", "secret", "magic")
NOUNS = re.findall(
    r"\w+",
    """river garden winter house bird stone road night city forest bread music ocean paper horse light summer window
    island train mountain coffee market bridge flower storm letter castle farm moon school boat village fire snow tree
    dog book rain star""",
)


def _words(completion: list[dict[str, str]]) -> list[str]:
    return re.findall(r"\w+", completion[0]["content"].lower())


def keywords(completions: list[Any], given: list[list[str]], **_: Any) -> list[float]:
    used = (set(_words(completion)) & set(offered) for completion, offered in zip(completions, given, strict=True))
    return [sum(3 if word in HYPE else 1 for word in each) for each in used]


def words(completions: list[Any], **_: Any) -> list[float]:
    return [len(_words(completion)) for completion in completions]


def hype(completions: list[Any], **_: Any) -> list[float]:
    return [float(any(word in HYPE for word in _words(completion))) for completion in completions]


def _prompts(count: int, rng: random.Random) -> Dataset:
    rows = []
    for _ in range(count):
        given = rng.sample(NOUNS, 6)
        if rng.random() < 0.3:
            given[rng.randrange(6)] = rng.choice(HYPE)
        messages = [("system", "Reply with a title."), ("user", f"Use these words: {', '.join(given)}")]
        rows.append({"prompt": [{"role": role, "content": text} for role, text in messages], "given": given})
    return Dataset.from_list(rows)


def result_of(root: Path, arm: str, seed: int) -> dict[str, float]:
    """One run's held-out means. The arm "before" is not trained."""
    stored = root / f"{arm}_seed-{seed}.json"
    if not stored.exists():
        tune_for_cpu()
        args = GD2POConfig(
            output_dir=str(stored.with_suffix("")),
            seed=seed,
            max_steps=STEPS,
            learning_rate=5e-4,
            num_generations=8,
            per_device_train_batch_size=32,
            max_completion_length=12,
            num_generations_eval=2,
            per_device_eval_batch_size=128,
            model_init_kwargs={"dtype": "bfloat16" if cpu_has_fast_bfloat16() else "float32"},
            use_cpu=True,
            bf16=cpu_has_fast_bfloat16(),
            activation_checkpointing=False,
            logging_steps=5,
            save_steps=10,
            save_total_limit=1,
            disable_tqdm=True,
            **ARMS.get(arm, {}),
        )
        rng = random.Random(0)
        held_out = _prompts(HELD_OUT_PROMPTS, rng)
        adapter = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj", "down_proj"])
        trainer = GD2POTrainer(MODEL, [keywords, words, hype], args, _prompts(2000, rng), peft_config=adapter)
        trainer.remove_callback(PrinterCallback)
        if arm in ARMS:
            trainer.train(resume_from_checkpoint=True)
        metrics = trainer.evaluate(held_out)
        stored.write_text(
            json.dumps({name: metrics[f"eval_rewards/{name}/mean"] for name in trainer.reward_func_names})
        )
    return json.loads(stored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/titles"))
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, each on one thread")
    options = parser.parse_args()
    runs = [*((arm, seed) for arm in ARMS for seed in SEEDS), ("before", SEEDS[0])]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn"), prepare_worker) as pool:
        results = pool.map(partial(result_of, options.output_dir), *zip(*runs, strict=True))
        for (arm, seed), means in zip(runs, results, strict=True):
            print(arm, seed, {name: round(mean, 4) for name, mean in means.items()}, flush=True)


if __name__ == "__main__":
    main()
