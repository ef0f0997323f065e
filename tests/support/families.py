"""Tiny models of the families that people train, some of them with a vision tower and a processor."""

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma3ImageProcessorPil, Gemma3Processor

from tests.support import tiny

# Windows are shorter than the prompts, so that they matter.
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
SHAPES = {
    "mistral": {"sliding_window": 6},
    "gemma3_text": WINDOWS,
    "gemma4_text": WINDOWS
    | {"global_head_dim": 16, "vocab_size_per_layer_input": 262, "hidden_size_per_layer_input": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": EXPERTS | {"num_local_experts": 4},
    "jamba": {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "router_aux_loss_coef": 0.0},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGE_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
# name: the language model, and the rest of the config
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": _VISION | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5": (
        "qwen3_5_text",
        {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}},
    ),
}
_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}"
)


def save(folder, name, **changes):
    if name not in MULTIMODAL:
        return tiny.save_model(folder, name, **SHAPES.get(name, {}) | changes)
    tokenizer = tiny.tokenizer(extra_special_tokens=_IMAGE_TOKENS)
    images = Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    Gemma3Processor(images, tokenizer, _TEMPLATE, image_seq_length=4).save_pretrained(folder)
    language, rest = MULTIMODAL[name]
    text = tiny.config(language, **SHAPES.get(language, {}) | changes | {"vocab_size": len(tokenizer)})
    config = AutoConfig.for_model(name, text_config=text.to_dict(), **rest)
    config.image_token_id = tokenizer.image_token_id
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    if name == "gemma3":  # it starts at zero, which hides the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    return str(folder)


def photographs():
    with get_sample_data("grace_hopper.jpg") as file:
        whole = Image.open(file).convert("RGB")
    return [whole, whole.crop((0, 0, 200, 200)), whole.rotate(90), whole.crop((100, 300, 400, 600))]
