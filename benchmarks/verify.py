"""Times `gd2po verify` with its default settings beside a plain loop of `generate`: python -m benchmarks.verify

Both load the model and sample the same prompts. Each runs in a process of its own, and they take turns.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import gd2po_trl.commands.verification  # noqa: F401  # so that the imports are not timed
from benchmarks.real import titles
from benchmarks.step import DTYPE, ON_GPU
from gd2po_trl.commands.main import main as gd2po
from gd2po_trl.commands.startup import tune_for_cpu

NEW_TOKENS = 16
PLAIN_BATCH = 64
SYSTEM_PROMPTS = {"short": "Reply with a title.", "long": "Reply with a title that is short, plain and true. " * 18}


def ours(model: str, system_prompt: str, prompts: list[str]) -> None:
    Path("held.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    recipe = {
        "model_name_or_path": model,
        "dtype": str(DTYPE).removeprefix("torch."),
        "system_prompt": system_prompt,
        "eval_datasets": {"held": "held.jsonl"},
        "max_completion_length": NEW_TOKENS,
        "reward_funcs": ["completion_length"],
        "reward_goals": {"completion_length": {"at_most": NEW_TOKENS / 2}},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    with contextlib.redirect_stdout(io.StringIO()):
        status = gd2po(["verify", "--config", "recipe.yaml", "--output_dir", "verdict"])
    assert status in (0, 3, 4), "there is no verdict"


def plain(model: str, system_prompt: str, prompts: list[str]) -> None:
    tune_for_cpu()
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE, device_map="cuda" if ON_GPU else "cpu")
    system = {"role": "system", "content": system_prompt}
    chats = [[system, {"role": "user", "content": each}] for each in sorted(prompts, key=len)]
    for start in range(0, len(chats), PLAIN_BATCH):
        batch = chats[start : start + PLAIN_BATCH]
        inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
        loaded.generate(**inputs.to(loaded.device), do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)


def measure(arm: Callable[..., None], *given: object) -> tuple[float, float]:
    """An arm's seconds, and its process's peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        began = time.perf_counter()
        arm(*given)
        return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--system_prompts", nargs="+", choices=SYSTEM_PROMPTS, default=list(SYSTEM_PROMPTS))
    parser.add_argument("--only_ours", action="store_true")
    options = parser.parse_args()
    rng = random.Random(0)
    prompts = [titles.make_row(rng)["prompt"] for _ in range(options.prompts)]
    for name in options.system_prompts:
        results = {arm: [] for arm in ([ours] if options.only_ours else [plain, ours])}
        for arm in [*results] * options.repeats:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results[arm].append(pool.apply(measure, (arm, options.model, SYSTEM_PROMPTS[name], prompts)))
        for arm, runs in results.items():
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            print(f"{len(prompts):,} prompts, {name} system prompt, {arm.__name__}: {seconds:.1f} s in {peak:.2f} GB")


if __name__ == "__main__":
    main()
