"""A task that a tiny model learns in seconds, with two rewards in tension: repeat the prompt's letters, briefly."""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from gd2po_trl import GD2POConfig, GD2POTrainer

LETTERS, LONGEST = "abcdefgh", 8


def coverage(prompts, completions, **_):
    return [len(set(prompt) & set(text)) / len(set(prompt)) for prompt, text in zip(prompts, completions, strict=True)]


def brevity(completions, **_):
    return [1 - len(text) / LONGEST for text in completions]


def train(steps, **settings):
    """The held-out means afterwards."""
    torch.manual_seed(1)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate([".", *LETTERS])}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=".", pad_token=".")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **shape))
    rng, zipf = random.Random(0), [1 / rank for rank in range(1, len(LETTERS) + 1)]
    prompts = Dataset.from_dict({"prompt": ["".join(rng.choices(LETTERS, zipf, k=4)) for _ in range(2000)]})
    sizes = {"num_generations": 4, "per_device_train_batch_size": 128, "per_device_eval_batch_size": 1024}
    rate = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "max_completion_length": LONGEST}
    lean = {"use_cpu": True, "activation_checkpointing": False, "share_prompts": False, "save_strategy": "no"}
    args = GD2POConfig("letters", seed=1, max_steps=steps, disable_tqdm=True, **sizes, **rate, **lean, **settings)
    trainer = GD2POTrainer(model, [coverage, brevity], args, prompts.skip(256), processing_class=tokenizer)
    trainer.train()
    trainer.evaluate(prompts.take(256))
    return {name: trainer.state.log_history[-1][f"eval_rewards/{name}/mean"] for name in ("coverage", "brevity")}
