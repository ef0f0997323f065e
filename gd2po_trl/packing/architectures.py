"""The models whose tokens meet only inside transformers' attention interface. Each has a gradient test."""

PACKABLE_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "gpt2")
