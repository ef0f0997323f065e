"""Tiny real models, and a tokenizer with one token a byte."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAD, START, END = 0, 1, 2
VOCABULARY = 259


def tokenizer(chat_template=CHAT_TEMPLATE, pad_token="<pad>", eos_token="<|im_end|>", **options):
    tokens = ["<pad>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad_token, eos_token=eos_token, chat_template=chat_template, **options
    )


def config(model_type="llama", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 1024, "initializer_range": 0.2}
    if model_type == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": END}
    return AutoConfig.for_model(model_type, **sizes | tokens | changes)


def save_model(folder, model_type="llama", **changes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config(model_type, **changes)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
