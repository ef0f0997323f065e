"""The fixed work that each arm of the speed benchmark is given."""

import random
from dataclasses import dataclass
from typing import Any

from gd2po_trl.data.prompt_formats import PromptOptions
from gd2po_trl.data.source_files import Source
from gd2po_trl.data.sources import load_source
from gd2po_trl.data.token_counts import tokenize_prompts

_ORDINARY_TOKENS = range(100, 20_000)


@dataclass(frozen=True)
class Workload:
    title: str
    prompts: list[list[int]]  # one a rollout
    completions: list[list[int]] | None  # None where the model generates them
    group_size: int = 4
    drops_half: bool = True
    generated_tokens: int = 100

    def rewards(self) -> tuple[list[float], list[float]]:
        """Two rewards a rollout. They conflict on every second one, so that every prompt stays live."""
        first = [float(row % 4 < 2) for row in range(len(self.prompts))]
        return first, [float(row % 4 in (0, 3)) for row in range(len(first))] if self.drops_half else first

    def least_tokens(self) -> int:
        """Each live prompt once, and the live completions."""
        live = [row for row, (a, b) in enumerate(zip(*self.rewards(), strict=True)) if a == b]
        lengths = [len(self.completions[row]) if self.completions else self.generated_tokens for row in live]
        return sum(map(len, {tuple(self.prompts[row]) for row in live})) + sum(lengths)


def build_workloads(tokenizer: Any, rlla: str | None, alpaca: str | None, scale: int) -> dict[str, Workload]:
    rng = random.Random(0)

    def tokens(shortest: int, longest: int) -> list[int]:
        return rng.choices(_ORDINARY_TOKENS, k=rng.randint(shortest, longest))

    def prompts(path: str | None, count: int, lengths: tuple[int, int]) -> list[list[int]]:
        """From the middle of the data by length, or made up at about those lengths where there is no file."""
        if path is None:
            return [tokens(*lengths) for _ in range(count)]
        rows = list(load_source(Source(path), "test", PromptOptions())["prompt"])
        by_length = sorted(tokenize_prompts(tokenizer, rows), key=len)
        middle = by_length[len(rows) // 4 : -len(rows) // 4]
        return [middle[(2 * index + 1) * len(middle) // (2 * count)] for index in range(count)]

    def repeated(distinct: list[list[int]], size: int = 4) -> list[list[int]]:
        return [prompt for prompt in distinct for _ in range(size)]

    def completions(count: int, shortest: int, longest: int) -> list[list[int]]:
        return [[*tokens(shortest - 1, longest - 1), tokenizer.eos_token_id] for _ in range(count)]

    long, short = prompts(rlla, 2 * scale, (700, 950)), prompts(alpaca, 4 * scale, (40, 60))
    distinct = [tokens(128, 128) for _ in range(8 * scale)]
    return {
        "rlla": Workload("Update, RLLA prompts", repeated(long), completions(8 * scale, 80, 120)),
        "alpaca": Workload("Update, Alpaca prompts", repeated(short), completions(16 * scale, 32, 256)),
        "step": Workload("Whole step, RLLA prompts", repeated(long), None),
        "nothing": Workload("Nothing to skip or share", distinct, completions(8 * scale, 96, 96), drops_half=False),
        "g16": Workload("Update, RLLA, G = 16", repeated(long[::2], 16), completions(16 * scale, 80, 120), 16),
    }
