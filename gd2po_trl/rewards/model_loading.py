"""Loads a sequence classifier whole, and with the head that it was trained with."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from gd2po_trl.messages import UserError
from gd2po_trl.pretrained import loading, unsharded

_PAPER_HEAD = "score_head.weight"  # Safe-RLHF's name for what transformers calls `score.weight`


def load_classifier(
    name: str, config: PreTrainedConfig, dtype: str | torch.dtype, hub_options: dict[str, Any]
) -> PreTrainedModel:
    """Load a frozen, unsharded reward model, and refuse one that would have untrained weights or lose its bias."""
    with loading("reward model", name), unsharded():
        renames = None
        if (outputs := _paper_head_outputs(name, hub_options)) is not None:
            config.num_labels = outputs
            renames = {r"^score_head\.": "score."}
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            key_mapping=renames,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **hub_options,
        )
    random_weights = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if random_weights:
        raise UserError(
            f"The reward model {name!r} has no trained weights for {', '.join(random_weights[:4])}, so its scores "
            "would be random. Give a sequence classifier, or a model whose head is saved as score_head.weight."
        )
    if "score.bias" in report["unexpected_keys"]:
        raise UserError(f"The head of the reward model {name!r} has a bias, which {type(model).__name__} would drop.")
    return model.eval().requires_grad_(False)


def _paper_head_outputs(name: str, hub_options: dict[str, Any]) -> int | None:
    """The rows of `score_head.weight`, where the checkpoint has one. Its config does not say."""
    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}

    def fetch(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)

    weights = fetch(SAFE_WEIGHTS_NAME)
    if weights is None and (index := fetch(SAFE_WEIGHTS_INDEX_NAME)):
        shard = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].get(_PAPER_HEAD)
        weights = shard and fetch(shard)
    if not weights:
        return None
    with safe_open(weights, "pt") as file:
        names = file.keys()
        return file.get_slice(_PAPER_HEAD).get_shape()[0] if _PAPER_HEAD in names else None
