"""Generation that reads each distinct prompt once, through transformers' own `generate` and cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

# Those that leave the cache an ordinary one, with one row a prompt.
PLAIN_GENERATION_KWARGS = {
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
    "eos_token_id",
    "pad_token_id",
    "suppress_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
}


def generate_with_shared_prefill(
    model: PreTrainedModel, generate: Callable[..., Tensor], input_ids: Tensor, attention_mask: Tensor, **kwargs: Any
) -> Tensor:
    """`generate`, given a cache of all but the last token of each left-padded prompt."""
    distinct, copies = torch.cat([input_ids, attention_mask], dim=1).unique(dim=0, return_inverse=True)
    if len(distinct) < len(input_ids) and input_ids.size(1) > 1:
        ids, mask = (part[:, :-1] for part in distinct.chunk(2, dim=1))
        cache = DynamicCache(config=model.config)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True, logits_to_keep=1)
        cache.reorder_cache(copies)
        kwargs["cache"] = cache
    return generate(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
