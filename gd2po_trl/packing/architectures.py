"""The models whose tokens meet only inside transformers' attention interface. Each has a gradient test."""

from transformers import DynamicCache, PreTrainedConfig

PACKABLE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gpt2")
_WITHOUT_WINDOWS = ("llama", "gemma", "gpt2")


def can_share_prefill(config: PreTrainedConfig) -> bool:
    """With a stray `sliding_window`, the cache forgets tokens that an ordinary prefill still attends to."""
    if config.model_type in _WITHOUT_WINDOWS:
        return not any(DynamicCache(config=config).is_sliding)
    return config.model_type in PACKABLE_MODEL_TYPES
