"""Tiny reward models."""

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.support import tiny


def save_classifier(folder, tokenizer=None, **changes):
    torch.manual_seed(1)
    config = tiny.config("qwen2", **{"num_labels": 1} | changes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return str(folder)


def save_in_the_papers_layout(folder):
    """Returns the backbone and the head, which is saved as `score_head.weight`."""
    torch.manual_seed(2)
    backbone, head = AutoModel.from_config(tiny.config("qwen2")).eval(), torch.randn(1, 32)
    backbone.config.architectures = ["Qwen2ForScore"]
    backbone.config.save_pretrained(folder)
    weights = {f"model.{name}": value for name, value in backbone.state_dict().items()}
    save_file(weights | {"score_head.weight": head}, f"{folder}/model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    return backbone, head
