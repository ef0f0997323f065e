"""The models, tokenizer and trainers of the GPU checks. No model is downloaded."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import families
from benchmarks.step import ON_GPU
from benchmarks.workloads import Workload
from gd2po_trl import GD2POConfig, GD2POTrainer

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
END = 1
_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
_LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
_TINY = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_OF_FAMILY = {
    "moe": {"moe_intermediate_size": 16},
    "hybrid": {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 32},
}


@dataclass(frozen=True)
class Size:
    """The real size of the checks, or a tiny one that tries their logic."""

    is_tiny: bool

    @property
    def shrink(self) -> int:
        """By how much lengths are divided."""
        return 16 if self.is_tiny else 1

    def small_model(self, family: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
        """Four layers as wide as SmolLM2-135M's, with the same weights each time."""
        shape = _TINY | _TINY_OF_FAMILY.get(family, {}) if self.is_tiny else {}
        return _build(family, 512, dtype, shape | {"num_hidden_layers": 4})

    def large_model(self, layers: int, dtype: torch.dtype, work: Workload) -> tuple[Any, Any]:
        """In the shape of an 8B Llama, which has 32 layers."""
        if self.is_tiny:
            return self.small_model("dense", dtype)
        return _build("dense", 128_256, dtype, _LLAMA_8B | {"num_hidden_layers": layers})

    def work(
        self, prompts: int, group_size: int, prompt_length: int, lengths: tuple[int, int], **more: Any
    ) -> Workload:
        """Prompts that share their first half, with completions of random `lengths`."""
        rng = random.Random(0)

        def tokens(count: int) -> list[int]:
            return rng.choices(range(2, 512), k=max(count // self.shrink, 1))

        system = tokens(prompt_length // 2)
        distinct = [system + tokens(prompt_length // 2) for _ in range(prompts)]
        completions = [[*tokens(rng.randint(*lengths) - 1), END] for _ in range(prompts * group_size)]
        return Workload("", [each for each in distinct for _ in range(group_size)], completions, group_size, **more)


def tokenizer_of(vocabulary: int) -> PreTrainedTokenizerFast:
    """Each token is a word: its own number."""
    words = {"<pad>": 0, "<end>": END} | {str(number): number for number in range(2, vocabulary)}
    backend = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", padding_side="left")


def _build(family: str, vocabulary: int, dtype: torch.dtype, shape: dict[str, Any]) -> tuple[Any, Any]:
    torch.manual_seed(0)
    with DEVICE:
        return families.build(family, tokenizer_of(vocabulary), dtype, max_position_embeddings=8192, **shape)


def trainer_for(
    is_ours: bool, loaded: tuple[Any, Any], work: Workload, reward: Callable[..., Any], folder: str, **changes: Any
) -> GRPOTrainer:
    """A trainer of all weights, with plain GRPO's advantages, so that ours and TRL's should learn the same."""
    model, tokenizer = loaded
    settings = {
        "num_generations": work.group_size,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": len(work.prompts) // 4,
        "max_steps": 1,
        "max_grad_norm": 1e9,
        "activation_checkpointing": True,
        "use_cpu": not ON_GPU,
        "shuffle_dataset": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "multi_objective_aggregation": "sum_then_normalize",
        **work.settings,
        **({"conflict_filter": "none", "token_budget": work.token_budget} if is_ours else {}),
        **changes,
    }
    fixed = {"prompt_ids": work.prompts, "completion_ids": work.completions, "logprobs": None}
    trainer = (GD2POTrainer if is_ours else GRPOTrainer)(
        model,
        [reward],
        (GD2POConfig if is_ours else GRPOConfig)(folder, **settings),
        Dataset.from_dict({"prompt": tokenizer.batch_decode(work.prompts[:: work.group_size])}),
        processing_class=tokenizer,
        rollout_func=None if work.is_sampled else lambda *_: dict(fixed),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
