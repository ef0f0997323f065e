"""How the next token is chosen."""

from dataclasses import dataclass, field
from typing import Any

import torch

from gd2po_trl.config import GD2POConfig

RANDOM_CHOICE = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")


@dataclass(frozen=True)
class Sampling:
    """Greedy, and without the model's own generation settings, unless it is a recipe's."""

    options: dict[str, Any] = field(default_factory=dict)  # for `generate`, or for vLLM's `SamplingParams`
    is_random: bool = False
    follows_the_model: bool = False
    autocast: torch.dtype | None = None
    seed: int = 0

    @classmethod
    def of_training(cls, args: GD2POConfig, is_random: bool) -> "Sampling":
        options = {
            name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        }
        options |= args.generation_kwargs or {}
        if args.use_vllm and args.vllm_structured_outputs_regex is not None:
            options["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
        is_random = is_random and options.pop("do_sample", True)
        left_out = ("max_new_tokens", "max_tokens", *(() if is_random else RANDOM_CHOICE))  # each prompt has a budget
        kept = {name: value for name, value in options.items() if name not in left_out and value is not None}
        autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        return cls(kept, is_random, True, autocast, args.seed)
