"""Small models of several families, with random weights: 12 layers as wide as SmolLM2-135M's."""

from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, ProcessorMixin
from transformers.utils.import_utils import is_env_variable_true

_COMMON = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
_COMMON |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
_LINEAR = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "dense": ("llama", {}),
    "moe": ("qwen3_moe", {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}),
    "hybrid": ("qwen3_5_text", _LINEAR),
    "multimodal": ("gemma3_text", {"sliding_window": 512}),
    "refused": ("gpt_oss", {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 576}),
    "long_rope": ("phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 64}),
}


def build(family: str, tokenizer: Any, dtype: Any, **changes: Any) -> tuple[Any, Any]:
    """The model, and its tokenizer or processor. `changes` go into its config."""
    model_type, shape = FAMILIES[family]
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    config = AutoConfig.for_model(model_type, **_COMMON | tokens | shape | changes, eos_token_id=tokenizer.eos_token_id)
    if family != "multimodal":
        return with_default_kernels(AutoModelForCausalLM.from_config(config, dtype=dtype)), tokenizer
    config = AutoConfig.for_model("gemma3", text_config=config.to_dict(), vision_config=_VISION)
    return with_default_kernels(AutoModelForImageTextToText.from_config(config, dtype=dtype)), _TextProcessor(tokenizer)


def with_default_kernels(model: Any) -> Any:
    """Give a model of random weights the Hub's kernels, which `from_pretrained` gives a user's by default."""
    model.set_use_kernels(is_env_variable_true("USE_HUB_KERNELS", default="YES"))
    return model


class _TextProcessor(ProcessorMixin):
    """TRL takes a model for multimodal when it comes with a processor."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
