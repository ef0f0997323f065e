"""Each task's prompts, and the tiny Llama that supervision has made partly competent at it."""

import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study.tasks import Task

_SHAPE = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_END = "."
_BATCH, _PEAK_RATE = 64, 1e-2


def prompt_splits(task: Task, held_out: int) -> dict[str, list[str]]:
    """Training, tuning and test prompts, with no prompt in two of them."""
    rng = random.Random(0)
    prompts = list(dict.fromkeys(task.ask(rng) for _ in range(12_000)))
    rng.shuffle(prompts)
    return {"tune": prompts[:held_out], "test": prompts[held_out : 2 * held_out], "train": prompts[2 * held_out :]}


def pretrain(task: Task, prompts: list[str], folder: Path) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(_END + task.symbols)}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **_SHAPE))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, total_steps=task.supervised_steps)
    for _ in range(task.supervised_steps):
        texts = [prompt + task.demonstrate(prompt, rng) + _END for prompt in rng.choices(prompts, k=_BATCH)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        labels[:, : len(prompts[0])] = -100  # a task's prompts are of one length
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
