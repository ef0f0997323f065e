"""The fixed work that each arm of the speed benchmark is given."""

import random
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from gd2po_trl.data.prompt_formats import PromptOptions
from gd2po_trl.data.splits import Source, load_source
from gd2po_trl.data.tokens import tokenize_prompts

_ORDINARY_TOKENS = range(100, 20_000)


@dataclass(frozen=True)
class Workload:
    title: str
    prompts: list[list[int]]  # one a rollout
    completions: list[list[int]]
    group_size: int = 4
    drops_half: bool = True
    is_sampled: bool = False  # then the model generates, and `completions` give only the lengths
    family: str | None = None  # of families.py; otherwise the benchmark's model
    settings: dict[str, Any] = field(default_factory=dict)  # for every arm
    token_budget: int | None = None
    batch_size: int | None = None  # per_device_train_batch_size, in place of the benchmark's
    baselines: tuple[str, ...] = ("fair",)
    skips: bool = True  # false where the loss needs the dropped rollouts too

    def rewards(self) -> tuple[list[float], list[float]]:
        """Two rewards a rollout. They conflict on every second one, so that every prompt stays live."""
        first = [float(row % 4 < 2) for row in range(len(self.prompts))]
        return first, [float(row % 4 in (0, 3)) for row in range(len(first))] if self.drops_half else first

    def warm_up(self) -> "Workload":
        """This work at other lengths, so that a timed step still pays for a kernel that is built for each shape."""
        prompts = [each[len(each) // 8 :] for each in self.prompts]
        return replace(self, prompts=prompts, completions=[each[len(each) // 4 :] for each in self.completions][::-1])

    def least_tokens(self) -> int:
        """The nodes of the prefix tree of the rollouts that carry a gradient."""
        nodes: set[int] = set()
        for row, (a, b) in enumerate(zip(*self.rewards(), strict=True)):
            if a == b or not self.skips:
                completion = [-row - 2] * len(self.completions[row]) if self.is_sampled else self.completions[row]
                nodes.update(accumulate([*self.prompts[row], *completion], lambda *path: hash(path)))
        return len(nodes)


def read_prompts(tokenizer: Any, path: str) -> list[list[int]]:
    return tokenize_prompts(tokenizer, list(load_source(Source(path), "test", PromptOptions())["prompt"]))


def build_workloads(
    tokenizer: Any, rlla: str | None, alpaca: str | None, scale: int, shrink: int = 1
) -> dict[str, Workload]:
    """`scale` multiplies the prompts of a step, and `shrink` divides the made-up lengths."""
    rng = random.Random(0)

    def tokens(shortest: int, longest: int) -> list[int]:
        return rng.choices(_ORDINARY_TOKENS[: len(tokenizer) - 100], k=-(-rng.randint(shortest, longest) // shrink))

    def prompts(path: str | None, count: int, lengths: tuple[int, int]) -> list[list[int]]:
        """From the middle of the data by length, or made up at about those lengths where there is no file."""
        if path is None:
            return [tokens(*lengths) for _ in range(count)]
        by_length = sorted(read_prompts(tokenizer, path), key=len)
        middle = by_length[len(by_length) // 4 : -len(by_length) // 4]
        return [middle[(2 * index + 1) * len(middle) // (2 * count)] for index in range(count)]

    def repeated(distinct: list[list[int]], size: int = 4) -> list[list[int]]:
        return [prompt for prompt in distinct for _ in range(size)]

    def completions(count: int, shortest: int, longest: int) -> list[list[int]]:
        return [[*tokens(shortest - 1, longest - 1), tokenizer.eos_token_id] for _ in range(count)]

    long, short = prompts(rlla, 2 * scale, (700, 950)), prompts(alpaca, 4 * scale, (40, 60))
    distinct = [tokens(128, 128) for _ in range(8 * scale)]
    update = Workload("Update, RLLA", repeated(long), completions(8 * scale, 80, 120))
    system, large = tokens(600, 600), {"family": "dense", "token_budget": 16_384}
    questions = repeated([system + prompt for prompt in short])
    # A fallback scores as TRL does, so on a CPU it shares the quirk that the fair baseline lacks.
    fallback = {"completions": completions(16 * scale, 32, 256), "skips": False, "baselines": ("plain",)}
    alpaca_update = Workload("Update, Alpaca", repeated(short), completions(16 * scale, 32, 256))
    # As in benchmarks/real/titles.py: a system prompt and a question of about 20 tokens each, and short answers.
    titles = [system[:22] + each[:17] for each in short]
    title_completions = [each[-5 - row % 8 :] for row, each in enumerate(alpaca_update.completions * 2)]
    return {
        "rlla": replace(update, baselines=("plain", "fair")),
        "alpaca": alpaca_update,
        "step": replace(update, title="Whole step, RLLA", is_sampled=True),
        "step_alpaca": replace(alpaca_update, title="Whole step, Alpaca", is_sampled=True),
        "step_titles": Workload(
            "Whole step, titles", repeated(titles, 8), title_completions, 8, is_sampled=True, batch_size=32
        ),
        "kl": replace(update, title="RLLA, beta above 0", family="dense", settings={"beta": 0.04}, skips=False),
        "moe": replace(update, title="RLLA, MoE", family="moe", settings={"router_aux_loss_coef": 0.0}),
        "moe_aux": replace(update, title="RLLA, MoE with its auxiliary loss", family="moe", skips=False),
        "hybrid": replace(update, title="RLLA, hybrid", family="hybrid"),
        "multimodal": replace(update, title="RLLA, multimodal on text", family="multimodal"),
        "g16": Workload("RLLA, G = 16", repeated(long[::2], 16), completions(16 * scale, 80, 120), 16, **large),
        "system": Workload("A system prompt of 600 tokens", questions, completions(16 * scale, 80, 120), **large),
        "nothing": Workload(
            "Nothing to skip or share", distinct, completions(8 * scale, 96, 96), drops_half=False, family="dense"
        ),
        "refused": Workload("Fallback: gpt-oss", repeated(short), family="refused", **fallback),
        "neftune": Workload(
            "Fallback: NEFTune", repeated(short), family="dense", settings={"neftune_noise_alpha": 5}, **fallback
        ),
        "wide": Workload("Fallback: past a long RoPE", repeated(short), family="long_rope", **fallback),
        "step_uneven": Workload(
            "Whole step, one long answer in 8",
            repeated(short),
            [each for _ in range(2 * scale) for each in (*completions(1, 300, 400), *completions(7, 10, 40))],
            is_sampled=True,
        ),
        # Ten times the usual G and prompt length, in one pass. TRL's padded rows would take a CPU hours.
        "memory": Workload(
            "G = 40, a prompt of 8,000 tokens",
            repeated([tokens(8000, 8000)], 40),
            completions(40, 32, 32),
            40,
            drops_half=False,
            baselines=(),
            **large,
        ),
    }
