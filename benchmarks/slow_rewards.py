"""Times a judge at 0.5 s a call and a grader at 0.2 s, alone and together: python -m benchmarks.slow_rewards"""

import statistics
import tempfile
import time
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback

from gd2po_trl import GD2POConfig, GD2POTrainer
from gd2po_trl.rewards import Judge, Reward
from tests.support import judge_server, tiny

ROLLOUTS, AT_ONCE, BATCHES = 256, 32, 4


def grader(completions: list[str], **_: Any) -> list[float]:
    time.sleep(0.2)
    return [len(completions[0])]


class Timed(GD2POTrainer):
    seconds: list[float]

    def _calculate_rewards(self, *args: Any) -> Any:
        start = time.perf_counter()
        rewards = super()._calculate_rewards(*args)
        self.seconds.append(time.perf_counter() - start)
        return rewards


def seconds_a_batch(rewards: list[Reward], folder: str) -> list[float]:
    args = GD2POConfig(
        folder,
        per_device_train_batch_size=ROLLOUTS,
        max_completion_length=8,
        max_steps=BATCHES,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Timed(
        tiny.save_model(f"{folder}/model"), rewards, args, Dataset.from_dict({"prompt": [*map(str, range(ROLLOUTS))]})
    )
    trainer.seconds = []
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.seconds


if __name__ == "__main__":
    with judge_server.serve() as server, tempfile.TemporaryDirectory() as folder:
        server.answer = lambda request: time.sleep(0.5) or judge_server.by_checksum(request)
        judge = Judge(judge_server.MODEL, {"clear": "Is it clear?"}, base_url=server.url, concurrency=AT_ONCE)
        pooled = Reward(grader, concurrency=AT_ONCE, timeout=20)
        for name, rewards in {"judge": [judge], "grader": [pooled], "both": [pooled, judge]}.items():
            first, *later = seconds_a_batch(rewards, folder)
            print(
                f"{ROLLOUTS} rollouts, {name}: {statistics.median(later):.2f} s, and {first:.2f} s for the first batch"
            )
