"""Adapters that vLLM's own LoRA refuses or has got wrong, and a plain one."""

import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def lora(**changes):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | changes)


KINDS = {
    "plain": lora,
    "dora": lambda: lora(use_dora=True),
    "saved modules": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "saved and tied": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "patterns": lambda: lora(alpha_pattern={"v_proj": 24}, rank_pattern={"q_proj": 12}, use_rslora=True),
    "head": lambda: lora(target_modules=["lm_head"]),
    "embedding": lambda: lora(target_modules=["embed_tokens"]),
    "tied embedding": lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "tokens": lambda: lora(trainable_token_indices=list(range(3, 200))),
    "bias": lambda: lora(bias="all", lora_bias=True),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "more layers": lambda: lora(layer_replication=[[0, 2], [1, 2]]),
    "ia3": lambda: IA3Config(task_type="CAUSAL_LM"),
}


def save_adapter(base, config, folder="adapter", loader=AutoModelForCausalLM):
    """Returns the adapted model, with every trainable weight moved as if by training."""
    torch.manual_seed(1)
    adapted = get_peft_model(loader.from_pretrained(base), config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted
