"""Times reading 500,000 prompts and holding them to a length, at first and again: python -m benchmarks.startup"""

import json
import random
import tempfile
import time
from pathlib import Path

import datasets

from gd2po_trl import GD2POConfig
from gd2po_trl.data.splits import DataSettings, load_splits
from gd2po_trl.data.tokens import PromptLimit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = 500_000
TEXT = "the a train leaves at noon and how many apples are left if 12 children share 340 of them in twenty days"
# Only a prompt with about as many characters as the limit has tokens is tokenized, so the second is the worst case.
LIMITS = {"the context": None, "128 tokens": 128}


def write_prompts(path: Path) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(PROMPTS):
            text = " ".join(rng.choices(TEXT.split(), k=rng.randint(20, 80)))
            print(json.dumps({"prompt": [{"role": "user", "content": text}], "answer": str(number)}), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder)
        write_prompts(path := Path(folder, "prompts.jsonl"))
        for name, length in LIMITS.items():
            limit = PromptLimit.for_model(MODEL, None, GD2POConfig(folder, max_prompt_length=length), None, True)
            for attempt in ("first", "again"):
                start = time.perf_counter()
                data, _ = load_splits(DataSettings(dataset_name=str(path)), train=True, evaluation=False)
                read = time.perf_counter()
                limit.apply(data, "training data")
                end = time.perf_counter()
                print(f"limit {name}, {attempt}: {read - start:.1f} s to read, {end - read:.1f} s to measure")
