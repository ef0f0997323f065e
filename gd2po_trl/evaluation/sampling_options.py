"""The decoding settings of an evaluation: greedy, or those with which a recipe samples in training."""

from dataclasses import dataclass, field
from typing import Any

import torch

from gd2po_trl.config import GD2POConfig
from gd2po_trl.runs.evaluation_folder import describe_decoding

SAMPLING_KEYS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")
_SEEDS_APART = 1_000_003


@dataclass(frozen=True)
class Sampling:
    """The settings of decoding. By default it is greedy, and ignores the model's own generation config."""

    options: dict[str, Any] = field(default_factory=dict)  # for `generate`, or for vLLM's `SamplingParams`
    is_random: bool = False
    uses_model_defaults: bool = False
    autocast: torch.dtype | None = None
    seed: int = 0

    @property
    def description(self) -> str:
        return describe_decoding(self.options["temperature"] if self.is_random else None)

    @property
    def recorded(self) -> dict[str, Any]:
        """What an evaluation's folder records of these settings."""
        special = {name: value for name, value in self.options.items() if (name, value) != ("repetition_penalty", 1)}
        return ({"generation": special} if special else {}) | ({"seed": self.seed} if self.is_random else {})

    def seed_after(self, already_done: int) -> int:
        """Sampling that goes on after some completions draws other random numbers, or it would repeat those."""
        return (self.seed + _SEEDS_APART * already_done) % 2**32

    @classmethod
    def of_training(cls, args: GD2POConfig, is_random: bool) -> "Sampling":
        """The generation settings of a training config. Unless `is_random`, those of sampling are left out."""
        options = {
            name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        }
        options |= args.generation_kwargs or {}
        if args.use_vllm and args.vllm_structured_outputs_regex is not None:
            options["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
        is_random = is_random and options.pop("do_sample", True)
        left_out = ("max_new_tokens", "max_tokens", *(() if is_random else SAMPLING_KEYS))  # each prompt has a budget
        kept = {name: value for name, value in options.items() if name not in left_out and value is not None}
        autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        return cls(kept, is_random, True, autocast, args.seed)
